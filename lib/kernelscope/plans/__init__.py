"""A plan: the changes that `tune`, `fit` or `speed_up` chose, as data that can be applied, saved and printed."""
