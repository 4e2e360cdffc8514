"""The check of repeated runs and of thread counts."""
