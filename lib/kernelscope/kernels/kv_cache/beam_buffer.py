"""One tensor of shape (beams, ..., tokens, features) that grows and is reordered where it lies."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from kernelscope.kernels.kv_cache.beam_lineage import reordered, truncated, unrelated

# A full buffer grows by this share, so that each token is copied about twice more in all, however many follow.
GROWTH = 0.5
MIN_SPARE_TOKENS = 16

# Below this many bytes a row, a call for each row costs more than moving all of them twice in two calls.
SMALL_MOVE_BYTES = 16 * 2**10


def capacity_for(tokens: int) -> int:
    return tokens + max(int(tokens * GROWTH), MIN_SPARE_TOKENS)


class BeamBuffer:
    """It never changes memory that a view which it handed out can see. While one is alive, it takes new memory."""

    def __init__(self, reserved: int = 0, start: Tensor | None = None) -> None:
        self.reserved, self.tokens = reserved, 0
        self.memory: Tensor | None = None
        self._lineage = unrelated(0)
        self._seen = 0  # how far the views handed out may reach
        if start is not None:
            self.append(start)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle gets the tokens, and not the unwritten spare room."""
        return BeamBuffer, (self.reserved, None if self.memory is None else self.view().detach().clone())

    def view(self) -> Tensor:
        assert self.memory is not None
        return self.memory.narrow(-2, 0, self.tokens)

    def append(self, step: Tensor) -> None:
        """The caller has checked that `step` matches the past, if there is one."""
        memory, total = self.memory, self.tokens + step.shape[-2]
        if not self.tokens:
            self._lineage = unrelated(len(step))
        if self._records_gradients(step):
            self._notice_writes()
            self._own(torch.cat([self.view(), step], -2) if self.tokens else step.clone())
        else:
            if memory is None or not self.tokens:
                self._allocate(step, len(step), total, step.dtype)
            elif (
                total > memory.shape[-2]
                or memory.requires_grad
                or (self._seen > self.tokens and self._is_viewed())
                or (step.dtype is not memory.dtype and torch.promote_types(step.dtype, memory.dtype) != memory.dtype)
            ):
                self._notice_writes()
                past = self.view()
                self._allocate(past, len(past), total, torch.promote_types(step.dtype, past.dtype))
                self._writer.narrow(-2, 0, self.tokens).copy_(past.detach())
            self._writer.narrow(-2, self.tokens, total - self.tokens).copy_(step)
        self.tokens = self._seen = total

    def truncate(self, tokens: int) -> None:
        self.tokens, self._lineage = tokens, truncated(self._lineage, tokens)

    def reorder(self, index: tuple[int, ...]) -> int:
        """Returns the bytes written. The caller has checked the bounds."""
        assert self.memory is not None
        self._notice_writes()
        lineage, moves = reordered(self._lineage, self.tokens, index)
        if len(index) != self.memory.shape[0] or (moves and (self._is_viewed() or self.memory.requires_grad)):
            written = self._gather(index)
        else:
            written = self._move(dict(moves)) if moves else 0
        self._lineage = lineage
        return written

    def _records_gradients(self, step: Tensor) -> bool:
        tracked = step.requires_grad or (self.tokens > 0 and self.memory is not None and self.memory.requires_grad)
        return tracked and torch.is_grad_enabled()

    def _allocate(self, like: Tensor, beams: int, tokens: int, dtype: torch.dtype) -> None:
        capacity = self.reserved if self.reserved >= max(tokens, 1) else capacity_for(tokens)
        with torch.inference_mode(False):  # an inference tensor counts no writes, and takes none outside that mode
            self._own(torch.empty(beams, *like.shape[1:-2], capacity, like.shape[-1], dtype=dtype, device=like.device))

    def _own(self, memory: Tensor) -> None:
        # `.data` has a version counter of its own. The views' counter then shows the caller's writes alone, and a
        # backward pass that saved a view is not upset by an append beyond its end.
        self.memory, self._writer, self._version = memory, memory.data, memory._version
        self._seen = self.tokens
        self._own_references = self._references()

    def _references(self) -> int:
        return torch._C._storage_Use_Count(self._writer.untyped_storage()._cdata)

    def _is_viewed(self) -> bool:
        return self._references() > self._own_references

    def _notice_writes(self) -> None:
        """After the caller wrote through a view, rows with one origin may differ."""
        if self.memory is not None and self.memory._version != self._version:
            self._lineage, self._version = truncated(self._lineage, 0), self.memory._version

    def _gather(self, index: tuple[int, ...]) -> int:
        past = self.view()
        rows = torch.tensor(index, dtype=torch.int64, device=past.device)
        if self._records_gradients(past):
            self._own(past.index_select(0, rows))
        else:
            self._allocate(past, len(index), self.tokens, past.dtype)
            torch.index_select(past.detach(), 0, rows, out=self._writer.narrow(-2, 0, self.tokens))
        return self.view().nbytes

    def _move(self, moves: dict[int, tuple[int, int]]) -> int:
        """`moves` gives each row that changes its source and its first token that differs."""
        first = min(start for _, start in moves.values())
        tails = self._writer.narrow(-2, first, self.tokens - first)
        row_bytes = tails.nbytes // tails.shape[0]
        if row_bytes < SMALL_MOVE_BYTES:
            rows, sources = torch.tensor([list(moves), [source for source, _ in moves.values()]], device=tails.device)
            tails = tails if tails.is_floating_point() else tails.view(torch.uint8)  # torch cannot index_put uint16
            tails[rows] = tails.index_select(0, sources)
            return len(moves) * row_bytes

        # A row is overwritten once no move still reads it. What remains then are cycles, each opened by one copy.
        written, readers = 0, Counter(source for source, _ in moves.values())
        free, tail_of = [row for row in moves if not readers[row]], list(tails.unbind())
        while moves:
            if not free:
                free.append(row := next(iter(moves)))
                tail_of[row], readers[row] = tail_of[row].clone(), -1
            source, start = moves.pop(row := free.pop())
            into, tail = tails[row], tail_of[source]
            if start > first:
                into, tail = into[..., start - first :, :], tail[..., start - first :, :]
            written += into.copy_(tail).nbytes
            readers[source] -= 1
            if not readers[source] and source in moves:
                free.append(source)
        return written
