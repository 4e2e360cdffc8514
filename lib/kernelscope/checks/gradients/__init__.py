"""The check of hand-written backward passes."""
