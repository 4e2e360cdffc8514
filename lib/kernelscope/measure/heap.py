"""A heap whose page faults do not depend on what ran before. Only for use in a probe's own process.

glibc gives a large block fresh pages on every allocation, which can make an op several times slower. What counts as
large rises, to 32 MiB, with the largest block freed so far. A large block is still served from a hole in
the heap if one fits, so two sizes timed in one process would hide each other's faults.
"""

import ctypes
import mmap
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from kernelscope.systems import is_posix

if is_posix():  # `ks.apply` imports this module on Windows too
    import resource

LARGE_BYTES = 32 * 2**20
MANY_FAULTS = LARGE_BYTES // mmap.PAGESIZE // 2
HEADER_BYTES = 8
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX, M_PERTURB = -1, -3, -4, -6

# The environment that gives a user's process about the heap of `settled_heap`. It holds on to up to 1 GiB.
KEEPING_FREED_MEMORY = f"MALLOC_MMAP_THRESHOLD_={LARGE_BYTES} MALLOC_TRIM_THRESHOLD_={2**30}"

NEVER, USUAL_MMAP_MAX = -1, 65_536
MAX_HOLES = 256

# Aligned allocations leave splinters that make the heap grow for a few calls before it is reused.
MAX_SETTLING_CALLS = 16


def has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


@cache
def _glibc() -> ctypes.CDLL | None:
    if not has_glibc():
        return None
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    libc.free.argtypes, libc.sbrk.argtypes = [ctypes.c_void_p], [ctypes.c_ssize_t]
    return libc


@contextmanager
def holes_filled() -> Iterator[None]:
    """Hold every hole that a large block fits, with blocks that are never touched and so take no memory.

    From then on the heap is trimmed only within such a block: the sizes that reuse their pages must keep them.
    """
    if not (libc := _glibc()):
        yield
        return
    libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGE_BYTES)
    blocks: list[int] = []
    while len(blocks) < MAX_HOLES:
        blocks.append(libc.malloc(LARGE_BYTES - HEADER_BYTES))
        if not blocks[-1] or blocks[-1] + LARGE_BYTES > libc.sbrk(0):
            break
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)
        while blocks:
            libc.free(blocks.pop())


@contextmanager
def settled_heap() -> Iterator[None]:
    """Thresholds where a long-running process ends up, and no holes left from before."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
        libc.mallopt(M_MMAP_MAX, USUAL_MMAP_MAX)
    fill_new_memory(None)  # a checked call may tune itself, and its workers then inherit the check's heap
    with holes_filled():
        yield


def keep_freed_memory() -> None:
    """Serve every block from the heap and never shrink it, so that only the first of many runs pays for its pages."""
    if libc := _glibc():
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, NEVER)


def give_back_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


def fill_new_memory(byte: int | None) -> None:
    """Have every allocation from now on hold this byte, or with None whatever was there."""
    if libc := _glibc():
        libc.mallopt(M_PERTURB, 0 if byte is None else byte ^ 0xFF)


def takes_fresh_pages(call: Callable[[], object]) -> bool:
    """Whether the call, in a process of its own, would go on faulting a large block in."""
    if not (libc := _glibc()):
        return False
    in_a_row = 0  # one such call may only have found a part of the heap that was never touched
    with holes_filled():
        for _ in range(MAX_SETTLING_CALLS):
            end, faults = libc.sbrk(0), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            call()
            if resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < MANY_FAULTS:
                return False
            in_a_row = in_a_row + 1 if libc.sbrk(0) == end else 0
            if in_a_row == 2:
                return True
    return False
