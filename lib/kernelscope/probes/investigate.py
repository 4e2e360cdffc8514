"""Kept for copies of the notebook `investigate`."""

from kernelscope.investigations.investigate import QUICK_SECONDS

__all__ = ["QUICK_SECONDS"]
