"""The check of a training step."""
