"""Keeping a worker from changing anything outside itself. `entering.contain` puts the parts together."""
