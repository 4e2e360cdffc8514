"""What ks.same takes on small kernels, right and wrong, and on two copies of MiniLM.

python benchmarks/same_cost.py [--quick]
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import kernelscope as ks


def softmax_in_tiles(fill: float) -> Callable[[Tensor], Tensor]:
    return lambda x: F.pad(x, (0, -x.shape[-1] % 32), value=fill).softmax(-1)[..., : x.shape[-1]]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def cases() -> Iterator[tuple[str, tuple[Any, ...]]]:
    x, weights = torch.randn(4, 64), (torch.randn(64), torch.randn(64))
    yield "softmax", (lambda x: x.softmax(-1), softmax_in_tiles(-torch.inf), (x,))
    yield "softmax, wrong in the last tile", (lambda x: x.softmax(-1), softmax_in_tiles(0), (x,))
    yield "layer norm", (lambda x, w, b: F.layer_norm(x, w.shape, w, b), layer_norm, (x, *weights))
    yield "attention", (F.scaled_dot_product_attention, attention, tuple(torch.randn(3, 2, 4, 16, 8).unbind()))

    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name).eval()
    sentences = ["A short one.", "This sentence is rather longer than the first, so that the first is padded."] * 2
    batch = dict(AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt"))
    yield "two copies of MiniLM", (model, copy.deepcopy(model), (), batch)


def main() -> None:
    torch.manual_seed(0)
    for name, arguments in cases():
        seconds = []
        for _ in range(1 if "--quick" in sys.argv else 3):
            start = time.perf_counter()
            result = ks.same(*arguments)
            seconds.append(time.perf_counter() - start)
        print(f"{name:34}{statistics.median(seconds):6.1f} s  {result.details['verdict']}, {len(result.rows)} inputs")


if __name__ == "__main__":
    main()
