"""Cases whose callables take `chunk_size`. The first two go through `chunk_layer`, and the others loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from kernelscope.tuner.chunking import chunk_layer

Workload = tuple[Callable[..., Any], tuple[Any, ...]]

CHANNELS = 128

# Added to the logit of a masked pair. It is finite, so that a row with every pair masked gives no NaN.
MASKED = -1e9


class TriangleAttention(nn.Module):
    """Gated attention within each row of a pair representation, biased by the third edge of each triangle."""

    def __init__(self, channels: int = CHANNELS, heads: int = 4, width: int = 32) -> None:
        super().__init__()
        self.heads, self.width = heads, width
        self.norm = nn.LayerNorm(channels)
        self.edge = nn.Linear(channels, heads, bias=False)
        self.query, self.key, self.value, self.gate = (nn.Linear(channels, heads * width, bias=False) for _ in range(4))
        self.project = nn.Linear(heads * width, channels)

    def attend(self, rows: Tensor, mask_bias: Tensor, edge_bias: Tensor) -> Tensor:
        query, key, value = (
            linear(rows).unflatten(-1, (self.heads, self.width)).transpose(-2, -3)
            for linear in (self.query, self.key, self.value)
        )
        logits = (query * self.width**-0.5) @ key.mT
        logits += mask_bias
        logits += edge_bias
        attended = (logits.softmax(-1) @ value).transpose(-2, -3).flatten(-2)
        output: Tensor = self.project(attended * self.gate(rows).sigmoid())
        return output

    def forward(self, pairs: Tensor, mask: Tensor, chunk_size: int) -> Any:
        rows = self.norm(pairs)
        inputs = {
            "rows": rows,
            "mask_bias": ((1 - mask) * MASKED)[:, None, None, :],
            "edge_bias": self.edge(rows).permute(2, 0, 1).contiguous()[None],
        }
        return chunk_layer(self.attend, inputs, chunk_size, no_batch_dims=1)


def triangle_attention(residues: int = 384) -> Workload:
    pairs = torch.randn(residues, residues, CHANNELS)
    return TriangleAttention().requires_grad_(False), (pairs, torch.ones(residues, residues))


def transition(residues: int = 256) -> Workload:
    layers = nn.Sequential(
        nn.LayerNorm(CHANNELS), nn.Linear(CHANNELS, 4 * CHANNELS), nn.ReLU(), nn.Linear(4 * CHANNELS, CHANNELS)
    ).requires_grad_(False)

    def transition_mlp(pairs: Tensor, chunk_size: int) -> Any:
        return chunk_layer(layers, {"input": pairs}, chunk_size, no_batch_dims=2)

    return transition_mlp, (torch.randn(residues, residues, CHANNELS),)


def neighbours(queries: int = 2048) -> Workload:
    def cdist_top_k(wanted: Tensor, points: Tensor, chunk_size: int) -> tuple[Tensor, Tensor]:
        found = [torch.cdist(part, points).topk(8, largest=False) for part in wanted.split(chunk_size)]
        return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])

    return cdist_top_k, (torch.randn(queries, 64), torch.randn(20_000, 64))


def vocabulary_loss(tokens: int = 1024) -> Workload:
    def cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, chunk_size: int) -> Tensor:
        parts = zip(hidden.split(chunk_size), labels.split(chunk_size), strict=True)
        return torch.cat([functional.cross_entropy(x @ weight.T, y, reduction="none") for x, y in parts])

    return cross_entropy, (torch.randn(tokens, 128), torch.randn(32_000, 128) / 8, torch.randint(32_000, (tokens,)))


def convolutions(images: int = 128) -> Workload:
    layers = nn.Sequential(
        nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    ).requires_grad_(False)

    def convolution_batch(batch: Tensor, chunk_size: int) -> Tensor:
        return torch.cat([layers(part) for part in batch.split(chunk_size)])

    return convolution_batch, (torch.randn(images, 3, 64, 64),)
