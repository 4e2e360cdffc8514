"""A whole model: its ops as it runs, and the changes that might speed it up."""
