"""Paired timing and its statistics, peak memory, strides, and facts about the machine."""
