"""What memory layouts cost: for a call, for each of its ops, and along a model."""
