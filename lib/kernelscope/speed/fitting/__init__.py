"""`trace_memory` and `fit`: where the memory of a call goes, and a plan that keeps it within a budget."""
