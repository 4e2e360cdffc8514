"""Whether work in the background pays, and how many workers it should get."""

from kernelscope.profile.overlap.measure import measure_overlap

__all__ = ["measure_overlap"]
