"""baddbmm for batches of small matrices: which calls go to the C++ kernel, and its gradient."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelscope.errors import KernelError
from kernelscope.kernels import build
from kernelscope.kernels.grain import SERIAL, Shape, calibrated_grain
from kernelscope.measure import machine
from kernelscope.quantities import parse_count
from kernelscope.versions import is_compiling

SOURCE = "batched_matmul.cpp"

# The C++ file's kMaxHeldRows and kRowBlock.
MAX_HELD_ROWS = 8
ROW_BLOCK = 4

# From this many vector operations a product, the BLAS behind torch is as fast.
MAX_VECTOR_STEPS = 350

# Below this M·K·N torch runs a scalar loop, which even the portable build beats.
TORCH_SCALAR_LIMIT = 400

# A call of fewer scalar steps, K + 2 for each output, or of fewer products through BLAS, is over in torch before a
# custom op is dispatched.
MIN_SCALAR_STEPS = 2048
MIN_BLAS_BATCH = 24


class _Plan(NamedTuple):
    shape: Shape
    batch: int
    ours: bool
    tiny: bool


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, grain: int | None = None
) -> Tensor:
    """`beta * input + alpha * (batch1 @ batch2)`, as `torch.baddbmm`, and much faster for small matrices.

    A batch of more than `grain` matrices is split among torch's threads. None uses a grain calibrated for this
    machine, shape and thread count. Shapes, dtypes and devices that torch serves better always go to torch.

    >>> baddbmm(torch.ones(2), torch.ones(500, 2, 3), torch.ones(500, 3, 2), alpha=2)[0]
    tensor([[7., 7.],
            [7., 7.]])
    """
    if grain is not None and (type(grain) is not int or not 1 <= grain <= SERIAL):
        grain = SERIAL if isinstance(grain, int | float) and grain > SERIAL else parse_count(grain, "grain")
    if is_compiling():
        return torch.baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)
    try:
        plan = _plan(input.shape, batch1.shape, batch2.shape, input.dtype, batch1.dtype, batch2.dtype)
    except (AttributeError, TypeError):  # not tensors, or symbolic sizes
        plan = None
    if not plan or not plan.ours or (grain is None and plan.tiny) or _needs_torch(input, batch1, batch2):
        if beta == 1 == alpha:  # parsing the two keywords adds a third to a tiny call
            return torch.baddbmm(input, batch1, batch2)
        return torch.baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)
    if grain is None:
        # Every thread is woken anyway, so a batch that is worth splitting is split among them all.
        grain = 1 if plan.batch > _grain_for(plan.shape, batch1.dtype, torch.get_num_threads()) else SERIAL
    differentiable = torch.is_grad_enabled() and (input.requires_grad or batch1.requires_grad or batch2.requires_grad)
    output: Tensor = _register(False)[differentiable]._op(input, batch1, batch2, float(beta), float(alpha), grain)
    return output


def grain_for(shape: Shape, dtype: torch.dtype = torch.float32) -> int:
    """The largest batch that `grain=None` keeps on one thread, at the current thread count."""
    return _grain_for(shape, dtype, torch.get_num_threads())


@cache
def _grain_for(shape: Shape, dtype: torch.dtype, threads: int) -> int:
    return calibrated_grain(operators()[False], build.build_key(SOURCE), shape, dtype, threads)


def _needs_torch(input: Tensor, batch1: Tensor, batch2: Tensor) -> bool:
    """Other devices, and the modes that change what baddbmm means: autocast, forward gradients, vmap and its kin."""
    return (
        not (input.is_cpu and batch1.is_cpu and batch2.is_cpu)
        or torch.is_autocast_enabled("cpu")
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


@lru_cache(maxsize=1024)
def _plan(input: torch.Size, batch1: torch.Size, batch2: torch.Size, *dtypes: torch.dtype) -> _Plan:
    if len(batch1) != 3 or len(batch2) != 3 or (batch1[0], batch1[2]) != (batch2[0], batch2[1]):
        raise KernelError(f"baddbmm multiplies (B, M, K) by (B, K, N), not {tuple(batch1)} by {tuple(batch2)}.")
    (batch, m, k), n = batch1, batch2[2]
    if len(input) > 3 or any(size not in (1, full) for size, full in zip(input[::-1], (n, m, batch), strict=False)):
        raise KernelError(f"baddbmm's input of shape {tuple(input)} does not broadcast to {(batch, m, n)}.")
    ours = len(set(dtypes)) == 1 and beats_torch((m, k, n), dtypes[0])
    tiny = batch * m * n * (k + 2) < MIN_SCALAR_STEPS if m * k * n < TORCH_SCALAR_LIMIT else batch < MIN_BLAS_BATCH
    return _Plan((m, k, n), batch, ours, tiny)


def beats_torch(shape: Shape, dtype: torch.dtype = torch.float32) -> bool:
    m, k, n = shape
    if dtype not in (torch.float32, torch.float64):
        return False
    if not machine.cpu_capability().startswith("AVX"):
        return k <= MAX_HELD_ROWS and m * k * n < TORCH_SCALAR_LIMIT
    vectors = -(-n * dtype.itemsize // 32)
    if k <= MAX_HELD_ROWS:
        return vectors == 1 or m * vectors * (k + 2) <= MAX_VECTOR_STEPS
    return m > 1 and -(-m // ROW_BLOCK) * ROW_BLOCK * vectors * (k + 2) <= MAX_VECTOR_STEPS


def operators(portable: bool = False) -> tuple[Any, Any]:
    """The op without a gradient and the op with one. Each takes any shape, and positional beta, alpha and grain."""
    return _register(portable)


@cache
def _register(portable: bool) -> tuple[Any, Any]:
    ops = build.load(SOURCE, portable)
    pair = ops.baddbmm_no_grad.default, ops.baddbmm.default
    for op in pair:
        torch.library.register_fake(op, _fake)
    torch.library.register_autograd(pair[True], _backward, setup_context=_save_for_backward)
    return pair


def _fake(input: Tensor, batch1: Tensor, batch2: Tensor, beta: float, alpha: float, grain: int) -> Tensor:
    return batch1.new_empty(batch1.shape[0], batch1.shape[1], batch2.shape[2])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, batch1, batch2, ctx.beta, ctx.alpha, ctx.grain = inputs
    ctx.input_shape = input.shape
    ctx.save_for_backward(batch1 if ctx.needs_input_grad[2] else None, batch2 if ctx.needs_input_grad[1] else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    batch1, batch2 = ctx.saved_tensors

    def product(left: Tensor, right: Tensor) -> Tensor:
        return baddbmm(grad.new_zeros(()), left, right, beta=0, alpha=ctx.alpha, grain=ctx.grain)

    return (
        (grad * ctx.beta).sum_to_size(ctx.input_shape) if ctx.needs_input_grad[0] else None,
        product(grad, batch2.mT) if ctx.needs_input_grad[1] else None,
        product(batch1.mT, grad) if ctx.needs_input_grad[2] else None,
        None,
        None,
        None,
    )
