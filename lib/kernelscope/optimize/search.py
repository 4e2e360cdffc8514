"""The search over combinations: one knob at a time from the leader, then two at a time, then a few at random."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from kernelscope.optimize.trials import Trials
from kernelscope.profile.changed_call import Change, Changed

# A space this small is tried whole.
SMALL_SPACE = 12

# An ordered knob is first tried at about this many values.
COARSE_VALUES = 4

# Sizes that are multiples of a vector's width make dips in a flat curve. So a knob is followed for up to this many
# values from the leader, as long as the time stays within this factor of the leader's.
PLATEAU_VALUES, PLATEAU = 6, 1.35

RANDOM_POINTS = 6
MAX_RANDOM_POINTS = 200  # while nothing has worked

Point = tuple[int, ...]


@dataclass(frozen=True)
class KnobChoices:
    """The choices of one knob. None changes nothing. Along an ordered one, neighbours take about the same time."""

    name: str
    choices: tuple[Change | None, ...]
    is_ordered: bool = False


class SettingSearch:
    def __init__(self, trials: Trials, axes: Sequence[KnobChoices], start: Point) -> None:
        self.trials, self.axes, self.start = trials, axes, start
        self.points: dict[Changed, Point] = {}
        self._strides = [max(1, len(axis.choices) // COARSE_VALUES) if axis.is_ordered else 1 for axis in axes]
        self._random = random.Random(0)

    @property
    def size(self) -> int:
        return math.prod(len(axis.choices) for axis in self.axes)

    @property
    def centre(self) -> Point:
        return self.points.get(self.trials.leader.changed, self.start) if self.trials.leader else self.start

    def at(self, point: Point) -> Changed:
        changed = Changed(tuple(filter(None, (axis.choices[i] for axis, i in zip(self.axes, point, strict=True)))))
        self.points[changed] = point
        return changed

    def moved(self, moves: dict[int, int]) -> Point:
        """The leader, with the choices along some axes replaced."""
        return tuple(moves.get(number, index) for number, index in enumerate(self.centre))

    def advance(self, points: Iterable[Point], reason: str) -> bool:
        inside = (p for p in points if all(0 <= i < len(axis.choices) for axis, i in zip(self.axes, p, strict=True)))
        return not self.trials.was_cut_short and self.trials.advance(list(map(self.at, inside)), reason)

    def _along(self, number: int, *, is_first: bool) -> Iterator[Point]:
        axis, stride, here = self.axes[number], self._strides[number], self.centre[number]
        indices: Iterable[int] = range(len(axis.choices))
        if axis.is_ordered:
            indices = range(here % stride, len(axis.choices), stride) if is_first else (here - stride, here + stride)
            if stride == 1 and not is_first:  # a neighbour may be one that raises
                indices = (*indices, here - 2, here + 2)
        return (self.moved({number: index}) for index in indices)

    def sweep(self, *, is_first: bool = False) -> bool:
        """Each knob in turn. Returns whether another sweep could find more."""
        has_moved = False
        for number, axis in enumerate(self.axes):
            has_moved |= self.advance(self._along(number, is_first=is_first), f"another {axis.name}")
        was_coarse = max(self._strides, default=1) > 1
        self._strides = [max(1, stride // 2) for stride in self._strides]
        return has_moved or was_coarse or is_first

    def _in_pairs(self) -> Iterator[Point]:
        """Two knobs may pay only together, as two block sizes whose product must fit in the cache."""
        for pair in combinations(range(len(self.axes)), 2):
            for steps in product((-1, 1), repeat=2):
                yield self.moved({number: self.centre[number] + step for number, step in zip(pair, steps, strict=True)})

    def _plateaus_edges(self) -> Iterator[Point]:
        """In each direction along each ordered knob, the nearest untried value that no two slow ones hide."""
        trials, leader = self.trials, self.trials.leader
        for (number, axis), step in product(enumerate(self.axes), (-1, 1)):
            here, slow = self.centre[number], 0
            for index in range(here + step, here + step * (PLATEAU_VALUES + 1), step):
                if not (leader and axis.is_ordered and 0 <= index < len(axis.choices)):
                    break
                trial = trials.tried.get(self.at(point := self.moved({number: index})))
                if not trial:
                    yield point
                    break
                slow = 0 if trials.fits(trial) and trial.seconds < PLATEAU * leader.seconds else slow + 1
                if slow == 2:  # one rough timing may mislead
                    break

    def _cross_plateaus(self) -> bool:
        return any(self.advance(self._plateaus_edges(), "further along a flat stretch") for _ in range(PLATEAU_VALUES))

    def _at_random(self) -> list[Point]:
        return [tuple(self._random.randrange(len(axis.choices)) for axis in self.axes) for _ in range(RANDOM_POINTS)]

    def _climb(self) -> None:
        while self.sweep() or self.advance(self._in_pairs(), "two knobs at once") or self._cross_plateaus():
            pass

    def run(self) -> None:
        self.advance([self.start], "the start")
        if self.size <= SMALL_SPACE:
            self.advance(product(*(range(len(axis.choices)) for axis in self.axes)), "the space is small")
            return
        self.sweep(is_first=True)
        for _ in range(MAX_RANDOM_POINTS // RANDOM_POINTS):
            self.advance(self._at_random(), "at random, in case a better region lies elsewhere")
            if self.trials.pick:
                break
        self._climb()
        if self.trials.race_the_best_again():
            self._climb()
