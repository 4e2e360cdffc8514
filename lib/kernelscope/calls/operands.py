"""One tensor of a call, and lending it other memory for a run.

The user's own object is what the call must see, wherever it is held. So a weight gets other `.data`. An argument, a
view or an activation is tied to a graph of the user's, and for the run its object is given a whole new tensor.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelscope.calls.walk import Role

_OF_THE_MODULE = re.compile(r"(?:fn(?:\.__self__)?\.)?get_(?:parameter|buffer)\('(.*)'\)")


@dataclass(frozen=True, eq=False)
class Operand:
    """One tensor, however often it is held. `holder` is the user's object, and `values` its memory at the start."""

    name: str
    path: str
    role: Role
    holder: Tensor
    values: Tensor
    gradient: Tensor | None
    requires_grad: bool
    is_leaf: bool
    needs_stand_in: bool
    has_path: bool  # false if only an op led to it, so that no repro can

    @staticmethod
    def of(tensor: Tensor, name: str, path: str, role: Role, *, has_path: bool = True) -> "Operand":
        with torch._C.DisableTorchFunctionSubclass():
            values, gradient = tensor.data, tensor.grad if tensor.is_leaf else None
        is_tied = not tensor.is_leaf or tensor._is_view() or tensor.is_inference()
        stand_in = is_tied or (role in ("argument", "out") and not isinstance(tensor, torch.nn.Parameter))
        facts = tensor.requires_grad, tensor.is_leaf, stand_in, has_path
        return Operand(name, path, role, tensor, values, gradient, *facts)

    @property
    def is_argument(self) -> bool:
        return self.role in ("argument", "out")

    @property
    def is_shared(self) -> bool:
        """Whether other processes would see a write to it."""
        return self.values.is_cpu and self.values.is_shared()

    @property
    def label(self) -> str:
        """What tables call it: `args[0]`, or `0.weight` in the module that is called, and otherwise its name."""
        short = _OF_THE_MODULE.sub(r"\1", self.path)
        return self.name if short.startswith("fn") else short


class _Writable(torch.autograd.Function):
    """Stands for a leaf where the call had an activation, or writes to it, which autograd would refuse."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, memory: list[Tensor]) -> Tensor:
        return memory[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _give_back(operand: Operand, had_other_memory: bool) -> None:
    holder = operand.holder
    if had_other_memory:
        holder.grad = None
        holder.data = operand.values
    if holder.requires_grad != operand.requires_grad and holder.is_leaf:
        holder.requires_grad_(operand.requires_grad)
    if holder.is_leaf:
        holder.grad = None
        lend_gradient(holder, operand.gradient)


def _swap(holder: Tensor, other: Tensor) -> None:
    torch.clear_autocast_cache()  # its weak references would forbid the swap
    torch._C._swap_tensor_impl(holder, other)


def lend(
    operand: Operand, memory: Tensor | None, undo: ExitStack, *, differentiated: bool, written: bool
) -> tuple[Tensor, Tensor]:
    """Until `undo` closes. Returns the tensor that the call will see, and the leaf that takes its gradient."""
    holder = operand.holder
    if not operand.needs_stand_in:
        undo.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(holder))
        undo.callback(_give_back, operand, memory is not None)
        holder.grad = None
        if memory is not None:
            holder.data = memory
        return holder, holder
    leaf = (operand.values if memory is None else memory).data.requires_grad_(operand.requires_grad or differentiated)
    with torch.enable_grad():
        stand_in = _Writable.apply(leaf, [leaf]) if not operand.is_leaf or (differentiated and written) else leaf
    try:
        _swap(holder, stand_in)
    except RuntimeError:  # it retains its gradient, so it can be replaced only where it is passed
        vars(stand_in).update(vars(holder))
        return stand_in, leaf
    undo.callback(_swap, holder, stand_in)
    return holder, holder if stand_in is leaf else leaf


def lend_copy(holder: Tensor, undo: ExitStack) -> None:
    """For a sparse tensor, which has no layout to vary, and may be written all the same."""
    copy = holder.detach().clone().requires_grad_(holder.requires_grad)
    _swap(holder, copy)
    undo.callback(_swap, holder, copy)


def lend_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    """A gradient from before the call is left out where its tensor has been cut down."""
    if gradient is not None and (gradient.shape, gradient.dtype) == (leaf.shape, leaf.dtype):
        leaf.grad = gradient
