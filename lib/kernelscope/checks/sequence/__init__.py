"""A sequence model must not see the future or another document, and must answer alike in pieces."""
