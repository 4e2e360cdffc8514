"""What torch makes of a tensor's strides, why, and how to repair them without a copy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from kernelscope.errors import UsageError

DIMENSIONS = {4: "NCHW", 5: "NCDHW"}
FORMATS = {4: "channels_last", 5: "channels_last_3d"}

Strides = tuple[int, ...]


def dense_strides(shape: Sequence[int], innermost_first: Iterable[int]) -> Strides:
    strides, step = [0] * len(shape), 1
    for dim in innermost_first:
        strides[dim], step = step, step * max(shape[dim], 1)
    return tuple(strides)


def contiguous_strides(shape: Sequence[int]) -> Strides:
    return dense_strides(shape, reversed(range(len(shape))))


def _channels_last_order(rank: int) -> list[int]:
    return [1, *range(rank - 1, 1, -1), 0]


def channels_last_strides(shape: Sequence[int]) -> Strides:
    return dense_strides(shape, _channels_last_order(len(shape)))


def is_interleaved(tensor: torch.Tensor) -> bool:
    """What `is_contiguous` says of the channels-last format of this rank."""
    return tensor.ndim in FORMATS and tensor.is_contiguous(memory_format=getattr(torch, FORMATS[tensor.ndim]))


def _suggestion(shape: Sequence[int], strides: Sequence[int]) -> tuple[str, list[str]]:
    """torch's `suggest_memory_format`, step by step. The last step decides."""
    if len(shape) not in FORMATS:
        return "contiguous_format", [f"Only 4 or 5 dimensions can be channels-last, and this has {len(shape)}."]
    if strides[1] == 0:
        return "contiguous_format", ["C has stride 0."]
    steps: list[str] = []
    least = 0
    for dim in _channels_last_order(len(shape)):
        name, stride = DIMENSIONS[len(shape)][dim], strides[dim]
        if shape[dim] == 0:
            return "contiguous_format", [*steps, f"{name} has size 0."]
        if stride < least:
            excuse = " Its size is 1, so is_contiguous ignores it, but this rule does not." if shape[dim] == 1 else ""
            return "contiguous_format", [*steps, f"{name} has stride {stride}, below the {least} needed.{excuse}"]
        if dim == 0 and least == strides[1]:
            return "contiguous_format", [*steps, "Every dimension but N has size 1 and C's stride, which fits both."]
        steps.append(f"{name} has stride {stride}, at least the {least} needed.")
        least = stride * shape[dim]
    return FORMATS[len(shape)], [*steps, "The strides rise from C to N."]


def is_ambiguous(tensor: torch.Tensor) -> bool:
    """The memory is channels-last only, and yet ops will treat it as contiguous."""
    is_only_interleaved = is_interleaved(tensor) and not tensor.is_contiguous()
    return is_only_interleaved and _suggestion(tensor.shape, tensor.stride())[0] == "contiguous_format"


def loses_format(source: torch.Tensor, output: torch.Tensor) -> bool:
    """Whether an op has made planar images out of interleaved ones. Indices do not count."""
    alike = output.ndim == source.ndim and output.shape[:1] == source.shape[:1] and output.dtype != torch.int64
    is_planar = output.is_contiguous() and not is_interleaved(output)
    return alike and is_planar and is_interleaved(source) and not source.is_contiguous()


def _check(tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
        kind = "a sparse or nested tensor" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise UsageError(f"Only a dense tensor has strides, and this is {kind}.")


def repair_strides(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the same memory whose size-1 dimensions have the usual strides of the format that it is in.

    A tensor that needs no repair, or that only a copy could repair, is returned as it is.

    >>> repair_strides(torch.ones(4, 5, 3).permute(2, 0, 1)[None]).stride()
    (60, 1, 15, 3)
    """
    _check(tensor)
    shape, strides = tensor.shape, tensor.stride()
    suggested = _suggestion(shape, strides)[0] != "contiguous_format"
    if is_interleaved(tensor) and (suggested or not tensor.is_contiguous()):
        strides = channels_last_strides(shape)
    elif tensor.is_contiguous():
        strides = contiguous_strides(shape)
    return tensor if strides == tensor.stride() or not tensor.numel() else tensor.as_strided(shape, strides)


@dataclass(frozen=True)
class StrideExplanation:
    shape: tuple[int, ...]
    strides: Strides
    contiguous: bool
    channels_last: bool
    suggested: str
    steps: tuple[str, ...]
    repaired: Strides | None

    @property
    def ambiguous(self) -> bool:
        """The memory is channels-last only, and yet ops will treat it as contiguous."""
        return self.channels_last and not self.contiguous and self.suggested == "contiguous_format"

    def __repr__(self) -> str:
        lines = [f"shape {self.shape}, strides {self.strides}", f"is_contiguous(): {self.contiguous}"]
        if len(self.shape) in FORMATS:
            lines.append(f"is_contiguous({FORMATS[len(self.shape)]}): {self.channels_last}")
        lines += [f"torch will suggest {self.suggested}:", *(f"  {step}" for step in self.steps)]
        if self.repaired:
            lines.append(f"repair, with no copy: x.as_strided(x.shape, {self.repaired})")
        return "\n".join(lines)


def explain_strides(tensor: torch.Tensor) -> StrideExplanation:
    """What `is_contiguous` says, which format torch will suggest and at which step, and the repair if there is one.

    The result prints that, and has `shape`, `strides`, `contiguous`, `channels_last`, `suggested`, `steps`, `ambiguous`
    and the `repaired` strides or None.

    >>> explain_strides(torch.ones(4, 5, 3).permute(2, 0, 1)[None]).ambiguous
    True
    """
    repaired = repair_strides(tensor)
    suggested, steps = _suggestion(tensor.shape, tensor.stride())
    return StrideExplanation(
        tuple(tensor.shape),
        tensor.stride(),
        tensor.is_contiguous(),
        is_interleaved(tensor),
        suggested,
        tuple(steps),
        None if repaired is tensor else repaired.stride(),
    )
