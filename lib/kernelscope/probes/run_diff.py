"""Kept for copies of the notebook `compare_runs`."""

from kernelscope.investigations.diff import diff

__all__ = ["diff"]
