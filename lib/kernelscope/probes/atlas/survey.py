"""Kept for copies of the notebook `op_atlas`."""

from kernelscope.investigations.atlas.survey import QUICK_SLICE, survey

__all__ = ["QUICK_SLICE", "survey"]
