"""The probes behind what a layout costs: its time, the format of its output, and the copies made on the way."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler_legacy

from kernelscope.measure.heap import fill_new_memory, settled_heap
from kernelscope.measure.operands import Slot, output_tensors, with_tensors
from kernelscope.measure.statistics import rounds_needed
from kernelscope.measure.strides import is_interleaved
from kernelscope.measure.threadpool import controls
from kernelscope.measure.timing import Alternative, Effort, Samples, run_rounds, sample
from kernelscope.probes.layouts.catalogue import Geometry, Guarded
from kernelscope.probes.layouts.trial import Subject

CONVERTED = "converted first"
MIN_SECONDS = 0.1

_CLONES = ("aten::clone", "aten::_to_copy")


def main_inputs(subject: Subject) -> list[Slot]:
    """The first argument of the highest rank, and any others of its shape. Timing varies these."""
    arguments = [slot for slot in subject.slots if slot.role == "argument" and slot.name not in subject.resized]
    arguments = [slot for slot in arguments if slot.values.numel() > 1]
    shape = max((slot.values.shape for slot in arguments), key=len, default=None)
    return [slot for slot in arguments if slot.values.shape == shape]


def _tensors(subject: Subject, geometry: Geometry | None) -> dict[str, Tensor]:
    """The main inputs in the geometry, or as given. What the call writes to is always new."""
    main = {slot.name for slot in main_inputs(subject)} if geometry else set()
    tensors = {}
    for slot in subject.slots:
        if geometry and slot.name in main:
            tensors[slot.name] = Guarded(slot.values, geometry).tensor
        elif slot.name in subject.resized:
            tensors[slot.name] = slot.values.clone()
        elif slot.name in subject.written:
            tensors[slot.name] = Guarded(slot.values, Geometry(slot.values.stride())).tensor
        else:
            tensors[slot.name] = slot.values
    return tensors


def same_memory(tensor: Tensor, geometry: Geometry) -> bool:
    """Whether the geometry differs from the tensor's only in dimensions of size 1."""
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), geometry.strides, strict=True))


def _converted(tensor: Tensor, geometry: Geometry) -> Tensor:
    if same_memory(tensor, geometry):
        return tensor.as_strided(tensor.shape, geometry.strides)
    return tensor.new_empty_strided(tensor.shape, geometry.strides).copy_(tensor)


def _alternative(subject: Subject, name: str, geometry: Geometry | None, convert_to: Geometry | None) -> Alternative:
    def prepare() -> tuple[Callable[[], Any]]:
        tensors = _tensors(subject, geometry)
        call = with_tensors(subject.call, subject.slots, tensors)
        if convert_to is None:
            return (call,)
        aliases = {slot.name: tensors[slot.name].detach() for slot in main_inputs(subject)}
        call = with_tensors(subject.call, subject.slots, tensors | aliases)

        def convert_and_call() -> Any:
            for name, alias in aliases.items():
                alias.data = _converted(tensors[name], convert_to)
            return call()

        return (convert_and_call,)

    if any(slot.name in subject.written and not slot.in_module for slot in subject.slots):
        return Alternative(name, lambda call: call(), prepare, rewarm=True)
    return Alternative(name, prepare()[0], rewarm=True)


def time_layouts(
    subject: Subject,
    layouts: Mapping[str, Geometry | None],
    convert: tuple[str, str] | None,
    seconds: float,
    threads: int,
) -> Samples:
    """`convert` adds one layout's input, converted to another inside the timed region."""
    fill_new_memory(None)
    torch.set_num_threads(threads)
    with settled_heap():
        alternatives = [_alternative(subject, name, geometry, None) for name, geometry in layouts.items()]
        if convert:
            alternatives.append(_alternative(subject, CONVERTED, layouts[convert[0]], layouts[convert[1]]))
        effort = Effort(seconds, MIN_SECONDS, 2 * rounds_needed(len(alternatives)))
        if threads > 1:
            alternatives += controls([threads], sample(alternatives[0], 1)[0])
        return run_rounds(alternatives, effort)


@dataclass(frozen=True)
class Traced:
    copies: Counter[str]  # bytes, by the op that the user called
    lost_in: str | None  # the output that is planar although the input was interleaved


def _loses_format(source: Tensor, output: Tensor) -> bool:
    if not is_interleaved(source) or source.is_contiguous() or output.ndim != source.ndim:
        return False
    alike = output.shape[0] == source.shape[0]
    is_view = output.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return alike and output.is_contiguous() and not is_interleaved(output) and not is_view


def trace_layout(subject: Subject, geometry: Geometry | None) -> Traced:
    """The profiler sees the copies inside an op, which a dispatch mode does not."""
    tensors = _tensors(subject, geometry)
    source = tensors[main_inputs(subject)[0].name]
    call = with_tensors(subject.call, subject.slots, tensors)
    with profiler_legacy.profile(record_shapes=True, profile_memory=True) as profile:
        output = call()
    copies: Counter[str] = Counter()
    for event in profile.function_events or ():
        if event.name == "aten::copy_" and event.cpu_parent and event.input_shapes:
            outermost = parent = event.cpu_parent
            while outermost.cpu_parent:
                outermost = outermost.cpu_parent
            allocated = parent.cpu_memory_usage if parent.name in _CLONES else 0
            copies[outermost.name] += allocated or math.prod(event.input_shapes[0]) * source.element_size()
    lost = (name for name, tensor in output_tensors(output) if _loses_format(source, tensor))
    return Traced(copies, next(lost, None))
