"""Products of many small matrices."""
