"""What is known of a node from its target alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

# OpenVINO's word for a change of layout or type. All but a clone return their input when it is as asked already.
REORDERS = {"clone", "contiguous", "to", "float", "double", "half", "bfloat16"}

# Ops that can write their result into a concat's buffer, and that keep a floating-point operand's type.
WITH_OUT: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name) for name in ("add", "sub", "mul", "neg", "exp", "sin", "cos", "tanh")
}

# Ops whose result shares no memory with their operands, and those whose result may be that of their first.
NEW_MEMORY = {*WITH_OUT, "cat", "clone", "index_select", "sum", "matmul", "scaled_dot_product_attention", "fft_rfft"}
MAY_ALIAS = {*REORDERS, "narrow", "flatten"} - NEW_MEMORY


def name_of(node: fx.Node) -> str:
    """The op's name, whether it is called as a method or a function, and "" for a module or the user's function."""
    if node.op == "call_method":
        return str(node.target)
    home = (getattr(node.target, "__module__", None) or "").split(".")[0]
    return str(getattr(node.target, "__name__", "")) if home in ("torch", "_operator") else ""


def is_call(node: fx.Node) -> bool:
    return node.op.startswith("call_")


def is_known(node: fx.Node) -> bool:
    """Whether it surely writes to nothing. A write would show through the alias that a skip makes."""
    return not is_call(node) or (name_of(node) in NEW_MEMORY | MAY_ALIAS and "out" not in node.kwargs)


class Gather(NamedTuple):
    data: fx.Node
    dim: int
    indices: fx.Node


class Concat(NamedTuple):
    parts: list[fx.Node]
    dim: int


def as_gather(node: fx.Node) -> Gather | None:
    given: dict[str, Any] = dict(zip(("input", "dim", "index"), node.args, strict=False)) | node.kwargs
    return Gather(given["input"], given["dim"], given["index"]) if name_of(node) == "index_select" else None


def as_concat(node: fx.Node) -> Concat | None:
    given: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
    return Concat(list(given["tensors"]), given.get("dim", 0)) if name_of(node) == "cat" else None
