"""Scans over sizes: where threads pay, and where the time jumps."""
