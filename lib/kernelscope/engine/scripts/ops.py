"""One recorded op as Python source. Its tensors are left as fields, such as `{0}`, for `str.format`."""

import math
import re
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call, name_of, signature
from kernelscope.engine.recording import Slot

NAMESPACES: dict[str, ModuleType] = {
    "torch": torch,
    "F": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "matmul": "@", "pow": "**"}
CONSTANTS = (int, torch.dtype, torch.memory_format, torch.layout, type(None))


class NotPlain(Exception):
    """The op, or one of its arguments, is not torch's own. The text names it."""


def literal(value: Any) -> str:
    if isinstance(value, Slot):
        return f"{{{value.position}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, str | torch.device):
        return repr(str(value)).replace("{", "{{").replace("}", "}}")
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if isinstance(value, (*CONSTANTS, complex)):
        return repr(value)
    raise NotPlain(f"a {type(value).__name__}")


def _index(index: Any) -> str:
    if isinstance(index, tuple) and index:
        return ", ".join(map(_index, index))
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step)
        return ":".join("" if bound is None else literal(bound) for bound in bounds).removesuffix(":")
    return "..." if index is Ellipsis else literal(index)


def _arguments(op: Call, skipped: int = 0) -> str:
    """Keywords that only repeat a default are left out."""
    known = signature(op.fn) if hasattr(op.fn, "__code__") else None
    defaults = {name: repr(parameter.default) for name, parameter in known.parameters.items()} if known else {}
    keywords = [f"{name}={literal(value)}" for name, value in op.kwargs.items() if repr(value) != defaults.get(name)]
    return ", ".join([*map(literal, op.args[skipped:]), *keywords])


def _method(op: Call, name: str) -> str:
    own, bare = literal(op.args[0]), name.strip("_") if name.endswith("__") else name
    if bare in ("getitem", "setitem"):
        item = f"{own}[{_index(op.args[1])}]"
        return item if bare == "getitem" else f"{item} = {literal(op.args[2])}"
    if len(op.args) == 2 and not op.kwargs:
        if bare in OPERATORS:
            return f"{own} {OPERATORS[bare]} {literal(op.args[1])}"
        if bare in ("rsub", "rdiv"):
            return f"{literal(op.args[1])} {OPERATORS[bare[1:]]} {own}"
    return f"{own}.{name}({_arguments(op, 1)})"


def source(op: Call) -> str:
    name = name_of(op.fn)
    if name == "__get__":
        return f"{literal(op.args[0])}.{name_of(op.fn.__self__)}"  # type: ignore[attr-defined]
    if isinstance(op.fn, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        if not str(op.fn).startswith("aten."):
            raise NotPlain(f"the custom op {op.fn}")
        return f"torch.ops.{op.fn}({_arguments(op)})"
    is_method = getattr(op.fn, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
    if is_method and hasattr(Tensor, name) and op.args:
        return _method(op, name)
    for prefix, namespace in NAMESPACES.items():
        for candidate in (name, name.partition("_")[2]):  # torch.linalg.inv is called linalg_inv
            if getattr(namespace, candidate, None) is op.fn:
                return f"{prefix}.{candidate}({_arguments(op)})"
    raise NotPlain(name)


def with_number(text: str, old: float, new: str) -> str:
    """An op's text, with something else wherever this number stands in it."""
    return re.sub(rf"(?<![\w.{{-]){re.escape(literal(old))}(?![\w.}}])", new, text)
