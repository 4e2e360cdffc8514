"""Which products go to the C++ kernels, and which to torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelscope.errors import KernelError
from kernelscope.kernels.batched_matmul.grain import Shape
from kernelscope.kernels.build import STABLE_ABI_SINCE
from kernelscope.measure import machine
from kernelscope.versions import has_torch, is_compiling

MAX_SIDE = 32

# Points under a transform: with K and the other side this short, M or N may have any length.
MAX_TRANSFORM_SIDE = 8

# Below this M·K·N torch runs a scalar loop, which even the portable build beats.
TORCH_SCALAR_LIMIT = 400

CAN_BUILD = has_torch(STABLE_ABI_SINCE)
HAS_AVX = machine.cpu_capability().startswith("AVX")


class Plan(NamedTuple):
    shape: Shape
    batch: int


def _plan(shape: Shape, batch: int, dtype: torch.dtype) -> Plan | None:
    # An exported program must run without kernelscope. In torch 2.10, is_exporting() is true in any compilation.
    if is_compiling() and (not CAN_BUILD or torch.compiler._is_exporting_flag):
        return None
    return Plan(shape, batch) if beats_torch(shape, dtype) else None


def beats_torch(shape: Shape, dtype: torch.dtype = torch.float32) -> bool:
    m, k, n = shape
    if dtype not in (torch.float32, torch.float64):
        return False
    if not HAS_AVX:
        return k <= MAX_TRANSFORM_SIDE and m * k * n < TORCH_SCALAR_LIMIT
    if m <= MAX_SIDE and k <= MAX_SIDE and n <= MAX_SIDE:
        return True
    return k <= MAX_TRANSFORM_SIDE and (m <= MAX_TRANSFORM_SIDE or n <= MAX_TRANSFORM_SIDE)


def plan_baddbmm(input: torch.Size, batch1: torch.Size, batch2: torch.Size, *dtypes: torch.dtype) -> Plan | None:
    """None for a call that torch serves better."""
    if len(batch1) != 3 or len(batch2) != 3 or batch1[0] != batch2[0] or batch1[2] != batch2[1]:
        raise KernelError(f"baddbmm multiplies (B, M, K) by (B, K, N), not {tuple(batch1)} by {tuple(batch2)}.")
    (batch, m, k), n = batch1, batch2[2]
    if len(input) > 3 or any(size != full and size != 1 for size, full in _from_the_end(input, (batch, m, n))):
        raise KernelError(f"baddbmm's input of shape {tuple(input)} does not broadcast to {(batch, m, n)}.")
    return _plan((m, k, n), batch, dtypes[0]) if dtypes[0] == dtypes[1] == dtypes[2] else None


def plan_matmul(a: torch.Size, b: torch.Size, a_dtype: torch.dtype, b_dtype: torch.dtype) -> Plan | None:
    """None for a call that torch serves better, such as one without a batch, and for one that torch must refuse."""
    if not a or not b or max(len(a), len(b)) < 3 or a_dtype != b_dtype:
        return None
    m, k = a[-2:] if len(a) > 1 else (1, a[0])
    rows, n = b[-2:] if len(b) > 1 else (b[0], 1)
    sizes = _from_the_end(a[:-2], b[:-2])
    if k != rows or any(left != right and left != 1 and right != 1 for left, right in sizes):
        return None
    if len(b) <= 2 and min(m, k, n) == 1 and max(m, k, n) >= MAX_TRANSFORM_SIDE:
        return None  # torch makes one large product of these, where ours would be many thin ones
    batch = math.prod([right if left == 1 else left for left, right in sizes])
    return _plan((m, k, n), batch, a_dtype)


def _from_the_end(first: Sequence[int], second: Sequence[int]) -> list[tuple[int, int]]:
    """The pairs of sizes that broadcasting matches. A missing dimension has size 1."""
    missing = len(first) - len(second)
    return list(zip([1] * -missing + list(first), [1] * missing + list(second), strict=True))


def needs_torch(*tensors: Tensor) -> bool:
    """Other devices and layouts, and the modes that know only torch's ops: autocast, forward gradients, vmap."""
    for tensor in tensors:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return True
    return (
        torch.is_autocast_enabled("cpu")
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )
