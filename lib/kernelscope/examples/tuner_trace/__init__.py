"""The story of the notebook `tuner_trace`: three searches for a chunk size."""
