"""Searching for a plan and proving it: `tune`, `fit`, `speed_up` and `apply`, which share `Trials`."""
