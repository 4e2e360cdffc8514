"""Seeing whether a run has written to a large tensor or array, without a copy of it.

A fork shares each page with its parent until it writes there, as a private mapping does with its file. Linux says which
pages are no longer shared. Only those are read, so data that is merely held costs almost nothing.
"""

import ctypes
import hashlib
import mmap
from typing import Any

import numpy
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

from kernelscope.call.tensors import span

# The bits of a page's entry in /proc/self/pagemap.
ENTRY_BYTES = 8
NOT_SHARED, OF_A_FILE, SWAPPED, PRESENT = (numpy.uint64(1 << bit) for bit in (56, 61, 62, 63))


def digest(value: object, digits: int = 12) -> str:
    """Of its repr. Saved plans and picks hold these."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:digits]


def address_of(tensor: Tensor) -> int:
    """Of its storage. To ask for data_ptr() would count as a write."""
    return int(torch._C._data_address(tensor))  # type: ignore[attr-defined]


def bounds(value: Tensor | NDArray[Any]) -> tuple[int, int]:
    if isinstance(value, Tensor):
        start = address_of(value) + int(value.storage_offset()) * value.element_size()
        return start, start + span(value).nbytes
    first = value.__array_interface__["data"][0]
    reaches = [(size - 1) * stride for size, stride in zip(value.shape, value.strides, strict=True)]
    start, last = first + sum(min(each, 0) for each in reaches), first + sum(max(each, 0) for each in reaches)
    return (start, last + value.itemsize) if value.size else (first, first)


def memory_at(start: int, end: int) -> Any:
    return (ctypes.c_char * (end - start)).from_address(start)


def checksum(start: int, end: int) -> int:
    return xxhash.xxh3_64_intdigest(memory_at(start, end))


def _own_pages(first: int, count: int, mark: numpy.uint64) -> NDArray[numpy.bool_]:
    """Which of these pages this process may have written. Where the system does not say, that is all."""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(first * ENTRY_BYTES)
            entries = numpy.frombuffer(pagemap.read(count * ENTRY_BYTES), numpy.uint64).reshape(count)
    except (OSError, ValueError):
        return numpy.ones(count, bool)
    own: NDArray[numpy.bool_] = (entries & (mark | OF_A_FILE) == mark) | (entries & SWAPPED != 0)
    own[[0, -1]] = True  # other objects live on these too, so only their content can tell
    return own


def written_stretches(start: int, end: int, mark: numpy.uint64) -> list[tuple[int, int]]:
    """A written page has the `mark`: NOT_SHARED in a fork, and PRESENT, without being the file's, in a mapping."""
    if start == end:
        return []
    first = start // mmap.PAGESIZE
    own = _own_pages(first, (end - 1) // mmap.PAGESIZE + 1 - first, mark)
    edges = [0, *(numpy.flatnonzero(own[1:] != own[:-1]) + 1).tolist(), len(own)]
    addresses = [min(end, max(start, (first + edge) * mmap.PAGESIZE)) for edge in edges]
    return list(zip(addresses[::2], addresses[1::2], strict=True))


def fingerprint(value: Tensor | NDArray[Any]) -> list[tuple[int, int, int]]:
    """In a fork, it changes with any write to the value's memory, which must be the CPU's."""
    return [(low, high, checksum(low, high)) for low, high in written_stretches(*bounds(value), NOT_SHARED)]
