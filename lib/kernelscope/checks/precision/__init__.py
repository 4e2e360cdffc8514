"""The check of half precision."""
