"""One run of a model, as a list of its ops with their time, their formats and the copies made inside them."""

import math
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C import _profiler

from kernelscope.call.call import Call
from kernelscope.call.fingerprints import address_of
from kernelscope.call.sites import Handler, Site, from_the_top, intercepted, op_name, site_of
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import held_tensors, is_dense, memory_of
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.grouping import grouped
from kernelscope.measure.devices import gpus_in_use, synchronize
from kernelscope.measure.memory import recorded_events
from kernelscope.measure.strides import is_ambiguous, loses_format, repair_strides
from kernelscope.profile.changed_call import AS_GIVEN, Bench, Changed
from kernelscope.profile.layouts import alternatives
from kernelscope.worker.runner import Runner
from kernelscope.worker.watching import Outcome

SCOPE, OWN_SCOPE = "kernelscope op ", "kernelscope's own work"

# A cost below this share of the time is no finding.
MIN_SHARE = 0.01

# A copy that seems to take longer than this allows was held up by another process.
COPY_CALL_SECONDS, SLOWEST_BYTES_PER_SECOND = 50e-6, 1e8

# Whoever calls these asks for a copy, so it is not hidden.
COPYING = {"cat", "clone", "concat", "copy_", "deepcopy", "pad", "repeat", "setitem", "stack", "tensor", "tile", "to"}
PRODUCTS = {"addmm", "einsum", "linear", "matmul", "mm", "mv"}

# kernelscope's own products are tuned for matrices up to this side.
MAX_OWN_SIDE = 32

# The profiler takes a few seconds to start.
PROFILER_SECONDS = 10

_CLONES = ("aten::clone", "aten::_to_copy")

T = TypeVar("T")


def watched(runner: Runner, probe: Callable[..., T], *args: Any) -> Outcome[T]:
    """Run a probe that watches each op or module of the call."""
    return runner.run(partial(probe, *args), runs=WATCHED_RUNS, seconds=PROFILER_SECONDS, confirm=False)


@dataclass(frozen=True)
class Copy:
    bytes: int
    seconds: float | None  # unknown on a GPU
    inside: str
    weight: str | None


@dataclass
class Op:
    site: Site
    seconds: float
    signature: str = ""  # equal for ops that do the same work
    computes: bool = True  # and does not merely view its input
    has_layout: bool = False
    ambiguous_input: bool = False
    makes_ambiguous: bool = False
    loses_format: bool = False
    output_bytes: int = 0
    makes_graph: bool = False
    has_own_kernel: bool = False  # among kernelscope's
    multiplies: str | None = None  # the name of a weight
    copies: list[Copy] = field(default_factory=list)


def _repairing(op: Call) -> Any:
    output = op()
    return repair_strides(output) if type(output) is Tensor and is_dense(output) and is_ambiguous(output) else output


def _has_own_kernel(name: str, inputs: list[Tensor]) -> bool:
    if not inputs or not inputs[0].is_cpu:
        return False
    if name == "interpolate":
        return inputs[0].dtype == torch.uint8
    is_small = max((side for tensor in inputs for side in tensor.shape[-2:]), default=0) <= MAX_OWN_SIDE
    return name in ("baddbmm", "bmm", "matmul") and is_small and max(tensor.ndim for tensor in inputs) > 2


def signature(op: Call) -> str:
    described = op.map_tensors(lambda t: (t.shape, t.stride(), t.dtype))
    # An object's address differs in a fresh process.
    return re.sub(r" at 0x\w+", "", repr((op_name(op), described.args, described.kwargs)))


class OpTimer:
    """Notes the site and the time of each op, and marks it for the profiler if that runs.

    It is a function mode, which does not change what torch allocates. A dispatch mode would.
    """

    def __init__(self, subject: Subject, describe: Callable[[Op, Call, Any], None] | None = None) -> None:
        """`describe` gets each op with its call and its output."""
        self.subject, self.describe, self.gpus = subject, describe, gpus_in_use()
        self.ops: list[Op] = []

    def run(self, call: Callable[[], object], make: Handler = lambda op: op()) -> list[Op]:
        with intercepted(partial(self._handle, make)):
            from_the_top(call)
        return self.ops

    def _handle(self, make: Handler, call: Call) -> Any:
        site = site_of(call, self.subject.module_names)
        with torch.profiler.record_function(f"{SCOPE}{len(self.ops)}"):
            start = time.perf_counter()
            output = make(call)
            synchronize(self.gpus)
            self.ops.append(op := Op(site, time.perf_counter() - start))
        if self.describe:
            self.describe(op, call, output)
        return output

    def op_of(self, event: Any) -> Op | None:
        """None unless this event of the profiler's is the mark of an op."""
        return self.ops[int(event.name.removeprefix(SCOPE))] if event.name.startswith(SCOPE) else None


class _Layouts:
    """What an op does to formats, and which weights it reads."""

    def __init__(self, subject: Subject) -> None:
        self.weights = grouped((address_of(each.operand.holder), each.name) for each in alternatives.weights(subject))

    def weight_at(self, address: int | None, site: Site) -> str | None:
        """Of the names of a tied weight, the one in the module that is running."""
        paths = self.weights.get(address or -1, [])
        return max(paths, key=lambda path: path.startswith(f"{site.module}."), default=None)

    def describe(self, op: Op, call: Call, output: Any) -> None:
        with torch.profiler.record_function(OWN_SCOPE):
            self._describe(op, call, output)

    def _describe(self, op: Op, call: Call, output: Any) -> None:
        site = op.site
        inputs, outputs = memory_of((call.args, call.kwargs)), memory_of(output)
        addresses = {address_of(tensor) for tensor in inputs}
        new = [tensor for tensor in outputs if address_of(tensor) not in addresses]
        in_place = (site.op.endswith("_") or bool(call.kwargs.get("inplace"))) and bool(outputs)
        op.computes = bool(new) or in_place or "out" in call.kwargs or site.op in ("backward", "setitem")
        op.signature, op.has_layout = signature(call), any(tensor.ndim > 1 for tensor in inputs)
        op.output_bytes = sum(tensor.nbytes for tensor in outputs)
        op.makes_graph = any(tensor.requires_grad for tensor in new)
        op.has_own_kernel = _has_own_kernel(site.op, inputs)
        op.ambiguous_input = any(map(is_ambiguous, inputs))
        op.makes_ambiguous = not op.ambiguous_input and any(map(is_ambiguous, outputs))
        data = [tensor for tensor in inputs if address_of(tensor) not in self.weights]
        op.loses_format = any(loses_format(source, tensor) for source in data for tensor in new)
        if site.op in PRODUCTS:
            paths = (self.weight_at(address_of(tensor), site) for tensor in inputs if tensor.ndim == 2)
            op.multiplies = next(filter(None, paths), None)


def _copy_events(event: Any, parents: tuple[str, ...] = ()) -> Iterator[tuple[Any, str]]:
    """The copies of data below an event, each with the op that made it. Broadcasting a bias or a constant is none."""
    if event.name != "aten::copy_":
        for child in event.children:
            yield from _copy_events(child, (*parents, event.name))
        return
    target, source = event.extra_fields.inputs[:2]
    if not parents or not isinstance(source, _profiler._TensorMetadata) or target.dtype != source.dtype:
        return
    if parents[-1] in _CLONES or (source.sizes == target.sizes and 0 not in source.strides and source.sizes):
        makers = [name for name in parents if name.startswith("aten::") and name not in (*_CLONES, "aten::contiguous")]
        yield event, (makers or parents)[-1]


def _copies(event: Any, site: Site, layouts: _Layouts) -> Iterator[Copy]:
    for found, inside in _copy_events(event):
        target, source = found.extra_fields.inputs[:2]
        size = math.prod(target.sizes) * target.dtype.itemsize
        at_most = COPY_CALL_SECONDS + size / SLOWEST_BYTES_PER_SECOND
        seconds = min(found.duration_time_ns / 1e9, at_most) if target.device.type == "cpu" else None
        if size and target.device == source.device:
            inside = "aten::clone" if inside.startswith(SCOPE) else inside
            yield Copy(size, seconds, inside, layouts.weight_at(source.storage_data_ptr, site))


def _outermost(events: Iterable[Any]) -> Iterator[Any]:
    """Our scopes, and the ops outside them, through any scope of the user's."""
    for event in events:
        if event.name.startswith((SCOPE, "aten::")):
            yield event
        elif event.name != OWN_SCOPE:
            yield from _outermost(event.children)


def every_event(events: Iterable[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from every_event(event.children)


def is_compiled(subject: Subject) -> bool:
    if "torch._dynamo" not in sys.modules:
        return False
    with subject.fresh() as fresh, recorded_events() as roots:
        fresh.call()
    return any(event.name.startswith("Torch-Compiled Region") for event in every_event(roots))


@dataclass(frozen=True)
class Copies:
    bytes: Counter[str]  # by the op that the user called
    share: float  # of the call's time
    format_lost_in: str | None  # the output that is planar although the input was interleaved


def copies_in(subject: Subject, changed: Changed, path_of_input: str) -> Copies:
    """Every copy in one warm run, asked for or not. The profiler sees those inside an op, which a mode does not."""
    with Bench(subject) as bench:
        bench.prepare(changed)()
        run = bench.prepare(changed)
        source = subject.operands[path_of_input]
        synchronize()
        with recorded_events(shapes=True) as roots:
            start = time.perf_counter()
            output = run()
            synchronize()
            seconds = time.perf_counter() - start
        dense = {path: tensor for path, tensor in held_tensors(output).items() if memory_of(tensor)}
        made = {path: tensor for path, tensor in dense.items() if address_of(tensor) != address_of(source.holder)}
        lost = next((path for path, tensor in made.items() if loses_format(source.holder, tensor)), None)
    copied, copy_seconds, layouts = Counter[str](), 0.0, _Layouts(subject)
    for event in _outermost(roots):
        for copy in _copies(event, Site(event.name), layouts):
            copied[event.name] += copy.bytes
            copy_seconds += seconds if copy.seconds is None else copy.seconds
    return Copies(copied, min(1, copy_seconds / seconds), lost)


def record(subject: Subject, changed: Changed = AS_GIVEN) -> list[Op]:
    """One warm run. With changes, ambiguous strides are repaired too, as they arise."""
    with Bench(subject) as bench:
        with intercepted(lambda op: op()):
            bench.prepare(changed)()
        run, layouts = bench.prepare(changed), _Layouts(subject)
        recorder = OpTimer(subject, layouts.describe)
        with recorded_events(shapes=True) as roots:
            recorder.run(run, (lambda op: op()) if changed is AS_GIVEN else _repairing)
    unseen = []
    for event in _outermost(roots):
        if not (op := recorder.op_of(event)):  # TorchScript and extensions call ops behind Python's back
            op = Op(Site(event.name.removeprefix("aten::")), event.duration_time_ns / 1e9)
            unseen.append(op)
        if op.site.op not in COPYING:
            op.copies = list(_copies(event, op.site, layouts))
    return recorder.ops + unseen
