"""From a wrong value in a whole model to the op that makes it.

Two runs are recorded, and the value is followed back to the op that got the same inputs in both and gave different
results. To see what lies behind that op, it is given the right results, and the run is made again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, same
from kernelscope.engine.compare import share_off
from kernelscope.engine.judge import FLOAT64_TOLERANCE, tolerance_of
from kernelscope.engine.observe import FILLS
from kernelscope.engine.recording import Recording, Value, one_pass
from kernelscope.engine.trail import WATCHED_RUNS, Event, Place
from kernelscope.engine.variant import Pair, Ref, Variant
from kernelscope.engine.verdict import Verdict
from kernelscope.worker import child
from kernelscope.worker.runner import Runner

# An op has gone wrong once its results differ by this many times what jittering the call's inputs does to them.
BEYOND_JITTER = 5

# A race need not show in every run.
TRIES_FOR_A_RACE = 6

MAX_CAUSES = 64

Shape = tuple[int, ...]

# How far the first value is from the second, or 0 if that does not matter.
Badness = Callable[[Tensor, Tensor], float]


@dataclass(frozen=True)
class Cause:
    """For a wrong value it has the `pair` of runs that shows it, the op's `key` there, and its shapes in both."""

    place: Place
    pair: Pair | None = None
    key: object = None
    inputs: tuple[tuple[Shape, Shape], ...] = ()
    outputs: tuple[tuple[Shape, Shape], ...] = ()
    takes_indices: bool = False
    allocated_by: Place | None = None  # of the memory that a kernel outside torch has written


def worst(ours: Sequence[Value], theirs: Sequence[Value], badness: Badness) -> int | None:
    """The position of the value that is furthest off, if any is."""
    scores = [badness(own.tensor, other.tensor) for own, other in zip(ours, theirs, strict=False)]
    return scores.index(max(scores)) if any(scores) else None


def last_spoiled(ours: Recording, theirs: Recording, badness: Badness) -> Event[Value] | None:
    for key, event in reversed(ours.events.items()):
        other = theirs.events.get(key)
        if other and not event.place.backward and worst(event.outputs, other.outputs, badness) is not None:
            return event
    return None


def way_back(start: Event[Value], theirs: Recording, badness: Badness) -> list[Event[Value]]:
    """The ops that passed a wrong value on to this one. The last of them was given right values, or has no twin."""
    way = [start]
    while other := theirs.events.get(way[-1].key):
        position = worst(way[-1].inputs, other.inputs, badness)
        if position is None or not (maker := way[-1].inputs[position].maker) or maker in way[-2:]:
            break
        way.append(maker)
    return way


@dataclass
class _Walk:
    """For a probe's own process."""

    subject: Subject
    pair: Pair
    refs: Sequence[Ref]
    in_float64: bool
    mended: dict[object, list[Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        gradients = any(ref.kind == "gradient" for ref in self.refs)
        self.options = replace(one_pass(self.subject, gradients=gradients), in_float64=self.in_float64)
        self.is_exact = bool(self.pair.ours.repeats)
        self.theirs = Recording(self.subject).run(self.pair.theirs, self.options)
        self.noise = {} if self.is_exact else self._what_jitter_does()

    def _what_jitter_does(self) -> dict[int, float]:
        """To each tensor of their run, by its id."""
        eps = 0 if self.in_float64 else self.subject.behavior.eps
        jittered = Recording(self.subject).run(self.pair.theirs, replace(self.options, jitter=0, jitter_eps=eps))
        noise = {}
        for key, event in self.theirs.events.items():
            moved = jittered.events.get(key, event)
            for value, other in zip([*event.inputs, *event.outputs], [*moved.inputs, *moved.outputs], strict=False):
                if id(value.tensor) not in noise and is_inexact(value.tensor):
                    noise[id(value.tensor)] = (
                        share if math.isfinite(share := share_off(other.tensor, value.tensor)) else 0
                    )
        return noise

    def badness(self, own: Tensor, other: Tensor) -> float:
        if self.is_exact:
            return float(not same(own, other))
        eps = torch.finfo(other.dtype).eps if is_inexact(other) else 0
        rounding = max(FLOAT64_TOLERANCE / 10, tolerance_of(eps).rounding * eps) if eps else 0
        share = share_off(*self.pair.aligned(own, other))
        return share if share > max(rounding, BEYOND_JITTER * self.noise.get(id(other), 0)) else 0

    def _differ(self, event: Event[Value], which: str) -> bool:
        other = self.theirs.events.get(event.key)
        return other is None or worst(getattr(event, which), getattr(other, which), self.badness) is not None

    def _forward(self, ours: Recording) -> Iterator[list[Event[Value]]]:
        """The way back from each value."""
        for ref in self.refs:
            start = ours.last_to_touch(ref)
            if not start and ref.kind in ("output", "stored"):
                start = last_spoiled(ours, self.theirs, self.badness)
            if start and self._differ(start, "outputs"):
                yield from self._from(start)

    def _from(self, start: Event[Value]) -> Iterator[list[Event[Value]]]:
        way = way_back(start, self.theirs, self.badness)
        is_made_there = way[-1].key not in self.theirs.events or not self._differ(way[-1], "inputs")
        if is_made_there and way[-1].of_output is None:
            yield way

    def _backward(self, ours: Recording) -> Iterator[list[Event[Value]]]:
        """The first step of the backward pass that goes wrong although its op was right."""
        for event in ours.events.values() if any(ref.is_gradient for ref in self.refs) else ():
            is_paired = event.place.backward and event.key in self.theirs.events
            if is_paired and self._differ(event, "outputs") and not self._differ(event, "inputs"):
                op = ours.events.get(event.forward)
                if not op or not (self._differ(op, "inputs") or self._differ(op, "outputs")):
                    yield [event]
                    return

    def ways(self, attempt: int = 0) -> list[list[Event[Value]]]:
        options = replace(self.options, fill=FILLS[(attempt + 1) % 2]) if self.is_exact else self.options
        self.ours = ours = Recording(self.subject, mended=self.mended).run(self.pair.ours, options)
        child.heartbeat(0)
        ways = [*self._forward(ours), *self._backward(ours)]
        # A gradient may be wrong through what the forward pass has saved, and a run may raise on what it was given.
        needs_one = not ways and (not self.refs or (self.refs[0].is_gradient and not self.mended))
        start = last_spoiled(ours, self.theirs, self.badness) if needs_one else None
        return list(self._from(start)) if start else ways

    def mend(self, way: list[Event[Value]]) -> bool:
        """At the first op on the way whose results fit in the place of ours. False if there is none."""
        for event in reversed(way):
            other = self.theirs.events.get(event.key)
            if other and event.key not in self.mended and len(event.outputs) == len(other.outputs):
                right = [
                    self.pair.aligned(a.tensor, b.tensor)[1] for a, b in zip(event.outputs, other.outputs, strict=True)
                ]
                if all(own.tensor.shape == each.shape for own, each in zip(event.outputs, right, strict=True)):
                    self.mended[event.key] = right
                    return True
        return False

    def cause(self, event: Event[Value]) -> Cause:
        other = self.theirs.events.get(event.key, event)

        def shapes(ours: list[Value], theirs: list[Value]) -> tuple[tuple[Shape, Shape], ...]:
            return tuple((tuple(a.tensor.shape), tuple(b.tensor.shape)) for a, b in zip(ours, theirs, strict=False))

        inputs, outputs = shapes(event.inputs, other.inputs), shapes(event.outputs, other.outputs)
        takes_indices = any(value.tensor.dtype == torch.int64 for value in event.inputs)
        return Cause(
            event.place, self.pair, event.key, inputs, outputs, takes_indices, self.ours.allocations.get(event)
        )


def _causes(subject: Subject, variant: Variant, refs: Sequence[Ref], in_float64: bool, every: bool) -> list[Cause]:
    found: dict[object, Cause] = {}
    for pair in variant.pairs():
        walk = _Walk(subject, pair, refs, in_float64)
        ways = next(filter(None, map(walk.ways, range(TRIES_FOR_A_RACE if walk.is_exact else 1))), [])
        while ways:
            for way in ways:
                found.setdefault(way[-1].place.site, walk.cause(way[-1]))
            goes_on = every and len(found) < MAX_CAUSES and any([walk.mend(way) for way in ways])  # noqa: C419
            ways = walk.ways() if goes_on else []
        if found:
            break
    return list(found.values())


def causes_of(
    subject: Subject, runner: Runner, variant: Variant, verdict: Verdict, *, every: bool = False
) -> list[Cause]:
    """One for each value that differs, those of the forward pass first. With `every`, also those that they hide."""
    refs = [difference.ref for difference in verdict.differences]
    probe = partial(_causes, subject, variant, refs, verdict.shows_in_float64, every)
    return runner.run(probe, runs=8 * WATCHED_RUNS, confirm=False).value or []
