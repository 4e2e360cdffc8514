"""`fit`: a plan that keeps a call within a memory budget."""
