"""Running a call in a 16-bit float, cast or under autocast, and in float32 as the reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope.calls.call import Call
from kernelscope.calls.sites import Site, intercepted, op_name, site_of
from kernelscope.calls.subject import Subject
from kernelscope.engine.cuts import WHOLE, Cut
from kernelscope.engine.variant import Ref, Variant

HALVES = (torch.float16, torch.bfloat16)

# The gradient that we feed in has at most this norm, as a loss's has. With 1 in each of a million elements it would
# overflow in any model.
INCOMING_NORM = 16

Way = Literal["cast", "autocast", "as given", "float32"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def _in_float32(forward: Callable[..., Any], device: str, back_to: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, enabled=False):
        return _cast(forward(*_cast(args, torch.float32), **_cast(kwargs, torch.float32)), back_to)


def _widened(device: str, op: Call) -> Any:
    """The op with no autocast, and with float32 wherever the code names a 16-bit float."""
    if op_name(op) in ("half", "bfloat16"):
        return op.args[0].float()
    wide = pytree.tree_map_only(
        torch.dtype, lambda each: torch.float32 if each in HALVES else each, (op.args, op.kwargs)
    )
    with torch.autocast(device, enabled=False):
        return Call(op.fn, *wide)()


def _widened_on(line: Site, subject: Subject, op: Call) -> Any:
    is_there = site_of(op, subject.module_names).place == line.place
    return _widened(subject.device.type, op) if is_there else op()


def _intercepting(handle: Callable[[Call], Any], call: Call) -> Any:
    with intercepted(handle):
        return call()


def _under_autocast(device: str, dtype: torch.dtype, call: Callable[[], Any]) -> Any:
    with torch.autocast(device, dtype):
        return call()


@dataclass(frozen=True)
class Precision(Variant):
    """A cast leaves the operands at the `uncast` paths alone.

    The remedies are modules that are `kept` in float32, a line with no autocast, and a `loss_scale`.
    """

    # Below this share, no error is looked into. It is a few units in the last place of bfloat16.
    tolerance: ClassVar[float] = 0.02

    way: Way = "float32"
    dtype: torch.dtype = torch.float32
    cut: Cut = WHOLE
    is_given_in_half: bool = False
    uncast: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()
    kept_paths: frozenset[str] = frozenset()
    kept_line: Site | None = None
    loss_scale: float = 1

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.kind == "incoming":
            return values * (self.loss_scale * min(1, INCOMING_NORM / max(1, values.numel()) ** 0.5))
        values = self.cut.of(ref, values)
        if values.dtype in HALVES and (self.way == "float32" or ref.path in self.kept_paths):
            return values.float()
        is_cast = self.way == "cast" and ref.path not in self.uncast | self.kept_paths
        return values.to(self.dtype) if is_cast and values.is_floating_point() else values

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        device = subject.device.type
        weights = (operand.values.dtype for operand in subject.with_role("parameter", "argument"))
        is_cast = self.way == "cast" or (self.way == "as given" and self.dtype in weights)
        for node in subject.reached.of_type(nn.Module):
            if node.name in self.kept:
                back_to = self.dtype if is_cast else torch.float32
                node.value.forward = partial(_in_float32, node.value.forward, device, back_to)
        if self.way == "autocast" and self.kept_line:
            sparing = partial(_intercepting, partial(_widened_on, self.kept_line, subject), call)
            return partial(_under_autocast, device, self.dtype, sparing)
        if self.way == "autocast":
            return partial(_under_autocast, device, self.dtype, call)
        return (
            partial(_intercepting, partial(_widened, device), call)
            if self.way == "float32" and self.is_given_in_half
            else call
        )

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        if value.is_complex():
            return value.to(torch.complex64)
        return value.float() if value.is_floating_point() else value

    def reference(self) -> Self:
        return replace(self, way="float32", dtype=torch.float32, uncast=frozenset(), kept_line=None)

    def keeping(self, subject: Subject, modules: tuple[str, ...]) -> Self:
        inside = tuple(f"{name}." for name in modules)
        paths = frozenset(path for path, operand in subject.operands.items() if operand.name.startswith(inside))
        return replace(self, kept=modules, kept_paths=paths)

    @property
    def name(self) -> str:
        dtype = dtype_name(self.dtype)
        return {"cast": f"cast to {dtype}", "autocast": f"under {dtype} autocast"}.get(self.way, f"in {dtype}")
