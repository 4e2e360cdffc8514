"""The state of an embedding cache and the stages that work on it: in torch ops, with a Triton search, and in C++.

A line is a way's number in the whole cache, set × 32 + way, and -1 stands for a row that is served from the table.
"""

import math
import mmap
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelscope.errors import KernelError
from kernelscope.kernels import build

SOURCE = "embedding_cache/embedding_cache.cpp"
WAYS = 32

# The step in which a search only looks, and the stamp of an empty way.
NO_STEP = 0

# Starting a thread costs about as much as searching for this many indices.
INDICES_PER_WORKER = 16_384

# Without a cap, the grid has this many blocks for each multiprocessor, as FBGEMM's does.
BLOCKS_PER_MULTIPROCESSOR = 16

HUGE_PAGE_BYTES = 2**21

# The multipliers of MurmurHash3's 64-bit finaliser, as signed numbers.
MULTIPLIERS = (0xFF51AFD7ED558CCD - 2**64, 0xC4CEB9FE1A85EC53 - 2**64)


@dataclass(frozen=True)
class Placed:
    """A batch with its rows found. Bag b holds `unique[inverse[bounds[b] : bounds[b + 1]]]`."""

    unique: Tensor
    inverse: Tensor
    lines: Tensor
    bounds: Tensor


def set_of(indices: Tensor, sets: int) -> Tensor:
    """The finaliser modulo `sets`. torch shifts and divides only signed numbers, so the sign is worked around."""
    mixed = indices.clone()
    for multiplier in (*MULTIPLIERS, None):
        mixed ^= (mixed >> 33).bitwise_and_(2**31 - 1)
        if multiplier:
            mixed *= multiplier
    if sets & (sets - 1) == 0:
        return mixed.bitwise_and_(sets - 1)
    return (mixed % sets + (mixed < 0) * (2**64 % sets)) % sets


def huge_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On huge pages where Linux has them: with small ones, nearly every random access would miss the TLB too."""
    size = math.prod(shape) * dtype.itemsize
    if device.type == "cpu" and size >= HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            memory.madvise(mmap.MADV_HUGEPAGE)
            return torch.frombuffer(memory, dtype=dtype).view(shape).zero_()
    return torch.zeros(shape, dtype=dtype, device=device)


class TorchStages:
    """Every stage in plain torch ops, on any device. The table may stay on the host."""

    def __init__(self, table: Tensor, sets: int, device: torch.device) -> None:
        self.table, self.sets, self.device = table, sets, device
        self.rows = huge_zeros((sets * WAYS, table.shape[1]), table.dtype, device)
        self.tags, self.stamps, self.locks = self._make_directory()
        self.tags.fill_(-1)

    def _make_directory(self) -> tuple[Tensor, Tensor, Tensor]:
        dtypes = (torch.int64, torch.int32, torch.int32)
        tags, stamps, locks = (huge_zeros((self.sets, WAYS), dtype, self.device) for dtype in dtypes)
        return tags, stamps, locks

    def _read(self, indices: Tensor) -> Tensor:
        return self.table[indices.to(self.table.device)].to(self.device)

    def _write(self, indices: Tensor, values: Tensor) -> None:
        self.table[indices.to(self.table.device)] = values.to(self.table.device)

    def full_width(self) -> int:
        """The cap of a search that is given none."""
        return torch.get_num_threads()

    def deduplicate(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        unique, inverse = torch.unique(indices, return_inverse=True)
        return unique, inverse

    def look_up(self, indices: Tensor) -> Tensor:
        sets = set_of(indices, self.sets)
        found, way = (self.tags.index_select(0, sets) == indices[:, None]).max(1)
        return torch.where(found, sets * WAYS + way, -1)

    def find(self, indices: Tensor, step: int, workers: int) -> Tensor:
        """The lines of the indices. Unless the step is NO_STEP they are distinct, and hits are stamped and locked."""
        lines = self.look_up(indices)
        if step != NO_STEP:
            hits = lines[lines >= 0]
            self.locks.view(-1).index_add_(0, hits, torch.ones_like(hits, dtype=torch.int32))
            self.stamps.view(-1).index_fill_(0, hits, step)
        return lines

    def insert(self, unique: Tensor, lines: Tensor, step: int) -> tuple[int, int, int]:
        """Give each set's misses, lowest index first, its unlocked ways, oldest first, and enter those in `lines`.

        Returns the numbers of misses, conflicts and evictions.
        """
        misses = (lines < 0).nonzero()[:, 0]
        sets, order = set_of(unique[misses], self.sets).sort(stable=True)
        touched, group, counts = sets.unique_consecutive(return_inverse=True, return_counts=True)
        rank = torch.arange(len(sets), device=self.device) - (counts.cumsum(0) - counts)[group]
        locked = self.locks[touched] > 0
        oldest_first = self.stamps[touched].long().masked_fill(locked, 2**31).argsort(dim=1, stable=True)
        fits = (rank < (~locked).sum(1)[group]).nonzero()[:, 0]
        misses, new = misses[order[fits]], sets[fits] * WAYS + oldest_first[group[fits], rank[fits]]
        evictions = self._write_back(new)
        self.rows[new] = self._read(unique[misses])
        self.tags.view(-1)[new] = unique[misses]
        self.stamps.view(-1).index_fill_(0, new, step)
        self.locks.view(-1).index_fill_(0, new, 1)
        lines[misses] = new
        return len(sets), len(sets) - len(new), evictions

    def _write_back(self, lines: Tensor) -> int:
        used = lines[self.tags.view(-1)[lines] >= 0]
        self._write(self.tags.view(-1)[used], self.rows[used])
        return len(used)

    def pool(self, batch: Placed) -> Tensor:
        # Line 0 stands in for the rows that the table serves. A prefetch may be writing it, but it is not used.
        values = self.rows[batch.lines.clamp(min=0)]
        outside = (batch.lines < 0).nonzero()[:, 0]
        values[outside] = self._read(batch.unique[outside])
        return torch.nn.functional.embedding_bag(
            batch.inverse, values, batch.bounds, mode="sum", include_last_offset=True
        )

    def descend(self, batch: Placed, gradient: Tensor, rate: float) -> None:
        each = gradient.repeat_interleave(batch.bounds.diff(), dim=0, output_size=len(batch.inverse))
        change = gradient.new_zeros(len(batch.unique), gradient.shape[1]).index_add_(0, batch.inverse, each) * -rate
        cached = batch.lines >= 0
        self.rows.index_add_(0, batch.lines[cached], change[cached])
        outside = batch.unique[~cached]
        self._write(outside, self._read(outside) + change[~cached])

    def unlock(self, lines: Tensor) -> None:
        self.locks.view(-1).index_add_(0, lines.clamp(min=0), -(lines >= 0).int())

    def flush(self) -> None:
        # In pieces, since the write-back goes through a copy of the rows.
        for lines in torch.arange(self.sets * WAYS, device=self.device).split(2**16):
            self._write_back(lines)
        free = self.locks == 0
        self.tags.masked_fill_(free, -1)
        self.stamps.masked_fill_(free, NO_STEP)


class TritonStages(TorchStages):
    """What a GPU runs: the search in Triton, on a capped grid. On the CPU it needs Triton's interpreter."""

    def __init__(self, table: Tensor, sets: int, device: torch.device) -> None:
        try:
            from kernelscope.kernels.embedding_cache import triton_kernels
        except ImportError as error:
            raise KernelError(
                f"An EmbeddingCache on a GPU needs Triton, which did not import: {error}. Run: pip install triton"
            ) from error
        if device.type == "cpu" and not triton_kernels.interpreted():
            raise KernelError("Triton runs on the CPU only in its interpreter. Start Python with TRITON_INTERPRET=1.")
        self._launch = triton_kernels.find
        super().__init__(table, sets, device)

    def full_width(self) -> int:
        on_gpu = self.device.type == "cuda"
        multiprocessors = torch.cuda.get_device_properties(self.device).multi_processor_count if on_gpu else 1
        return BLOCKS_PER_MULTIPROCESSOR * multiprocessors

    def find(self, indices: Tensor, step: int, workers: int) -> Tensor:
        lines = torch.empty_like(indices)
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            self._launch(self.tags, self.stamps, self.locks, indices, lines, step, workers)
        return lines


class CppStages(TorchStages):
    """What a CPU runs. The ops release the GIL, and those of a prefetch never wake torch's threads."""

    def __init__(self, table: Tensor, sets: int, device: torch.device, portable: bool = False) -> None:
        self._ops = build.load(SOURCE, portable)
        # The C++ file's marks and its struct Way. A mark is only a hint, so one that a flush leaves does no harm.
        self._marks = huge_zeros((sets, WAYS), torch.int16, device)
        self._ways = huge_zeros((sets, WAYS, 2), torch.int64, device)
        super().__init__(table, sets, device)

    def _make_directory(self) -> tuple[Tensor, Tensor, Tensor]:
        words = self._ways.view(torch.int32)
        return self._ways[..., 0], words[..., 2], words[..., 3]

    def deduplicate(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        unique, inverse = torch.empty_like(indices), torch.empty_like(indices, dtype=torch.int32)
        return unique[: self._ops.cache_deduplicate(indices, unique, inverse)], inverse

    def look_up(self, indices: Tensor) -> Tensor:
        return self.find(indices, NO_STEP, 1)

    def find(self, indices: Tensor, step: int, workers: int) -> Tensor:
        lines = torch.empty_like(indices, dtype=torch.int32)
        workers = max(1, min(workers, len(indices) // INDICES_PER_WORKER))
        self._ops.cache_find(self._marks, self._ways, indices, lines, step, workers)
        return lines

    def insert(self, unique: Tensor, lines: Tensor, step: int) -> tuple[int, int, int]:
        misses, conflicts, evictions = self._ops.cache_insert(
            self._marks, self._ways, self.rows, self.table, unique, lines, step
        )
        return misses, conflicts, evictions

    def pool(self, batch: Placed) -> Tensor:
        out = self.rows.new_empty(len(batch.bounds) - 1, self.rows.shape[1])
        self._ops.cache_pool(self.rows, self.table, batch.unique, batch.inverse, batch.lines, batch.bounds, out)
        return out

    def descend(self, batch: Placed, gradient: Tensor, rate: float) -> None:
        parts = (batch.unique, batch.inverse, batch.lines, batch.bounds)
        self._ops.cache_descend(self.rows, self.table, *parts, gradient.contiguous(), rate)

    def unlock(self, lines: Tensor) -> None:
        self._ops.cache_unlock(self._ways, lines)
