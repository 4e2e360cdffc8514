"""Investigations of time: threads, sizes, overlap, layouts, traces and changes."""
