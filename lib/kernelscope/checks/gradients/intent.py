"""Telling a backward pass that departs from its forward pass on purpose."""

from contextlib import suppress

import torch

from kernelscope.checks.gradients.slopes import Gap, Point, Slope, has_both_signs, noise_like, reach_of
from kernelscope.checks.gradients.uses import flat
from kernelscope.engine.compare import magnitude

# An interval is halved so often. The change of a smooth function shrinks with it, to within this factor.
HALVINGS = 16
STEEPEST = 30

# Nothing clips an incoming gradient that is scaled by this.
SMALL = 2.0**-10

STRAIGHT_THROUGH = "a straight-through estimator or a surrogate gradient"


def _jumps(point: Point, at: int) -> bool:
    """Whether the forward pass has steps, as one that rounds or picks has. It follows the larger half of a change."""
    value = point.values[at]
    direction = (magnitude(value) if has_both_signs(value) else reach_of(value)) * noise_like(value, 0) / 2

    def change(start: torch.Tensor, end: torch.Tensor) -> float:
        return float((end - start).nan_to_num(0, 0, 0).abs().max())

    low, width, start, end = 0.0, 1.0, point.outputs, point.moved(at, direction)
    whole = change(start, end)
    for _ in range(HALVINGS):
        width /= 2
        if not (middle := point.moved(at, (low + width) * direction)).isfinite().equal(start.isfinite()):
            return False
        if change(start, middle) >= change(middle, end):
            end = middle
        else:
            low, start = low + width, middle
    least = max(STEEPEST * whole * width, STEEPEST * point.eps * magnitude(point.outputs))
    return least < change(start, end) <= 2 * whole  # more than that is a pole


def _passes_through_a_clamp(point: Point, at: int) -> bool:
    """A ReLU is left out: there it is more likely that the mask was forgotten."""
    value, outputs, incoming = flat(point.values[at]), point.outputs, point.incoming(0)
    is_clamp = value.shape == outputs.shape and value.clamp(outputs.min(), outputs.max()).equal(outputs)
    if not is_clamp or value.relu().equal(outputs):
        return False
    gradient = point.use.backward(point.values, incoming)[at]
    return gradient is not None and gradient.equal(incoming)


def purpose(point: Point, at: int, slopes: list[Slope], gap: Gap) -> str:
    """What a backward pass that differs like this is usually meant as. Nothing if it looks like a mistake."""
    value = flat(point.values[at])
    if any(flat(each).equal(point.outputs) for each in point.values.values()) and len(value) == len(point.outputs):
        return "a reversal, scaling or clipping of the gradient"
    if point.outputs.equal(torch.cat([flat(point.values[each]) for each in point.use.wanted])):
        return "a reversal, scaling or clipping of the gradients"
    with suppress(Exception):  # on values that it was not written for
        if gap.is_flat or _passes_through_a_clamp(point, at) or _jumps(point, at):
            return STRAIGHT_THROUGH
    return "a clipping of the gradient" if point.gap(at, slopes, lambda incoming: SMALL * incoming).agrees else ""
