"""One tensor of a call, and lending it other memory for a run.

The user's own object is what the call must see, wherever it is held, so it gets other `.data`. A view or an
activation is also tied to a graph of the user's, which no run may reach. Such a tensor gets a stand-in as well.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.state import this_process
from kernelscope.call.tensors import is_inexact, twin
from kernelscope.call.walk import Role
from kernelscope.measure.devices import CPU, is_gpu

_OF_THE_MODULE = re.compile(r"(?:fn(?:\.__self__)?\.)?get_(?:parameter|buffer)\('(.*)'\)")

_MAY_JOIN_A_GRAPH = ("argument", "out", "captured")
_MUST_MATCH = ("shape", "dtype", "device")

# The GPU of each tensor that has been parked, by its id.
_parked: dict[int, torch.device] = {}


def park(tensor: Tensor) -> None:
    """For a worker: keep its values on the CPU between runs, so that the GPU holds only the copy that a run is lent."""
    if is_gpu(tensor.device):
        _parked[id(tensor)] = tensor.device
        tensor.data = twin(tensor, CPU)


@dataclass(frozen=True, eq=False)
class Operand:
    """One tensor, however often it is held. `holder` is the user's object, and `values` its memory at the start."""

    name: str
    path: str
    role: Role
    holder: Tensor
    values: Tensor
    device: torch.device  # where the call must see it
    gradient: Tensor | None
    requires_grad: bool
    is_leaf: bool
    is_tied: bool
    has_path: bool  # false if only an op led to it, so that no repro can

    @staticmethod
    def of(tensor: Tensor, name: str, path: str, role: Role, *, has_path: bool = True) -> "Operand":
        with torch._C.DisableTorchFunctionSubclass():
            values, gradient = tensor.data, tensor.grad if tensor.is_leaf else None
        is_tied = not tensor.is_leaf or tensor._is_view() or tensor.is_inference()
        facts = tensor.requires_grad, tensor.is_leaf, is_tied, has_path
        return Operand(name, path, role, tensor, values, _parked.get(id(tensor), values.device), gradient, *facts)

    @property
    def is_argument(self) -> bool:
        return self.role in ("argument", "out")

    @property
    def is_parked(self) -> bool:
        return self.values.device != self.device

    @property
    def is_shared(self) -> bool:
        """Whether other processes would see a write to it."""
        return self.values.is_cpu and self.values.is_shared() and not this_process.is_contained

    @property
    def label(self) -> str:
        """What tables call it: `args[0]`, or `0.weight` in the module that is called, and otherwise its name."""
        short = _OF_THE_MODULE.sub(r"\1", self.path)
        return self.name if short.startswith("fn") else short


def as_code(name: str) -> str:
    """`model[0].weight` for `model.0.weight`."""
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", name)


class _Writable(torch.autograd.Function):
    """Stands for a leaf where the call had an activation, or writes to it, which autograd would refuse."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor, memory: list[Tensor]) -> Tensor:
        return memory[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def as_activation(values: Tensor, leaf: Tensor) -> Tensor:
    """The values' own memory, as if an op had made it from the leaf."""
    with torch.enable_grad():
        activation: Tensor = _Writable.apply(leaf, [values])
    return activation


def _set_memory(holder: Tensor, memory: Tensor) -> None:
    if memory.shape != holder.shape and is_inexact(memory):
        # A graph that is still alive keeps the old shape in mind. Only a change of dtype makes autograd forget it.
        holder.data = memory.new_empty(0, dtype=torch.float16 if holder.dtype != torch.float16 else torch.float32)
    holder.data = memory


def _give_back(operand: Operand) -> None:
    holder = operand.holder
    if operand.is_leaf:
        holder.grad = None
    _set_memory(holder, operand.values)
    if operand.is_leaf and holder.is_leaf:
        holder.requires_grad_(operand.requires_grad)
        lend_gradient(holder, operand.gradient)


def _lend_memory(operand: Operand, memory: Tensor | None, undo: ExitStack) -> None:
    holder = operand.holder
    undo.enter_context(torch.autograd.grad_mode._unsafe_preserve_version_counter(holder))
    undo.callback(_give_back, operand)
    if operand.is_leaf:
        holder.grad = None
    if memory is not None:
        _set_memory(holder, memory)


def lend(
    operand: Operand, memory: Tensor | None, undo: ExitStack, *, differentiated: bool, written: bool
) -> tuple[Tensor, Tensor]:
    """Until `undo` closes. Returns the tensor that the call must see, and the leaf that takes its gradient."""
    holder, requires_grad = operand.holder, operand.requires_grad or differentiated
    if not operand.values.is_inference():
        _lend_memory(operand, memory, undo)
    if operand.role == "buffer" and not (requires_grad or written or operand.values.is_inference()):
        return holder, holder  # as loaded from safetensors it is a view, and frozen code would not know its stand-in
    # A write can make a plain tensor part of the run's graph for good, and autograd refuses one to a leaf of ours.
    if not operand.is_tied and not (written and not operand.requires_grad and operand.role in _MAY_JOIN_A_GRAPH):
        return holder.requires_grad_(requires_grad), holder
    leaf = (operand.values if memory is None else memory).data
    if type(holder) is not Tensor:
        leaf = Tensor._make_subclass(type(holder), leaf)
    leaf.requires_grad_(requires_grad)
    stand_in = as_activation(leaf, leaf) if not operand.is_leaf or (differentiated and written) else leaf
    vars(stand_in).update(vars(holder))
    return stand_in, leaf


def lend_copy(holder: Tensor, undo: ExitStack) -> None:
    """For a sparse tensor, which has no layout to vary, and may be written all the same."""
    undo.callback(setattr, holder, "data", holder.data)
    holder.data = holder.data.clone()


def lend_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    """A gradient from before the call is left out where its tensor has been cut down."""
    if gradient is not None and all(getattr(gradient, fact) == getattr(leaf, fact) for fact in _MUST_MATCH):
        leaf.grad = gradient
