"""The story of the notebook `memory_format`: an image whose strides mislead a kernel."""
