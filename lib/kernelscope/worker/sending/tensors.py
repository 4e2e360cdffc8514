"""Tensors as pickle can carry them: with their strides, gradients and hooks, and without the rest of their storage."""

from typing import Any

import torch
from torch import Tensor

from kernelscope.call.operands import as_activation
from kernelscope.call.tensors import span
from kernelscope.worker.sending import buffers

HOOKS = {"_backward_hooks": "register_hook", "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook"}


def _rebuilt(
    raw: Any, dtype: torch.dtype, geometry: tuple[Any, Any], device: torch.device, kind: type[Tensor], is_leaf: bool
) -> Tensor:
    with torch.inference_mode(False):
        if raw.size:
            # Only a copy can be resized. A large tensor stays in the file that it came in.
            values = (
                torch.from_numpy(raw)
                .view(dtype)
                .to(device, copy=raw.nbytes < buffers.MIN_BYTES)
                .as_strided(*geometry)
                .data
            )
        else:
            values = torch.empty_strided(*geometry, dtype=dtype, device=device)
        tensor = values if kind is Tensor else Tensor._make_subclass(kind, values)
        return tensor if is_leaf else as_activation(tensor, values.new_empty(0).requires_grad_())


def _finish(tensor: Tensor, state: tuple[bool, Tensor | None, dict[str, list[Any]], dict[str, Any]]) -> None:
    requires_grad, gradient, hooks, attributes = state
    vars(tensor).update(attributes)
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad).grad = gradient
    for table, functions in hooks.items():
        for function in functions if requires_grad else ():
            getattr(tensor, HOOKS[table])(function)


def reduced(tensor: Tensor) -> tuple[Any, ...]:
    """For a dense tensor. torch's own way drops `.grad` and hooks, and cannot read its newer dtypes back."""
    with torch._C.DisableTorchFunction():
        values = tensor.detach().resolve_conj().resolve_neg()
        raw = span(values).cpu().view(torch.uint8).numpy()
        facts = values.dtype, (tuple(values.shape), values.stride()), values.device, type(tensor), tensor.is_leaf
        hooks = {table: list((getattr(tensor, table, None) or {}).values()) for table in HOOKS}
        state = tensor.requires_grad, tensor.grad if tensor.is_leaf else None, hooks, vars(tensor)
    return _rebuilt, (raw, *facts), state, None, None, _finish
