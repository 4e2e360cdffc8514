"""The check of compiled code."""
