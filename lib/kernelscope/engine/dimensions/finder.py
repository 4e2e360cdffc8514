"""Which axes of the inputs are one dimension: those that can only change their size together."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations, islice
from typing import Generic, TypeVar

import torch

from kernelscope.call.dispatch import eagerly
from kernelscope.call.operands import Operand
from kernelscope.call.subject import SMALL_WORK, Subject
from kernelscope.engine.dimensions.resizing import WHOLE, Axes, Axis, Cut, Resized
from kernelscope.engine.observation import Form, Observation
from kernelscope.engine.observe import BACKWARD, FORWARD, forms
from kernelscope.engine.variant import Ref, Variant
from kernelscope.quantities import MAX_NAMED, join_words, plural
from kernelscope.worker.runner import Runner

# Every combination of this many axes of one size is tried. Beyond it, tensors of one shape move as one.
MAX_AXES = 6
MAX_COMBINATIONS = 2**MAX_AXES

MAX_GUESSES = 8  # at the partners of one axis

# From this size on, half of it is tried before twice, which costs a large model less.
HALVED_FROM = 16

# A batch of 1 takes paths of its own, and a shorter side than this may not get through a model's poolings.
MIN_BATCH = 2
MIN_SIDE = 64

# To save time a side is cut only in an argument that is large by itself. Otherwise the work lies in the weights.
LARGE_ARGUMENT = 2**20

# Three dimensions with this many channels and sides this long are one image, and not a batch of sequences.
IMAGE_CHANNELS = (1, 3)
MIN_IMAGE_SIDE = 8

R = TypeVar("R", bound=Resized)


def inputs(subject: Subject) -> list[Operand]:
    """The arguments. A function that has none, as `lambda: model(x)`, takes its inputs from around it."""
    captured = [each for each in subject.with_role("captured") if each.path not in subject.behavior.unread]
    return subject.arguments or captured


def results(subject: Subject, seen: Observation) -> dict[Ref, Form]:
    """The forms of what the caller gets as the answer: outputs, arguments that were written, and gradients."""
    return {
        ref: form
        for ref, form in seen.forms.items()
        if ref.kind in ("output", "gradient") or (ref.kind == "tensor" and subject.operands[ref.path].is_argument)
        if not seen.is_in_a_cache(ref)
    }


def guesses(subject: Subject, first: Axis, *, may_leave_it_out: bool = False) -> Iterator[Axes]:
    """At the axes that go with this one, the likeliest first. Any other may have its size by chance."""
    size, own = subject.operands[first.path].values.shape[first.dim], inputs(subject)

    def matching(operands: Sequence[Operand]) -> list[Axis]:
        shapes = {each.path: each.values.shape for each in operands if size in each.values.shape}
        there = {path for path, shape in shapes.items() if shape[first.dim : first.dim + 1] == (size,)}
        return [Axis(path, first.dim if path in there else shape.index(size)) for path, shape in shapes.items()]

    others = [axis for axis in matching(own) if axis.path != first.path]
    alike = [first, *(axis for axis in others if axis.dim == first.dim)]
    around = matching([each for each in subject.with_role("captured") if each not in own])
    subsets = (chosen for count in range(len(alike) - 1, 0, -1) for chosen in combinations(alike, count))
    fewer = (chosen for chosen in subsets if may_leave_it_out or first in chosen)
    # A recurrent state has its batch second, and labels may be a variable of the closure.
    more = [(first, *others), (*alike, *(axis for axis in around if axis.dim == first.dim))]
    yield from dict.fromkeys([tuple(alike), *more, *islice(fewer, MAX_GUESSES), (first,)])


def to_batch_one(subject: Subject) -> Iterator[Cut]:
    first = next((operand for operand in subject.arguments if operand.values.ndim > 1), None)
    if first and len(first.values) > 1:
        yield from (Cut(axes, 1) for axes in guesses(subject, Axis(first.path, 0)))


@dataclass(frozen=True)
class Dimension:
    """`other` is another size that the call accepts. It is None if a parameter or a constant fixes the size."""

    axes: Axes
    size: int
    other: int | None = None
    searched: bool = True  # whether every set of partners was tried

    def words(self, subject: Subject, name: Callable[[Operand], str] = lambda operand: operand.name) -> str:
        named = [f"dim {dim} of {name(subject.operands[path])}" for path, dim in self.axes]
        return f"{named[0]} and {plural(len(named) - 1, 'other')}" if len(named) > MAX_NAMED else join_words(named)

    def is_of_an_image(self, subject: Subject) -> bool:
        """Whether it is a height, a width or the channels, which nobody passes empty."""
        return any(_is_of_an_image(subject.operands[path].values, dim) for path, dim in self.axes)


def _is_of_an_image(tensor: torch.Tensor, dim: int) -> bool:
    if tensor.ndim != 3:
        return tensor.ndim > 3 and dim > 0
    first, middle, last = tensor.shape
    if first in IMAGE_CHANNELS and min(middle, last) >= MIN_IMAGE_SIDE:
        return dim > 0 or first > 1
    return tensor.dtype == torch.uint8 and last in IMAGE_CHANNELS and min(first, middle) >= MIN_IMAGE_SIDE


def fewest_first(units: Sequence[Axes]) -> Iterator[Axes]:
    """Each set of them. If there are too many, the likeliest large ones follow: all at one position, and all."""
    every = (chosen for count in range(1, len(units) + 1) for chosen in combinations(units, count))
    likely = [tuple(unit for unit in units if unit[0].dim == dim) for dim in sorted({unit[0].dim for unit in units})]
    for chosen in dict.fromkeys([*islice(every, MAX_COMBINATIONS), *likely, tuple(units)]):
        yield tuple(axis for unit in chosen for axis in unit)


@dataclass
class Dimensions(Generic[R]):
    """Finds them by running the call at other sizes, where a failure only means that the size does not suit it."""

    subject: Subject
    runner: Runner
    usual: R
    _seen: dict[tuple[Variant, bool], Observation] = field(default_factory=dict)

    def run(self, variant: Variant, backward: bool = False) -> Observation:
        """The forms of its results. Compiled code runs as it was written, or it would be compiled for each size."""
        if (variant, backward) not in self._seen:
            options = replace(BACKWARD if backward else FORWARD, around=eagerly)
            outcome = self.runner.run(partial(forms, self.subject, variant, options), runs=4, confirm=False)
            seen = outcome.value or Observation(error=outcome.message, is_lost=outcome.status in ("crashed", "timeout"))
            self._seen[variant, backward] = replace(seen, forms=results(self.subject, seen))
        return self._seen[variant, backward]

    def at(self, axes: Axes, size: int, backward: bool = False) -> Observation:
        return self.run(self.usual.at(axes, size), backward)

    @property
    def given(self) -> Observation:
        return self.run(self.usual)

    def shape(self, path: str) -> tuple[int, ...]:
        return tuple(self.usual.of(self.subject.operands[path]).shape)

    def cut(self, first: Axis, size: int) -> Cut | None:
        """This axis at that size, with the others that the call needs to follow it."""
        return next((Cut(axes, size) for axes in guesses(self.subject, first) if not self.at(axes, size).error), None)

    def less_work(self) -> Cut:
        """A size at which many variants fit in the allowance. A call that is quick as it is stays whole."""
        candidates = [operand for operand in self.subject.arguments if operand.values.ndim]
        if not self.subject.is_large or not candidates:
            return WHOLE
        largest = max(candidates, key=lambda operand: operand.values.numel())
        shape, share = largest.values.shape, SMALL_WORK / self.subject.behavior.work
        least = {0: MIN_BATCH} if shape[0] > MIN_BATCH else {}
        if largest.values.numel() >= LARGE_ARGUMENT and max(shape) > MIN_SIDE:
            least.setdefault(shape.index(max(shape)), MIN_SIDE)
        cuts = (self.cut(Axis(largest.path, dim), max(n, math.floor(share * shape[dim]))) for dim, n in least.items())
        return next(filter(None, cuts), WHOLE)

    def axes_by_size(self) -> dict[int, list[Axis]]:
        found: dict[int, list[Axis]] = {}
        for operand in inputs(self.subject):
            for dim, size in enumerate(self.shape(operand.path)):
                if size:
                    found.setdefault(size, []).append(Axis(operand.path, dim))
        return found

    def _other_size(self, axes: Axes, size: int) -> int | None:
        """Never 1, which would broadcast against a partner that was left out."""
        tries = (size // 2, 2 * size) if size >= HALVED_FROM else (2 * size, size - 1)
        return next((other for other in tries if other > 1 and not self.at(axes, other).error), None)

    def _units(self, axes: Sequence[Axis]) -> list[Axes]:
        if len(axes) <= MAX_AXES:
            return [(axis,) for axis in axes]
        units: dict[object, Axes] = {}
        for axis in axes:
            key = self.shape(axis.path), axis.dim
            units[key] = (*units.get(key, ()), axis)
        return list(units.values())

    def among(self, axes: Sequence[Axis], size: int) -> Iterator[Dimension]:
        """The dimensions among axes of one size. Sizes that agree by accident come apart here."""
        units, free, groups = self._units(axes), set[Axis](), 0
        for candidate in fewest_first(units):
            if free.isdisjoint(candidate) and (other := self._other_size(candidate, size)):
                free.update(candidate)
                groups += 1
                yield Dimension(candidate, size, other)
        # Arguments that need not share a size often do, as the parts of a concatenation do when all are empty.
        together = tuple(axis for axis in axes if axis in free)
        if groups > 1 and len({axis.path for axis in together}) > 1 and (other := self._other_size(together, size)):
            yield Dimension(together, size, other)
        # One argument may take any size, as a mask that is only indexed does, and still be what ties the others down.
        for first in axes:
            is_as_given = self.shape(first.path) == self.subject.operands[first.path].values.shape
            for guess in guesses(self.subject, first) if first not in free else ():
                is_new = not set(guess) <= set(axes) - free and (is_as_given or set(guess) <= set(axes))
                if is_new and first not in free and (other := self._other_size(guess, size)):
                    free.update(guess)
                    yield Dimension(guess, size, other)
        fixed = [unit for unit in units if free.isdisjoint(unit)]
        for candidate in dict.fromkeys([*fixed, tuple(axis for unit in fixed for axis in unit)] if fixed else []):
            yield Dimension(candidate, size, searched=len(units) <= MAX_AXES)
