"""All that one run shows: outputs, every tensor written or stored, and gradients."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import Site
from kernelscope.call.subject import Fresh, Subject
from kernelscope.call.tensors import held_tensors, is_dense, is_inexact, same, share_memory
from kernelscope.engine.outputs import Kind, leaves_of
from kernelscope.engine.variant import Ref


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass
class Observation:
    values: dict[Ref, Tensor] = field(default_factory=dict)
    forms: dict[Ref, Form] = field(default_factory=dict)
    kinds: dict[Ref, Kind] = field(default_factory=dict)  # of the values that the call does not give as tensors
    lists: list[str] = field(default_factory=list)  # outputs whose length is their own affair
    caches: list[str] = field(default_factory=list)  # outputs that are state for the next call, and no answer
    unknown: dict[str, str] = field(default_factory=dict)  # outputs that cannot be compared, with their types
    asides: set[Ref] = field(default_factory=set)  # buffers that were written, and tensors that were stored
    spoiled: list[Ref] = field(default_factory=list)  # weights, buffers and optimizer state that were finite before
    shared: frozenset[tuple[str, str]] = frozenset()  # an output, and an input or output whose memory it shares
    facts: Any = None  # the variant's own
    steps: dict[Ref, float] = field(default_factory=dict)  # the largest change in each tensor that was written
    incoming: dict[Ref, tuple[int, ...]] = field(default_factory=dict)  # the shapes of the gradients fed in
    passed_through: set[Ref] = field(default_factory=set)  # those that were fed into an operand itself
    stray_writes: dict[Ref, int] = field(default_factory=dict)
    eps: float = 0  # in a run that was watched, of the narrowest float that an op made from wider ones
    rounding: dict[Ref, float] = field(default_factory=dict)  # likewise, of the narrowest that went into each value
    rounds_bytes: bool = False  # it computes in 8-bit integers, as on images, where kernels round either way
    error: str = ""
    is_lost: bool = False  # the error is a crash or a hang
    error_classes: tuple[str, ...] = ()
    error_site: Site | None = None
    backward: bool = False  # whether the run got as far as a backward pass of ours

    def without_values(self) -> "Observation":
        return replace(self, values={})

    def is_plain(self, ref: Ref) -> bool:
        """Whether it is a Python number or a text, as a clock's reading would be."""
        return self.kinds.get(ref) in ("number", "text")

    def is_in_a_cache(self, ref: Ref) -> bool:
        return ref.kind == "output" and any(ref.path.startswith((f"{path}.", f"{path}[")) for path in self.caches)

    @property
    def is_vacuous(self) -> bool:
        """Whether its results are nothing but zeros and NaN, so that agreement would prove little."""
        refs = [ref for ref in self.values if self.steps.get(ref) != 0 and ref.kind != "gradient"]
        refs = [ref for ref in refs if not self.is_in_a_cache(ref) and self.values[ref].numel()]
        refs = [ref for ref in refs if not (ref.kind == "stored" and self.is_plain(ref))]
        if any(ref.kind == "output" and not self.is_plain(ref) for ref in refs):  # counts and labels only go with it
            refs = [ref for ref in refs if ref not in self.asides]
            refs = [ref for ref in refs if not self.is_plain(ref) or is_inexact(self.values[ref])]
        return not any(_holds_a_number(self.values[ref]) for ref in refs)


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
    named = [*others.items(), *((each.name, each.holder) for each in subject.with_role("parameter", "buffer"))]
    pairs = set()
    for path, tensor in held_tensors(output).items():
        if is_dense(tensor):
            pairs |= {(path, name) for name, other in named if is_dense(other) and share_memory(tensor, other)}
            named.append((path, tensor))
    return frozenset(pairs)


def largest_change(before: Tensor, after: Tensor) -> float:
    if same(before, after):
        return 0
    if before.shape != after.shape or not is_inexact(after):
        return float("inf")
    return float((workable(after) - workable(before)).abs().nan_to_num(float("inf")).max())


def has_nan(tensor: Tensor) -> bool:
    return is_inexact(tensor) and bool(workable(tensor).isnan().any())


def is_finite(tensor: Tensor) -> bool:
    return bool(workable(tensor).isfinite().all())


def _is_spoiled(before: Tensor, after: Tensor, role: str) -> bool:
    """A buffer may rightly become infinite, as a running maximum or a mask does."""
    return is_inexact(after) and is_finite(before) and (has_nan(after) if role == "buffer" else not is_finite(after))


@dataclass
class Observer:
    """Fills an observation. `keep` makes what is kept of a value, which must outlive the run's memory."""

    subject: Subject
    keep: Callable[[Ref, Tensor], Tensor]
    seen: Observation = field(default_factory=Observation)

    def __post_init__(self) -> None:
        has_bytes = any(each.values.dtype in (torch.uint8, torch.int8) for each in self.subject.arguments)
        self.seen.rounds_bytes = has_bytes and not self.subject.with_role("parameter")

    def add(self, ref: Ref, tensor: Tensor) -> None:
        self.seen.forms[ref] = Form(tuple(tensor.shape), tensor.dtype)
        self.seen.values[ref] = self.keep(ref, _plain(tensor))

    def add_output(self, output: Any) -> None:
        for leaf in leaves_of(output, self.subject.reached.nodes):
            if leaf.values is not None:
                self.add(ref := Ref("output", leaf.path), leaf.values)
                if leaf.kind != "tensor":
                    self._came_as(ref, leaf.kind)
            elif leaf.kind == "unknown":
                self.seen.unknown[leaf.path] = leaf.type_name
            elif leaf.kind == "cache":
                self.seen.caches.append(leaf.path)
            if leaf.kind == "list" or (
                leaf.kind in ("number", "text") and leaf.values is not None and leaf.values.ndim
            ):
                self.seen.lists.append(leaf.path)

    def add_writes(self, fresh: Fresh, before: Mapping[str, Tensor]) -> None:
        """`before` has the operands that may have been written, as the run found them."""
        for path, start in before.items():
            ref, after = Ref("tensor", path), fresh.tensors[path].detach()
            step = largest_change(start.to(after.device), after)
            if step or path in self.subject.behavior.written:
                self.add(ref, after)
                self.seen.steps[ref] = step
            if (role := self.subject.operands[path].role) == "buffer":
                self.seen.asides.add(ref)
            if step == math.inf and role in ("parameter", "buffer", "state") and _is_spoiled(start, after, role):
                self.seen.spoiled.append(ref)

    def add_stored(self, fresh: Fresh) -> None:
        for path, name, tensor in self.subject.state.new_tensors(fresh.tensors.values()):
            self.add(ref := Ref("stored", path, name), tensor)
            self.seen.asides.add(ref)
        for path, name, numbers in self.subject.state.written_numbers():
            self.add(ref := Ref("stored", path, name), values := torch.from_numpy(numpy.array(numbers)))
            self._came_as(ref, "array" if values.ndim else "number")

    def _came_as(self, ref: Ref, kind: Kind) -> None:
        self.seen.kinds[ref] = kind
        self.seen.rounding.pop(ref, None)  # no op made it

    def add_gradients(self, fresh: Fresh) -> None:
        """Those that the call has left in `.grad`. One that it has zeroed keeps what a hook saw before that."""
        for path, leaf in fresh.leaves.items():
            ref = Ref("accumulated", path)
            if leaf.is_leaf and leaf.grad is not None and (ref not in self.seen.values or leaf.grad.to_dense().any()):
                self.add(ref, leaf.grad)
