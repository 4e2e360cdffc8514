"""Telling a fault of a 16-bit float, such as an overflow, from its ordinary rounding. For a probe's own process.

A value that is far from float32's is followed back to the op whose inputs were still near. That op is then made again
in float32, on the same inputs and on mended ones, which shows what about them it could not bear.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dtype_name
from kernelscope.engine.cause import Badness, last_spoiled, way_back, worst
from kernelscope.engine.compare import share_off
from kernelscope.engine.recording import Recording, Value, ancestors, one_pass
from kernelscope.engine.scripts.program import MAX_STEPS, Program, around, program_of, repeated
from kernelscope.engine.trail import Event, Place
from kernelscope.engine.variant import Ref, Variant

Why = Literal["overflow", "underflow", "NaN", "stalled accumulation", "whole numbers rounded", "inaccurate op"]

# From this share an error is followed back. It is a few units in the last place of bfloat16. A gradient must be
# further off, since each ReLU that flips moves it.
OFF = 0.02
GRADIENT_OFF = 0.25

# Anything below this is a mask. Each dtype has its own lowest value for that.
MASK = -1e4

# An accumulation has stalled once this share of what is added is lost. In a loop, it must have had so many turns.
LOST = 0.3
MIN_TURNS = 8
SCRIPT_TURNS = 1000

FLOAT32 = torch.finfo(torch.float32)  # what it loses itself is no fault of a 16-bit float

ADDING = ("add", "sub", "lerp", "adam", "sgd")
SUMMING = ("sum", "mean", "index_add", "scatter", "put", "bincount", "embedding_bag", "pool", "index_reduce")

# Whole numbers that were rounded together are looked for this many ops before the error shows.
NEARBY = 8


@dataclass(frozen=True)
class NumericFault:
    """`keys` are the ops that a script needs, and `turns` how often a stalled one is made."""

    why: Why
    place: Place
    detail: str
    keys: tuple[object, ...]
    turns: int = 1


def _floats(own: Tensor, other: Tensor) -> bool:
    return own.shape == other.shape and own.is_floating_point() and other.is_floating_point() and bool(own.numel())


def _not_finite(own: Tensor, other: Tensor) -> float:
    """NaN is worse than infinity, which may be a mask."""
    if not _floats(own, other) or not (lost := ~own.isfinite() & other.isfinite()).any():
        return 0
    return 3 if (own.isnan() & lost).any() else 2 if (other[lost] > MASK).any() else 1


def _share(own: Tensor, other: Tensor) -> float:
    """Among the elements that are finite and no mask."""
    if not _floats(own, other):
        return float(own.shape != other.shape or not torch.equal(own, other))
    own, other = own.float(), other.float()
    is_left_out = ~(own.isfinite() & other.isfinite()) | ((own < MASK) & (other < MASK))
    other = other.masked_fill(is_left_out, 0)
    return share_off(own.masked_fill(is_left_out, 0), other) if other.any() else 0


def _off(own: Tensor, other: Tensor) -> float:
    return share if (share := _share(own, other)) > OFF else 0


def _spoiled(own: Tensor, other: Tensor) -> float:
    return _off(own, other) or _not_finite(own, other)


def _largest(values: Sequence[Value]) -> float:
    floats = (value.tensor for value in values if value.tensor.is_floating_point() and value.tensor.numel())
    return max((float(tensor.abs().nan_to_num(0, 0).max()) for tensor in floats), default=0)


class _Runs(NamedTuple):
    ours: Recording
    theirs: Recording
    dtype: torch.dtype

    @property
    def limits(self) -> torch.finfo:
        return torch.finfo(self.dtype)

    def is_flushed(self, own: Tensor, other: Tensor) -> Tensor:
        return ((other.abs() < self.limits.tiny) | (own == 0)) & ((own.float() - other).abs() > OFF * other.abs())

    def flushed(self, own: Tensor, other: Tensor) -> float:
        """The share that an element loses on average. A divisor of 0 thus outweighs many numbers that lose a digit."""
        if not _floats(own, other):
            return 0
        lost = ((own.float() - other) / other).abs().clamp(max=1)
        return float(lost[self.is_flushed(own, other)].sum()) / own.numel()

    def is_mended_by(self, event: Event[Value], inputs: Literal["as they are", "finite", "not flushed"]) -> bool:
        """Whether the op gives float32's result in float32, once its inputs are so."""
        other, tensors = self.theirs.events[event.key], []
        for own, right in ((a.tensor, b.tensor) for a, b in zip(event.inputs, other.inputs, strict=False)):
            if _floats(own, right):
                if any(value.tensor.dtype == self.dtype for value in event.outputs):  # autocast rounds them first
                    own = own.to(self.dtype)
                own = own.to(right.dtype)
                if inputs != "as they are":
                    own = own.where(own.isfinite() if inputs == "finite" else ~self.is_flushed(own, right), right)
            tensors.append(own.clone())
        try:
            again = self.theirs.again(other, tensors)
        except Exception:  # an op that keeps a state of its own, or that is no plain function of its tensors
            return False
        return not any(_spoiled(own, right.tensor) for own, right in zip(again, other.outputs, strict=False))

    def numeric_fault(self, why: Why, event: Event[Value], detail: str, *others: Event[Value]) -> NumericFault:
        return NumericFault(why, event.place, detail, tuple(each.key for each in (event, *others)))

    def origin(self, start: Event[Value], badness: Badness) -> list[Event[Value]]:
        """As far back as both runs have the same ops."""
        return [event for event in way_back(start, self.theirs, badness) if event.key in self.theirs.events]

    def underflow(self, user: Event[Value]) -> NumericFault | None:
        """None if the zeros are no tiny numbers in float32, but the difference of two that were rounded together."""
        way = self.origin(user, self.flushed)
        other = self.theirs.events[way[-1].key]
        pairs = zip([*way[-1].outputs, *way[-1].inputs], [*other.outputs, *other.inputs], strict=False)
        lost = (b.tensor[self.is_flushed(a.tensor, b.tensor)] for a, b in pairs if _floats(a.tensor, b.tensor))
        if not any((values.abs() < self.limits.tiny).any() for values in lost):
            return None
        limit = f"{dtype_name(self.dtype)} loses digits below {self.limits.tiny:.1e}"
        return self.numeric_fault("underflow", way[-1], f"values become 0 or nearly so, since {limit}", *way[:-1])

    def overflow(self, event: Event[Value], size: float) -> NumericFault:
        limit = f"{dtype_name(self.dtype)} ends at {self.limits.max:,.5g}"
        reached = f"a value reaches {size:.3g}" if size > self.limits.max else "a value inside the op becomes infinite"
        return self.numeric_fault("overflow", event, f"{reached}, and {limit}")

    def not_finite(self, start: Event[Value]) -> NumericFault:
        event = self.origin(start, _not_finite)[-1]
        other = self.theirs.events[event.key]
        if (size := max(_largest(other.outputs), _largest(other.inputs))) > self.limits.max:
            return self.overflow(event, size)
        is_by_zeros = not self.is_mended_by(event, "as they are") and self.is_mended_by(event, "not flushed")
        if is_by_zeros and (underflow := self.underflow(event)):
            return underflow
        call = self.ours.calls.get(event)
        numbers = [each for each in pytree.tree_leaves((call.args, call.kwargs)) if type(each) is float] if call else []
        for number in numbers:
            if number and not torch.tensor(number, dtype=self.dtype):
                return self.numeric_fault(
                    "underflow", event, f"the number {number:g} that the op is given is 0 in {dtype_name(self.dtype)}"
                )
        has_nan = any(value.tensor.isnan().any() for value in event.outputs)
        if not has_nan and self.is_mended_by(event, "as they are"):
            return self.overflow(event, 0)
        return self.numeric_fault(
            "NaN", event, "an op gives NaN or infinity where float32 gives a number", *ancestors(event, 4)
        )

    def stalled(self, event: Event[Value]) -> NumericFault | None:
        site, other = event.place.site, self.theirs.events[event.key]
        turns = sum(each.place == event.place for each in self.ours.events.values())
        is_update = any(value.name and value.maker is event for value in event.outputs)
        if not (any(name in site.op for name in ADDING) and event.inputs and (turns >= MIN_TURNS or is_update)):
            return None
        if not (event.outputs and other.outputs) or event.outputs[0].tensor.dtype != self.dtype:
            return None
        after, right_after = event.outputs[0].tensor, other.outputs[0].tensor
        for before, right_before in zip(event.inputs[:2], other.inputs, strict=False):
            if _floats(after, before.tensor) and _floats(right_after, right_before.tensor):
                added = (right_after - right_before.tensor).abs()
                # An epsilon that is added to many tensors is lost too, but would never have amounted to anything.
                matters = is_update or turns * added.sum() > OFF * right_after.abs().sum()
                if matters and (lost := float(added[after == before.tensor].sum() / added.sum())) >= LOST:
                    detail = f"{lost:.0%} of what is added is lost, being too small beside the total"
                    return NumericFault(
                        "stalled accumulation", event.place, detail, (event.key,), max(turns, SCRIPT_TURNS)
                    )
        return None

    def rounded_together(self, shown: Event[Value]) -> NumericFault | None:
        """Positions, indices and counts are exact in float32, so the code after them may rely on every digit."""
        exact_up_to, nearby = 2 / self.limits.eps, ancestors(shown, NEARBY)
        for event in reversed(nearby):
            other = self.theirs.events.get(event.key)
            if not other or all(value.tensor.dtype != self.dtype for value in event.outputs):
                continue
            for value in (*other.inputs, *other.outputs):
                numbers = value.tensor.flatten().float() if not value.tensor.is_complex() else torch.zeros(0)
                is_whole = numbers.numel() and bool((numbers == numbers.round()).all()) and numbers.min() > MASK
                if is_whole and len(numbers.to(self.dtype).unique()) < len(numbers.unique()):
                    limit = f"{dtype_name(self.dtype)} is exact only up to {exact_up_to:,.0f}"
                    detail = f"whole numbers up to {numbers.abs().max():,.0f} are rounded together, since {limit}"
                    return self.numeric_fault("whole numbers rounded", event, detail, *nearby[: nearby.index(event)])
        return None

    def off(self, start: Event[Value]) -> NumericFault | Place:
        """Only the place where the error arises, if rounding is all that happens there."""
        way = self.origin(start, _off)
        event, other = way[-1], self.theirs.events[way[-1].key]
        if stalled := next(filter(None, map(self.stalled, way)), None):
            return stalled
        if worst(event.outputs, other.outputs, _off) is None:
            return event.place
        if worst(event.inputs, other.inputs, _not_finite) is not None and self.is_mended_by(event, "finite"):
            return self.not_finite(event)
        if FLOAT32.tiny < _largest(other.outputs) < self.limits.tiny:
            return self.underflow(event) or event.place
        if self.is_mended_by(event, "as they are"):
            if any(name in event.place.site.op for name in SUMMING):
                return self.numeric_fault("stalled accumulation", event, f"it adds up in {dtype_name(self.dtype)}")
            if _share(event.outputs[0].tensor, other.outputs[0].tensor) > GRADIENT_OFF:
                return self.numeric_fault("inaccurate op", event, "in float32 it is right, on the same rounded inputs")
        elif self.is_mended_by(event, "not flushed"):
            return self.underflow(event) or event.place
        return self.rounded_together(event) or event.place

    def forward(self, ref: Ref) -> NumericFault | Place | None:
        start = self.ours.last_to_touch(ref)
        if not start and ref.kind != "tensor":
            start = last_spoiled(self.ours, self.theirs, _spoiled)
        if not start or not (other := self.theirs.events.get(start.key)):
            return None
        return self.off(start) if worst(start.outputs, other.outputs, _not_finite) is None else self.not_finite(start)

    def backward(self, *, is_finite: bool) -> NumericFault | None:
        for key, event in self.ours.events.items():
            if not (event.place.backward and (other := self.theirs.events.get(key))):
                continue
            forward = self.ours.events.get(event.forward)
            keys = (forward.key,) if forward else ()
            if not is_finite and worst(event.outputs, other.outputs, _not_finite) is not None:
                right_forward = self.theirs.events.get(event.forward)
                if forward and right_forward and worst(forward.outputs, right_forward.outputs, _not_finite) is not None:
                    return self.not_finite(forward)
                if (size := _largest(other.outputs)) > self.limits.max:
                    return NumericFault("overflow", event.place, self.overflow(event, size).detail, keys)
                return NumericFault(
                    "NaN", event.place, "an op gives NaN or infinity where float32 gives a number", keys
                )
            for own, right in zip(event.outputs, other.outputs, strict=False) if is_finite else ():
                is_lost = (
                    FLOAT32.tiny < _largest([right]) < self.limits.tiny
                    and _share(own.tensor, right.tensor) > GRADIENT_OFF
                )
                if is_lost and _largest([own]) < self.limits.tiny and self._passes_it_on(own):
                    limit = f"{dtype_name(self.dtype)} loses digits below {self.limits.tiny:.1e}"
                    return NumericFault(
                        "underflow", event.place, f"a gradient is {_largest([right]):.1e}, and {limit}", keys
                    )
        return None

    def _passes_it_on(self, gradient: Value) -> bool:
        """A gradient that should be 0, as that of a bias before a softmax, is tiny too. It ends in its leaf."""
        is_zero = not gradient.tensor.any()
        return is_zero or any(gradient in event.inputs for event in self.ours.events.values())


def diagnose(
    subject: Subject, variant: Variant, dtype: torch.dtype, errors: Sequence[tuple[Ref, float]]
) -> dict[Ref, NumericFault | Place]:
    """For each of these values the fault that explains it, or else where it goes off."""
    options = one_pass(subject, gradients=any(ref.is_gradient for ref, _ in errors))
    ours, theirs = (Recording(subject).run(each, options) for each in (variant, variant.reference()))
    runs = _Runs(ours, theirs, dtype)
    found = {
        ref: runs.backward(is_finite=math.isfinite(e)) if ref.is_gradient else runs.forward(ref) for ref, e in errors
    }
    return {ref: each for ref, each in found.items() if each}


def program(subject: Subject, variant: Variant, fault: NumericFault) -> Program:
    """From the float32 run, for the script to cast."""
    recording = Recording(subject).run(variant.reference(), one_pass(subject, gradients=fault.place.backward))
    events = [recording.events[key] for key in fault.keys if key in recording.events][:MAX_STEPS]
    if not events:
        return Program(why_not="the fault could not be traced to a torch op")
    found = program_of(recording, [events[:1], events, *([*events, *more] for more in around(events[0])[1:])])
    return repeated(found, fault.turns) if fault.turns > 1 else found
