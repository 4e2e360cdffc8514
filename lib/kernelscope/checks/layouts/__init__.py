"""The same values in other memory layouts: what goes wrong, and what goes slow."""
