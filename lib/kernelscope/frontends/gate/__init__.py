"""The gate for CI, which the command and the pytest plugin share: known faults pass, and new ones fail."""
