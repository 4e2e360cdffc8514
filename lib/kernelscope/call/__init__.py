"""A call of the user's: how it is given, and every tensor that it touches."""
