"""Values that have no buffer, or none yet, and the buffers of concats."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy
import torch
from torch import Tensor, fx, nn

from kernelscope.kernels.kv_cache.beam_buffer import capacity_for


@dataclass(frozen=True)
class Absent:
    """All that is kept of an empty tensor."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: Tensor) -> "Absent":
        return cls(tensor.shape, tensor.dtype, tensor.device)

    def realise(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class Deferred:
    """A pointwise op that has yet to learn where its result goes."""

    op: Callable[..., Tensor]
    operands: Sequence[Any]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, op: Callable[..., Tensor], operands: Sequence[Any]) -> "Deferred | None":
        """None unless the result's shape, type and layout are plain to see."""
        first, tensors = operands[0], [operand for operand in operands if type(operand) not in (int, float)]
        if not (is_dense(first) and first.is_floating_point()) or torch.is_autocast_enabled(first.device.type):
            return None
        if not all(
            is_dense(x) and (x.dtype, x.device) == (first.dtype, first.device) and x.numel() and is_row_major(x)
            for x in tensors
        ):
            return None
        try:
            shape = torch.Size(numpy.broadcast_shapes(*(x.shape for x in tensors)))
        except ValueError:
            return None
        return cls(op, operands, shape, first.dtype, first.device)

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    def realise(self, out: Tensor | None = None) -> Tensor:
        return self.op(*self.operands, out=out)


def is_dense(value: Any) -> bool:
    """A subclass, a sparse tensor and the like are left to torch."""
    plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return plain and not (value.is_nested or value.is_quantized or value.is_meta or value.is_conj() or value.is_neg())


def is_empty(value: Any) -> bool:
    return is_dense(value) and not value.numel()


def is_row_major(tensor: Tensor) -> bool:
    """Contiguous, but for gaps between rows."""
    axes = [(size, stride) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return all(outer >= size * inner for (_, outer), (size, inner) in pairwise([*axes, (1, 1)]))


def joined_shape(parts: Sequence[Any], dim: int) -> list[int] | None:
    """The shape of a concat with elements whose parts agree in everything else, and otherwise None."""
    if not all(isinstance(part, Absent | Deferred) or is_dense(part) for part in parts):
        return None
    shape = list(parts[0].shape)
    if not -len(shape) <= dim < len(shape):
        return None
    dim %= len(shape)
    if len({(len(p.shape), p.shape[:dim], p.shape[dim + 1 :], p.dtype, p.device) for p in parts}) > 1:
        return None
    shape[dim] = sum(part.shape[dim] for part in parts)
    return shape if math.prod(shape) else None


def allocate(parts: Sequence[Any], dim: int, *, spare: bool) -> Tensor:
    shape = joined_shape(parts, dim)
    assert shape
    if spare:
        shape[dim] = capacity_for(shape[dim])
    with torch.inference_mode(False):  # a later step may append outside that mode
        return torch.empty(shape, dtype=parts[0].dtype, device=parts[0].device)


def empty_output(node: fx.Node, env: Mapping[fx.Node, Any]) -> Absent | None:
    """The node's output, if shapes alone show that it is empty. In any doubt the node runs, and torch decides."""
    values = [env[operand] for operand in node.all_input_nodes]
    devices = {value.device for value in values if isinstance(value, Tensor | Absent | Deferred)}
    if len(devices) != 1 or torch.is_autocast_enabled((device := devices.pop()).type):
        return None

    def on_meta(value: Any) -> Any:
        if isinstance(value, Absent | Deferred) or is_dense(value):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return value

    args: Any = fx.node.map_arg(node.args, lambda operand: on_meta(env[operand]))
    kwargs: Any = fx.node.map_arg(node.kwargs, lambda operand: on_meta(env[operand]))
    try:
        if node.op == "call_method":
            output = getattr(args[0], str(node.target))(*args[1:], **kwargs)
        else:
            output = node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception:
        return None
    if type(output) is not Tensor or not output.is_meta or output.layout is not torch.strided or output.numel():
        return None
    return Absent(output.shape, output.dtype, device)
