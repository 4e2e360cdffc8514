"""Running a call in a 16-bit float, cast or under autocast, and in float32 as the reference."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call
from kernelscope.call.dispatch import Mode, eagerly
from kernelscope.call.sites import Site, at_site
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dtype_name
from kernelscope.checks.precision import rounding
from kernelscope.checks.precision.numeric_faults import OFF
from kernelscope.engine.dimensions.resizing import WHOLE, Cut
from kernelscope.engine.judge import Judge
from kernelscope.engine.variant import Ref, Variant
from kernelscope.engine.verdict import Verdict

HALVES = (torch.float16, torch.bfloat16)

# The gradient that we feed in has at most this norm, as a loss's has. With 1 in each of a million elements it would
# overflow in any model.
INCOMING_NORM = 16

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward)

Way = Literal["cast", "autocast", "as given", "float32"]


def _cast(tree: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, tree)


def _in_float32(forward: Callable[..., Any], device: str, back_to: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, enabled=False):
        return _cast(forward(*_cast(args, torch.float32), **_cast(kwargs, torch.float32)), back_to)


class _Widening(Mode):
    """Gives float32 wherever the code or autocast asks for a 16-bit float, in a backward pass too."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return op(*args, **(kwargs | {"dtype": torch.float32} if kwargs.get("dtype") in HALVES else kwargs))


class _WideProducts(Mode):
    """Multiplies 16-bit floats in float32 and rounds the result, as a GPU does. Most CPUs take far longer over them."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtypes = {each.dtype for each in args if isinstance(each, Tensor)} if op.overloadpacket in PRODUCTS else set()
        if (kwargs and "out" in kwargs) or len(dtypes) != 1 or (dtype := dtypes.pop()) not in HALVES:
            return op(*args, **(kwargs or {}))
        return _cast(op(*_cast(args, torch.float32), **(kwargs or {})), dtype)


def _without_autocast(device: str, op: Call) -> Any:
    with torch.autocast(device, enabled=False):
        return op()


def _within_range(dtype: torch.dtype, op: Call) -> Any:
    limits = torch.finfo(dtype)
    args, kwargs = pytree.tree_map_only(float, lambda n: min(max(n, limits.min), limits.max), (op.args, op.kwargs))
    return op.fn(*args, **kwargs)


def _under_autocast(device: str, dtype: torch.dtype, call: Callable[[], Any]) -> Any:
    # The cache would serve the weights of a first step to every later one in the same call.
    with torch.autocast(device, dtype, cache_enabled=False):
        return call()


@dataclass(frozen=True)
class Precision(Variant):
    """A cast leaves the operands at the `uncast` paths alone.

    The remedies are modules that are `kept` in float32, a line with no autocast, an op whose numbers are `clamped` to
    the dtype's range, and a `loss_scale`.
    """

    tolerance: ClassVar[float] = OFF

    way: Way = "float32"
    dtype: torch.dtype = torch.float32
    cut: Cut = WHOLE
    is_given_in_half: bool = False
    has_wide_products: bool = False
    uncast: frozenset[str] = frozenset()
    kept: tuple[str, ...] = ()
    kept_paths: frozenset[str] = frozenset()
    kept_line: Site | None = None
    clamped: Site | None = None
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
        run: Callable[[], Any] = call
        if self.kept_line:
            line = replace(self.kept_line, op="")
            run = partial(at_site, line, subject.module_names, partial(_without_autocast, device), call)
        if self.clamped:
            run = partial(at_site, self.clamped, subject.module_names, partial(_within_range, self.dtype), call)
        return partial(_under_autocast, device, self.dtype, run) if self.way == "autocast" else run

    @contextmanager
    def settings(self) -> Iterator[None]:
        with ExitStack() as modes:
            if self.way == "float32" and self.is_given_in_half:
                modes.enter_context(eagerly())
                modes.enter_context(_Widening())
            elif self.has_wide_products and self.way in ("cast", "autocast"):
                modes.enter_context(_WideProducts())
            yield

    def closer_look(self, judge: Judge[Any], errors: dict[Ref, float]) -> Verdict:
        return rounding.verdict(judge, self, self.dtype, errors)

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        if value.is_complex():
            return value.to(torch.complex64)
        return value.float() if value.is_floating_point() else value

    def reference(self) -> Self:
        return replace(self, way="float32", dtype=torch.float32, uncast=frozenset(), kept_line=None, clamped=None)

    def keeping(self, subject: Subject, modules: tuple[str, ...]) -> Self:
        inside = tuple(f"{name}." for name in modules)
        paths = frozenset(path for path, operand in subject.operands.items() if operand.name.startswith(inside))
        return replace(self, kept=modules, kept_paths=paths)

    @property
    def name(self) -> str:
        dtype = dtype_name(self.dtype)
        return {"cast": f"cast to {dtype}", "autocast": f"under {dtype} autocast"}.get(self.way, f"in {dtype}")
