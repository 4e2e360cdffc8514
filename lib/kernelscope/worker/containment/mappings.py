"""Making the shared memory that a fork has inherited its own. A page is copied only when it is written."""

import ctypes
import mmap
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000
MOVE_TO_ADDRESS = 3
READ_AND_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

# A device and an inode.
FileId = tuple[int, int]


class _Shared(NamedTuple):
    addresses: str
    offset: int
    inode: int
    path: str


@cache
def _libc() -> ctypes.CDLL:
    libc, address, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [address, size, number, number, number, ctypes.c_long]
    libc.mremap.argtypes = [address, size, size, number, address]
    return libc


def _checked(address: int) -> int:
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def _writable_and_shared() -> Iterator[_Shared]:
    with open("/proc/self/maps", "rb") as maps:
        lines = [os.fsdecode(line) for line in maps if b" rw-s " in line]
    for line in lines:
        addresses, _, offset, _, inode, *path = line.rstrip("\n").split(maxsplit=5)
        yield _Shared(addresses, int(offset, 16), int(inode), "".join(path))


def _is_of_a_driver(path: str) -> bool:
    return path.startswith(("anon_inode:", "socket:", "/[aio]", "/dev/")) and not path.startswith(
        ("/dev/shm/", "/dev/zero")
    )


def _map_privately(shared: _Shared, start: int, size: int, open_files: Mapping[str, int]) -> FileId | None:
    """The file, if there is still a way to open it. The last of these ways needs privileges."""
    held = [f"/proc/self/fd/{open_files[shared.path]}"] if shared.path in open_files else []
    for path in (*held, shared.path, f"/proc/self/map_files/{shared.addresses}"):
        with suppress(OSError):
            facts = os.stat(path)
            if stat.S_ISREG(facts.st_mode) and facts.st_ino == shared.inode:
                with open(path, "rb", buffering=0) as file:
                    flags = mmap.MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE
                    _checked(_libc().mmap(start, size, READ_AND_WRITE, flags, file.fileno(), shared.offset))
                return facts.st_dev, facts.st_ino
    return None


def make_private(open_files: Mapping[str, int]) -> set[FileId]:
    """`open_files` has a descriptor for each path, which may be that of a deleted file. Returns the files mapped."""
    mapped = set()
    for shared in _writable_and_shared():
        if _is_of_a_driver(shared.path):
            continue
        start, end = (int(address, 16) for address in shared.addresses.split("-"))
        size = end - start
        if file := _map_privately(shared, start, size, open_files):
            mapped.add(file)
        else:  # a semaphore, or memory that never had a file
            copy = _checked(_libc().mmap(None, size, READ_AND_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
            ctypes.memmove(copy, start, size)
            _checked(_libc().mremap(copy, size, size, MOVE_TO_ADDRESS, start))
    return mapped
