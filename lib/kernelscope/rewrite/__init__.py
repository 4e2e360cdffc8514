"""Holding a candidate against a reference: `ks.same` and `ks.record`."""
