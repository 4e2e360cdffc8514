"""From a fault in a whole model to the op that makes it. For a probe's own process.

A wrong value is traced by running the variant and its reference side by side: the cause is the first op that makes
different results from the same inputs. A failure is at the op that was under way.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelscope.calls.call import Call
from kernelscope.calls.sites import Site, intercepted, site_of
from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact, memory_of
from kernelscope.engine.judge import FLOAT64_TOLERANCE, leeway
from kernelscope.engine.observation import workable
from kernelscope.engine.observe import FILLS, Options, observe
from kernelscope.engine.placement import Guarded
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import Verdict
from kernelscope.errors import shorten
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

# Watching every op takes this many times as long as a run.
WATCHED_RUNS = 20


class Place(NamedTuple):
    site: Site
    backward: bool = False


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
class _Event:
    """One op, or one node of its backward pass. `makers` has the site of the op that made each input."""

    place: Place
    inputs: list[_Digest]
    outputs: list[_Digest]
    makers: list[Site | None] = field(default_factory=list)
    forward: object = None  # the key of the op whose backward pass this is


@dataclass
class _Trail:
    """The handler of every op. Without `digests` it only says which op is under way."""

    subject: Subject
    digests: bool
    events: dict[object, _Event] = field(default_factory=dict)
    under_way: Place | None = None
    raised: tuple[Place, str] | None = None  # the last op that raised, which other ops may follow in a `finally`
    counts: Counter[object] = field(default_factory=Counter)
    makers: dict[int, tuple[Site, object]] = field(default_factory=dict)
    of_weights: dict[tuple[int, int], _Digest] = field(default_factory=dict)

    def _note(self, place: Place | None, *_: object) -> None:
        if not self.digests:
            synchronize()  # or a kernel's fault would be raised in a later op
            child.leave_note(place)
        self.under_way = place

    def _digests(self, tensors: list[Tensor]) -> list[_Digest]:
        digests = []
        for tensor in tensors if self.digests else ():
            if isinstance(tensor, torch.nn.Parameter):
                key = id(tensor), tensor._version
                self.of_weights[key] = self.of_weights.get(key) or _digest(tensor)
                digests.append(self.of_weights[key])
            else:
                digests.append(_digest(tensor))
        return digests

    def _made(self, place: Place, tensors: list[Tensor]) -> list[_Digest]:
        return self._digests(tensors)

    def _key(self, what: object) -> object:
        """The same in two runs, as long as they take the same path."""
        self.counts[what] += 1
        return what, self.counts[what]

    def __call__(self, op: Call) -> Any:
        inputs = memory_of((op.args, op.kwargs))
        if torch._C._current_graph_task_id() != -1:  # inside a backward pass, whose nodes are followed by hooks
            return op()
        site = site_of(op, self.subject.module_names)
        if site.op.startswith("is_"):
            return op()
        for tensor in inputs:  # a custom Function makes its node outside any op
            maker, key = self.makers.get(id(tensor), (site, None))
            self._follow(tensor, maker, key, by_node_name=True)
        writes = site.op.endswith("_") or site.op == "setitem" or "out" in op.kwargs
        is_question = not writes and site.op in _QUESTIONS
        before = [] if is_question else self._digests(inputs)
        self._note(Place(site))
        try:
            output = op()
        except Exception as error:
            self.raised = Place(site), shorten(str(error))
            raise
        self._note(None)
        if not is_question:
            made, key = memory_of(output) + (inputs if writes else []), self._key(site)
            makers = [self.makers.get(id(tensor), (None,))[0] for tensor in inputs]
            self.events[key] = _Event(Place(site), before, self._made(Place(site), made), makers)
            for tensor in made:
                self.makers[id(tensor)] = site, key
                self._follow(tensor, site, key)
        return output

    def _follow(self, tensor: Tensor, site: Site, key: object, *, by_node_name: bool = False) -> None:
        """One op may make several nodes, and those of earlier ops have their hooks already."""
        nodes: list[Any] = [tensor.grad_fn]
        while nodes:
            node = nodes.pop()
            if node and node.next_functions and "place" not in node.metadata:
                name = re.sub(r"Backward\d*$", "", node.name())
                place = node.metadata["place"] = Place(replace(site, op=name) if by_node_name else site, True)
                node.register_prehook(partial(self._note, place))
                node.register_hook(partial(self._after_node, place, self._key((key, name)), key))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _after_node(self, place: Place, key: object, forward: object, made: Any, incoming: Any) -> None:
        self._note(None)
        inputs, outputs = self._digests(memory_of(incoming)), self._made(place, memory_of(made))
        self.events[key] = _Event(place, inputs, outputs, forward=forward)

    def run(self, variant: Variant, options: Options) -> "_Trail":
        seen = observe(self.subject, variant, replace(options, around=partial(intercepted, self)))
        if not self.under_way and self.raised and self.raised[1] in seen.error:
            self.under_way = self.raised[0]
        return self


# These ask about a tensor and compute nothing.
_QUESTIONS = {"shape", "size", "ndim", "dim", "dtype", "device", "stride", "numel", "len", "requires_grad", "grad"}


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


def _origins(subject: Subject, variant: Variant, in_float64: bool) -> Origins:
    options = Options(in_float64=in_float64)
    jitter = replace(options, jitter=0, fill=FILLS[1], jitter_eps=0 if in_float64 else subject.habits.eps)
    runs = ((variant, options), (variant.reference(), options), (variant.reference(), jitter))
    ours, theirs, jittered = (_Trail(subject, digests=True).run(*run).events for run in runs)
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


def _under_way(subject: Subject, variant: Variant, options: Options) -> Place | None:
    return _Trail(subject, digests=False).run(variant, options).under_way


def where_it_ends(
    subject: Subject, runner: Runner, variant: Variant, verdict: Verdict, options: Options = Options()
) -> Place | None:
    """The op in which the run raises, crashes or hangs. For an exception outside any op, its line."""
    outcome = runner.run(partial(_under_way, subject, variant, options), runs=WATCHED_RUNS, confirm=False)
    if verdict.status in ("crash", "hang"):
        return outcome.note if outcome.status in ("crashed", "timeout") else None
    return outcome.value or (Place(verdict.site, verdict.backward) if verdict.site else None)


@dataclass
class _GuardWatch(_Trail):
    """Looks at one tensor's guard bands whenever an op begins or ends."""

    overrun: Ref | None = None
    guarded: Guarded | None = None
    culprit: Place | None = None

    def adopt(self, ref: Ref, guarded: Guarded) -> None:
        self.guarded = guarded if ref == self.overrun else self.guarded

    def _note(self, place: Place | None, *_: object) -> None:
        with torch._C._DisableFuncTorch():
            if not self.culprit and self.guarded and self.guarded.stray_writes(keep_values=True):
                # Between two ops it was code that torch does not see, and the next op gives the nearest line.
                self.culprit = self.under_way or (place and Place(replace(place.site, op="")))
        self.under_way = place


def _overrunning(subject: Subject, variant: Variant, overrun: Ref) -> Place | None:
    watch = _GuardWatch(subject, digests=False, overrun=overrun)
    watch.run(variant, Options(on_guarded=watch.adopt))
    return watch.culprit


def where_it_overruns(subject: Subject, runner: Runner, variant: Variant, verdict: Verdict) -> Place | None:
    probe = partial(_overrunning, subject, variant, verdict.differences[0].ref)
    return runner.run(probe, runs=WATCHED_RUNS, confirm=False).value


class _NanWatch(_Trail):
    """Stops the run at the first op or backward node that makes a NaN."""

    culprit: Place | None = None

    def _made(self, place: Place, tensors: list[Tensor]) -> list[_Digest]:
        with torch._C._DisableFuncTorch():
            is_nan = "empty" not in place.site.op and any(workable(t).isnan().any() for t in tensors if is_inexact(t))
        if is_nan and not self.culprit:
            self.culprit = place
            raise FloatingPointError
        return []


def _first_nan(subject: Subject, variant: Variant, options: Options) -> Place | None:
    watch = _NanWatch(subject, digests=False)
    watch.run(variant, options)
    return watch.culprit


def first_nan(subject: Subject, runner: Runner, variant: Variant, options: Options) -> Place | None:
    return runner.run(partial(_first_nan, subject, variant, options), runs=WATCHED_RUNS, confirm=False).value
