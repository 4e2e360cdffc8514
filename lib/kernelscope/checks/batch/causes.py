"""The op at which a sample's answer comes to depend on the batch. For a probe's own process.

Two runs are recorded, of which the smaller has the first or the last samples of the larger, or less padding. Each
tensor of the smaller run must then be a corner of the larger run's.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.checks.batch.variants import Batch, corner
from kernelscope.engine.compare import distance, magnitude
from kernelscope.engine.judge import leeway
from kernelscope.engine.observe import Options
from kernelscope.engine.recording import Recording, Value, last_spoiled, way_back
from kernelscope.engine.scripts.program import Program, Step, Variable, program_of
from kernelscope.engine.scripts.text import OTHER_ARGUMENTS, Harness
from kernelscope.engine.trail import Event, Place
from kernelscope.engine.variant import Ref

FORWARD = Options(backward=False)


class Pair(NamedTuple):
    large: Batch
    small: Batch
    from_the_end: bool = False


@dataclass(frozen=True)
class Cause:
    pair: Pair
    place: Place
    squeezed: tuple[int, ...] | None = None  # if it drops the batch, the dimensions that it drops from a larger one


def _pairs(variant: Batch) -> Iterator[Pair]:
    reference = variant.reference()
    if variant.padding:
        yield Pair(variant, reference, variant.padding.on_the_left)
        return
    small, large = sorted((variant, reference), key=lambda batch: len(batch.samples))
    if (size := len(small.samples)) < len(large.samples):
        if small.samples == large.samples[:size]:
            yield Pair(large, small)
        if small.samples == large.samples[-size:]:
            yield Pair(large, small, True)
    for size in (2, 1):  # a batch of 1 may have a fault of its own
        for whole in (variant, reference):
            if size < len(whole.samples):
                yield Pair(whole, replace(whole, samples=whole.samples[:size]))
                yield Pair(whole, replace(whole, samples=whole.samples[-size:]), True)


def _is_no_corner(from_the_end: bool, small: Tensor, large: Tensor) -> float:
    if small.ndim != large.ndim:
        return torch.inf
    shape = [min(sizes) for sizes in zip(small.shape, large.shape, strict=True)]
    small, large = (corner(tensor, shape, from_the_end=from_the_end) for tensor in (small, large))
    if not small.numel():
        return 0
    size = magnitude(large) if is_inexact(large) else 1
    eps = torch.finfo(large.dtype).eps if is_inexact(large) else 0
    share = distance(small, large, size) / (size or 1)
    return share if share > leeway(eps).rounding * eps else 0


def _culprit(subject: Subject, pair: Pair, ref: Ref | None) -> tuple[Event[Value], Recording, Recording] | None:
    """The op, as the smaller run has it, and both recordings."""
    small, large = (Recording(subject).run(replace(batch, kept=()), FORWARD) for batch in (pair.small, pair.large))
    badness = partial(_is_no_corner, pair.from_the_end)
    start = small.last_to_touch(ref) if ref else last_spoiled(small, large, badness)
    culprit = start and way_back(start, large, badness)[-1]
    return (culprit, small, large) if culprit and culprit in small.calls else None


def find(subject: Subject, variant: Batch, ref: Ref | None) -> Cause | None:
    """Without a `ref`, the variant raises."""
    for pair in _pairs(variant):
        if found := _culprit(subject, pair, ref):
            event, _, large = found
            other = large.events.get(event.key)
            if other and event.outputs and other.outputs and event.place.site.op.startswith("squeeze"):
                dims = tuple(dim for dim, size in enumerate(other.inputs[0].tensor.shape) if size == 1)
                return Cause(pair, event.place, dims)
            return Cause(pair, event.place)
    return None


def _in_both_sizes(large: Step, small: Step, from_the_end: bool) -> Step | None:
    """The larger run's op, with what turns its arguments into the smaller run's."""
    inputs = []
    for own, other in zip(large.inputs, small.inputs, strict=False):
        sizes = zip(other.values.shape, own.values.shape, strict=False)
        slices = [":" if size >= whole else f"-{size}:" if from_the_end else f":{size}" for size, whole in sizes]
        index = re.sub(r"(, :)+$", "", ", ".join(slices))
        fixed = tuple(dim for dim, each in enumerate(slices) if each != ":")
        inputs.append(replace(own, geometry=None, in_other_run=f"{{}}[{index}]" if fixed else "{}", fixed_dims=fixed))
    pieces, others = (re.split(r"(?<![\w.{])(\d+)(?![\w.}])", step.text) for step in (large, small))
    if pieces[::2] != others[::2]:
        return None
    for at, (size, other_size) in enumerate(zip(pieces, others, strict=True)):
        if size != other_size:
            pieces[at] = f"{{{len(inputs)}}}"
            inputs.append(Variable(-1000 - at, torch.zeros(()), name="n", source=size, in_other_run=other_size))
    return replace(large, text="".join(pieces), inputs=tuple(inputs))


def program(subject: Subject, cause: Cause, ref: Ref | None) -> Program:
    found = _culprit(subject, cause.pair, ref)
    if not found or found[0].key not in found[2].events:
        return Program(why_not="the two batches take different paths through your code")
    event, small, large = found
    few, many = program_of(small, [[event]]), program_of(large, [[large.events[event.key]]])
    if not (few.windows and many.windows):
        return many
    step = _in_both_sizes(many.windows[0][0], few.windows[0][0], cause.pair.from_the_end)
    return replace(many, windows=[(step,)] if step else [])


def harness(cause: Cause, share: float) -> Harness:
    control = "args = inputs()\nexpected = run(f, inputs())"
    fault = f"got = run(f, {OTHER_ARGUMENTS})  # a part of the same input\n"
    if cause.squeezed is not None:
        return Harness(control, f"{fault}assert got[0].ndim == expected[0].ndim, (got[0].shape, expected[0].shape)")
    part = "slice(-n, None)" if cause.pair.from_the_end else "slice(n)"
    overlap = f"[b[tuple({part} for n in a.shape)] for a, b in zip(got, expected)]"
    return Harness(control, f"{fault}compare(got, {overlap})", share)
