"""The check of batches."""
