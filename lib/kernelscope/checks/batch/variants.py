"""A batch put together from the user's samples, and what of its answer must agree with another batch's."""

import random
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy
import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, at_site
from kernelscope.call.subject import Subject
from kernelscope.engine.dimensions.batch import Samples
from kernelscope.engine.dimensions.padding import MASK_PARAMETERS
from kernelscope.engine.dimensions.resizing import Axis, resized
from kernelscope.engine.variant import Pair, Ref
from kernelscope.measure.state import torch_generators

Purpose = Literal["neighbours", "order", "size", "padding"]


@dataclass(frozen=True)
class Padded:
    """Along its axis each tensor keeps its real items, `start:stop`, and then gets `extra` padding.

    With None for its fill, the real items are repeated there. A mask is passed as `keyword` if the example has none.
    """

    fills: tuple[tuple[Axis, float | None], ...]
    start: int
    stop: int
    extra: int = 0
    on_the_left: bool = False
    keyword: str = ""

    @property
    def real(self) -> int:
        return self.stop - self.start

    def of(self, path: str, values: Tensor) -> Tensor:
        for (own, dim), fill in self.fills:
            if own == path:
                real = values.narrow(dim, self.start, self.real)
                values = resized(real, dim, self.real + self.extra, fill=fill, at_start=self.on_the_left)
        return values

    def mask(self, samples: int, device: torch.device) -> Tensor:
        keep = MASK_PARAMETERS[self.keyword]
        return resized(torch.full((samples, self.real), keep, device=device), 1, self.real + self.extra, fill=not keep)


def corner(value: Tensor, shape: Collection[int], *, from_the_end: bool) -> Tensor:
    for dim, size in enumerate(shape):
        if size < value.shape[dim]:
            value = value.narrow(dim, value.shape[dim] - size if from_the_end else 0, size)
    return value


@dataclass(frozen=True)
class Corners(Pair):
    """Our run has the first or the last samples of theirs, or less padding. So each tensor is a corner of theirs.

    Where both have padding, `lengths` gives the whole length and that of the real items.
    """

    ours: "Rebatched"
    theirs: "Rebatched"
    from_the_end: bool = False
    lengths: tuple[int, int] = (0, 0)

    def aligned(self, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        if own.ndim != other.ndim:
            return own, other
        if self.ours.only_dims:
            return own, own
        shape = [min(sizes) for sizes in zip(own.shape, other.shape, strict=True)]
        shape = [self.lengths[1] if size == self.lengths[0] else size for size in shape]
        return corner(own, shape, from_the_end=self.from_the_end), corner(other, shape, from_the_end=self.from_the_end)


@dataclass(frozen=True)
class Rebatched(Samples):
    """The `kept` samples must get the same answers in `samples` as in `against`, and `padded` as in `unpadded`.

    Only a corner of each output is compared, of the shape in `real`. With `given_dim`, an op gets that `dim`.
    """

    against: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    purpose: Purpose = "size"
    label: str = "as given"
    doubt: str = ""  # what must hold for a difference to be a fault
    padded: Padded | None = None
    unpadded: Padded | None = None
    real: tuple[tuple[str, tuple[int, ...]], ...] = ()
    on_the_left: bool = False
    only_dims: bool = False  # the cause that is sought is an op that changes the number of dimensions
    given_dim: tuple[Site, int | tuple[int, ...]] | None = None

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        values = super().values(ref, values)
        return self.padded.of(ref.path, values) if self.padded and ref.kind == "tensor" else values

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        if self.padded and self.padded.keyword:
            call = call.with_keywords(**{self.padded.keyword: self.padded.mask(len(self.samples), subject.device)})
        run = super().run(subject, call)
        if not self.given_dim:
            return run
        site, dim = self.given_dim
        return partial(at_site, site, subject.module_names, lambda op: op.with_keywords(dim=dim)(), run)

    def observes(self, ref: Ref) -> bool:
        if ref.kind == "output" and (place := self.batch.place_in_a_list(ref.path)) is not None:
            there = self.samples[place : place + 1]  # it must be the same sample in both runs
            return there == (self.against or self.samples)[place : place + 1] and bool(set(there) & set(self.kept))
        return ref.kind == "output" and any(path == ref.path for path, _, _ in self.batch.outputs)

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        known = ((dims, ndim) for path, dims, ndim in self.batch.outputs if path == ref.path)
        dims, ndim = next(known, ((), value.ndim))
        if value.ndim != ndim or any(value.shape[dim] != len(self.samples) for dim in dims):
            return value.reshape(*[1] * ndim, -1)  # a shape that no right answer has
        # Of several copies the last counts, which stands where the sample did, and so gets the same random numbers.
        places = {number: place for place, number in enumerate(self.samples)}
        for dim in dims:
            value = value.index_select(dim, torch.tensor([places[number] for number in self.kept], device="cpu"))
        return corner(value, dict(self.real).get(ref.path, ()), from_the_end=self.on_the_left)

    def reference(self) -> Self:
        alike = replace(self, purpose="size", label="as given", doubt="", against=(), unpadded=None)
        return replace(alike, samples=self.against or self.samples, padded=self.unpadded or self.padded)

    def pairs(self) -> Iterator[Pair]:
        ours, theirs = (replace(each, kept=()) for each in (self, self.reference()))
        if self.unpadded:
            length = self.unpadded.real + self.unpadded.extra
            ours = replace(ours, samples=theirs.samples) if self.on_the_left else ours
            yield Corners(theirs, ours, self.on_the_left, (length, self.unpadded.real))
            return
        small, large = sorted((ours, theirs), key=lambda each: len(each.samples))
        if (size := len(small.samples)) < len(large.samples):
            if small.samples == large.samples[:size]:
                yield Corners(small, large)
            if small.samples == large.samples[-size:]:
                yield Corners(small, large, True)
        for size in (2, 1):  # a batch of 1 may have a fault of its own
            for whole in (ours, theirs):
                if size < len(whole.samples):
                    yield Corners(replace(whole, samples=whole.samples[:size]), whole)
                    yield Corners(replace(whole, samples=whole.samples[-size:]), whole, True)

    @property
    def name(self) -> str:
        return self.label


@dataclass(frozen=True)
class Reseeded(Rebatched):
    """The whole call with every generator seeded anew. Its outputs must be those of seed 0."""

    seed: int = 0

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        run = super().run(subject, call)

        def reseeded() -> Any:
            generators: list[Any] = [*torch_generators(), random, numpy.random, *subject.state.generators]
            for generator in generators:
                if isinstance(generator, numpy.random.Generator):
                    generator.bit_generator.state = type(generator.bit_generator)(self.seed).state
                else:
                    (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(self.seed)
            return run()

        return reseeded

    def observes(self, ref: Ref) -> bool:
        return ref.kind == "output"

    def reference(self) -> Self:
        return replace(self, seed=0)
