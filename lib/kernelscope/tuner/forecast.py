"""Predicting the peak at a size from the peaks measured at others."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

from kernelscope.measure.memory import Usage
from kernelscope.tuner.rehearsal import CHUNK_SCOPE

# A slope that has grown by this much from one pair of sizes to the next is taken to go on growing.
CURVED = 1.2

# Blocks of one size that are allocated this often belong to the loop over chunks.
LOOP_REPEATS = 4


def _loop_peak(usage: Usage) -> int:
    marked = [block.level for block in usage.allocations if block.scope == CHUNK_SCOPE]
    counts = Counter(block.size for block in usage.allocations)
    return max(marked or [block.level for block in usage.allocations if counts[block.size] >= LOOP_REPEATS], default=0)


def _follow(peaks: dict[int, int], size: int) -> float:
    """Between two measured sizes, the line through them. Beyond the last, a line, or a parabola if they curve."""
    points = sorted(peaks.items())
    below, above = [point for point in points if point[0] <= size], [point for point in points if point[0] > size]
    used = [below[-1], above[0]] if below and above else below[-3:] or above[:2]
    slopes = [max(0, (y2 - y1) / (x2 - x1)) for (x1, y1), (x2, y2) in pairwise(used)]
    last, peak = used[-1]
    slope = slopes[-1]
    if len(slopes) == 2 and 0 < slopes[0] * CURVED < slope:
        slope += (slope - slopes[0]) / (last - used[0][0]) * (size - used[1][0])
    return peak + slope * (size - last)


@dataclass
class Forecast:
    """The loop's own peak is followed too: at small sizes a final `cat` can hide how fast it grows."""

    peaks: dict[int, int] = field(default_factory=dict)
    loop_peaks: dict[int, int] = field(default_factory=dict)

    def add(self, size: int, usage: Usage) -> None:
        self.peaks[size] = usage.peak
        if loop_peak := _loop_peak(usage):
            self.loop_peaks[size] = loop_peak

    def at(self, size: int) -> int | None:
        if size in self.peaks or len(self.peaks) < 2:
            return self.peaks.get(size)
        curves = [self.peaks] + [self.loop_peaks] * (len(self.loop_peaks) > 1 and size > max(self.peaks))
        return max(0, *(round(_follow(curve, size)) for curve in curves))

    def at_worst(self, size: int) -> float:
        """The peak if all that grows were to grow with the square of the size."""
        known = max((measured for measured in self.peaks if measured <= size), default=None)
        if known is None:
            return min(self.peaks.values(), default=float("inf"))
        peak, growth, predicted = self.peaks[known], size / known, self.at(size)
        if predicted is None or predicted <= peak:
            return peak * growth**2
        return peak + (predicted - peak) * (growth + 1)
