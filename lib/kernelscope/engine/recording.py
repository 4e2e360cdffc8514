"""A run with the values of every op kept, so that a wrong value can be followed back, and an op made again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from kernelscope.calls.call import Call
from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_dense, same, twin
from kernelscope.engine.observe import Options
from kernelscope.engine.trail import Event, Place, Trail
from kernelscope.engine.variant import Ref
from kernelscope.measure.machine import free_memory

# Of the memory that is free. Two recordings are held at a time, beside the run itself.
MEMORY_SHARE = 0.25


@dataclass(eq=False)
class Value:
    """One tensor at one moment. A write gives the same `variable` a new value."""

    variable: int
    tensor: Tensor  # with its own strides
    offset: int
    requires_grad: bool
    version: int
    name: str = ""  # of an operand
    maker: "Event[Value] | None" = None


@dataclass(frozen=True)
class Slot:
    """Stands for an op's input, by its position among the op's tensors."""

    position: int


def _without_tensors(tree: Any) -> Any:
    positions = count()
    return pytree.tree_map(lambda leaf: Slot(next(positions)) if is_dense(leaf) else leaf, tree)


def one_pass(subject: Subject, *, gradients: bool) -> Options:
    """The call is made once: as the user makes it, or with a backward pass of ours."""
    return Options(forward=False) if gradients and subject.habits.differentiated else Options(backward=False)


class _Stop(Exception):
    """The run ends before an op that would end its process."""


@dataclass
class Recording(Trail[Value]):
    stop_at: Place | None = None
    calls: dict[Event[Value], Call] = field(default_factory=dict)  # each op with slots for its tensors
    results: dict[Event[Value], Any] = field(default_factory=dict)  # what it returned, likewise
    outputs: dict[str, Event[Value]] = field(default_factory=dict)  # our own last op on each output, by its path
    _values: Any = field(default_factory=WeakIdKeyDictionary)
    _writers: dict[int, Event[Value]] = field(default_factory=dict)  # by storage
    _variables: Iterator[int] = field(default_factory=count)
    _room: float = field(default_factory=lambda: MEMORY_SHARE * free_memory())

    @cached_property
    def _names(self) -> dict[int, str]:
        return {id(operand.holder): operand.name for operand in self.subject.operands.values()}

    def _copy(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_contiguous() and not self.subject.habits.keeps_state:
            return tensor.data
        self._room -= tensor.numel() * tensor.element_size()
        if self._room < 0:
            raise MemoryError("a copy of every op's result does not fit")
        return twin(tensor)

    def _value(self, tensor: Tensor, maker: Event[Value] | None) -> Value:
        earlier: Value | None = self._values.get(tensor)
        version = 0 if tensor.is_inference() else tensor._version
        # A fused optimizer writes without counting that as a version.
        if earlier and earlier.version == version and (not maker or same(earlier.tensor, tensor.detach())):
            return earlier
        storage = tensor.untyped_storage().data_ptr()
        if earlier and maker:
            self._writers[storage] = maker
        elif earlier:  # it was written through a view
            maker = self._writers.get(storage)
        variable = earlier.variable if earlier else next(self._variables)
        facts = int(tensor.storage_offset()), tensor.requires_grad, version, self._names.get(id(tensor), "")
        value = self._values[tensor] = Value(variable, self._copy(tensor), *facts, maker)
        return value

    def _all(self, tensors: list[Tensor], maker: Event[Value] | None) -> list[Value]:
        with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
            return [self._value(tensor, maker) for tensor in tensors]

    def kept(self, tensors: list[Tensor]) -> list[Value]:
        return self._all(tensors, None)

    def made(self, event: Event[Value], tensors: list[Tensor]) -> list[Value]:
        return self._all(tensors, event)

    def note(self, place: Place | None, *_: object) -> None:
        if place and place == self.stop_at:
            raise _Stop
        super().note(place)

    def make(self, event: Event[Value], op: Call) -> Any:
        if event.of_output is not None:
            self.outputs[event.of_output] = event
        elif event.key:
            self.calls[event] = Call(op.fn, *_without_tensors((op.args, op.kwargs)))
        output = super().make(event, op)
        self.results[event] = _without_tensors(output)
        return output

    def again(self, event: Event[Value], tensors: Sequence[Tensor]) -> list[Tensor]:
        """What the op gives for these inputs, in the order of the event's outputs. They may be written to."""
        call = self.calls[event]
        args, kwargs = pytree.tree_map_only(Slot, lambda slot: tensors[slot.position], (call.args, call.kwargs))
        with torch.no_grad():
            return [*filter(is_dense, pytree.tree_leaves(call.fn(*args, **kwargs))), *tensors]

    def last_to_touch(self, ref: Ref) -> Event[Value] | None:
        """The op that hands out an output, or the last that wrote to an operand."""
        if ref.kind == "output":
            return self.outputs.get(ref.path)
        name = ref.name(self.subject) if ref.kind == "tensor" else None
        made = (value for event in reversed(self.events.values()) for value in event.outputs)
        return next((value.maker for value in made if value.name == name and value.maker), None)


# How far the first value is from the second, or 0 if that does not matter.
Badness = Callable[[Tensor, Tensor], float]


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
    """The ops that passed a wrong value on to this one. The last of them was given right values."""
    way = [start]
    while other := theirs.events.get(way[-1].key):
        position = worst(way[-1].inputs, other.inputs, badness)
        if position is None or not (maker := way[-1].inputs[position].maker):
            break
        way.append(maker)
    return way


def ancestors(event: Event[Value], limit: int) -> list[Event[Value]]:
    """The op itself and those that feed it, the nearest first."""
    found = [event]
    for each in found:
        if len(found) < limit:
            found += dict.fromkeys(v.maker for v in each.inputs if v.maker and v.maker not in found)
    return found[:limit]
