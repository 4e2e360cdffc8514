"""A gather that skips the copy when its index changes nothing."""
