"""A set-associative LRU cache over an embedding table, whose prefetch of one batch runs beside the work on another."""

import math
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from kernelscope.errors import KernelError, shorten
from kernelscope.kernels.embedding_cache.stages import NO_STEP, WAYS, CppStages, Placed, TorchStages, TritonStages
from kernelscope.measure import machine
from kernelscope.measure.lane import Lane, parse_device
from kernelscope.quantities import format_bytes, parse_count

# Lines, positions in a batch and stamps are 32-bit numbers.
MAX_SETS = 2**25
MAX_INDICES = 2**30
MAX_STEPS = 2**31 - 1

# A way's tag, stamp, lock counter and mark.
DIRECTORY_BYTES = 18


class Counters(NamedTuple):
    """Distinct rows, summed over the batches. A conflict is a miss that found every way of its set locked."""

    hits: int = 0
    misses: int = 0
    conflicts: int = 0
    evictions: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Prefetched:
    """What `prefetch` returns, to be handed to the cache's other methods."""

    step: int
    bags: int


class EmbeddingCache:
    """Keeps `sets` × 32 rows of `table` on `device`, for summed bags and SGD. `flush` brings the table up to date.

    The table is contiguous float32 or float64. Each row can live in one set of 32 slots. A batch's rows are locked
    until it ends, and a row that finds its whole set locked is a conflict, which the table serves. `counters` has the
    `hits`, `misses`, `conflicts` and `evictions` of distinct rows, summed over the batches.

    >>> table = torch.ones(1000, 2)
    >>> cache = EmbeddingCache(table, sets=4)
    >>> batch = cache.prefetch(torch.tensor([[7, 7, 9]]))
    >>> upcoming = cache.prefetch(torch.tensor([[9, 5, 3]]), cap=1)  # runs beside the next line
    >>> cache.forward(batch)
    tensor([[3., 3.]])
    >>> cache.update(batch, torch.ones(1, 2), lr=0.25)
    >>> cache.flush()
    >>> table[7], cache.counters
    (tensor([0.5000, 0.5000]), Counters(hits=1, misses=4, conflicts=0, evictions=0))
    """

    def __init__(self, table: Tensor, sets: int, *, device: str | torch.device | None = None) -> None:
        _check_table(table)
        sets = parse_count(sets, "sets")
        place = parse_device(table.device if device is None else device)
        if table.is_cuda and table.device != place:
            raise KernelError(f"A table on {table.device} cannot be cached on {place}. Move it there, or to the CPU.")
        _check_room(table, sets, place)
        with torch.inference_mode(False):
            self._stages = self._make_stages(table.detach(), sets, place)
        self._lane = Lane(place)
        self._in_flight: dict[Prefetched, Future[Placed]] = {}
        self._counters = Counters()
        self._step = self._step_at_last_update = NO_STEP

    def _make_stages(self, table: Tensor, sets: int, device: torch.device) -> TorchStages:
        return (CppStages if device.type == "cpu" else TritonStages)(table, sets, device)

    def prefetch(self, indices: Tensor, offsets: Tensor | None = None, *, cap: int | None = None) -> Prefetched:
        """Start to bring a batch's rows in, and lock them there until its `update` or `release`.

        The bags are given as to `nn.EmbeddingBag`. `cap` limits the threads or blocks that search for uncached rows.
        """
        workers, own = self._workers(cap), self._flat_indices(indices, copy=True)  # the caller may refill theirs
        bounds = _bounds(indices, offsets).to(own.device)
        if self._step == MAX_STEPS:
            raise KernelError("This cache has had its limit of 2**31 - 1 batches. Flush it and make a new one.")
        self._step += 1
        batch = Prefetched(self._step, len(bounds) - 1)
        self._in_flight[batch] = self._lane.submit(partial(self._place, own, bounds, batch.step, workers))
        return batch

    def forward(self, batch: Prefetched) -> Tensor:
        """The sum of each bag's rows. It waits for this batch's prefetch, and not for the next one's."""
        placed = self._placed(batch)
        if batch.step < self._step_at_last_update:  # a later batch may have cached a row that was then updated there
            placed = self._looked_up_again(placed)
        if not len(placed.inverse):
            return self._stages.rows.new_zeros(batch.bags, self._stages.rows.shape[1])
        return self._stages.pool(placed)

    def update(self, batch: Prefetched, grad: Tensor, lr: float) -> None:
        """One SGD step on the batch's rows, given the gradient of what `forward` returned. It ends the batch."""
        placed = self._placed(batch)
        self._check_step(batch, grad, lr)
        # The next batch's prefetch may have cached a row that this one read from the table.
        placed = self._looked_up_again(placed)
        self.release(batch)
        self._step_at_last_update = self._step
        if len(placed.inverse):
            with torch.inference_mode():
                self._stages.descend(placed, grad.detach().to(self._stages.rows), float(lr))

    def release(self, batch: Prefetched) -> None:
        """End a batch without an update, as in inference."""
        placed = self._placed(batch)
        self._settle()
        del self._in_flight[batch]
        self._stages.unlock(placed.lines)

    def find_uncached(self, indices: Tensor, cap: int | None = None) -> Tensor:
        """True for each index whose row is not in the cache. This is a prefetch's search, but it changes nothing."""
        workers, flat = self._workers(cap), self._flat_indices(indices, copy=False)
        self._settle()
        return (self._stages.find(flat, NO_STEP, workers) < 0).view(indices.shape)

    def flush(self) -> None:
        """Write every cached row back to the table, and drop those that no batch in flight has locked."""
        self._settle()
        with torch.inference_mode():
            self._stages.flush()

    @property
    def counters(self) -> Counters:
        self._settle()
        return self._counters

    @torch.inference_mode()
    def _place(self, indices: Tensor, bounds: Tensor, step: int, workers: int) -> Placed:
        unique, inverse = self._stages.deduplicate(indices)
        lines = self._stages.find(unique, step, workers)
        misses, conflicts, evictions = self._stages.insert(unique, lines, step)
        new = (len(unique) - misses, misses, conflicts, evictions)
        self._counters = Counters(*map(sum, zip(self._counters, new, strict=True)))
        return Placed(unique, inverse, lines, bounds)

    def _settle(self) -> None:
        wait(list(self._in_flight.values()))

    def _looked_up_again(self, placed: Placed) -> Placed:
        self._settle()
        return replace(placed, lines=self._stages.look_up(placed.unique))

    def _placed(self, batch: Prefetched) -> Placed:
        if not isinstance(batch, Prefetched):
            raise KernelError(f"The batch must be what cache.prefetch(indices) returned, not a {type(batch).__name__}.")
        if batch not in self._in_flight:
            raise KernelError("This batch was ended by update or release, or is another cache's. Prefetch it again.")
        return self._in_flight[batch].result()

    def _workers(self, cap: int | None) -> int:
        return self._stages.full_width() if cap is None else parse_count(cap, "cap")

    def _flat_indices(self, indices: Tensor, *, copy: bool) -> Tensor:
        _check_integers(indices, "indices")
        if indices.numel() > MAX_INDICES:
            raise KernelError(f"A batch takes at most 2**30 indices, not {indices.numel():,}. Split it.")
        rows = len(self._stages.table)
        if indices.is_cpu:  # in NumPy, since torch would wake all its threads whatever the cap
            array = indices.numpy(force=True).astype(numpy.int64, order="C", copy=copy).reshape(-1)
            flat, in_range = torch.from_numpy(array), array.view(numpy.uint64).max(initial=0) < rows
        else:
            flat = indices.to(torch.int64, copy=copy).contiguous().view(-1)
            in_range = ((flat >= 0) & (flat < rows)).all()
        if not in_range:
            position = int(((flat < 0) | (flat >= rows)).nonzero()[0])
            raise KernelError(
                f"Index {int(flat[position])}, at position {position}, is outside the table's rows 0 to {rows - 1}. "
                "Nothing was changed."
            )
        return flat.to(self._stages.device)

    def _check_step(self, batch: Prefetched, grad: object, lr: object) -> None:
        shape = (batch.bags, self._stages.rows.shape[1])
        if not isinstance(grad, Tensor):
            raise KernelError(
                f"grad is {shorten(repr(grad))}, not a tensor. Take `pooled = cache.forward(batch).requires_grad_()`, "
                "run backward, and pass pooled.grad."
            )
        if grad.shape != shape or not grad.is_floating_point() or grad.layout != torch.strided or grad.is_meta:
            raise KernelError(f"grad must be dense floats of shape {shape}, not {grad.dtype} of {tuple(grad.shape)}.")
        rate = lr.item() if isinstance(lr, Tensor) and lr.numel() == 1 else lr
        if not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            raise KernelError(f"lr must be a finite number from 0, such as 0.1, not {shorten(repr(lr))}.")


def _check_table(table: object) -> None:
    if not isinstance(table, Tensor):
        raise KernelError(f"The table must be a tensor, not a {type(table).__name__}. For a module, pass its weight.")
    if table.dtype not in (torch.float32, torch.float64) or table.device.type not in ("cpu", "cuda"):
        raise KernelError(f"The table must be float32 or float64 on CPU or CUDA, not {table.dtype} on {table.device}.")
    if table.is_nested or table.layout != torch.strided or not table.is_contiguous():
        raise KernelError(
            "The table must be dense and contiguous, since rows are written back to it. Make it so first."
        )
    if table.dim() != 2 or not table.numel():
        raise KernelError(f"The table must be (rows, width) with at least one of each, not {tuple(table.shape)}.")


def _check_room(table: Tensor, sets: int, device: torch.device) -> None:
    if sets > MAX_SETS:
        raise KernelError(f"A cache has at most 2**25 sets, not {sets:,}. Each set holds {WAYS} rows.")
    needed = sets * WAYS * (table.shape[1] * table.element_size() + DIRECTORY_BYTES)
    if device.type == "cpu" and needed > (free := machine.free_memory()):
        raise KernelError(
            f"{sets:,} sets of {WAYS} rows need {format_bytes(needed)}, and {format_bytes(free)} is free. Use fewer."
        )


def _check_integers(values: object, name: str) -> None:
    if not isinstance(values, Tensor):
        raise KernelError(f"{name} must be a tensor, not a {type(values).__name__}. Pass torch.as_tensor({name}).")
    if values.is_nested or values.layout != torch.strided or values.is_meta:
        raise KernelError(f"{name} must be a dense tensor with data. Give bags of unequal length by offsets.")
    if values.dtype not in (torch.int32, torch.int64) and values.numel():  # torch.tensor([]) is float32
        raise KernelError(f"{name} must be int32 or int64, not {values.dtype}.")


def _bounds(indices: Tensor, offsets: Tensor | None) -> Tensor:
    """Where each bag starts, and where the last one ends."""
    if offsets is None and indices.dim() == 2:
        return torch.arange(len(indices) + 1, device=indices.device) * indices.shape[1]
    if offsets is not None:
        _check_integers(offsets, "offsets")
    if offsets is None or indices.dim() != 1 or offsets.dim() != 1:
        given = "no offsets" if offsets is None else f"offsets of shape {tuple(offsets.shape)}"
        raise KernelError(
            f"Give indices as (bags, length), or flat with flat offsets, not as {tuple(indices.shape)} with {given}."
        )
    bounds = torch.cat([offsets.long(), offsets.new_full((1,), len(indices), dtype=torch.int64)])
    if bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise KernelError(
            f"offsets must start at 0 and never fall or pass the {len(indices):,} indices, "
            f"not {shorten(str(offsets[:100].tolist()))}."
        )
    return bounds
