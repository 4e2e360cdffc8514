"""The public functions that run several checks or investigations, and the one verdict on them all."""
