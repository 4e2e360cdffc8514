"""Whether a call has more than one right answer, so that a difference proves no fault."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import intercepted, op_name
from kernelscope.call.tensors import is_inexact, memory_of
from kernelscope.engine.observe import Options

_PICKS = re.compile(r"sort|topk|max|min|median|mode|kthvalue|unique")
_EXTREMES = re.compile(r"(arg)?(max|min)")
_SCATTERS = re.compile(r"(scatter|index_put|index_copy|put|max_unpool\dd)_?(\.\w+)?|setitem")


@dataclass
class Ties:
    picks_among_equals: bool = False
    scatters: bool = False  # several values to one place, of which any may stay


def _has_equals(op: Call, values: Tensor) -> bool:
    """Where only the first few are picked, equals elsewhere in the tensor decide nothing."""
    if op_name(op) == "topk":
        given = dict(zip(("k", "dim", "largest"), op.args[1:], strict=False)) | op.kwargs
        dim = given.get("dim", -1)
        top = values.topk(min(given["k"] + 1, values.shape[dim] if values.ndim else 1), dim, given.get("largest", True))
        return bool(values.ndim and (top.values.diff(dim=dim) == 0).any())
    if not _EXTREMES.fullmatch(op_name(op)):
        return bool(values.unique().numel() < values.numel())
    dim = op.kwargs.get("dim", op.args[1] if len(op.args) > 1 else None)
    dims = dim if isinstance(dim, int) else tuple(range(values.ndim))
    extreme = (torch.amax if "max" in op_name(op) else torch.amin)(values, dims, keepdim=True)
    return bool(((values == extreme).sum(dims) > 1).any())


def _overwrites(op: Call) -> bool:
    """Whether a scatter loses one of its values. It is made again, with numbered values and into zeros."""
    first, last = op.tensors()[0], op.tensors()[-1]
    source = first if "unpool" in op_name(op) else last
    if source.dtype != first.dtype or (source is first and "unpool" not in op_name(op)):
        return False  # it writes one number everywhere

    def scattered(values: Tensor) -> Tensor:
        target = torch.zeros(first.shape, device=first.device)
        output = op.map_tensors(lambda each: values if each is source else target if each is first else each)()
        return target if output is None else output

    numbers = torch.arange(1.0, source.numel() + 1, device=source.device).view(source.shape)
    try:
        adds_up = bool((scattered(torch.ones_like(numbers)) > 1).any())
        return not adds_up and not torch.isin(numbers, scattered(numbers)).all()
    except (RuntimeError, IndexError):  # what was taken for its values is an index
        return True


def _look(ties: Ties, op: Call) -> Any:
    output, inputs = op(), memory_of((op.args, op.kwargs))
    ties.scatters = ties.scatters or (bool(_SCATTERS.fullmatch(op_name(op))) and _overwrites(op))
    gives_positions = any(not is_inexact(tensor) for tensor in memory_of(output))
    if _PICKS.search(op_name(op)) and gives_positions and inputs and inputs[0].numel() and not inputs[0].is_complex():
        with torch._C._DisableFuncTorch():
            ties.picks_among_equals |= _has_equals(op, inputs[0].detach())
    return output


def find_ties(observe: Callable[[Options], object]) -> Ties:
    ties = Ties()
    observe(Options(backward=False, around=partial(intercepted, partial(_look, ties))))
    return ties
