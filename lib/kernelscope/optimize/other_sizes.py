"""The sizes for which a plan holds. Each dimension of the arguments is proved as a series: 1, a remainder, and more."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count

from kernelscope.call.texts import TEXTS, shape_of, texts_of
from kernelscope.engine.dimensions.finder import Dimension, Dimensions
from kernelscope.engine.dimensions.resizing import Axes, Axis, Cut, Resized
from kernelscope.engine.verdict import FAULTS, Verdict
from kernelscope.plans.signature import Range

# The first of these that the call takes and that passes is the least size. The last few get through a model's poolings.
LEAST_SIZES = (1, 2, 3, 7, 17, 37, 67)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


def free_dimensions(finder: Dimensions[Resized]) -> Iterator[Dimension]:
    """Those of the arguments that the call takes at another size, the batch first. No axis is in two."""
    subject = finder.subject
    if texts := texts_of(subject.call):
        for dim, size in list(enumerate(shape_of(texts)))[isinstance(subject.call.args[0], str) :]:
            yield Dimension((Axis(TEXTS, dim),), size, 2 * size + 1)  # odd, so that its last batch is not full
    for size, axes in finder.axes_by_size().items() if subject.arguments else ():
        taken, free = set[object](), [each for each in finder.among(axes, size) if each.other]
        for dimension in sorted(free, key=lambda each: -len(each.axes)):
            if taken.isdisjoint(dimension.axes) and all(
                subject.operands[path].is_argument for path, _ in dimension.axes
            ):
                taken.update(dimension.axes)
                yield dimension


@dataclass
class SizeSeries:
    """`verdict` judges the plan with some cuts made. The larger size is `growth` times the example's.

    A plan that `is_unlimited` holds for all larger sizes, unless it fails at that one. `pieces` is the size of its own.
    """

    verdict: Callable[[tuple[Cut, ...]], Verdict]
    growth: int
    is_unlimited: bool
    pieces: int = 0
    is_slow: bool = False
    ranges: dict[Axes, Range] = field(default_factory=dict)
    failures: list[tuple[Dimension, int, Verdict]] = field(default_factory=list)
    _earlier: tuple[Cut, ...] = ()  # each dimension is proved with those before it at their remainders

    def _judged(self, dimension: Dimension, size: int) -> str:
        verdict = self.verdict((*self._earlier, Cut(dimension.axes, size)))
        if verdict.status in FAULTS:
            self.failures.append((dimension, size, verdict))
        return verdict.status

    def _remainder(self, size: int) -> int:
        """A prime leaves one under every block size. A slow call gets a small one, which still has several pieces."""
        most = min(size - 1, max(size // 4, 2 * self.pieces + 3)) if self.is_slow else size - 1
        return next((each for each in range(most, 2, -1) if _is_prime(each)), size)

    def widen(self, dimension: Dimension) -> None:
        size, remainder = dimension.size, self._remainder(dimension.size)
        larger = next(filter(_is_prime, count(max(self.growth * size + 1, 2 * self.growth - 1))))
        statuses = {}
        for other in (remainder, larger):
            statuses[other] = "ok" if other == size else self._judged(dimension, other)
            if statuses[other] in FAULTS:
                return
        passed = [remainder] if remainder < size and statuses[remainder] == "ok" else []
        if not passed and statuses[larger] != "ok":
            return
        low = min([size, *passed])
        for least in (each for each in LEAST_SIZES if each < low):
            known = len(self.failures)
            if self._judged(dimension, least) == "ok":
                low = least
                break
            if least > 1 and self.failures[known:] and self.failures[-1][2].status != "raises":
                return
        high = None if self.is_unlimited else larger if statuses[larger] == "ok" else size
        self.ranges[dimension.axes] = low, high
        self._earlier += tuple(Cut(dimension.axes, each) for each in passed)
