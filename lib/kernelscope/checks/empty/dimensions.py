"""Which axes of the inputs are one dimension: those that can only change their size together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

import torch

from kernelscope.calls.operands import Operand
from kernelscope.calls.subject import Subject
from kernelscope.checks.empty.sizes import Axis, Sizes, inputs
from kernelscope.quantities import MAX_NAMED, join_words, plural

# Every combination of this many axes of one size is tried. Beyond it, tensors of one shape move as one.
MAX_AXES = 6
MAX_COMBINATIONS = 2**MAX_AXES

# From this size on, half of it is tried before twice, which costs a large model less.
HALVED_FROM = 16

# Three dimensions with this many channels and sides this long are one image, and not a batch of sequences.
IMAGE_CHANNELS = (1, 3)
MIN_IMAGE_SIDE = 8

Axes = tuple[Axis, ...]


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


def axes_by_size(sizes: Sizes) -> dict[int, list[Axis]]:
    found: dict[int, list[Axis]] = {}
    for operand in inputs(sizes.subject):
        for dim, size in enumerate(sizes.shape(operand.path)):
            if size:
                found.setdefault(size, []).append(Axis(operand.path, dim))
    return found


def _other_size(sizes: Sizes, axes: Axes, size: int) -> int | None:
    """Never 1, which would broadcast against a partner that was left out."""
    tries = (size // 2, 2 * size) if size >= HALVED_FROM else (2 * size, size - 1)
    return next((other for other in tries if other > 1 and not sizes.at(axes, other).error), None)


def _units(sizes: Sizes, axes: Sequence[Axis]) -> list[Axes]:
    if len(axes) <= MAX_AXES:
        return [(axis,) for axis in axes]
    units: dict[object, Axes] = {}
    for axis in axes:
        key = sizes.shape(axis.path), axis.dim
        units[key] = (*units.get(key, ()), axis)
    return list(units.values())


def _candidates(units: Sequence[Axes]) -> Iterator[Axes]:
    """The smallest first. If there are too many, the likeliest large ones follow: all at one position, and all."""
    every = (chosen for count in range(1, len(units) + 1) for chosen in combinations(units, count))
    likely = [tuple(unit for unit in units if unit[0].dim == dim) for dim in sorted({unit[0].dim for unit in units})]
    for chosen in dict.fromkeys([*islice(every, MAX_COMBINATIONS), *likely, tuple(units)]):
        yield tuple(axis for unit in chosen for axis in unit)


def _with_captured_batch(sizes: Sizes, fixed: Sequence[Axis], size: int) -> Dimension | None:
    """A batch may be fixed only by labels or a mask that the function refers to. Those are then emptied with it."""
    batch = tuple(axis for axis in fixed if axis.dim == 0)
    captured = [each for each in sizes.subject.with_role("captured") if each not in inputs(sizes.subject)]
    partners = tuple(Axis(each.path, 0) for each in captured if each.values.shape[:1] == (size,))
    other = _other_size(sizes, batch + partners, size) if batch and partners else None
    return Dimension(batch + partners, size, other) if other else None


def dimensions(sizes: Sizes, axes: Sequence[Axis], size: int) -> Iterator[Dimension]:
    """The dimensions among axes of one size. Sizes that agree by accident come apart here."""
    units, free, groups = _units(sizes, axes), set[Axis](), 0
    for candidate in _candidates(units):
        if free.isdisjoint(candidate) and (other := _other_size(sizes, candidate, size)):
            free.update(candidate)
            groups += 1
            yield Dimension(candidate, size, other)
    # Arguments that need not share a size often do, as the parts of a concatenation do when all are empty.
    together = tuple(axis for axis in axes if axis in free)
    if groups > 1 and len({axis.path for axis in together}) > 1 and (other := _other_size(sizes, together, size)):
        yield Dimension(together, size, other)
    # One argument may take any size, as a mask that is only indexed does, and still be what ties the others down.
    for dim in sorted({axis.dim for axis in axes if axis not in free}):
        at_dim = tuple(axis for axis in axes if axis.dim == dim)
        if not free.isdisjoint(at_dim) and (other := _other_size(sizes, at_dim, size)):
            free.update(at_dim)
            yield Dimension(at_dim, size, other)
    if batch := _with_captured_batch(sizes, [axis for axis in axes if axis not in free], size):
        free.update(batch.axes)
        yield batch
    fixed = [unit for unit in units if free.isdisjoint(unit)]
    for candidate in dict.fromkeys([*fixed, tuple(axis for unit in fixed for axis in unit)] if fixed else []):
        yield Dimension(candidate, size, searched=len(units) <= MAX_AXES)
