"""The investigations."""
