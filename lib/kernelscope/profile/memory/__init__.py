"""Where the memory of a call goes."""
