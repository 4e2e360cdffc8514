"""The call with one dimension of its inputs empty, or at a size that shows what the empty answer must be."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kernelscope.engine.dimensions.finder import Dimension, Dimensions
from kernelscope.engine.dimensions.resizing import Axes, Resized
from kernelscope.engine.observe import BACKWARD, FORWARD, Options
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Difference, Verdict

# It raises or gives NaN on no items, though not on one.
WORKS_ON_ONE = "works on one"

NO_DIMENSION = Dimension((), 0)

Expected = tuple[int | None, ...] | str | int | None


@dataclass(frozen=True)
class Emptied(Resized):
    """No other run has its answer, so it is its own reference, and the check has rules for its shapes and values.

    From `fill_from` on, the `filled` axes hold `fill`. The `outs` are passed empty, for the call to resize.
    """

    dimension: Dimension = NO_DIMENSION
    backward: bool = False
    outs: frozenset[str] = frozenset()
    filled: Axes = ()
    fill: int = 0
    fill_from: int = 0

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.kind == "incoming":
            return torch.ones_like(values)
        if ref.path in self.outs:
            return values.new_empty(0)
        values = super().values(ref, values)
        for path, dim in self.filled:
            if path == ref.path:
                values.narrow(dim, self.fill_from, self.cut.size - self.fill_from).fill_(self.fill)
        return values

    def reference(self) -> Self:
        return self

    @property
    def options(self) -> Options:
        return BACKWARD if self.backward else FORWARD


Sizes = Dimensions[Emptied]


def wrong(ref: Ref, how: str, why: str, expected: Expected = None) -> Verdict:
    """`why` is shape, dtype, missing, unwritten, nan or value. A script holds the result to what is `expected`."""
    return Verdict("wrong", how, (Difference(ref, torch.inf, how=how),), why=why, evidence=expected)
