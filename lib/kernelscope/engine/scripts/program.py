"""Some of a recording's ops as data, which can leave the probe's process and be cut down."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.engine.placement import Geometry
from kernelscope.engine.recording import Recording, Slot, Value, ancestors, one_pass
from kernelscope.engine.scripts.ops import NotPlain, source
from kernelscope.engine.trail import Event, Place
from kernelscope.engine.variant import Variant
from kernelscope.measure.strides import contiguous_strides

# A script has room for this many ops, and so many are tried around the op at fault.
MAX_STEPS = 16

MAX_BYTES = 256 * 2**20


@dataclass(frozen=True, eq=False)
class ScriptTensor:
    """A tensor as an op finds it. With a `source` it is written so, and otherwise its values are still needed."""

    number: int
    values: Tensor
    geometry: Geometry | None = None  # if it is not contiguous
    name: str = ""
    device: str = "cpu"
    requires_grad: bool = False
    source: str = ""
    in_other_run: str = "{}"  # what the second of two runs is given in its place
    fixed_dims: tuple[int, ...] = ()  # those in which that differs

    def cropped(self, dims: Iterable[int], size: int, *, from_the_end: bool) -> Self:
        values = self.values
        for dim in dims:
            values = values.narrow(dim, values.shape[dim] - size if from_the_end else 0, size)
        geometry = self.geometry and self.geometry.for_another_shape(self.values.shape, values.shape)
        return replace(self, values=values.clone(memory_format=torch.contiguous_format), geometry=geometry)


@dataclass(frozen=True, eq=False)
class Statement:
    """One op. Its `text` has a field for each of its inputs, and it is made `times` times over its own result."""

    position: int
    site: Site
    text: str
    inputs: tuple[ScriptTensor, ...]
    outputs: tuple[int | None, ...]  # the numbers of what it returns
    returns_several: bool = False
    writes: bool = False
    incoming: ScriptTensor | None = None  # the gradient that its backward pass was given
    times: int = 1


@dataclass(frozen=True)
class Program:
    """`windows` are the sets of steps that may show the fault, the likeliest first. With none, `why_not` says why."""

    windows: list[tuple[Statement, ...]] = field(default_factory=list)
    readers: dict[int, set[int]] = field(default_factory=dict)  # the positions of the ops that read each variable
    why_not: str = ""


def variable_of(value: Value) -> ScriptTensor:
    tensor = value.tensor
    geometry = Geometry(tensor.stride(), value.offset % 16)  # an offset matters only for the alignment
    is_usual = geometry == Geometry(contiguous_strides(tensor.shape)) or not tensor.numel()
    values = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).resolve_conj()
    facts = value.name, str(tensor.device), value.requires_grad
    return ScriptTensor(value.variable, values, None if is_usual else geometry, *facts)


def _step(recording: Recording, event: Event[Value], position: int) -> Statement:
    result = recording.results.get(event, Slot(0))
    returned = list(result) if isinstance(result, tuple | list) else [result]
    numbers = [value.variable for value in event.outputs] or [-1 - position]  # an op that failed has made nothing
    nodes = (node for node in recording.events.values() if node.forward == event.key and node.inputs)
    incoming = next((variable_of(node.inputs[0]) for node in nodes), None)
    has_tensors = any(isinstance(leaf, Slot) for leaf in pytree.tree_leaves(result))
    outputs = tuple(numbers[item.position] if isinstance(item, Slot) else None for item in returned)
    read = {value.variable for value in event.inputs}
    return Statement(
        position,
        event.place.site,
        source(recording.calls[event]),
        tuple(map(variable_of, event.inputs)),
        outputs if has_tensors else (),
        returns_several=isinstance(result, tuple | list),
        writes=any(value.maker is event and value.variable in read for value in event.outputs),
        incoming=incoming,
    )


def program_of(recording: Recording, windows: Sequence[Sequence[Event[Value]]]) -> Program:
    positions = {event: position for position, event in enumerate(recording.events.values())}
    readers: dict[int, set[int]] = {}
    for event, position in positions.items():
        for value in () if event.place.backward else event.inputs:
            readers.setdefault(value.variable, set()).add(position)
    steps: dict[Event[Value], Statement] = {}
    usable, why_not = [], "" if windows else "the fault could not be traced to a torch op"
    for window in windows:
        events = sorted((event for event in set(window) if event in recording.calls), key=positions.__getitem__)
        values = (value.tensor for event in {*events, *steps} for value in event.inputs)
        if sum(tensor.numel() * tensor.element_size() for tensor in values) > MAX_BYTES:
            why_not = why_not or "its tensors are too large"
            continue
        try:
            steps |= {event: _step(recording, event, positions[event]) for event in events if event not in steps}
        except NotPlain as foreign:
            why_not = why_not or f"it needs {foreign}"
            continue
        usable += [tuple(steps[event] for event in events)] if events else []
    return Program(list(dict.fromkeys(usable)), readers, why_not)


def around(event: Event[Value]) -> list[list[Event[Value]]]:
    """The op alone, and then with more and more of those that feed it."""
    return [ancestors(event, limit) for limit in (1, 2, MAX_STEPS // 4, MAX_STEPS)]


def program_at(recording: Recording, place: Place) -> Program:
    """A line may be run many times. Its last run and its first are tried."""
    there = [event for event in recording.calls if event.place.site == place.site]
    return program_of(recording, [window for event in there[-1:] + there[:1] for window in around(event)])


def recorded_program(subject: Subject, variant: Variant, place: Place, is_fatal: bool = False) -> Program:
    """A probe. If the op there `is_fatal`, the run ends just before it."""
    recording = Recording(subject, stop_at=place if is_fatal else None)
    return program_at(recording.run(variant, one_pass(subject, gradients=place.backward)), place)


def repeated(program: Program, times: int) -> Program:
    """Its first op, made so many times over its own result."""
    return replace(program, windows=[(replace(window[0], times=times),) for window in program.windows[:1]])
