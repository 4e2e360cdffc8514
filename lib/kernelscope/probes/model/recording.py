"""One run of a model, as a list of its ops with their time, their formats and the copies made inside them."""

import math
import re
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C import _profiler

from kernelscope.measure.cases import Call
from kernelscope.measure.child import heartbeat
from kernelscope.measure.memory import recorded_events
from kernelscope.measure.strides import is_interleaved
from kernelscope.probes.model import changes
from kernelscope.probes.model.changes import Change, Convert, Workbench, is_ambiguous
from kernelscope.probes.model.watching import Model, Site, dense_tensors, map_tensors, op_name

SCOPE, OWN_SCOPE = "kernelscope op ", "kernelscope's own work"
COMPILE_SECONDS = 300

# Whoever calls these asks for a copy, so it is not hidden.
COPYING = {"cat", "clone", "concat", "copy_", "deepcopy", "pad", "repeat", "setitem", "stack", "tensor", "tile", "to"}
PRODUCTS = {"addmm", "einsum", "linear", "matmul", "mm", "mv"}

_CLONES = ("aten::clone", "aten::_to_copy")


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
    multiplies: str | None = None  # the path of a weight
    copies: list[Copy] = field(default_factory=list)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def signature(op: Call) -> str:
    described = map_tensors(op, lambda t: (t.shape, t.stride(), t.dtype))  # type: ignore[arg-type, return-value]
    # An object's address differs in a fresh process.
    return re.sub(r" at 0x\w+", "", repr((op_name(op), described.args, described.kwargs)))


class _Recorder:
    def __init__(self, model: Model, repair: bool) -> None:
        self.model, self.repair = model, repair
        self.ops: list[Op] = []
        self.weights: dict[int, list[str]] = {}
        for weight in model.weights():
            self.weights.setdefault(_address(weight.parameter), []).append(weight.path)

    def weight_at(self, address: int | None, site: Site) -> str | None:
        """Of the paths of a tied weight, the one in the module that is running."""
        paths = self.weights.get(address or -1, [])
        return max(paths, key=lambda path: path.startswith(f"{site.module}."), default=None)

    def __call__(self, call: Call) -> Any:
        site = self.model.site(call)
        with torch.profiler.record_function(f"{SCOPE}{len(self.ops)}"):
            start = time.perf_counter()
            output = changes.repairing(call) if self.repair else call()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            op = Op(site, time.perf_counter() - start)
        self.ops.append(op)
        with torch.profiler.record_function(OWN_SCOPE):
            self._describe(op, call, output)
        return output

    def _describe(self, op: Op, call: Call, output: Any) -> None:
        site = op.site
        inputs, outputs = dense_tensors((call.args, call.kwargs)), dense_tensors(output)
        addresses = {_address(tensor) for tensor in inputs}
        new = [tensor for tensor in outputs if _address(tensor) not in addresses]
        in_place = (site.op.endswith("_") or bool(call.kwargs.get("inplace"))) and bool(outputs)
        op.computes = bool(new) or in_place or "out" in call.kwargs or site.op in ("backward", "setitem")
        op.signature, op.has_layout = signature(call), any(tensor.ndim > 1 for tensor in inputs)
        op.output_bytes = sum(tensor.nbytes for tensor in outputs)
        op.ambiguous_input = any(map(is_ambiguous, inputs))
        op.makes_ambiguous = not op.ambiguous_input and any(map(is_ambiguous, outputs))
        data = [tensor for tensor in inputs if _address(tensor) not in self.weights]
        op.loses_format = any(_loses_format(source, tensor) for source in data for tensor in new)
        if site.op in PRODUCTS:
            paths = (self.weight_at(_address(tensor), site) for tensor in inputs if tensor.ndim == 2)
            op.multiplies = next(filter(None, paths), None)


def _loses_format(source: Tensor, output: Tensor) -> bool:
    alike = output.ndim == source.ndim and output.shape[:1] == source.shape[:1] and output.dtype != torch.int64
    planar = output.is_contiguous() and not is_interleaved(output)
    return alike and planar and is_interleaved(source) and not source.is_contiguous()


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


def _copies(event: Any, site: Site, recorder: _Recorder) -> Iterator[Copy]:
    for found, inside in _copy_events(event):
        target, source = found.extra_fields.inputs[:2]
        seconds = found.duration_time_ns / 1e9 if target.device.type == "cpu" else None
        size = math.prod(target.sizes) * target.dtype.itemsize
        if size and target.device == source.device:
            inside = "aten::clone" if inside.startswith(SCOPE) else inside
            yield Copy(size, seconds, inside, recorder.weight_at(source.storage_data_ptr, site))


def _outermost(events: Iterable[Any]) -> Iterator[Any]:
    """Our scopes, and the ops outside them, through any scope of the user's."""
    for event in events:
        if event.name.startswith((SCOPE, "aten::")):
            yield event
        elif event.name != OWN_SCOPE:
            yield from _outermost(event.children)


def is_compiled(model: Model) -> bool:
    if "torch._dynamo" not in sys.modules:
        return False
    heartbeat(COMPILE_SECONDS)
    with recorded_events() as events:
        model.fresh()()
    while events and not events[-1].name.startswith("Torch-Compiled Region"):
        events += events.pop().children
    return bool(events)


def record(model: Model, convert: Convert | None = None) -> list[Op]:
    """`convert` first puts the arguments and weights in one layout, and ambiguous strides are then repaired too."""
    call = model.fresh()
    if convert:
        paths = [weight.path for weight in model.weights()]
        Workbench(model).install([Change("", "", "", weights=dict.fromkeys(paths, convert))])
        call = map_tensors(call, convert)
    recorder = _Recorder(model, repair=convert is not None)
    with recorded_events(shapes=True) as roots:
        model.run(call, recorder)
    unseen = []
    for event in _outermost(roots):
        if event.name.startswith(SCOPE):
            op = recorder.ops[int(event.name.removeprefix(SCOPE))]
        else:  # TorchScript and extensions call ops behind Python's back
            op = Op(Site(event.name.removeprefix("aten::")), event.duration_time_ns / 1e9)
            unseen.append(op)
        if op.site.op not in COPYING:
            op.copies = list(_copies(event, op.site, recorder))
    return recorder.ops + unseen
