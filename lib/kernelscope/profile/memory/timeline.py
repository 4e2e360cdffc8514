"""One watched run, as the blocks of memory that it allocates, each with its life and the op that made it."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.fingerprints import address_of
from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dtype_name, memory_of
from kernelscope.measure.memory import MemoryEvent, memory_events, recorded_events
from kernelscope.profile.changed_call import AS_GIVEN, Bench, Changed
from kernelscope.profile.op_profile import SCOPE, Op, OpTimer, every_event

LABEL = "kernelscope label "
BACKWARD = "autograd::engine::evaluate_function: "
NO_MAKERS = (SCOPE, "aten::empty", "aten::resize")


@dataclass
class TimedBlock:
    """Times are seconds from the start. `inside` is the innermost op of torch's that allocated it."""

    size: int
    start: float
    site: Site
    is_backward: bool
    inside: str
    stop: float | None = None
    form: str = ""  # the shape and dtype of the tensor in it, if one was seen
    gradient_of: str = ""

    @property
    def what(self) -> str:
        """`the (8, 512) float32 output of gelu in model.mlp (net.py:12)`."""
        if self.gradient_of:
            return f"{self.gradient_of}.grad"
        if self.site.op == "new_empty" and not (self.site.source or self.site.library):  # a plan's own
            return f"the {self.form} output of {self.site.module or 'the call'}"
        if self.is_backward:
            return f"a tensor of the backward pass of {self.site}"
        if self.form:
            return f"the {self.form} output of {self.site}"
        maker = f"inside {self.site}" if self.site.op else f"by {self.inside or 'an extension'}"
        return f"a tensor made {maker}"


@dataclass
class Timeline:
    blocks: list[TimedBlock] = field(default_factory=list)
    peak_bytes: int = 0
    peak_index: int = 0  # of the block that completes the peak
    forward_peak_bytes: int = 0  # before any backward pass
    backward_seconds: tuple[float, float] | None = None
    seconds: float = 0

    @property
    def at_the_peak(self) -> TimedBlock:
        return self.blocks[self.peak_index]

    def alive_at_the_peak(self) -> list[TimedBlock]:
        """The largest first."""
        made = self.blocks[: self.peak_index + 1]
        alive = [block for block in made if block.stop is None or block.stop > made[-1].start]
        return sorted(alive, key=lambda block: -block.size)

    def only_the_peak(self) -> "Timeline":
        """Without the blocks that were gone by then."""
        blocks = [block for block in self.alive_at_the_peak() if block is not self.at_the_peak]
        blocks += self.blocks[self.peak_index :][:1]
        return Timeline(blocks, self.peak_bytes, max(0, len(blocks) - 1))


class _Label(NamedTuple):
    address: int
    form: str
    gradient_of: str = ""


def _label(tensor: Tensor, gradient_of: str = "") -> _Label:
    return _Label(address_of(tensor), f"{tuple(tensor.shape)} {dtype_name(tensor.dtype)}", gradient_of)


class _Labels:
    """Which tensor lies at an address, each time that one is seen, with a mark among the profiler's events."""

    def __init__(self) -> None:
        self.noted: list[list[_Label]] = []

    def _note(self, labels: list[_Label]) -> None:
        with torch.profiler.record_function(f"{LABEL}{len(self.noted)}"):
            self.noted.append(labels)

    def on_output(self, op: Op, call: Call, output: Any) -> None:
        with torch._C.DisableTorchFunction():
            self._note([_label(tensor) for tensor in memory_of(output)])

    def on_gradient(self, name: str, leaf: Tensor) -> None:
        self._note([_label(gradient, name) for gradient in memory_of(leaf.grad)])


def _number(event: Any) -> int:
    """What ties an op to its step in the backward pass."""
    return int(getattr(event.extra_fields, "sequence_number", -1))


class _Reader:
    def __init__(self, recorder: OpTimer, labels: _Labels, roots: list[Any]) -> None:
        self.recorder, self.labels, self.events = recorder, labels, list(every_event(roots))
        self.zero = min((event.start_time_ns for event in roots), default=0)
        self.forward_sites: dict[int, Site] = {}
        for scope in self.events:
            if (op := recorder.op_of(scope)) and op.site.op not in ("backward", "grad"):
                self.forward_sites |= {n: op.site for n in map(_number, every_event(scope.children)) if n >= 0}

    def _seconds(self, time_ns: int) -> float:
        return (time_ns - self.zero) / 1e9

    def _block(self, event: MemoryEvent) -> TimedBlock:
        step = next((each for each in event.around if each.name.startswith(BACKWARD)), None)
        site = next((op.site for op in map(self.recorder.op_of, event.around) if op), Site(""))
        if step:
            site = self.forward_sites.get(_number(step), Site(step.name.removeprefix(BACKWARD)))
        inner = [each.name for each in event.around if not each.name.startswith(NO_MAKERS)]
        return TimedBlock(event.size, self._seconds(event.time_ns), site, bool(step), inner[-1] if inner else "")

    def timeline(self, allocations: Iterable[MemoryEvent]) -> Timeline:
        labels = [event for event in self.events if event.name.startswith(LABEL)]
        merged = [*((event.time_ns, event) for event in allocations), *((e.start_time_ns, e) for e in labels)]
        steps = [event for event in self.events if event.name.startswith(BACKWARD)]
        timeline, held, level = Timeline(), dict[int, TimedBlock](), 0
        if steps:
            ends = min(step.start_time_ns for step in steps), max(step.end_time_ns for step in steps)
            timeline.backward_seconds = self._seconds(ends[0]), self._seconds(ends[1])
        for time_ns, event in sorted(merged, key=lambda pair: pair[0]):
            timeline.seconds = self._seconds(time_ns)
            if not isinstance(event, MemoryEvent):
                for label in self.labels.noted[int(event.name.removeprefix(LABEL))]:
                    if (block := held.get(label.address)) and (label.gradient_of or not block.form):
                        block.form, block.gradient_of = label.form, label.gradient_of
                continue
            if freed := held.pop(event.address, None):
                freed.stop, level = timeline.seconds, level - freed.size
            if event.size > 0:
                held[event.address], level = self._block(event), level + event.size
                timeline.blocks.append(held[event.address])
                if level > timeline.peak_bytes:
                    timeline.peak_bytes, timeline.peak_index = level, len(timeline.blocks) - 1
                if not steps or time_ns < ends[0]:
                    timeline.forward_peak_bytes = timeline.peak_bytes
        return timeline


def as_it_is_trained(subject: Subject) -> Subject:
    """A call that returns a graph is measured with the backward pass that its user will run."""
    paths = tuple(path for path, operand in subject.operands.items() if operand.requires_grad)
    is_due = subject.behavior.returns_graph and not subject.behavior.accumulates
    return subject.knowing(differentiated=paths) if is_due else subject


def record_timeline(subject: Subject, changed: Changed = AS_GIVEN) -> Timeline:
    labels = _Labels()
    if subject.behavior.differentiated:  # the first backward pass imports it, which would fill most of the timeline
        import_module("torch.fx.experimental.symbolic_shapes")
    with Bench(subject) as bench, ExitStack() as hooks:
        run, recorder = bench.prepare(changed), OpTimer(subject, labels.on_output)
        for operand in subject.operands.values():
            if operand.holder.requires_grad and operand.holder.is_leaf:
                hook = partial(labels.on_gradient, operand.name)
                hooks.enter_context(operand.holder.register_post_accumulate_grad_hook(hook))
        with recorded_events() as roots:
            recorder.run(run)
    return _Reader(recorder, labels, roots).timeline(memory_events(roots, subject.device))


def record_peak(subject: Subject, changed: Changed) -> Timeline:
    return record_timeline(subject, changed).only_the_peak()
