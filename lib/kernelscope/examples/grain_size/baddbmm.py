"""Is the kernel right on awkward operands, and is it worth using?"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kernelscope.kernels.batched_matmul import products
from kernelscope.kernels.batched_matmul.grain import SERIAL, Shape
from kernelscope.measure import machine
from kernelscope.measure.compare import compare
from kernelscope.results.finding import Finding
from kernelscope.results.result import Result

BATCH = 37  # odd, so that two threads get unequal shares
BENCHMARK_BATCH = 4096
ALPHA = -1.5


@dataclass(frozen=True)
class Awkward:
    name: str
    change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    beta: float = 0.5


AWKWARD = (
    Awkward("dense", lambda c, a, b: (c, a, b)),
    Awkward("transposed", lambda c, a, b: (c.mT.contiguous().mT, a.mT.contiguous().mT, b.mT.contiguous().mT)),
    Awkward("every other matrix", lambda c, a, b: (c[::2], a[::2], b[::2])),
    Awkward("broadcast input", lambda c, a, b: (c[0, 0], a, b)),
    Awkward("one shared batch2", lambda c, a, b: (c, a, b[:1].expand_as(b))),
    Awkward("NaN input, beta = 0", lambda c, a, b: (c * torch.nan, a, b), beta=0),
    Awkward("K = 0", lambda c, a, b: (c, a[:, :, :0], b[:, :0])),
)


def operands(batch: int, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
    m, k, n = shape
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return draw(batch, m, n), draw(batch, m, k), draw(batch, k, n)


def label(shape: Shape) -> str:
    return f"{shape[0]}×{shape[1]} by {shape[1]}×{shape[2]}"


def _error_share(awkward: Awkward, shape: Shape, grain: int) -> float:
    """The worst error against float64, as a share of the most that float32 rounding can cause."""
    given = awkward.change(*operands(BATCH, shape))
    c, a, b = (tensor.double() for tensor in given)
    kept = awkward.beta * c if awkward.beta else torch.zeros_like(c)
    got = products.operators()[False](*given, awkward.beta, ALPHA, grain)
    bound = (shape[1] + 2) * torch.finfo(torch.float32).eps * (kept.abs() + abs(ALPHA) * (a.abs() @ b.abs()))
    shares = (got - (kept + ALPHA * (a @ b))).abs() / bound.clamp(min=1e-30)
    return float(shares.nan_to_num(torch.inf, torch.inf).max())


def baddbmm_against_float64(shape: Shape) -> Result:
    """The kernel's error on awkward operands, for products of `shape`, which is (M, K, N)."""
    shares = {awkward.name: max(_error_share(awkward, shape, grain) for grain in (1, SERIAL)) for awkward in AWKWARD}
    wrong = [name for name, share in shares.items() if share > 1]
    summary = f"The kernel is within float32 rounding of float64 on {len(shares) - len(wrong)} of {len(shares)} inputs."
    finding = Finding(
        kind="wrong",
        severity="error",
        key="wrong:kernels.baddbmm",
        summary=f"kernels.baddbmm is wrong on {label(shape)} products: {', '.join(wrong)}.",
        advice="Use torch.baddbmm, and send this page to kernelscope's maintainers.",
        data={"inputs": wrong, "shape": list(shape)},
    )
    return Result(
        investigation="check_kernel",
        subject=f"kernels.baddbmm, {label(shape)}",
        summary=summary,
        decided=True,
        machine=machine.facts(),
        findings=[finding] if wrong else [],
        rows=[{"name": name, "error_share": share} for name, share in shares.items()],
    )


def baddbmm_against_torch(shape: Shape) -> Result:
    """The kernel's speed against torch's, for products of `shape`, which is (M, K, N)."""
    given = operands(BENCHMARK_BATCH, shape)
    result = compare(
        {"torch.baddbmm": partial(torch.baddbmm, *given), "kernels.baddbmm": partial(products.baddbmm, *given)}
    )
    return replace(result, subject=f"{BENCHMARK_BATCH:,} products of {label(shape)}")
