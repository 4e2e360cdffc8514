"""The op in which a run raises, crashes, hangs, writes outside a tensor, or first computes NaN."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.engine.observation import has_nan, is_finite
from kernelscope.engine.observe import Options
from kernelscope.engine.placement import Guarded
from kernelscope.engine.trail import WATCHED_RUNS, Event, Place, Trail
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import Verdict
from kernelscope.measure.devices import synchronize
from kernelscope.worker import child
from kernelscope.worker.runner import Runner


class _UnderWay(Trail[None]):
    """It keeps nothing, and tells the parent which op has begun."""

    def note(self, place: Place | None, *_: object) -> None:
        synchronize()  # or a kernel's fault would be raised in a later op
        child.leave_note(place)
        self.under_way = place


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


def place_of(subject: Subject, runner: Runner, variant: Variant, verdict: Verdict) -> Place | None:
    """For a fault of any kind but a wrong value."""
    if verdict.status != "overrun":
        return where_it_ends(subject, runner, variant, verdict)
    probe = partial(_overrunning, subject, variant, verdict.differences[0].ref)
    return runner.run(probe, runs=WATCHED_RUNS, confirm=False).value


class NanWatch(Trail[bool]):
    """Stops the run at the first op or backward node that gives a NaN."""

    culprit: Place | None = None
    was_given_nan = False

    def kept(self, tensors: list[Tensor]) -> list[bool]:
        with torch._C._DisableFuncTorch():
            return list(map(has_nan, tensors))

    def made(self, event: Event[bool], tensors: list[Tensor]) -> list[bool]:
        is_nan = "empty" not in event.place.site.op and any(self.kept(tensors))
        is_infinite = event.place.backward and not all(map(is_finite, tensors))  # the next product makes that NaN
        if (is_nan or is_infinite) and not self.culprit and event.of_output is None:
            self.culprit, self.was_given_nan = event.place, any(event.inputs)
            raise FloatingPointError
        return []


def _first_nan(subject: Subject, variant: Variant, options: Options) -> Place | None:
    return NanWatch(subject).run(variant, options).culprit


def first_nan(subject: Subject, runner: Runner, variant: Variant, options: Options) -> Place | None:
    return runner.run(partial(_first_nan, subject, variant, options), runs=WATCHED_RUNS, confirm=False).value
