"""Investigations that are made of others: `check`, `investigate`, the atlas and `diff`."""
