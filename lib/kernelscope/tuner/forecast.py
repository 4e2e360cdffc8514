"""Predicting the peak at a size from the calls measured at others."""

from collections.abc import Collection
from dataclasses import dataclass, field

from kernelscope.tuner.curves import CallMemory, Curve, loop_curves

# The largest sizes measured say the most about those beyond them, and a parabola needs three.
RUNS_FOLLOWED = 3


@dataclass
class Forecast:
    """Beyond the measured sizes it follows each loop, since the peak stays flat until one of them overtakes it."""

    peaks: dict[int, int] = field(default_factory=dict)
    _runs: dict[int, CallMemory] = field(default_factory=dict)
    _loops: list[Curve] = field(default_factory=list)

    def add(self, size: int, peak: int, run: CallMemory) -> None:
        self.peaks[size], self._runs[size] = peak, run
        self._follow_the_loops()

    def keep_only(self, sizes: Collection[int]) -> None:
        self.peaks = {size: peak for size, peak in self.peaks.items() if size in sizes}
        self._runs = {size: run for size, run in self._runs.items() if size in sizes}
        self._follow_the_loops()

    def _follow_the_loops(self) -> None:
        runs = dict(sorted(self._runs.items())[-RUNS_FOLLOWED:])
        self._loops = loop_curves(runs) if len(runs) > 1 else []

    def _curves(self, size: int) -> list[Curve]:
        largest = max(self.peaks)
        if size < largest or not self._loops:
            return [Curve(self.peaks)]
        # The curve of the peak itself bends where a loop overtakes the rest, which would pass for a parabola.
        return [Curve(dict.fromkeys(self.peaks, self.peaks[largest])), *self._loops]

    def at(self, size: int) -> int | None:
        if size in self.peaks or len(self.peaks) < 2:
            return self.peaks.get(size)
        return max(0, *(round(curve.at(size)) for curve in self._curves(size)))

    def at_worst(self, size: int) -> float:
        """The peak if all that grows were to grow with the square of the size."""
        known = max((measured for measured in self.peaks if measured <= size), default=None)
        if known is None:
            return min(self.peaks.values(), default=float("inf"))
        peak, growth, predicted = self.peaks[known], size / known, self.at(size)
        if predicted is None or predicted <= peak:
            return peak * growth**2
        return max(curve.at(known) + (curve.at(size) - curve.at(known)) * (growth + 1) for curve in self._curves(size))
