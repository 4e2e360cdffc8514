"""index_select that skips the copy when the index changes nothing."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from kernelscope.errors import KernelError, shorten
from kernelscope.kernels.gather.sharing import copy_on_write
from kernelscope.versions import is_compiling

# Up to this many entries, reading an index as a list costs less than one more torch call on it.
SHORT_INDEX = 128

INDEX_TYPES = (torch.int64, torch.int32)


class RangeError(KernelError, IndexError):
    """An index or a dimension out of range. It is an IndexError, as torch's own is."""


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """What `torch.index_select` gives, but an identity index copies nothing until the result or `input` is written.

    No write to one of the two reaches the other. Indices are always checked, even when nothing is copied.

    The copy is skipped only for a contiguous CPU tensor that fills its memory and is alone in using it. An address that
    `data_ptr()` gave before the call is not valid after it. torch 2.13 cannot grow such shared memory: after `resize_`
    or `out=` has enlarged either tensor, the next write fails an internal assertion.

    >>> x = torch.arange(6).view(3, 2)
    >>> index_select(x, 0, torch.tensor([0, 1, 2])).zero_().sum().item(), x.sum().item()
    (0, 15)
    >>> index_select(x, 0, torch.tensor([2, 2])).tolist()
    [[4, 5], [4, 5]]
    """
    if _is_traced(input, dim, index):
        return torch.index_select(input, dim, index)
    if not isinstance(input, Tensor):
        raise KernelError(f"index_select takes a tensor, not a {type(input).__name__}.")
    check_form(index, "index_select")
    length = _axis_length(input, dim)
    is_skipped = input.is_cpu and index.is_cpu and input.numel() and is_identity(index, length)
    if is_skipped and (shared := copy_on_write(input)) is not None:
        return shared
    # torch checks for itself only as it copies dense rows on the CPU. On CUDA a bad index would end the context.
    if not (input.is_cpu and input.numel() and input.layout is torch.strided):
        check_bounds(index, length, "index_select")
    try:
        return torch.index_select(input, dim, index)
    except torch.cuda.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError) as error:
        check_bounds(index, length, "index_select")
        raise KernelError(f"index_select cannot index {tuple(input.shape)}: {shorten(str(error))}") from error


def _is_traced(input: Any, dim: Any, index: Any) -> bool:
    """A tracer has no values to test, or would record one step's decision for all the others."""
    return (
        is_compiling()
        or isinstance(input, Proxy)
        or isinstance(dim, Proxy)
        or isinstance(index, Proxy)
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or (isinstance(index, Tensor) and index.is_meta)
    )


def _axis_length(input: Tensor, dim: Any) -> int:
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise KernelError(f"index_select's dim is a whole number, not {shorten(repr(dim))}.")
    shape = input.shape or (1,)
    if not -len(shape) <= operator.index(dim) < len(shape):
        raise RangeError(f"index_select's dim is {dim}, which a tensor of shape {tuple(input.shape)} does not have.")
    return shape[operator.index(dim)]


def check_form(index: object, who: str) -> None:
    if not isinstance(index, Tensor):
        raise KernelError(f"{who} takes its index as a tensor, not a {type(index).__name__}. Pass torch.tensor(index).")
    if index.dtype not in INDEX_TYPES:
        advice = "For a mask, pass mask.nonzero()[:, 0]." if index.dtype is torch.bool else "Pass index.long()."
        raise KernelError(f"{who} takes an index of int64 or int32, not {index.dtype}. {advice}")
    if index.dim() > 1:
        raise RangeError(f"{who} takes a scalar or a vector as its index, not {tuple(index.shape)}. Flatten it.")


def check_bounds(index: Tensor, length: int, who: str) -> None:
    if not index.numel():
        return
    entries = index if index.numel() <= SHORT_INDEX else torch.stack(index.aminmax())
    values = (entries if entries.dim() == 1 else entries.reshape(-1)).tolist()
    for value in (min(values), max(values)):
        if not 0 <= value < length:
            allowed = f"Entries run from 0 to {length - 1}." if length else "Only an empty index can select from it."
            raise RangeError(f"{who}: index {value} is out of range for an axis of length {length}. {allowed}")


def is_identity(index: Tensor, length: int) -> bool:
    """Whether `index` is the vector 0, 1, ..., length - 1. A scalar never is, and one entry is read like any other."""
    if index.shape != (length,):
        return False
    if length <= SHORT_INDEX:
        return index.tolist() == list(range(length))
    return torch.equal(index, torch.arange(length, dtype=index.dtype, device=index.device))
