"""Other values for a tensor, made from those of the example."""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernelscope.call.operands import Operand
from kernelscope.engine.compare import magnitude
from kernelscope.engine.observation import workable
from kernelscope.rewrite.matching import is_constant

# exp overflows float32 from 89, and an epsilon of 1e-5 or 1e-6 outweighs the square of a tiny value.
LARGE, TINY = 100, 1e-4

# So many times their spread from zero, values make E[x²] - E[x]² lose a float32's digits, and exp underflow.
FAR = 1000

# From here on a value is a mask's, such as -1e4 or -1e9.
MASKING = 1e4

# As a share of the largest element, enough to part equal float32 values, and too little to change a smooth result.
NUDGE = 1e-3


def generator_for(path: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(path.encode()))


def _uniform(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device="cpu").to(like.device)


def _real(values: Tensor) -> Tensor:
    """The two parts of a complex number lie along a further dimension."""
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _like(values: Tensor, real: Tensor) -> Tensor:
    return (torch.view_as_complex(real.contiguous()) if values.is_complex() else real).to(values.dtype)


def hides_nothing(operand: Operand) -> bool:
    """Whether it is a mask that is all ones or all zeros."""
    is_mask = operand.values.dtype == torch.bool or "mask" in operand.name.lower()
    is_long_enough = operand.values.ndim > 0 and operand.values.shape[-1] > 1 and operand.values.numel() > 0
    return is_mask and is_long_enough and is_constant(operand.values) and operand.values.flatten()[0] in (0, 1)


def marks_padding(operand: Operand) -> bool:
    """Whether it is a mask that changes at most once along each row."""
    values = operand.values
    is_mask = (values.dtype == torch.bool or "mask" in operand.name.lower()) and values.ndim > 0
    return is_mask and bool(((values[..., 1:] != values[..., :-1]).sum(-1) <= 1).all())


def holds_data(operand: Operand) -> bool:
    """Whether any numbers would do there. Masks, labels, indices and single settings keep theirs."""
    values = _real(operand.values)
    if not values.is_floating_point() or values.element_size() < 2 or not values.ndim or not values.numel():
        return False
    is_binary = bool(((values == 0) | (values == 1)).all()) and not is_constant(values)
    is_masking = not values.isfinite().all() or (float(values.min()) <= -MASKING and bool((values == 0).any()))
    return not (is_binary or is_masking or "mask" in operand.name.lower() or operand.role == "out")


def drawn_like(values: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """New values of the same distribution and range. Repeated ones would hide a wrong index, and make ties."""
    if values.is_complex():
        return _like(values, drawn_like(_real(values), (*shape, 2), generator))
    known = workable(values).flatten()
    known = known[:: 1 + len(known) // 2**16].sort().values
    at = _uniform(shape, values, generator) * (len(known) - 1)
    return torch.lerp(known[at.floor().long()], known[at.ceil().long()], at.frac().to(known.dtype)).to(values.dtype)


def nudged(values: Tensor, is_forward: bool, generator: torch.Generator) -> Tensor:
    """Off any kink or tie. Unlike jitter it moves zeros and whole numbers too."""
    step = max(NUDGE, 4 * torch.finfo(values.dtype).eps) * (magnitude(values) or 1) * (1 if is_forward else -1)
    real = _real(values)
    return _like(values, real + step * (2 * _uniform(real.shape, real, generator) - 1))


def _uneven(values: Tensor, noise: Tensor) -> Tensor:
    return (values if values.any() else values + 1) * (0.5 + noise)


def _of_both_signs(values: Tensor, noise: Tensor) -> Tensor:
    return torch.where(noise < 0.5, values, -values)


def _with_zeros(values: Tensor, noise: Tensor) -> Tensor:
    """Here and there, and in all of the first row."""
    zeros = noise < 0.25
    zeros[(0,) * max(1, values.ndim - 1)] = True
    return values.masked_fill(zeros, 0)


def _with_end(values: Tensor, fill: float, kept: float = 0.75) -> Tensor:
    """After that share of the last dimension, as padding is."""
    values = values.clone()
    values[..., max(1, int(values.shape[-1] * kept)) :] = fill
    return values


def _masking(values: Tensor, noise: Tensor, kept: float = 0.75) -> Tensor:
    """A mask of float zeros is one that is added."""
    return _with_end(values, 0 if values.any() else -MASKING if values.is_floating_point() else 1, kept)


def _masking_the_start(values: Tensor, noise: Tensor) -> Tensor:
    """Most of it, so that a whole tile is hidden."""
    return _masking(values, noise, kept=0.25).flip(-1)


def _unit(values: Tensor) -> Tensor:
    return values / (float(values.square().mean().sqrt()) or 1)


UNEVEN, BOTH_SIGNS, ZEROS, LARGE_VALUES = "uneven values", "values of both signs", "zeros", "large values"

# Each takes the values, and uniform noise of their shape.
CHANGES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    UNEVEN: _uneven,
    BOTH_SIGNS: _of_both_signs,
    "negative values": lambda values, _: -values.abs(),
    "tiny values": lambda values, _: TINY * _unit(values),
    ZEROS: _with_zeros,
}
BEYOND_THE_RANGE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "larger values": lambda values, noise: LARGE**0.5 * _of_both_signs(_unit(values), noise),
    LARGE_VALUES: lambda values, _: LARGE * _unit(values),
    "large values of both signs": lambda values, noise: LARGE * _of_both_signs(_unit(values), noise),
    "values far above zero": lambda values, _: _unit(values) + FAR,
    "values far below zero": lambda values, _: _unit(values) - FAR,
}
MASKED, MASKED_FIRST = "masked positions", "padding on the left"
IGNORED, FIRST_ID = "the ignored label -100", "the id 0"
OF_OTHER_TENSORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    MASKED: _masking,
    MASKED_FIRST: _masking_the_start,
    FIRST_ID: lambda values, _: _with_end(values, 0),
    IGNORED: lambda values, _: _with_end(values, -100),
}


def changed(values: Tensor, change: str, generator: torch.Generator) -> Tensor:
    real, way = _real(workable(values)), (CHANGES | BEYOND_THE_RANGE | OF_OTHER_TENSORS)[change]
    return _like(values, way(real, _uniform(real.shape, real, generator)))
