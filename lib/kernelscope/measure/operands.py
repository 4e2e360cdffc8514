"""The tensors of a call, each named by the Python expression that reaches it, and the tensors of its output."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from kernelscope.errors import UsageError
from kernelscope.measure.cases import Call

MAX_DEPTH = 8

OUT = "kwargs['out']"  # how the names of out= tensors begin

Role = Literal["argument", "out", "parameter", "buffer"]


@dataclass(frozen=True)
class Slot:
    """One tensor, however often it is passed. `holder` is the caller's object, and `values` its memory at the start."""

    name: str
    role: Role
    holder: Tensor
    values: Tensor

    @property
    def in_module(self) -> bool:
        return self.role in ("parameter", "buffer")


def as_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
    if not callable(fn):
        raise UsageError(f"fn must be a function or a module, not a {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple, not a {type(args).__name__}. One argument needs a comma: `(x,)`.")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    return Call(fn, tuple(args), dict(kwargs or {}))


def name_of(fn: Callable[..., Any]) -> str:
    fn = fn.func if isinstance(fn, partial) else fn
    # A custom op has only its qualified name.
    return str(getattr(fn, "__name__", None) or getattr(fn, "_qualname", type(fn).__name__))


def _is_dense(value: object) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and isinstance(value, Tensor) and not (value.is_nested or value.is_quantized or value.is_meta)


def find_slots(call: Call) -> list[Slot]:
    """Arguments first, then the state of `fn` if it is a module or a module's method, and of modules passed to it."""
    leaves = [
        (f"{root}{pytree.keystr(path)}", leaf)
        for root, tree in (("args", call.args), ("kwargs", call.kwargs))
        for path, leaf in pytree.tree_flatten_with_path(tree)[0]
    ]
    found: list[tuple[str, Role, Any]] = [
        (name, "out" if name.startswith(OUT) else "argument", leaf) for name, leaf in leaves
    ]
    for root, module in [("fn", call.fn), ("fn.__self__", getattr(call.fn, "__self__", None)), *leaves]:
        if isinstance(module, nn.Module):
            found += [(f"{root}.get_parameter({name!r})", "parameter", p) for name, p in module.named_parameters()]
            found += [(f"{root}.get_buffer({name!r})", "buffer", buffer) for name, buffer in module.named_buffers()]
    slots: dict[int, Slot] = {}
    # torch makes this tensor and reads it as a plain array. No caller chooses its layout or its length.
    nodes = pytree.tree_leaves((call.args, call.kwargs), lambda node: isinstance(node, PackedSequence))
    private = {id(node.batch_sizes) for node in nodes if isinstance(node, PackedSequence)}
    for name, role, tensor in found:
        if id(tensor) not in private and _is_dense(tensor) and not nn.parameter.is_lazy(tensor):
            slots.setdefault(id(tensor), Slot(name, role, tensor, tensor.detach()))
    return list(slots.values())


def _attributes(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif depth < MAX_DEPTH and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _attributes(item, f"{name}[{key!r}]", depth + 1)
    elif depth < MAX_DEPTH and not callable(value) and not inspect.ismodule(value):
        for attribute in list(getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ())):
            yield from _attributes(getattr(value, attribute, None), f"{name}.{attribute}", depth + 1)


def find_attribute_slots(call: Call, known: Sequence[Slot]) -> tuple[list[Slot], set[int]]:
    """Further tensors inside arguments such as dataclasses, and the ids of those arguments.

    `with_tensors` cannot swap these. A deep copy of the argument can, given the replacements as its memo.
    """
    slots: dict[int, Slot] = {}
    holders, seen = set(), {id(slot.holder) for slot in known}
    for root, tree in (("args", call.args), ("kwargs", call.kwargs)):
        for path, leaf in pytree.tree_flatten_with_path(tree)[0]:
            for name, tensor in () if isinstance(leaf, Tensor) else _attributes(leaf, root + pytree.keystr(path)):
                holders.add(id(leaf))
                if _is_dense(tensor) and id(tensor) not in seen:
                    slots.setdefault(id(tensor), Slot(name, "argument", tensor, tensor.detach()))
    return list(slots.values()), holders


def with_tensors(call: Call, slots: Sequence[Slot], tensors: Mapping[str, Tensor]) -> Call:
    """The call on other tensors. A module's are swapped in place, so this is only for a probe's own process."""
    for slot in slots:
        if slot.in_module:
            slot.holder.data, slot.holder.grad = tensors[slot.name], None
    swaps = {id(slot.holder): tensors[slot.name] for slot in slots if not slot.in_module}
    return Call(call.fn, *pytree.tree_map(lambda leaf: swaps.get(id(leaf), leaf), (call.args, call.kwargs)))


def _outputs(value: Any, name: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor | str | bytes]]:
    if id(value) in within or len(within) > MAX_DEPTH:
        return
    within = (*within, id(value))
    if isinstance(value, Tensor):
        if value.is_nested:
            yield from _outputs(value.unbind(), f"{name}.unbind()", within)
        elif not value.is_meta:
            yield name, value
    elif isinstance(value, str | bytes):
        yield name, value[:]  # of the plain type, which pickles
    elif isinstance(value, numpy.ndarray | numpy.number | int | float | complex):
        if (array := numpy.array(value)).dtype.kind in "biufc":
            yield name, torch.from_numpy(array)
        elif array.dtype.kind in "SU":
            yield name, array.tobytes()
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _outputs(item, f"{name}[{key!r}]", within)
    elif not callable(value) and not inspect.ismodule(value):
        for attribute in list(getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ())):
            yield from _outputs(getattr(value, attribute, None), f"{name}.{attribute}", within)


def output_tensors(output: Any) -> Iterator[tuple[str, Tensor]]:
    """Through containers and objects' attributes. Numbers and arrays count as tensors."""
    for name, value in _outputs(output, "output"):
        if isinstance(value, Tensor):
            yield name, value.dequantize() if value.is_quantized else value.to_dense()


def output_texts(output: Any) -> dict[str, str | bytes]:
    return {name: value for name, value in _outputs(output, "output") if not isinstance(value, Tensor)}
