"""The layout and empty checks over the operators of torch's own OpInfo database."""
