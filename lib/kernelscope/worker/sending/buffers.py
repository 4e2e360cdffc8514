"""The memory of large arrays and tensors, in a file beside the pickle.

The fresh process maps that file, so data that the call never reads takes none of its memory.
"""

import mmap
import os
from pathlib import Path
from pickle import PickleBuffer
from typing import IO, Any

import numpy

MIN_BYTES = 16 * 2**20

# A start and a length in the file.
Extent = tuple[int, int]


class BufferFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.extents: list[Extent] = []

    def stays_in_the_pickle(self, buffer: PickleBuffer) -> bool:
        memory = buffer.raw()
        if memory.nbytes < MIN_BYTES:
            return True
        start = self._file.seek(-self._file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
        self._file.write(memory)
        self.extents.append((start, memory.nbytes))
        return False


def mapped(path: Path, extents: list[Extent]) -> list[memoryview]:
    if not extents:
        return []
    with path.open("rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [memory[start : start + length] for start, length in extents]


def reduced_memmap(value: Any) -> tuple[Any, ...] | None:
    """One that shows a file as it is on disk is mapped again, with writes kept private."""
    if type(value) is not numpy.memmap or not isinstance(value.base, mmap.mmap) or value.mode == "c":
        return None
    if not (value.filename and os.path.isfile(value.filename)):
        return None
    mode, order = "r" if value.mode == "r" else "c", "C" if value.flags.c_contiguous else "F"
    return numpy.memmap, (value.filename, value.dtype, mode, value.offset, value.shape, order)
