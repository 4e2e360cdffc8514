"""baddbmm and matmul for batches of small matrices."""

import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from kernelscope.kernels import build
from kernelscope.kernels.batched_matmul import eager, ops
from kernelscope.kernels.batched_matmul.grain import SERIAL, Shape, calibrated_grain
from kernelscope.kernels.batched_matmul.ops import BY_RULE, SOURCE
from kernelscope.kernels.batched_matmul.routing import MAX_SIDE, Plan, needs_torch, plan_baddbmm, plan_matmul
from kernelscope.quantities import parse_count
from kernelscope.versions import is_compiling

# A subclass may give torch's products a meaning of its own.
PLAIN = (Tensor, torch.nn.Parameter)

# A call of fewer multiply-adds is not worth threads, or learning when they pay.
MIN_SHARED_WORK = 2048


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, grain: int | None = None
) -> Tensor:
    """`beta * input + alpha * (batch1 @ batch2)`, as `torch.baddbmm`, and much faster for small matrices.

    A batch of more than `grain` matrices is split among torch's threads. None uses a grain calibrated for this
    machine, shape and thread count. Shapes, dtypes and devices that torch serves better always go to torch.

    It has the limits of `matmul`. With `beta=0` the input is ignored, NaN included. Tiny batches and compiled calls do
    not calibrate, and nothing is cached while the cores are busy.

    >>> baddbmm(torch.ones(2), torch.ones(500, 2, 3), torch.ones(500, 3, 2), alpha=2)[0]
    tensor([[7., 7.],
            [7., 7.]])
    """
    compiling, plan = is_compiling(), None
    if not compiling and (output := eager.repeat(beta, alpha, grain, batch1, batch2, input)) is not None:
        return output
    if grain is not None and (type(grain) is not int or not 1 <= grain <= SERIAL):
        grain = SERIAL if isinstance(grain, int | float) and grain > SERIAL else parse_count(grain, "grain")
    if type(input) in PLAIN and type(batch1) in PLAIN and type(batch2) in PLAIN:
        planner = plan_baddbmm if compiling else _known_baddbmm
        plan = planner(input.shape, batch1.shape, batch2.shape, input.dtype, batch1.dtype, batch2.dtype)
    if not plan or needs_torch(input, batch1, batch2):
        return torch.baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)
    if compiling:
        from kernelscope.kernels.batched_matmul import for_compile

        op, chosen = for_compile.baddbmm, grain or BY_RULE
    else:
        chosen = grain or _chosen_grain(plan, batch1.dtype, torch.get_num_threads())
        if (output := eager.learn(chosen, beta, alpha, grain, batch1, batch2, input)) is not None:
            return output
        op = operators()[_records(input, batch1, batch2)]
    product: Tensor = op(input, batch1, batch2, float(beta), float(alpha), chosen)
    return product


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, as `torch.matmul` with all its broadcasting, and much faster for batches of small matrices.

    Shapes, dtypes and devices that torch serves better go to torch.

    The kernel takes float32 and float64 on the CPU, with sides up to 32. If K and one other side are at most 8, the
    third may have any length. Calls under autocast, `torch.func`, forward-mode gradients, `torch.jit.trace` or
    `torch.export` go to torch. An operand is never expanded, and the output is contiguous.

    >>> matmul(torch.ones(100, 1, 4, 4), torch.ones(24, 4, 2)).shape
    torch.Size([100, 24, 4, 2])
    """
    compiling, plan = is_compiling(), None
    if not compiling and (output := eager.repeat(0, 1, None, a, b)) is not None:
        return output
    if type(a) in PLAIN and type(b) in PLAIN and not (a.is_nested or b.is_nested):
        plan = (plan_matmul if compiling else _known_matmul)(a.shape, b.shape, a.dtype, b.dtype)
    if not plan or needs_torch(a, b):
        return torch.matmul(a, b)
    is_row, is_column = a.ndim == 1, b.ndim == 1
    a, b = a.unsqueeze(0) if is_row else a, b.unsqueeze(1) if is_column else b
    if compiling:
        from kernelscope.kernels.batched_matmul import for_compile

        output = for_compile.matmul(a, b, BY_RULE)
    else:
        grain = _chosen_grain(plan, a.dtype, torch.get_num_threads())
        if (output := eager.learn(grain, 0, 1, None, a, b)) is None:
            output = (ops.load().matmul if _records(a, b) else ops.load().matmul_no_grad).default(a, b, grain)
    assert output is not None
    if is_row:
        return output.squeeze(-2)
    return output.squeeze(-1) if is_column else output


def _records(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


_known_baddbmm = lru_cache(maxsize=1024)(plan_baddbmm)
_known_matmul = lru_cache(maxsize=1024)(plan_matmul)


@lru_cache(maxsize=1024)
def _chosen_grain(plan: Plan, dtype: torch.dtype, threads: int) -> int:
    if plan.batch * math.prod(plan.shape) < MIN_SHARED_WORK:
        return SERIAL
    if max(plan.shape) > MAX_SIDE:  # such a side is a count of points, and may be new in every call
        return BY_RULE
    # Every thread is woken anyway, so a batch that is worth splitting is split among them all.
    return 1 if plan.batch > _grain_for(plan.shape, dtype, threads) else SERIAL


def grain_for(shape: Shape, dtype: torch.dtype = torch.float32) -> int:
    """The largest batch that `grain=None` keeps on one thread, at the current thread count."""
    return _grain_for(shape, dtype, torch.get_num_threads())


@cache
def _grain_for(shape: Shape, dtype: torch.dtype, threads: int) -> int:
    return calibrated_grain(operators()[False], build.build_key(SOURCE), shape, dtype, threads)


def operators(portable: bool = False) -> tuple[Any, Any]:
    """baddbmm's op without a gradient and with one. Each takes any shape, and positional beta, alpha and grain."""
    loaded = ops.load(portable)
    return loaded.baddbmm_no_grad.default, loaded.baddbmm.default
