"""Resizing of uint8 images."""
