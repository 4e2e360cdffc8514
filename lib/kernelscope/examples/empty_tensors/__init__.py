"""The story of the notebook `empty_tensors`: work that an empty input or an identity lets us skip."""
