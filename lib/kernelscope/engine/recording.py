"""A run with the values of every op kept, so that a wrong value can be followed back, and an op made again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from kernelscope.call.call import Call
from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_dense, memory_of, same, twin
from kernelscope.engine.observe import BACKWARD, FORWARD, Options
from kernelscope.engine.trail import Event, Place, Trail
from kernelscope.engine.variant import Ref, Variant
from kernelscope.measure.machine import free_memory

# Of the memory that is free. Two recordings are held at a time, beside the run itself.
MEMORY_SHARE = 0.25

# These hand a tensor's memory to code that torch does not see, such as a Triton kernel, C or NumPy.
EXPOSING = ("data_ptr", "numpy", "array", "untyped_storage", "dlpack", "cuda_array_interface")
FOREIGN_KERNEL = "a kernel outside torch"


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
    return BACKWARD if gradients and subject.behavior.differentiated else FORWARD


class _Stop(Exception):
    """The run ends before an op that would end its process."""


@dataclass
class Recording(Trail[Value]):
    """The ops whose keys are `mended` get those results in place of their own."""

    stop_at: Place | None = None
    mended: Mapping[object, list[Tensor]] = field(default_factory=dict)
    allocations: dict[Event[Value], Place] = field(default_factory=dict)  # of what each foreign kernel wrote to
    _exposed: dict[int, Event[Value]] = field(default_factory=dict)  # by storage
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
        if isinstance(tensor, torch.nn.Parameter) and tensor.is_contiguous() and not self.subject.behavior.keeps_state:
            return tensor.data
        self._room -= tensor.numel() * tensor.element_size()
        if self._room < 0:
            raise MemoryError("a copy of every op's result does not fit")
        return twin(tensor)

    def _value(self, tensor: Tensor, maker: Event[Value] | None) -> Value:
        earlier: Value | None = self._values.get(tensor)
        version = 0 if tensor.is_inference() else tensor._version
        storage = tensor.untyped_storage().data_ptr()
        if earlier and earlier.version == version:
            # A fused optimizer and a foreign kernel write without counting that as a version.
            if not (maker or storage in self._exposed) or same(earlier.tensor, tensor.detach()):
                return earlier
            if not maker:
                return self._written_unseen(tensor, earlier, self._exposed[storage])
        if earlier and maker:
            self._writers[storage] = maker
        elif earlier:  # it was written through a view
            maker = self._writers.get(storage)
        variable = earlier.variable if earlier else next(self._variables)
        facts = int(tensor.storage_offset()), tensor.requires_grad, version, self._names.get(id(tensor), "")
        value = self._values[tensor] = Value(variable, self._copy(tensor), *facts, maker)
        return value

    def _unseen(self, site: Site, inputs: list[Value], tensors: list[Tensor]) -> Event[Value]:
        """An event for code whose ops cannot be watched."""
        key = self._key(site)
        event = self.events[key] = Event(key, Place(site), inputs)
        event.outputs = self.made(event, tensors)
        return event

    def _written_unseen(self, tensor: Tensor, earlier: Value, exposing: Event[Value]) -> Value:
        site = exposing.place.site
        alike = (event for event in self._exposed.values() if event.place.site.source == site.source)
        inputs = [value for event in alike for value in event.inputs if value is not earlier]
        event = self._unseen(
            replace(site, op=FOREIGN_KERNEL, library=None if site.source else site.library), inputs, [tensor]
        )
        if earlier.maker:
            self.allocations[event] = earlier.maker.place
        return event.outputs[0]

    def _after_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        """Where no op was seen to make its result, as in TorchScript, the module stands for its ops."""
        with torch._C.DisableTorchFunction():
            unseen = [tensor for tensor in memory_of(output) if tensor not in self._values]
            if unseen and (name := self.subject.module_names.get(id(module))):
                self._unseen(Site("", name), self.kept(memory_of(args)), unseen)

    def run(self, variant: Variant, options: Options) -> Self:
        with register_module_forward_hook(self._after_module):
            return super().run(variant, options)

    def _all(self, tensors: list[Tensor], maker: Event[Value] | None) -> list[Value]:
        with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
            return [self._value(tensor, maker) for tensor in tensors]

    def kept(self, tensors: list[Tensor]) -> list[Value]:
        return self._all(tensors, None)

    def made(self, event: Event[Value], tensors: list[Tensor]) -> list[Value]:
        for tensor, right in zip(tensors, self.mended.get(event.key, ()), strict=False):
            with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
                tensor.data = torch.empty_like(tensor).copy_(right)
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
        if event.inputs and event.place.site.op in EXPOSING:
            with torch._C.DisableTorchFunction():
                self._exposed[memory_of(op.args)[0].untyped_storage().data_ptr()] = event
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


def ancestors(event: Event[Value], limit: int) -> list[Event[Value]]:
    """The op itself and those that feed it, the nearest first."""
    found = [event]
    for each in found:
        if len(found) < limit:
            found += dict.fromkeys(v.maker for v in each.inputs if v.maker and v.maker not in found)
    return found[:limit]
