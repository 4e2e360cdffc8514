"""Cases made of torch's own ops, for the notebooks to study when they have no target."""

from collections.abc import Callable
from typing import Any

import torch

Made = tuple[Callable[..., Any], tuple[Any, ...]]


def softmax(rows: int = 16) -> Made:
    return lambda x: x.softmax(-1), (torch.randn(rows, 16),)


def exp(rows: int = 16) -> Made:
    return torch.exp, (torch.randn(rows, 16),)


def digamma(rows: int = 2000) -> Made:
    return torch.digamma, (torch.rand(rows, 16) + 1,)


def bmm(side: int = 7) -> Made:
    """A case for `scan_sizes`: 2,000 products of square matrices."""
    return torch.bmm, (torch.randn(2000, side, side), torch.randn(2000, side, side))


def thread_cases(quick: bool) -> list[tuple[Callable[..., Made], list[int]]]:
    """Each case with sizes on both sides of its crossover."""
    if quick:
        return [(softmax, [1, 16, 256, 4096]), (digamma, [32, 2000, 4000])]
    rows = [1, 4, 16, 64, 256, 1024, 4096]
    return [(softmax, rows), (exp, rows), (digamma, [32, 125, 500, 1000, 2000, 4000, 8000])]
