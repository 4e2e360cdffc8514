"""The call with some axes of its inputs at another size."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernelscope.calls.operands import Operand
from kernelscope.calls.subject import Subject
from kernelscope.engine.cuts import WHOLE, Cut
from kernelscope.engine.observation import Form, Observation
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.variant import Ref, Variant
from kernelscope.process.runner import Runner

FORWARD, BACKWARD = Options(backward=False), Options(forward=False)


class Axis(NamedTuple):
    path: str
    dim: int


@dataclass(frozen=True)
class Resized(Variant):
    """The axes are cut or repeated to `size`, so that labels and indices stay in range.

    From `fill_from` on, the `filled` ones hold `fill`. The `outs` are passed empty, for the call to resize.
    """

    axes: tuple[Axis, ...] = ()
    size: int = 0
    cut: Cut = WHOLE
    outs: frozenset[str] = frozenset()
    filled: tuple[Axis, ...] = ()
    fill: int = 0
    fill_from: int = 0

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.kind == "incoming":
            return torch.ones_like(values)
        if ref.path in self.outs:
            return values.new_empty(0)
        values = self.cut.of(ref, values)
        for path, dim in self.axes:
            if path == ref.path:
                repeats = -(-self.size // values.shape[dim])
                values = (torch.cat([values] * repeats, dim) if repeats > 1 else values).narrow(dim, 0, self.size)
                values = values.clone()
        for path, dim in self.filled:
            if path == ref.path:
                values.narrow(dim, self.fill_from, self.size - self.fill_from).fill_(self.fill)
        return values

    def at(self, axes: tuple[Axis, ...], size: int) -> "Resized":
        return replace(self, axes=axes, size=size)

    def of(self, operand: Operand) -> Tensor:
        return self.values(Ref("tensor", operand.path), operand.values)


def inputs(subject: Subject) -> list[Operand]:
    """The arguments. A function that has none, as `lambda: model(x)`, takes its inputs from around it."""
    return subject.arguments or subject.with_role("captured")


def results(subject: Subject, seen: Observation) -> dict[Ref, Form]:
    """The forms of what the caller gets back: outputs, arguments that were written, and gradients."""
    return {
        ref: form
        for ref, form in seen.forms.items()
        if ref.kind in ("output", "gradient") or (ref.kind == "tensor" and subject.operands[ref.path].is_argument)
    }


@dataclass
class Sizes:
    """Runs at sizes other than 0, where any failure only means that the size does not suit the call."""

    subject: Subject
    runner: Runner
    usual: Resized = field(default_factory=Resized)
    _seen: dict[tuple[Resized, bool], Observation] = field(default_factory=dict)

    def run(self, variant: Resized, backward: bool = False) -> Observation:
        if (variant, backward) not in self._seen:
            probe = partial(forms, self.subject, variant, BACKWARD if backward else FORWARD)
            outcome = self.runner.run(probe, runs=4, confirm=False)
            seen = outcome.value or Observation(error=outcome.message)
            self._seen[variant, backward] = replace(seen, forms=results(self.subject, seen))
        return self._seen[variant, backward]

    def at(self, axes: tuple[Axis, ...], size: int, backward: bool = False) -> Observation:
        return self.run(self.usual.at(axes, size), backward)

    @property
    def given(self) -> Observation:
        return self.run(self.usual)

    def shape(self, path: str) -> tuple[int, ...]:
        return tuple(self.usual.of(self.subject.operands[path]).shape)
