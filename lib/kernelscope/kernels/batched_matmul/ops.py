"""The C++ file's ops, for torch.compile, the profiler and dispatch modes. Plain eager calls take `eager` instead."""

import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from kernelscope.kernels import build
from kernelscope.kernels.batched_matmul.routing import needs_torch

SOURCE = "batched_matmul/batched_matmul.cpp"

# As a grain, this leaves the choice to the C++ file's fixed rule.
BY_RULE = 0

# The kernels add a product's terms one after another. torch adds a longer sum in blocks, and so more exactly.
MAX_TERMS = 128

_registering = threading.Lock()


def load(portable: bool = False) -> Any:
    with _registering:
        return _register(portable)


@cache
def _register(portable: bool) -> Any:
    ops = build.load(SOURCE, portable)
    for op in (ops.baddbmm, ops.baddbmm_no_grad):
        torch.library.register_fake(op.default, lambda input, batch1, batch2, *_: _empty_product(batch1, batch2))
    for op in (ops.matmul, ops.matmul_no_grad):
        torch.library.register_fake(op.default, lambda a, b, grain: _empty_product(a, b))
    torch.library.register_fake(ops.matmul_gradient.default, lambda grad, other, shape, *_: grad.new_empty(shape))
    torch.library.register_fake(ops.matmul_gradients.default, _empty_gradients)
    torch.library.register_autograd(ops.baddbmm.default, _baddbmm_backward, setup_context=partial(_save_baddbmm, ops))
    torch.library.register_autograd(ops.matmul.default, _matmul_backward, setup_context=partial(_save_matmul, ops))
    return ops


def _empty_product(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _empty_gradients(grad: Tensor, a: Tensor, b: Tensor, alpha: float, grain: int) -> tuple[Tensor, Tensor]:
    return grad.new_empty(a.shape), grad.new_empty(b.shape)


def _baddbmm_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    of_input = None
    if ctx.needs_input_grad[0]:
        of_input = grad if ctx.input_shape == grad.shape else grad.sum_to_size(ctx.input_shape)
        if ctx.beta != 1:
            of_input = of_input * ctx.beta
    return of_input, *_gradients(ctx, grad), None, None, None


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(ctx, grad), None


def _save_baddbmm(ops: Any, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, batch1, batch2, beta, alpha, grain = inputs
    ctx.input_shape, ctx.beta = input.shape, beta
    _save_factors(ops, ctx, batch1, batch2, alpha, grain)


def _save_matmul(ops: Any, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, grain = inputs
    _save_factors(ops, ctx, a, b, 1.0, grain)


def _save_factors(ops: Any, ctx: Any, a: Tensor, b: Tensor, alpha: float, grain: int) -> None:
    """Each factor is needed only for the other's gradient."""
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.product = ops, a.shape, b.shape, alpha, grain


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = ctx.saved_tensors
    ops, a_shape, b_shape, alpha, grain = ctx.product
    by_torch, again = needs_torch(grad), torch.is_grad_enabled()
    a_is_ours = b is not None and not by_torch and b_shape[-1] <= MAX_TERMS
    b_is_ours = a is not None and not by_torch and a_shape[-2] <= MAX_TERMS
    if a_is_ours and b_is_ours and not again:
        both: tuple[Tensor, Tensor] = ops.matmul_gradients.default._op(grad, a, b, alpha, grain)
        return both

    def gradient(other: Tensor, shape: torch.Size, of_a: bool, ours: bool) -> Any:
        if ours and not again:
            return ops.matmul_gradient.default._op(grad, other, shape, of_a, alpha, grain)
        # This form can be differentiated again.
        left, right = (grad, other.mT) if of_a else (other.mT, grad)
        product = (ops.matmul.default(left, right, grain) if ours else left @ right).sum_to_size(shape)
        return product if alpha == 1 else product * alpha

    return (
        None if b is None else gradient(b, a_shape, of_a=True, ours=a_is_ours),
        None if a is None else gradient(a, b_shape, of_a=False, ours=b_is_ours),
    )
