"""A figure for each kind of result. `drawing` chooses it."""
