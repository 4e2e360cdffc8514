"""Sizes timed together, and how far each step between them departs from the growth of the work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from kernelscope.call.cases import Case
from kernelscope.measure.heap import MANY_FAULTS, takes_fresh_pages
from kernelscope.measure.race import Control, Race, race
from kernelscope.measure.statistics import Ratio, rounds_needed
from kernelscope.measure.timing import Effort, Samples, sample

# A cliff is a step of this factor beyond what the work explains. Vector and tile edges make smaller ones everywhere.
CLIFF = 1.5

# Its interval must clear this factor, and a wide step that departs from the trend by as much is looked into.
SUSPECT = 1.25

# Work may grow faster than the arguments do: a matrix product grows as their size to the power of 1.5.
WORK_EXPONENT = 1.5

# Time may always grow with the square of the size, and with its cube if there is no neighbouring step to go by.
ALLOWED_EXPONENT = 2
UNKNOWN_EXPONENT = 3

# Screening only nominates, so it takes a median of few rounds and no interval.
SCREEN_ROUNDS = 3
MIN_SECONDS = 0.04


@dataclass(frozen=True)
class Window:
    """Ascending sizes that were timed in the same rounds, with the elements in the arguments of each."""

    sizes: list[int]
    elements: dict[int, int]
    race: Race

    @property
    def samples(self) -> Samples:
        return self.race.samples

    def ratio(self, small: int, large: int) -> Ratio:
        return self.race.ratio(str(large), str(small))

    def seconds(self, size: int) -> float:
        """From the smallest size's median, step by step, so that two neighbours' times give their ratio."""
        steps = (self.ratio(small, large).ratio for small, large in pairwise(self.sizes) if large <= size)
        return self.samples[str(self.sizes[0])].typical_seconds * math.prod(steps)

    def departures(self) -> list[tuple[float, int, int]]:
        """For each step, the factor by which it leaves the window's own power law, in either direction."""
        steps = [(math.log(self.ratio(a, b).ratio), math.log(b / a), a, b) for a, b in pairwise(self.sizes)]
        trend = max(0, median(rise / width for rise, width, _, _ in steps)) if len(steps) >= 3 else 1
        return [(math.exp(abs(rise - trend * width)), a, b) for rise, width, a, b in steps]

    def excess(self, small: int, large: int) -> Ratio:
        """The slower side's time over the faster side's, with the growth of the work divided out."""
        ratio = self.ratio(small, large)
        growth = (max(1, self.elements[large]) / max(1, self.elements[small])) ** WORK_EXPONENT
        if ratio.ratio < 1:
            ratio, expected = ratio.inverse(), max(1, 1 / growth)
        else:
            expected = max((large / small) ** ALLOWED_EXPONENT, growth, *self._growth_nearby(small, large))
        return Ratio(ratio.ratio / expected, ratio.low / expected, ratio.high / expected)

    def _growth_nearby(self, small: int, large: int) -> list[float]:
        """What the steps on either side predict for this one, if time is exponential in the size or a power of it."""
        nearby = [(self.ratio(a, b).ratio, b / a) for a, b in pairwise(self.sizes) if a != small]
        as_powers = [rise ** (math.log(large / small) / math.log(width)) for rise, width in nearby]
        return [rise for rise, _ in nearby] + as_powers or [(large / small) ** UNKNOWN_EXPONENT]

    def is_cliff(self, small: int, large: int) -> bool | None:
        """None while the samples leave it open."""
        excess = self.excess(small, large)
        if excess.ratio >= CLIFF:
            return True if excess.low > SUSPECT else None
        return False if excess.high < CLIFF or excess.ratio < SUSPECT else None


def time_window(
    case: Case, sizes: Sequence[int], seconds: float, *, step: tuple[int, int] | None, control: bool
) -> Window:
    """The probe, which runs in isolation. It screens the sizes, or goes on until the given step is settled."""
    built = {size: case.alternative(size, str(size)) for size in sizes}
    elements = {size: sum(tensor.numel() for tensor in call.tensors()) for size, (_, call) in built.items()}
    alternatives = [replace(one, own_heap=takes_fresh_pages(partial(sample, one, 1))) for one, _ in built.values()]
    beside = Control([torch.get_num_threads()], sample(alternatives[0], 1)[0]) if control else None

    def settled(so_far: Race) -> bool:
        if any(not one.own_heap and so_far.samples[one.name].faults_per_call > MANY_FAULTS for one in alternatives):
            return False  # the heap is still growing to the size at which it is reused
        return not step or Window(sorted(sizes), elements, so_far).is_cliff(*step) is not None

    effort = Effort(seconds, MIN_SECONDS, rounds_needed() if step else SCREEN_ROUNDS)
    return Window(sorted(sizes), elements, race(alternatives, effort, settled, control=beside))
