"""All that one run shows: outputs, every tensor written or stored, and gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from kernelscope.calls.call import Call
from kernelscope.calls.sites import Site
from kernelscope.calls.subject import Fresh, Subject
from kernelscope.calls.tensors import held_tensors, is_dense, is_inexact, leaves, same, share_memory
from kernelscope.engine.variant import Ref


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Observation:
    values: dict[Ref, Tensor] = field(default_factory=dict)
    forms: dict[Ref, Form] = field(default_factory=dict)
    texts: dict[str, str | bytes] = field(default_factory=dict)
    lists: list[str] = field(default_factory=list)  # outputs whose length is their own affair
    numbers: set[Ref] = field(default_factory=set)  # values that are Python's numbers
    steps: dict[Ref, float] = field(default_factory=dict)  # the largest change in each tensor that was written
    incoming: dict[Ref, tuple[int, ...]] = field(default_factory=dict)  # the shapes of the gradients fed in
    passed_through: set[Ref] = field(default_factory=set)  # those that were fed into an operand itself
    stray_writes: dict[Ref, int] = field(default_factory=dict)
    eps: float = 0  # in a run that was watched, of the narrowest float that an op made from wider ones
    error: str = ""
    error_classes: tuple[str, ...] = ()
    error_site: Site | None = None
    backward: bool = False  # whether the run got as far as a backward pass of ours

    def without_values(self) -> "Observation":
        return replace(self, values={})

    def _is_aside(self, ref: Ref) -> bool:
        return ref.kind == "stored" and ref in self.numbers

    @property
    def is_vacuous(self) -> bool:
        """Whether it has nothing but zeros and NaN, so that agreement would prove little."""
        results = (value for ref, value in self.values.items() if self.steps.get(ref) != 0 and not self._is_aside(ref))
        return not self.texts and not any(map(_holds_a_number, results))


def _holds_a_number(value: Tensor) -> bool:
    return bool((workable(value).nan_to_num(0, 0, 0) if is_inexact(value) else value).ne(0).any())


def workable(tensor: Tensor) -> Tensor:
    """In a dtype that torch can do arithmetic in, without rounding."""
    if tensor.is_complex():
        return tensor if tensor.element_size() >= 8 else tensor.to(torch.complex64)
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    is_plain_subclass = type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return tensor.as_subclass(Tensor) if is_plain_subclass else tensor


def shared_memory(subject: Subject, call: Call, output: Any) -> frozenset[tuple[str, str]]:
    """Pairs of an output, and an argument, weight or other output whose memory it shares."""
    # A compiled or wrapped function may have other names for its arguments.
    given = dict(zip(subject.call.argument_names(), call.args, strict=True)) | call.kwargs
    others = {path: tensor for name, value in given.items() for path, tensor in held_tensors(value, name).items()}
    others |= {operand.name: operand.holder for operand in subject.with_role("parameter", "buffer")}
    pairs = set()
    for path, tensor in held_tensors(output).items():
        if is_dense(tensor):
            pairs |= {(path, name) for name, other in others.items() if is_dense(other) and share_memory(tensor, other)}
            others[path] = tensor
    return frozenset(pairs)


def largest_change(before: Tensor, after: Tensor) -> float:
    if same(before, after):
        return 0
    if before.shape != after.shape or not is_inexact(after):
        return float("inf")
    return float((workable(after) - workable(before)).abs().nan_to_num(float("inf")).max())


@dataclass
class Recorder:
    """Fills an observation. `keep` makes what is kept of a value, which must outlive the run's memory."""

    subject: Subject
    keep: Callable[[Ref, Tensor], Tensor]
    skips_sparse: bool = False  # made dense, such a tensor might not fit
    seen: Observation = field(default_factory=Observation)

    def add(self, ref: Ref, tensor: Tensor) -> None:
        if self.skips_sparse and tensor.layout != torch.strided:
            return
        self.seen.forms[ref] = Form(tuple(tensor.shape), tensor.dtype)
        self.seen.values[ref] = self.keep(ref, _plain(tensor))

    def add_output(self, output: Any) -> None:
        """Numbers and arrays count as tensors."""
        for path, leaf in leaves(output, "output"):
            if isinstance(leaf, list):
                self.seen.lists.append(path)
            elif isinstance(leaf, str | bytes):
                self.seen.texts[path] = leaf[:]  # of the plain type, which pickles
            elif isinstance(leaf, Tensor):
                if not leaf.is_meta:
                    self.add(Ref("output", path), leaf)
            elif (array := numpy.array(leaf)).dtype.kind in "biufc":
                self._add_numbers(Ref("output", path), array)
            elif array.dtype.kind in "SU":
                self.seen.texts[path] = array.tobytes()

    def add_writes(self, fresh: Fresh, before: Mapping[str, Tensor], *, every: bool = False) -> None:
        """`before` has the operands that may have been written, as the run found them. Not `every` one need be kept."""
        for path, start in before.items():
            ref, after = Ref("tensor", path), fresh.tensors[path].detach()
            step = largest_change(start.to(after.device), after)
            if step or every or path in self.subject.habits.written:
                self.add(ref, after)
                self.seen.steps[ref] = step

    def add_stored(self, fresh: Fresh) -> None:
        for path, name, tensor in self.subject.state.new_tensors(fresh.tensors.values()):
            self.add(Ref("stored", path, name), tensor)
        for path, name, numbers in self.subject.state.written_numbers():
            self._add_numbers(Ref("stored", path, name), numpy.array(numbers))

    def _add_numbers(self, ref: Ref, array: Any) -> None:
        self.add(ref, torch.from_numpy(array))
        if not array.ndim:
            self.seen.numbers.add(ref)

    def add_gradients(self, fresh: Fresh) -> None:
        """Those that the call has left in `.grad`. One that it has zeroed keeps what a hook saw before that."""
        for path, leaf in fresh.leaves.items():
            ref = Ref("accumulated", path)
            if leaf.is_leaf and leaf.grad is not None and (ref not in self.seen.values or leaf.grad.to_dense().any()):
                self.add(ref, leaf.grad)
