"""What an investigation returns, and how it is saved."""
