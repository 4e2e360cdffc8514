"""From a fault in a whole model to the op that makes it. For a probe's own process.

A wrong value is traced by running the variant and its reference side by side: the cause is the first op that makes
different results from the same inputs. A failure is at the op that was under way.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.engine.judge import FLOAT64_TOLERANCE, leeway
from kernelscope.engine.observation import workable
from kernelscope.engine.observe import FILLS, Options
from kernelscope.engine.placement import Guarded
from kernelscope.engine.trail import WATCHED_RUNS, Event, Place, Trail
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import ENDINGS, OF_VALUES, Verdict
from kernelscope.measure.devices import synchronize
from kernelscope.process import child
from kernelscope.process.runner import Runner

# A tensor is remembered as this many weighted sums of its elements, in their logical order.
SUMS = 16
WEIGHTS = torch.randn(65_521, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")

# A mask is cut down to this, so that it does not drown the other elements in a sum.
MAX_ELEMENT = 1e4

# An op has gone wrong once its results differ by this many times what jittering the call's inputs does to them.
BEYOND_JITTER = 5

MAX_KEPT_BYTES = 2**30


class _Digest(NamedTuple):
    shape: tuple[int, ...]
    sums: Tensor
    eps: float


def _digest(tensor: Tensor) -> _Digest:
    with torch.no_grad(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        values = workable(tensor.detach())
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        flat = (values if values.is_floating_point() else values.double()).reshape(-1)
        flat = flat.nan_to_num(MAX_ELEMENT).clamp_(-MAX_ELEMENT, MAX_ELEMENT)
        flat *= WEIGHTS.to(flat.device).repeat(-(-len(flat) // len(WEIGHTS)))[: len(flat)]
        sums = torch.nn.functional.pad(flat, (0, -len(flat) % SUMS)).view(-1, SUMS).sum(0, dtype=torch.float64)
    return _Digest(tuple(tensor.shape), sums, torch.finfo(tensor.dtype).eps if is_inexact(tensor) else 0)


@dataclass
class _Digests(Trail[_Digest]):
    of_weights: dict[tuple[int, int], _Digest] = field(default_factory=dict)

    def kept(self, tensors: list[Tensor]) -> list[_Digest]:
        digests = []
        for tensor in tensors:
            if isinstance(tensor, torch.nn.Parameter):
                key = id(tensor), tensor._version
                self.of_weights[key] = self.of_weights.get(key) or _digest(tensor)
                digests.append(self.of_weights[key])
            else:
                digests.append(_digest(tensor))
        return digests


class _UnderWay(Trail[None]):
    """It keeps nothing, and tells the parent which op has begun."""

    def note(self, place: Place | None, *_: object) -> None:
        synchronize()  # or a kernel's fault would be raised in a later op
        child.leave_note(place)
        self.under_way = place


def _differ(ours: list[_Digest], theirs: list[_Digest], jittered: list[_Digest]) -> list[bool]:
    answers = []
    for own, other, moved in zip(ours, theirs, jittered if len(jittered) == len(theirs) else theirs, strict=False):
        floor = max(FLOAT64_TOLERANCE / 10, leeway(other.eps).rounding * other.eps) * float(other.sums.abs().max())
        limit = max(floor, BEYOND_JITTER * float((moved.sums - other.sums).abs().max()))
        answers.append(own.shape != other.shape or float((own.sums - other.sums).abs().max()) > limit)
    return answers


class Origins(NamedTuple):
    """The first op that goes wrong forward, and the first that goes wrong backward although it is right forward."""

    forward: Place | None = None
    backward: Place | None = None


def _options(subject: Subject, in_float64: bool) -> tuple[Options, Options]:
    """For a plain run, and for a jittered one."""
    options = Options(in_float64=in_float64)
    return options, replace(options, jitter=0, fill=FILLS[1], jitter_eps=0 if in_float64 else subject.habits.eps)


def _origins(subject: Subject, variant: Variant, in_float64: bool) -> Origins:
    options, jitter = _options(subject, in_float64)
    runs = ((variant, options), (variant.reference(), options), (variant.reference(), jitter))
    ours, theirs, jittered = (_Digests(subject).run(*run).events for run in runs)
    forward = backward = None
    spoiled = set()
    for key, event in ours.items():
        if key not in theirs:
            spoiled.add(key)
            continue
        other, moved = theirs[key], jittered.get(key, theirs[key])
        inputs = _differ(event.inputs, other.inputs, moved.inputs)
        outputs = _differ(event.outputs, other.outputs, moved.outputs)
        if any(inputs) or any(outputs):
            spoiled.add(key)
        if event.place.backward:
            if any(outputs) and not any(inputs) and event.forward not in spoiled:
                backward = backward or event.place
        elif any(inputs):  # from an op that only this run has, or from a kernel that torch does not see
            maker = event.makers[inputs.index(True)]
            forward = forward or (Place(maker) if maker and not backward else None)
        elif any(outputs):
            forward = forward or event.place
    return Origins(forward, backward)


def origins(subject: Subject, runner: Runner, variant: Variant, verdict: Verdict) -> Origins:
    probe = partial(_origins, subject, variant, verdict.shows_in_float64)
    return runner.run(probe, runs=3 * WATCHED_RUNS).value or Origins()


@dataclass
class _Values(_Digests):
    """It also keeps each op's results, as far as they fit."""

    values: dict[object, list[Tensor]] = field(default_factory=dict)
    room: int = MAX_KEPT_BYTES

    def made(self, event: Event[_Digest], tensors: list[Tensor]) -> list[_Digest]:
        if (size := sum(tensor.numel() * tensor.element_size() for tensor in tensors)) <= self.room:
            self.room -= size
            with torch._C._DisableFuncTorch():
                self.values[event.key] = [tensor.detach().clone() for tensor in tensors]
        return self.kept(tensors)


@dataclass
class _Mending(_Digests):
    """An op that goes wrong is noted and given the reference's results, so that it hides no later fault."""

    reference: _Values | None = None
    jittered: dict[object, Event[_Digest]] = field(default_factory=dict)
    culprits: dict[object, Place] = field(default_factory=dict)

    def made(self, event: Event[_Digest], tensors: list[Tensor]) -> list[_Digest]:
        assert self.reference
        digests, other = self.kept(tensors), self.reference.events.get(event.key)
        if other is None:
            return digests
        moved = self.jittered.get(event.key, other)
        if any(_differ(digests, other.outputs, moved.outputs)) and not any(
            _differ(event.inputs, other.inputs, moved.inputs)
        ):
            if event.forward not in self.culprits:
                self.culprits[event.key] = event.place
            for tensor, right in zip(tensors, self.reference.values.get(event.key, ()), strict=False):
                if tensor.shape == right.shape:
                    with suppress(RuntimeError), torch._C._DisableFuncTorch():  # an expanded tensor cannot be written
                        tensor.data.copy_(right)
        return digests


def _every_origin(subject: Subject, variant: Variant, in_float64: bool) -> list[Place]:
    options, jitter = _options(subject, in_float64)
    reference = _Values(subject).run(variant.reference(), options)
    jittered = _Digests(subject).run(variant.reference(), jitter).events
    return list(_Mending(subject, reference=reference, jittered=jittered).run(variant, options).culprits.values())


def every_origin(subject: Subject, runner: Runner, variant: Variant, verdict: Verdict) -> list[Place]:
    """Not only the first op that gives wrong values, but all. An exception or a crash has only the one."""
    if verdict.status not in OF_VALUES:
        return list(filter(None, origins_of(subject, runner, variant, verdict)))
    probe = partial(_every_origin, subject, variant, verdict.shows_in_float64)
    return runner.run(probe, runs=4 * WATCHED_RUNS).value or []


def _under_way(subject: Subject, variant: Variant, options: Options) -> Place | None:
    return _UnderWay(subject).run(variant, options).under_way


def where_it_ends(
    subject: Subject, runner: Runner, variant: Variant, verdict: Verdict, options: Options = Options()
) -> Place | None:
    """The op in which the run raises, crashes or hangs. For an exception outside any op, its line."""
    outcome = runner.run(partial(_under_way, subject, variant, options), runs=WATCHED_RUNS, confirm=False)
    if verdict.status in ("crash", "hang"):
        return outcome.note if outcome.status in ("crashed", "timeout") else None
    return outcome.value or (Place(verdict.site, verdict.backward) if verdict.site else None)


@dataclass
class _GuardWatch(Trail[None]):
    """Looks at one tensor's guard bands whenever an op begins or ends."""

    overrun: Ref | None = None
    guarded: Guarded | None = None
    culprit: Place | None = None

    def adopt(self, ref: Ref, guarded: Guarded) -> None:
        self.guarded = guarded if ref == self.overrun else self.guarded

    def note(self, place: Place | None, *_: object) -> None:
        with torch._C._DisableFuncTorch():
            if not self.culprit and self.guarded and self.guarded.stray_writes(keep_values=True):
                # Between two ops it was code that torch does not see, and the next op gives the nearest line.
                self.culprit = self.under_way or (place and Place(replace(place.site, op="")))
        self.under_way = place


def _overrunning(subject: Subject, variant: Variant, overrun: Ref) -> Place | None:
    watch = _GuardWatch(subject, overrun=overrun)
    watch.run(variant, Options(on_guarded=watch.adopt))
    return watch.culprit


def where_it_overruns(subject: Subject, runner: Runner, variant: Variant, verdict: Verdict) -> Place | None:
    probe = partial(_overrunning, subject, variant, verdict.differences[0].ref)
    return runner.run(probe, runs=WATCHED_RUNS, confirm=False).value


def origins_of(subject: Subject, runner: Runner, variant: Variant, verdict: Verdict) -> Origins:
    """For a fault of any kind."""
    if verdict.status in OF_VALUES:
        return origins(subject, runner, variant, verdict)
    find = where_it_ends if verdict.status in ENDINGS else where_it_overruns
    return Origins(find(subject, runner, variant, verdict))


class _NanWatch(Trail[None]):
    """Stops the run at the first op or backward node that makes a NaN."""

    culprit: Place | None = None

    def made(self, event: Event[None], tensors: list[Tensor]) -> list[None]:
        place = event.place
        with torch._C._DisableFuncTorch():
            is_nan = "empty" not in place.site.op and any(workable(t).isnan().any() for t in tensors if is_inexact(t))
        if is_nan and not self.culprit and event.of_output is None:
            self.culprit = place
            raise FloatingPointError
        return []


def _first_nan(subject: Subject, variant: Variant, options: Options) -> Place | None:
    watch = _NanWatch(subject)
    watch.run(variant, options)
    return watch.culprit


def first_nan(subject: Subject, runner: Runner, variant: Variant, options: Options) -> Place | None:
    return runner.run(partial(_first_nan, subject, variant, options), runs=WATCHED_RUNS, confirm=False).value
