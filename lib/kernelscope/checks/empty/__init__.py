"""What a function or module does when a dimension of its input is 0."""
