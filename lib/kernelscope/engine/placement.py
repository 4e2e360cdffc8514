"""Putting values into memory with chosen strides, between guard bands that show a stray write."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelscope.measure.strides import Strides, contiguous_strides

# A multiple of any alignment that an allocator gives.
GUARD_BYTES = 4096

# Fits every dtype. Not NaN or zero, which many a stray write would leave as they are.
GUARD_VALUE = 91

# Around what the call allocates. A loop that runs too far copies the guard of its input there.
OTHER_GUARD_VALUE = 57


class Geometry(NamedTuple):
    strides: Strides
    offset: int = 0

    def expanded_dims(self, shape: Sequence[int]) -> list[int]:
        return [dim for dim, (size, stride) in enumerate(zip(shape, self.strides, strict=True)) if size > 1 > stride]

    def for_another_shape(self, shape: Sequence[int], other: Sequence[int]) -> "Geometry":
        """The same order of dimensions, with gaps where this one has them."""
        strides, reach, new_reach = [0] * len(shape), 1, 1
        for dim in sorted(range(len(shape)), key=lambda dim: (self.strides[dim], shape[dim])):
            if stride := self.strides[dim]:
                if stride < reach:
                    strides[dim] = stride
                    continue
                strides[dim] = new_reach * (stride // reach) + stride % reach
                reach, new_reach = stride * shape[dim], strides[dim] * other[dim]
        return Geometry(tuple(strides), self.offset)

    @property
    def own_elements(self) -> tuple[slice, ...]:
        """An index that takes each element of the memory once."""
        return tuple(slice(None if stride else 1) for stride in self.strides)


def contiguous(shape: Sequence[int]) -> Geometry:
    return Geometry(contiguous_strides(shape))


class Guarded:
    """Values in a layout, with a known value in every gap and on both sides."""

    def __init__(
        self, values: Tensor, geometry: Geometry, device: torch.device | None = None, fill: int = GUARD_VALUE
    ) -> None:
        self.shape, self.geometry, self.fill = values.shape, geometry, fill
        reach = sum((size - 1) * stride for size, stride in zip(values.shape, geometry.strides, strict=True)) + 1
        band = GUARD_BYTES // values.element_size()
        # Room for a kernel that takes an expanded tensor for a dense one.
        self.memory = values.new_empty(
            geometry.offset + max(reach, values.numel()) + 2 * band, device=device or values.device
        )
        self.start = start = band + geometry.offset
        has_gaps = reach != values.numel() or bool(geometry.expanded_dims(values.shape))
        self.guards = [self.memory] if has_gaps else [self.memory[:start], self.memory[start + reach :]]
        for guard in self.guards:
            guard.fill_(fill)
        # The storage starts after the first guard band, so that the storage offset is the layout's own.
        storage = self.memory.untyped_storage()[GUARD_BYTES:]
        self.tensor = self.memory.new_empty(0).set_(storage, geometry.offset, self.shape, geometry.strides)
        self.tensor[geometry.own_elements].copy_(values[geometry.own_elements])

    def stray_writes(self, *, keep_values: bool = False) -> int:
        """How many elements outside the tensor have changed. Unless told to keep them, it may overwrite its values."""
        expected, guards = self.memory.new_empty(()).fill_(self.fill), self.guards
        if len(guards) == 1:
            guards = [self.memory.clone() if keep_values else self.memory]
            guards[0].as_strided(self.shape, self.geometry.strides, self.start)[self.geometry.own_elements] = expected
        changed = (guard for guard in guards if not torch.equal(guard, expected.expand_as(guard)))
        return sum(int((guard != expected).count_nonzero()) for guard in changed)
