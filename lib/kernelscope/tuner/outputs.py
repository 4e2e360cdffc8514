"""Whether the output depends on the chunk size."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_flatten

from kernelscope.measure.operands import output_tensors

# A whole output, kept from one probe to the next, would take memory from the probes. Larger ones are sampled evenly.
MAX_VALUES = 2**17

# Shares of the largest value. A new order of summation moves float32 by far less than the first; for narrower types
# it is a multiple of their precision. A difference this many times larger is no rounding.
ROUNDING = 1e-3
ROUNDING_ULPS = 16
BEYOND_ROUNDING = 20

# Rounding can swap near ties, so this share of the indices or flags may differ without a fault.
TIED_SHARE = 0.01

Agreement = Literal["same", "vacuous", "ties", "imprecise", "wrong"]


@dataclass(frozen=True)
class Digest:
    shapes: list[tuple[int, ...]]
    values: list[torch.Tensor]
    total_bytes: int


def _tensors(value: Any) -> list[torch.Tensor]:
    """A sparse tensor is left out: made dense, it might not fit."""
    dense = [leaf for leaf in tree_flatten(value)[0] if getattr(leaf, "layout", torch.strided) == torch.strided]
    return [tensor.detach() for _, tensor in output_tensors(dense)]


def _sampled(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    if count <= MAX_VALUES:
        return tensor.flatten().to("cpu", copy=True)
    step = -(-count // MAX_VALUES)
    while math.gcd(step, count) > 1:  # or the sample would keep to a few columns
        step += 1
    flat = torch.arange(count - 1, -1, -step, device=tensor.device)
    return tensor[tuple(flat // math.prod(tensor.shape[dim + 1 :]) % n for dim, n in enumerate(tensor.shape))].cpu()


def digest(output: Any, written: list[torch.Tensor]) -> Digest:
    """A function that returns nothing is judged by the arguments that it may have written to."""
    returned = _tensors(output)
    tensors = returned or _tensors(written)
    values = [torch.view_as_real(v.resolve_conj()) if v.is_complex() else v for v in map(_sampled, tensors)]
    return Digest([tuple(t.shape) for t in tensors], values, sum(t.numel() * t.element_size() for t in returned))


def _largest(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def difference(first: Digest, second: Digest) -> float:
    """The largest difference between the floating-point values of two outputs, as a share of the largest of them."""
    if first.shapes != second.shapes:
        return math.inf
    floats = [
        (a.double(), b.double()) for a, b in zip(first.values, second.values, strict=True) if a.is_floating_point()
    ]
    scale = max((_largest(values) for pair in floats for values in pair), default=0)
    return max(_largest(a - b) for a, b in floats) / scale if scale else 0


def agreement(first: Digest, second: Digest) -> tuple[Agreement, str]:
    """The verdict on two outputs, and how they differ."""
    if first.shapes != second.shapes:
        return "wrong", f"in shape, {first.shapes} against {second.shapes}"
    pairs = list(zip(first.values, second.values, strict=True))
    floats = [(a.double(), b.double()) for a, b in pairs if a.is_floating_point()]
    if any((a.isfinite() != b.isfinite()).any() for a, b in floats):
        return "wrong", "in which values are finite"
    scale = max((_largest(values) for pair in floats for values in pair), default=0)
    error = difference(first, second)
    precision = max((torch.finfo(a.dtype).eps for a, _ in pairs if a.is_floating_point()), default=0)
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        precision = max(precision, torch.finfo(torch.bfloat16).eps)
    if error > (allowed := max(ROUNDING, ROUNDING_ULPS * precision)):
        kind: Agreement = "wrong" if error > min(BEYOND_ROUNDING * allowed, 0.5) else "imprecise"
        return kind, f"by {error:.1%} of the largest value"
    whole = [(a, b) for a, b in pairs if not a.is_floating_point() and a.numel()]
    if share := max((float((a != b).double().mean()) for a, b in whole), default=0):
        return "ties" if scale or share <= TIED_SHARE else "wrong", f"in {share:.2%} of the whole numbers"
    return "same" if scale or any(_largest(a.double()) for a, _ in whole) else "vacuous", ""
