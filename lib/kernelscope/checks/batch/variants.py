"""A batch put together from the user's samples, and what of its answer must agree with another batch's."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from kernelscope.calls.call import Call
from kernelscope.calls.sites import Site, intercepted, site_of
from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.engine.variant import Ref, Variant

Purpose = Literal["neighbours", "order", "size", "padding"]


@dataclass(frozen=True)
class Carriers:
    """Which arguments hold the batch, along which dimension, and which dimensions of each output follow it.

    Samples are numbered. Those from `size` on are made up, from the user's own.
    """

    paths: tuple[str, ...]
    size: int
    dim: int = 0
    masks: tuple[str, ...] = ()  # a made-up sample keeps these as they are
    outputs: tuple[tuple[str, tuple[int, ...], int], ...] = ()  # path, dimensions, and how many it has in all

    def _sample(self, path: str, values: Tensor, number: int) -> Tensor:
        turn, own = divmod(number, self.size)
        sample = values.select(self.dim, own)
        if not turn or path in self.masks:
            return sample
        if is_inexact(sample) and not bool((sample.real == sample.real.round()).all()):
            return sample * (0.5 + 0.4 / (1 + turn))  # which keeps it positive, or below 1, or symmetric
        return sample.roll(turn, -1) if sample.ndim else sample

    def batch(self, path: str, values: Tensor, samples: Collection[int]) -> Tensor:
        return torch.stack([self._sample(path, values, number) for number in samples], self.dim)


@dataclass(frozen=True)
class Padding:
    """Along its dimension each of these arguments keeps `start:stop`, and then gets `extra` padding."""

    dims: tuple[tuple[str, int, float], ...]  # path, dimension, and the value of its padding
    start: int
    stop: int
    extra: int = 0
    on_the_left: bool = False
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()  # of each output without any padding

    def of(self, path: str, values: Tensor) -> Tensor:
        for own, dim, fill in self.dims:
            if own == path:
                values = values.narrow(dim, self.start, self.stop - self.start)
                padding = values.new_full((*values.shape[:dim], self.extra, *values.shape[dim + 1 :]), fill)
                values = torch.cat([padding, values] if self.on_the_left else [values, padding], dim)
        return values


def corner(value: Tensor, shape: Collection[int], *, from_the_end: bool) -> Tensor:
    for dim, size in enumerate(shape):
        if size < value.shape[dim]:
            value = value.narrow(dim, value.shape[dim] - size if from_the_end else 0, size)
    return value


def _with_dim(site: Site, dim: int | tuple[int, ...], subject: Subject, op: Call) -> Any:
    return op.with_keywords(dim=dim)() if site_of(op, subject.module_names) == site else op()


def _giving_dim(site: Site, dim: int | tuple[int, ...], subject: Subject, call: Call) -> Any:
    with intercepted(partial(_with_dim, site, dim, subject)):
        return call()


def training_modules(subject: Subject) -> dict[str, nn.Module]:
    return {node.name: node.value for node in subject.reached.of_type(nn.Module) if node.value.training}


@dataclass(frozen=True)
class Batch(Variant):
    """The `kept` samples must get the same answers in `samples` as in `against`.

    `evaluated` modules are put in eval mode in both, and with `given_dim` the op at a site gets that `dim`.
    """

    carriers: Carriers
    samples: tuple[int, ...]
    against: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    purpose: Purpose = "size"
    label: str = "as given"
    padding: Padding | None = None
    unpadded: Padding | None = None
    evaluated: tuple[str, ...] = ()
    given_dim: tuple[Site, int | tuple[int, ...]] | None = None

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        if ref.kind != "tensor" or ref.path not in self.carriers.paths:
            return values
        values = self.carriers.batch(ref.path, values, self.samples)
        return self.padding.of(ref.path, values) if self.padding else values

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        for name, module in training_modules(subject).items():
            module.training = name not in self.evaluated
        return partial(_giving_dim, *self.given_dim, subject, call) if self.given_dim else call

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        follows = [(dims, ndim) for path, dims, ndim in self.carriers.outputs if ref == Ref("output", path)]
        if not follows:
            return value.new_empty(0)
        dims, ndim = follows[0]
        if value.ndim != ndim or any(value.shape[dim] != len(self.samples) for dim in dims):
            return value.reshape(*[1] * ndim, -1)  # a shape that no right answer has
        # Of several copies the last counts, which stands where the sample did, and so gets the same random numbers.
        places = {number: place for place, number in enumerate(self.samples)}
        for dim in dims:
            value = value.index_select(dim, torch.tensor([places[number] for number in self.kept], device="cpu"))
        shape = dict(self.padding.shapes).get(ref.path) if self.padding else None
        return corner(value, shape, from_the_end=self.padding.on_the_left) if shape and self.padding else value

    def reference(self) -> Self:
        alike = replace(self, purpose="size", label="as given", against=(), unpadded=None)
        return replace(alike, samples=self.against or self.samples, padding=self.unpadded or self.padding)

    @property
    def name(self) -> str:
        return self.label
