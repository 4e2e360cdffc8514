"""`map_grains`: the grain to use for the user's own kernel."""
