"""Checks of a whole run of steps: resumed from a checkpoint, and on several ranks."""
