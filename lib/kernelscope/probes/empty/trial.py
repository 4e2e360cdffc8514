"""One run of the user's call on resized arguments, real or fake. Only for a probe's own process."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from kernelscope.errors import describe_exception
from kernelscope.measure.cases import Call
from kernelscope.measure.child import is_out_of_memory
from kernelscope.measure.operands import Slot, find_attribute_slots, find_slots, output_tensors
from kernelscope.probes.layouts.trial import GRADIENT, is_inexact

Tensors = Mapping[str, Tensor]


class Axis(NamedTuple):
    slot: str
    dim: int


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Subject:
    """A call, and what its first runs have shown about it."""

    call: Call
    slots: list[Slot]
    holders: frozenset[int] = frozenset()  # the ids of the arguments that keep tensors in their attributes
    resized: frozenset[str] = frozenset()  # `out=` tensors, which the call gives their shape
    written: frozenset[str] = frozenset()
    differentiated: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # the outputs that have a gradient

    @property
    def arguments(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.in_module]

    def tensors(self, axes: Sequence[Axis] = (), size: int = 0) -> dict[str, Tensor]:
        """The arguments with these axes cut or repeated to `size`, so that labels and indices stay in range."""
        tensors = {s.name: s.values.new_empty(0) if s.name in self.resized else s.values for s in self.arguments}
        for name, dim in axes:
            values = tensors[name]
            repeats = -(-size // values.shape[dim])
            tensors[name] = (torch.cat([values] * repeats, dim) if repeats > 1 else values).narrow(dim, 0, size)
        return tensors


@dataclass
class Seen:
    """Outputs, written arguments and gradients, by name. `values` stays in the probe's process."""

    forms: dict[str, Form] = field(default_factory=dict)
    values: dict[str, Tensor] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)  # the outputs that the backward pass started from
    lists: list[str] = field(default_factory=list)  # outputs that are lists, whose length is their own affair
    error: str = ""
    exception: BaseException | None = None

    def portable(self) -> "Seen":
        return replace(self, values={}, exception=None)


def subject_of(call: Call) -> Subject:
    slots = find_slots(call)
    held, holders = find_attribute_slots(call, slots)
    return Subject(call, [*slots, *held], frozenset(holders))


def _lists(value: Any, name: str = "output") -> Iterator[str]:
    if isinstance(value, list):
        yield name
    elif isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _lists(item, f"{name}[{key!r}]")


def _prepare(
    subject: Subject, tensors: Tensors, backward: bool, convert: Callable[[Tensor], Tensor]
) -> tuple[Call, dict[str, Tensor], dict[str, Tensor]]:
    """The call on copies, the copies by name, and the leaves to differentiate by."""
    passed, leaves, swaps = {}, {}, dict[int, Any]()
    for slot in subject.slots:
        wanted = backward and slot.name in subject.differentiated
        if slot.in_module:
            tensor = slot.holder
        else:
            tensor = convert(tensors[slot.name])
            tensor.requires_grad_(wanted or (slot.holder.requires_grad and slot.holder.is_leaf and not backward))
            # Autograd refuses a write to a leaf, but not to a copy of it.
            passed[slot.name] = tensor.clone() if wanted and slot.name in subject.written else tensor
            swaps[id(slot.holder)] = passed[slot.name]
        if wanted:
            leaves[slot.name] = tensor

    def swap(leaf: Any) -> Any:
        return copy.deepcopy(leaf, swaps) if id(leaf) in subject.holders else swaps.get(id(leaf), leaf)

    return Call(subject.call.fn, *tree_map(swap, (subject.call.args, subject.call.kwargs))), passed, leaves


def reset(subject: Subject) -> None:
    """Give the next run the random numbers and the modules' buffers that the last one had."""
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(0)
    random.seed(0)
    numpy.random.seed(0)
    for slot in subject.slots:
        if slot.role == "buffer":
            slot.holder.data = slot.values.clone()


def run(subject: Subject, tensors: Tensors, backward: bool, convert: Callable[[Tensor], Tensor] = torch.clone) -> Seen:
    seen = Seen()
    try:
        with torch.set_grad_enabled(backward or torch.is_grad_enabled()):
            call, passed, leaves = _prepare(subject, tensors, backward, convert)
            output = call()
            outputs = dict(output_tensors(output))
            seen.lists = list(_lists(output))
            seen.values = outputs | {name: passed[name] for name in passed if name in subject.written}
            seen.sources = [name for name, tensor in outputs.items() if leaves and tensor.requires_grad]
            if seen.sources:
                sources = [outputs[name] for name in seen.sources]
                incoming = [torch.ones_like(source) for source in sources]
                gradients = torch.autograd.grad(sources, list(leaves.values()), incoming, allow_unused=True)
                named = zip(leaves, gradients, strict=True)
                seen.values |= {GRADIENT + name: g.to_dense() for name, g in named if g is not None}
        seen.values = {name: value.detach() for name, value in seen.values.items()}
        seen.forms = {name: Form(tuple(value.shape), str(value.dtype)) for name, value in seen.values.items()}
    except Exception as error:
        if is_out_of_memory(error):
            raise
        seen.error, seen.exception = describe_exception(error), error
    return seen


def observe(subject: Subject, tensors: Tensors, backward: bool = False) -> Seen:
    reset(subject)
    return run(subject, tensors, backward)


def forms_at(subject: Subject, axes: Sequence[Axis], size: int, backward: bool = False) -> Seen:
    return observe(subject, subject.tensors(axes, size), backward).portable()


def same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())


def first_run(call: Call) -> tuple[Subject, Seen]:
    """Make the call on its own arguments, to learn what it writes to and what it reshapes."""
    subject = subject_of(call)
    everything = frozenset(slot.name for slot in subject.arguments)
    seen = observe(replace(subject, written=everything), subject.tensors())
    if seen.error:
        return subject, seen
    written = {s.name for s in subject.arguments if s.role == "out" or not same(seen.values[s.name], s.values)}
    subject = replace(subject_of(call), written=frozenset(written))  # a lazy module has its parameters by now
    if outs := frozenset(slot.name for slot in subject.slots if slot.role == "out"):
        resizing = replace(subject, resized=outs)
        again = observe(resizing, resizing.tensors())
        if not again.error and all(again.forms[name] == seen.forms[name] for name in outs):
            subject = resizing
    forms = {name: form for name, form in seen.forms.items() if name not in everything - written}
    return subject, replace(seen.portable(), forms=forms)


def differentiable(subject: Subject) -> tuple[tuple[str, ...], Seen]:
    """What the call as given can be differentiated by, and a run that shows it or why there is nothing."""
    if any(slot.role == "out" for slot in subject.slots):
        return (), Seen()
    arguments = [slot.name for slot in subject.arguments if is_inexact(slot.values)]
    parameters = tuple(slot.name for slot in subject.slots if slot.role == "parameter" and slot.holder.requires_grad)

    def attempt(names: tuple[str, ...]) -> Seen:
        return observe(replace(subject, differentiated=names), subject.tensors(), backward=True).portable()

    names = (*arguments, *parameters)
    if not (whole := attempt(names)).error:
        return names if whole.sources else (), whole
    # Some arguments, such as running statistics, admit no gradient.
    groups = [*((name,) for name in arguments), parameters]
    names = tuple(name for group in groups if group and not attempt(group).error for name in group)
    return (names, seen) if names and (seen := attempt(names)).sources and not seen.error else ((), whole)
