"""`tune`: the fastest setting of the knobs that the user names."""
