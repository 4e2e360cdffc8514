"""Cutting a call's arguments down: to a batch of 1, or to a size at which many variants fit in the allowance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, islice

import torch
from torch import Tensor

from kernelscope.calls.operands import Operand
from kernelscope.calls.subject import SMALL_WORK, Subject
from kernelscope.engine.variant import Ref

MAX_GUESSES = 8

# A batch of 1 takes paths of its own, and a shorter side than this may not get through a model's poolings.
MIN_BATCH = 2
MIN_SIDE = 64

# A side is cut only in an argument that is large by itself. Otherwise the work lies in the weights.
LARGE_ARGUMENT = 2**20


@dataclass(frozen=True)
class Cut:
    """These arguments keep their first `size` items along `dim`. If they have fewer, those are repeated."""

    paths: tuple[str, ...] = ()
    dim: int = 0
    size: int = 0

    def of(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.kind != "tensor" or ref.path not in self.paths:
            return values
        if self.size > values.shape[self.dim]:
            return values.index_select(self.dim, torch.arange(self.size, device=values.device) % values.shape[self.dim])
        return values.narrow(self.dim, 0, self.size)

    def source(self, path: str) -> str:
        return f"{path}.narrow({self.dim}, 0, {self.size})" if path in self.paths else path

    @property
    def is_batch_one(self) -> bool:
        return (self.dim, self.size) == (0, 1)


WHOLE = Cut()


def guesses(subject: Subject, first: Operand, dim: int, size: int) -> Iterator[Cut]:
    """Which other arguments share that dimension. The most inclusive guess comes first."""
    length = first.values.shape[dim : dim + 1]
    others = [
        each.path for each in subject.arguments if each is not first and each.values.shape[dim : dim + 1] == length
    ]
    subsets = (chosen for count in range(len(others), -1, -1) for chosen in combinations(others, count))
    for chosen in dict.fromkeys([*islice(subsets, MAX_GUESSES), ()]):
        yield Cut((first.path, *chosen), dim, size)


def to_batch_one(subject: Subject) -> Iterator[Cut]:
    first = next((operand for operand in subject.arguments if operand.values.ndim > 1), None)
    if first and len(first.values) > 1:
        yield from guesses(subject, first, 0, 1)


def to_less_work(subject: Subject) -> Iterator[Cut]:
    """Nothing for a call that is quick as it is."""
    candidates = [operand for operand in subject.arguments if operand.values.ndim]
    if not subject.is_large or not candidates:
        return
    largest = max(candidates, key=lambda operand: operand.values.numel())
    shape, share = largest.values.shape, SMALL_WORK / subject.habits.work
    if shape[0] > MIN_BATCH:
        yield from guesses(subject, largest, 0, max(MIN_BATCH, math.floor(share * shape[0])))
    if largest.values.numel() >= LARGE_ARGUMENT and max(shape) > MIN_SIDE:
        yield from guesses(subject, largest, shape.index(max(shape)), max(MIN_SIDE, math.floor(share * max(shape))))
