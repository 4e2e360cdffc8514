"""Which axes of the arguments are one dimension: those that can only change their size together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, islice

from kernelscope.probes.empty.runner import Runner
from kernelscope.probes.empty.trial import Axis, Subject
from kernelscope.quantities import join_words, plural

# Every combination of this many axes of one size is tried. Beyond it, tensors of one shape move as one.
MAX_AXES = 6
MAX_COMBINATIONS = 2**MAX_AXES

# From this size on, half of it is tried before twice, which costs a large model less.
HALVED_FROM = 16
MAX_NAMED = 3


@dataclass(frozen=True)
class Dimension:
    """`other` is another size that the call accepts. It is None if a parameter or a constant fixes the size."""

    axes: tuple[Axis, ...]
    size: int
    other: int | None = None
    searched: bool = True  # whether every set of partners was tried

    def __str__(self) -> str:
        if len(self.axes) > MAX_NAMED:
            return f"dim {self.axes[0].dim} of {self.axes[0].slot} and {plural(len(self.axes) - 1, 'other')}"
        return join_words([f"dim {dim} of {slot}" for slot, dim in self.axes])


def axes_by_size(subject: Subject) -> dict[int, list[Axis]]:
    sizes: dict[int, list[Axis]] = {}
    for name, tensor in subject.tensors().items():
        for dim, size in enumerate(tensor.shape):
            if size:
                sizes.setdefault(size, []).append(Axis(name, dim))
    return sizes


def _other_size(runner: Runner, axes: tuple[Axis, ...], size: int) -> int | None:
    """Never 1, which would broadcast against a partner that was left out."""
    sizes = (size // 2, 2 * size) if size >= HALVED_FROM else (2 * size, size - 1)
    return next((other for other in sizes if other > 1 and not runner.at(axes, other).error), None)


def _units(subject: Subject, axes: Sequence[Axis]) -> list[tuple[Axis, ...]]:
    if len(axes) <= MAX_AXES:
        return [(axis,) for axis in axes]
    tensors, units = subject.tensors(), dict[object, tuple[Axis, ...]]()
    for axis in axes:
        key = tensors[axis.slot].shape, axis.dim
        units[key] = (*units.get(key, ()), axis)
    return list(units.values())


def _candidates(units: Sequence[tuple[Axis, ...]]) -> Iterator[tuple[Axis, ...]]:
    """The smallest first. If there are too many, the likeliest large ones follow: all at one position, and all."""
    every = (chosen for count in range(1, len(units) + 1) for chosen in combinations(units, count))
    likely = [tuple(unit for unit in units if unit[0].dim == dim) for dim in sorted({unit[0].dim for unit in units})]
    for chosen in dict.fromkeys([*islice(every, MAX_COMBINATIONS), *likely, tuple(units)]):
        yield tuple(axis for unit in chosen for axis in unit)


def dimensions(runner: Runner, axes: Sequence[Axis], size: int) -> Iterator[Dimension]:
    """The dimensions among axes of one size. Sizes that agree by accident come apart here."""
    units, free, groups = _units(runner.subject, axes), set[Axis](), 0
    for candidate in _candidates(units):
        if free.isdisjoint(candidate) and (other := _other_size(runner, candidate, size)):
            free.update(candidate)
            groups += 1
            yield Dimension(candidate, size, other)
    # Arguments that need not share a size often do, as the parts of a concatenation do when all are empty.
    together = tuple(axis for axis in axes if axis in free)
    if groups > 1 and len({axis.slot for axis in together}) > 1 and (other := _other_size(runner, together, size)):
        yield Dimension(together, size, other)
    fixed = [unit for unit in units if free.isdisjoint(unit)]
    for candidate in dict.fromkeys([*fixed, tuple(axis for unit in fixed for axis in unit)] if fixed else []):
        yield Dimension(candidate, size, searched=len(units) <= MAX_AXES)
