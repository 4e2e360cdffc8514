"""Holding a backward pass against the slope of its forward pass, along a few random directions.

The slope is taken by central differences, in the widest floats that the forward pass takes. Two steps tell how far it
can be trusted. An output at which they disagree lies at a kink or a tie, and gets no incoming gradient.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from kernelscope.call.dispatch import OpWatcher
from kernelscope.checks.gradients.uses import Use, Values, flat
from kernelscope.engine.compare import magnitude, share_off
from kernelscope.engine.judge import FLOAT32_EPS, slight
from kernelscope.engine.observe import jittered
from kernelscope.worker import child

# An error may be small along a few directions by chance. That matters only if the slope is in doubt by this share.
DIRECTIONS, MANY_DIRECTIONS = 4, 24
DOUBTFUL = 0.002

# As shares of each element. One that is not so many units in the last place is left out.
STEPS = tuple(2.0**-power for power in range(17, 2, -2))
LEAST_ULPS = 16

# No larger step is tried once the slope is known to this share.
GOOD_ENOUGH = 2e-4

# An output lies at a kink if its two slopes differ by this share.
KINK = 0.2

# A gap counts from this many times the doubt about the slope.
MARGIN = 3

# Where an error of this share would not show, agreement proves nothing.
COARSEST = 0.3

# A gradient within so many units in the last place of the outputs is rounding, as that of a saturated sigmoid.
SATURATED_ULPS = 8


class Slope(NamedTuple):
    """Of each output, along `direction`. Both it and its `doubt` are 0 where it is not `smooth`."""

    direction: Tensor
    values: Tensor
    doubt: float
    smooth: Tensor


class Gap(NamedTuple):
    """Between the two passes. `error`, `limit` and `scale` have one unit, and `share` is of the true gradient."""

    error: float
    limit: float
    scale: float
    share: float
    ratio: float | None  # if the backward pass gives that multiple of the true gradient
    is_flat: bool

    @property
    def differs(self) -> bool:
        return not self.error <= self.limit

    @property
    def agrees(self) -> bool:
        return not self.differs and self.limit <= COARSEST * self.scale


def noise_like(value: Tensor, seed: int) -> Tensor:
    """A symmetric matrix stays so, since a function of such matrices may read only one triangle."""
    dtype = torch.complex128 if value.is_complex() else torch.float64
    noise = torch.rand(value.shape, dtype=dtype, device="cpu", generator=torch.Generator().manual_seed(seed))
    noise = (2 * noise - (1 + 1j if value.is_complex() else 1)).to(value.device)
    is_square = value.ndim > 1 and value.shape[-1] == value.shape[-2] > 1
    is_symmetric = is_square and share_off(value, value.mH) < slight(torch.finfo(value.dtype).eps)
    return (noise + noise.mH) / 2 if is_symmetric else noise


def has_both_signs(value: Tensor) -> bool:
    return not value.is_complex() and bool((value < 0).any() and (value > 0).any())


def reach_of(value: Tensor) -> Tensor:
    """How far each element moves in a step of 1. It keeps its sign in smaller ones, and a mask hardly moves."""
    sizes = value.abs().double().nan_to_num(0, 0).clamp(max=magnitude(value))
    return sizes.masked_fill(value == 0, float(sizes.mean()) or 1)


def _rms(numbers: list[float] | Tensor) -> float:
    return float(torch.as_tensor(numbers, dtype=torch.float64, device="cpu").square().mean().sqrt())


def _watched(run: Callable[[], object]) -> float:
    """The eps of the narrowest float that it computes in."""
    with OpWatcher() as watch:
        run()
    return float(watch.eps)


@dataclass
class Point:
    """A use, on these values of its arguments."""

    use: Use
    values: Values
    may_widen: bool

    def __post_init__(self) -> None:
        self.slopes = cache(self._slopes)
        self.wide, self.outputs = self.values, self.use.forward(self.values)
        self.own_eps = _watched(partial(self.use.backward, self.values, self.incoming(0)))
        for dtype in (torch.float64, torch.float32) if self.may_widen else ():
            wide = self.use.in_dtype(self.values, dtype)
            with suppress(Exception):  # a kernel may refuse it, misread it, or draw other numbers
                if share_off(outputs := self.use.forward(wide), self.outputs) <= slight(self.own_eps):
                    self.wide, self.outputs = wide, outputs
                    break
        self.eps = _watched(partial(self.use.forward, self.wide))
        if torch.equal(self.outputs.float().double(), self.outputs):  # a kernel may narrow where no op is seen
            self.eps = max(self.eps, FLOAT32_EPS)

    def incoming(self, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(len(self.outputs), dtype=torch.float64, device="cpu", generator=generator)
        return (noise + noise.sign() / 2).bfloat16().double() * self.outputs.isfinite()  # every dtype holds these

    def moved(self, at: int, by: Tensor) -> Tensor:
        """The outputs, with that added to one argument."""
        child.heartbeat(0)
        return self.use.forward(self.wide | {at: (self.wide[at] + by).to(self.wide[at].dtype)})

    def _slope(self, at: int, direction: Tensor, step: float) -> Slope | None:
        start = self.wide[at]
        by = ((start + step * direction).to(start.dtype) - start).nan_to_num(0)
        try:
            far_back, back, ahead, far_ahead = (self.moved(at, count * by) - self.outputs for count in (-2, -1, 1, 2))
        except Exception:  # the step has left the values or the shapes that it allows
            return None
        values, far_values = (ahead - back) / (2 * step), (far_ahead - far_back) / (4 * step)
        bend = (ahead + back - (far_ahead + far_back) / 4) / (2 * step)  # a curve cancels in this, and a kink does not
        doubts = (values - far_values).abs() + bend.abs()
        rounding = self.eps * self.outputs.abs().nan_to_num(0, 0) / (4 * step)
        smooth = doubts <= KINK * (values.abs() + values.abs().nan_to_num(0, 0).mean()) + rounding
        smooth &= doubts.isfinite()
        if 2 * smooth.sum() < self.outputs.isfinite().sum():
            return None
        values = values.where(smooth, 0)
        doubts = (doubts + (rounding * (values != 0) if values.any() else rounding)).where(smooth, 0)
        return Slope(flat(by) / step, values, float(doubts.norm()), smooth)

    def _slopes(self, at: int) -> list[Slope]:
        """One for each direction that has any, at the step that leaves the least doubt."""
        gradient, found = self.use.backward(self.values, self.incoming(0))[at], []
        steps = [step for step in STEPS if step >= min(LEAST_ULPS * self.eps, STEPS[-1])]
        is_sure = True
        for seed in range(MANY_DIRECTIONS):
            direction = reach_of(self.values[at]) * noise_like(self.values[at], seed)
            size = 0 if gradient is None else float((gradient * flat(direction)).nan_to_num(0, 0, 0).norm())
            best: Slope | None = None
            for step in steps:
                slope = self._slope(at, direction, step)
                if best and (not slope or slope.doubt > 2 * best.doubt):
                    break
                best = min(filter(None, (best, slope)), key=lambda each: each.doubt, default=None)
                if best and best.doubt <= GOOD_ENOUGH * max(size, float(best.values.norm())):
                    break
            if best:
                found.append(best)
                is_sure &= best.doubt <= DOUBTFUL * max(size, float(best.values.norm()))
            if seed + 1 >= DIRECTIONS and is_sure:
                break
        return found

    def gap(self, at: int, slopes: list[Slope], change: Callable[[Tensor], Tensor] = torch.clone) -> Gap:
        """Under random incoming gradients, after that `change` to them."""
        written, true, sizes, doubts, jitter, floors = [], [], [], [], [], []
        for seed, slope in enumerate(slopes):
            incoming = change(self.incoming(seed)) * slope.smooth
            unit = _rms(incoming)
            nearby = {each: jittered(value, seed) for each, value in self.values.items()}
            given, moved = (self._terms(at, values, incoming, slope) for values in (self.values, nearby))
            written.append(float(given.sum()))
            true.append(float(incoming @ slope.values))
            sizes.append(max(float(given.norm()), float((incoming * slope.values).norm())))
            doubts.append(unit * slope.doubt)
            jitter.append(float((given - moved).nan_to_num(0, 0, 0).norm()))
            floors.append(float((incoming * self.outputs).nan_to_num(0).norm()))
        ours, theirs = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in (true, written))
        error, scale = _rms(theirs - ours), _rms(sizes)
        floor = SATURATED_ULPS * min(self.own_eps, FLOAT32_EPS) * _rms(floors)
        # Jitter may cross a kink, and then says nothing of rounding.
        limit = MARGIN * _rms(doubts) + slight(self.own_eps) * scale + min(jitter) + floor
        ratio = float(theirs @ ours / (ours @ ours))
        is_multiple = len(slopes) > 2 and _rms(theirs - ratio * ours) <= min(limit, error / 20)
        share = error / _rms(ours) if ours.any() else math.inf
        is_flat = not any(slope.values.any() for slope in slopes)
        return Gap(error, limit, math.inf if scale <= floor else scale, share, ratio if is_multiple else None, is_flat)

    def _terms(self, at: int, values: Values, incoming: Tensor, slope: Slope) -> Tensor:
        """What each element adds to the slope, by the backward pass. Beside a kink or a pole, a NaN is no fault."""
        gradient = self.use.backward(values, incoming)[at]
        if gradient is None:
            return torch.zeros_like(slope.direction)
        terms = (gradient * slope.direction).where(slope.direction != 0, 0)
        return terms if slope.smooth.all() else terms.nan_to_num(0, 0, 0)
