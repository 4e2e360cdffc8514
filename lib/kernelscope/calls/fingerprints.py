"""Seeing whether a run has written to a large tensor or array, without a copy of it.

A fork shares each page with its parent until it writes there, and Linux says which pages it no longer shares. So only
those are read, and data that is merely held costs almost nothing.
"""

import ctypes
import mmap
import zlib
from typing import Any

import numpy
from numpy.typing import NDArray
from torch import Tensor

from kernelscope.calls.tensors import span

# The bits of a page's entry in /proc/self/pagemap.
ENTRY_BYTES = 8
NOT_SHARED, OF_A_FILE, SWAPPED = (numpy.uint64(1 << bit) for bit in (56, 61, 62))


def _bounds(value: Tensor | NDArray[Any]) -> tuple[int, int]:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.data_ptr() + span(value).nbytes
    first = value.__array_interface__["data"][0]
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
    start, last = first + sum(min(each, 0) for each in reaches), first + sum(max(each, 0) for each in reaches)
    return (start, last + value.itemsize) if value.size else (first, first)


def _own_pages(first: int, count: int) -> NDArray[numpy.bool_]:
    """Which of these pages this process may have written. Where the system does not say, that is all."""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(first * ENTRY_BYTES)
            entries = numpy.frombuffer(pagemap.read(count * ENTRY_BYTES), numpy.uint64).reshape(count)
    except (OSError, ValueError):
        return numpy.ones(count, bool)
    own: NDArray[numpy.bool_] = (entries & (NOT_SHARED | OF_A_FILE) == NOT_SHARED) | (entries & SWAPPED != 0)
    own[[0, -1]] = True  # other objects live on these too, so only their content can tell
    return own


def fingerprint(value: Tensor | NDArray[Any]) -> list[tuple[int, int, int]]:
    """It changes with any write to the value's memory, which must be the CPU's."""
    start, end = _bounds(value)
    if start == end:
        return []
    first = start // mmap.PAGESIZE
    own = _own_pages(first, (end - 1) // mmap.PAGESIZE + 1 - first)
    edges = numpy.flatnonzero(numpy.diff(own, prepend=False, append=False)) + first
    stretches = (edges * mmap.PAGESIZE).clip(start, end).reshape(-1, 2).tolist()
    return [(low, high, zlib.crc32((ctypes.c_char * (high - low)).from_address(low))) for low, high in stretches]
