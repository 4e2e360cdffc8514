"""Kept for copies of the notebook `op_atlas`."""
