"""The names that users' copies of the first release's notebooks import. Their code is in `investigations`."""
