"""Giving some axes of a call's inputs another size."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kernelscope.call.operands import Operand
from kernelscope.engine.variant import Ref, Variant


class Axis(NamedTuple):
    """One dimension of the operand at a path."""

    path: str
    dim: int


Axes = tuple[Axis, ...]


def resized(values: Tensor, dim: int, size: int, *, fill: float | None = None, at_start: bool = False) -> Tensor:
    """Its first `size` items. If it has fewer, it is padded with `fill`, or repeated so that indices stay valid."""
    if (missing := size - values.shape[dim]) <= 0:
        return values.narrow(dim, 0, size).clone()
    more = torch.cat([values] * -(-missing // values.shape[dim]), dim).narrow(dim, 0, missing)
    more = more if fill is None else torch.full_like(more, fill)
    return torch.cat([more, values] if at_start else [values, more], dim)


@dataclass(frozen=True)
class Cut:
    """These axes get this size."""

    axes: Axes = ()
    size: int = 0

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(axis.path for axis in self.axes))

    @property
    def is_batch_one(self) -> bool:
        return self.size == 1 and self.axes[0].dim == 0

    def of(self, ref: Ref, values: Tensor) -> Tensor:
        for path, dim in self.axes if ref.kind == "tensor" else ():
            values = resized(values, dim, self.size) if path == ref.path else values
        return values


WHOLE = Cut()


@dataclass(frozen=True)
class Resized(Variant):
    """`smaller` saves time, and comes before the `cut`."""

    cut: Cut = WHOLE
    smaller: Cut = WHOLE

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        return self.cut.of(ref, self.smaller.of(ref, values))

    def at(self, axes: Axes, size: int) -> Self:
        return replace(self, cut=Cut(axes, size))

    def of(self, operand: Operand) -> Tensor:
        return self.values(Ref("tensor", operand.path), operand.values)
