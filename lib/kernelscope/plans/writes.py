"""Noticing a write to the weights that a plan has copied, by whichever route it comes."""

import os
import re
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from kernelscope.call.fingerprints import PRESENT, address_of, bounds, checksum, memory_at, written_stretches
from kernelscope.call.tensors import is_dense, span

# Weights that lie this close in a mapped file are looked at together. To look at such a gap takes about 5 µs.
MAX_GAP_BYTES = 2**20

# torch 2.13 fails an assertion if marked memory is grown in place, as statistics may be. So a tensor that is no
# parameter is read in full up to this size, which takes a few microseconds.
SMALL_BYTES = 2**15

_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) rw-p \w+ \S+ [1-9]\d* +(.*)$", re.MULTILINE)


_TORCH: Any = torch._C

# The first is the quicker, where torch has it.
_read_address = getattr(Tensor, "const_data_ptr", address_of)


class _Marks:
    """torch can mark memory as copy-on-write. With no copy alive that costs nothing, and any write clears the mark.

    Another plan may mark it again before this one has looked, so each marking gets a number.
    """

    def __init__(self) -> None:
        self.count, self.numbers = 0, dict[int, int]()
        self.lent = weakref.WeakKeyDictionary[Any, int]()  # storages whose address others hold, with their usual users

    def put(self, tensor: Tensor) -> bool:
        """Whether it has the mark. NumPy or another process would write without clearing it."""
        storage = tensor.untyped_storage()
        is_lent = storage in self.lent and _users_of(tensor) > self.lent[storage]
        if is_lent or not storage.resizable() or (tensor.is_cpu and tensor.is_shared()):
            return False
        if not _TORCH._is_cow_tensor(tensor):
            self.count += 1
            self.numbers[address_of(tensor)] = self.count
            with suppress(RuntimeError):
                torch._lazy_clone(tensor)
        return bool(_TORCH._is_cow_tensor(tensor))


_marks = _Marks()


def _clear_marks(tensors: list[Tensor]) -> None:
    """The garbage collector may call this at any time, as in a trace, which must not see it."""
    for tensor in tensors:
        with torch._C.DisableTorchFunction(), suppress(RuntimeError):  # its storage may have been resized
            tensor.data_ptr()


def _users_of(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return int(_TORCH._storage_Use_Count(storage._cdata))


def _checksum(tensor: Tensor) -> int:
    return checksum(*bounds(on_the_cpu := tensor if tensor.is_cpu else span(tensor).cpu())) + on_the_cpu.numel()


def _mapped_files() -> list[tuple[int, int, bytes]]:
    with suppress(OSError):
        found = _PRIVATE_FILE.findall(Path("/proc/self/maps").read_bytes())
        return [(int(start, 16), int(end, 16), path) for start, end, path in found]
    return []


def _page_faults() -> tuple[int, int]:
    import resource  # Windows has none, and no mapped file is found there

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return os.getpid(), usage.ru_minflt + usage.ru_majflt


class Writes:
    """Each tensor has a mark, or lies in a mapped file whose written pages are known, or is read in full each time."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        if odd := [tensor for tensor in self.tensors if not is_dense(tensor)]:
            raise TypeError(f"a write to a {odd[0].layout} {type(odd[0]).__name__} of {odd[0].dtype} cannot be noticed")
        self._memory = [tensor.detach() for tensor in self.tensors]  # which keeps its addresses from being used again
        self._marked, self._unmarked, self._stretches = list[Tensor](), list[Tensor](), list[tuple[int, int, bytes]]()
        files = _mapped_files()
        for tensor in sorted(self.tensors, key=bounds):
            start, end = bounds(tensor)
            is_small = tensor.is_cpu and end - start <= SMALL_BYTES and not isinstance(tensor, nn.Parameter)
            if tensor.is_cpu and (path := next((path for low, high, path in files if low <= start < end <= high), b"")):
                self._add_stretch(start, end, path)
            elif end > start:
                (self._unmarked if is_small or not _marks.put(tensor) else self._marked).append(tensor)
        self._views = [memory_at(*bounds(tensor)) for tensor in self._unmarked if tensor.is_cpu]
        self._unmarked = [tensor for tensor in self._unmarked if not tensor.is_cpu]
        self._users = list(map(_users_of, self._marked))
        weakref.finalize(self, _clear_marks, self._marked).atexit = False
        self._count, self._checksums = _marks.count, list(map(_checksum, self._marked))
        self._faults, self._written = (0, 0), dict[tuple[int, int], Any]()
        self._files = list(dict.fromkeys(path for _, _, path in self._stretches))
        self._parts = [tensor for tensor in self.tensors if tensor.nbytes != tensor.untyped_storage().nbytes()]
        self._places, self._stamps = self._read_places(), self._read_stamps()

    def _add_stretch(self, start: int, end: int, path: bytes) -> None:
        if self._stretches and self._stretches[-1][2] == path and start - self._stretches[-1][1] <= MAX_GAP_BYTES:
            start, before, _ = self._stretches.pop()
            end = max(end, before)
        self._stretches.append((start, end, path))

    def _read_places(self) -> list[int]:
        return [*map(_read_address, self.tensors), *map(Tensor.storage_offset, self._parts)]  # type: ignore[list-item]

    def _read_stamps(self) -> list[Any]:
        stamps: list[Any] = [*map(xxhash.xxh3_64_intdigest, self._views), *map(_checksum, self._unmarked)]
        if not self._stretches:
            return stamps
        # The first write to a page of a file is a page fault. Without a new one, the written pages are the same.
        if self._faults != (faults := _page_faults()):
            places = [each for start, end, _ in self._stretches for each in written_stretches(start, end, PRESENT)]
            self._faults, self._written = faults, {place: memory_at(*place) for place in places}
        stamps += [*self._written, *map(xxhash.xxh3_64_intdigest, self._written.values())]
        for path in self._files:  # a write to the file shows in the mapping
            with suppress(OSError):
                stamps.append(os.stat(path).st_mtime_ns)
        return stamps

    def _has_lost_a_value(self) -> bool:
        """Some ops clear a mark although they only read, so the checksum decides."""
        count, self._count = self._count, _marks.count
        for tensor, before, users in zip(self._marked, self._checksums, self._users, strict=True):
            if not _TORCH._is_cow_tensor(tensor) or _marks.numbers.get(address_of(tensor), 0) > count:
                # Its address may have gone out through DLPack, whose writes clear no mark.
                if _users_of(tensor) > users:
                    _marks.lent[tensor.untyped_storage()] = users
                if not _marks.put(tensor) or _checksum(tensor) != before:
                    return True
                self._count = _marks.count
        return False

    def have_happened(self) -> bool:
        if self._read_places() != self._places or self._read_stamps() != self._stamps:
            return True
        is_quiet = self._count == _marks.count and all(map(_TORCH._is_cow_tensor, self._marked))
        return not is_quiet and self._has_lost_a_value()
