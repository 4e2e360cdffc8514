"""How far one run's values lie from another's. Each value is measured on its own scale."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from kernelscope.call.tensors import is_inexact
from kernelscope.engine.observation import Observation, has_nan, workable
from kernelscope.engine.variant import Ref

# Elements from 2¹⁰ up that stand 2⁷ times above the rest, as a mask of -1e9 does, would hide any error in those. So
# would those that stand as far above the smallest tenth. What is below 1 beside such elements may be their rounding.
OUTSIZED_EXPONENT = 10
OUTSIZED_GAP = 7

# 8-bit data that goes above this level may be a rounded quantity, such as an image. Two kernels that round it in
# different ways are one level apart, in less than this share of the elements.
MANY_LEVELS = 16
ROUNDED_OTHERWISE = 0.5

Errors = dict[Ref, float]


def magnitude(tensor: Tensor) -> float:
    """The largest finite element that is not outsized."""
    if not tensor.numel():
        return 0
    sizes = workable(tensor).abs()
    largest = float(sizes.max())
    if largest < 2**OUTSIZED_EXPONENT:
        return largest
    sizes = sizes.nan_to_num(0, 0)
    sizes = sizes[sizes > 0]
    if not sizes.numel() or (largest := float(sizes.max())) < 2**OUTSIZED_EXPONENT:
        return largest if sizes.numel() else 0
    for below, above in pairwise(torch.frexp(sizes).exponent.unique().tolist()):
        if above > OUTSIZED_EXPONENT and above - below > OUTSIZED_GAP:
            sizes = sizes[sizes <= 2.0**below]
            break
    lowest_tenth = float(sizes.kthvalue(1 + len(sizes) // 10).values)
    return max(1, min(float(sizes.max()), 2**OUTSIZED_GAP * lowest_tenth))


def distance(value: Tensor, expected: Tensor, size: float, *, rounds_bytes: bool = False) -> float:
    """The largest difference, or for whole numbers the share that differ. NaN equals NaN.

    An element above `size` counts by its relative error, so that a mask neither hides an error nor makes one.
    """
    if value.shape != expected.shape or is_inexact(value) != is_inexact(expected):
        return math.inf
    value, expected = workable(value), workable(expected).to(value.device)
    if value.dtype == expected.dtype and torch.equal(value, expected):
        return 0
    if not is_inexact(value):
        share = int((value != expected).count_nonzero()) / value.numel() if value.numel() else 0
        if rounds_bytes and expected.dtype in (torch.uint8, torch.int8) and share < ROUNDED_OTHERWISE:
            levels = expected.short()
            return 0 if levels.abs().max() > MANY_LEVELS and (value.short() - levels).abs().max() == 1 else share
        return share
    gaps = (value - expected).abs()
    largest = float(gaps.max())
    if math.isfinite(largest) and (not size or float(expected.abs().max()) <= size):
        return largest
    gaps.masked_fill_((value == expected) | value.isnan() & expected.isnan(), 0)
    if size:
        gaps /= (expected.abs().nan_to_num(0, 0) / size).clamp_(1, torch.finfo(gaps.dtype).max)
    return float(gaps.nan_to_num(math.inf, math.inf).max())


def share_off(value: Tensor, expected: Tensor) -> float:
    """The distance as a share of the expected value's own scale. This is how any two tensors are held together."""
    size = magnitude(expected) if is_inexact(expected) else 0
    return distance(value, expected, size) / (size or 1)


@dataclass(frozen=True)
class Scale:
    """`size` is that of the values. An error is a share of `unit`, which for an updated weight is its update."""

    size: float
    unit: float
    eps: float  # 0 for whole numbers, whose errors are shares already
    low: float = 0  # its least and its greatest element, which are NaN if any is
    high: float = 0

    def limit(self, ulps: float, eps: float = 0) -> float:
        """So many units in the last place, of this precision if that is the coarser. No update is finer than a few."""
        if not self.eps:
            return 0
        return max(ulps * max(eps, self.eps) * self.unit, min(ulps, 4) * self.eps * self.size)


WHOLE = Scale(1, 1, 0)


def _scales(seen: Observation) -> dict[Ref, Scale]:
    scales = {}
    for ref, value in seen.values.items():
        if is_inexact(value):
            size = magnitude(value)
            real = torch.view_as_real(workable(value).resolve_conj()) if value.is_complex() else workable(value)
            ends = map(float, real.aminmax()) if value.numel() else ()
            scales[ref] = Scale(size, min(size, seen.steps.get(ref) or size), torch.finfo(value.dtype).eps, *ends)
    return scales


@dataclass(frozen=True)
class Expected:
    """An observation that others are held against. Without its values it still has all that is known of them."""

    seen: Observation
    scales: dict[Ref, Scale]
    is_vacuous: bool
    with_nan: tuple[Ref, ...]

    @staticmethod
    def of(seen: Observation) -> "Expected":
        with_nan = tuple(ref for ref, value in seen.values.items() if has_nan(value))
        return Expected(seen, _scales(seen), seen.is_vacuous, with_nan)

    def without_values(self) -> "Expected":
        return replace(self, seen=self.seen.without_values())

    def scale(self, ref: Ref) -> Scale:
        return self.scales.get(ref, WHOLE)

    def errors(self, other: Observation, *, same_dtypes: bool = True) -> Errors:
        """Of each value that differs at all."""
        errors = {}
        for ref in self.seen.values | other.values:
            value, expected = other.values.get(ref), self.seen.values.get(ref)
            if value is None or expected is None:
                errors[ref] = self._missing(ref, other)
            elif same_dtypes and value.numel() and value.dtype != expected.dtype:
                errors[ref] = math.inf
            else:
                errors[ref] = distance(value, expected, self.scale(ref).size, rounds_bytes=other.rounds_bytes)
        return {ref: error for ref, error in errors.items() if error}

    def _missing(self, ref: Ref, other: Observation) -> float:
        """The error of a value that only one of the two runs has."""
        if ref.kind == "stored":  # a cache of the user's may rightly be filled in one layout only
            return 0
        if not ref.is_gradient:
            return math.inf
        # Under no_grad, an op that returns its input in one layout and a copy in another has a gradient in one only.
        one_sided = self.seen.incoming.keys() ^ other.incoming.keys()
        if one_sided & (self.seen.passed_through | other.passed_through):
            return 0
        return magnitude((self.seen.values | other.values)[ref])
