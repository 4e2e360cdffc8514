"""From paired samples to a ratio, its interval and a verdict."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import median
from typing import Any, Literal

from kernelscope.quantities import format_factor, format_speed

# Two runs of the same code differ by up to this much on a shared machine.
NOISE_FLOOR = 0.04

# The chance that an interval misses the true ratio. The usual 5% would be one false verdict in twenty.
MISS_RATE = 0.002

Verdict = Literal["baseline", "faster", "slower", "same", "inconclusive"]


@dataclass(frozen=True)
class Ratio:
    """A time over the baseline's time. With too few rounds the interval is 0 to infinity."""

    ratio: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        floor = 1 + NOISE_FLOOR
        if self.low > floor:
            return "slower"
        if self.high < 1 / floor:
            return "faster"
        if self.low >= 1 / floor and self.high <= floor:
            return "same"
        return "inconclusive"

    def inverse(self) -> "Ratio":
        return Ratio(1 / self.ratio, 1 / self.high, 1 / self.low if self.low else math.inf)

    @staticmethod
    def of(row: Mapping[str, Any]) -> "Ratio":
        return Ratio(row["ratio"], row["low"], row["high"])

    def against(self, baseline: str = "") -> str:
        """`3.4× faster than torch (3.2 to 3.6)`. The interval is of that factor."""
        if self.verdict == "same":
            return f"as fast{f' as {baseline}' if baseline else ''} (within {NOISE_FLOOR:.0%})"
        factor = self if self.ratio >= 1 else self.inverse()
        words = f"{format_speed(self.ratio)} than {baseline}" if baseline else format_speed(self.ratio)
        if not self.low or not math.isfinite(self.high):
            return f"perhaps {words} (too few rounds for an interval)"
        if self.verdict == "inconclusive" and factor.ratio < 1 + NOISE_FLOOR and self.low < 1 < self.high:
            ends = f"{format_speed(self.low)} to {format_speed(self.high)}"
            return f"perhaps as fast{f' as {baseline}' if baseline else ''} (undecided: {ends})"
        interval = " to ".join(format_factor(end, like=factor.ratio) for end in (factor.low, factor.high))
        return f"perhaps {words} (undecided: {interval})" if self.verdict == "inconclusive" else f"{words} ({interval})"

    def __str__(self) -> str:
        interval = (
            f"{self.low:.2f} to {self.high:.2f}" if math.isfinite(self.high) else "too few rounds for an interval"
        )
        return f"{self.ratio:.2f} times ({interval})"


UNITY = Ratio(1.0, 1.0, 1.0)


def count_verdicts(rows: Sequence[Mapping[str, Any]]) -> str:
    verdicts = [row["verdict"] for row in rows]
    faster, slower, same, undecided = map(verdicts.count, ("faster", "slower", "same", "inconclusive"))
    return f"{faster} faster, {slower} slower, {same} tied and {undecided} undecided"


def rounds_needed(comparisons: int = 1) -> int:
    """The fewest rounds that bound an interval: all of them falling on one side must be rare enough."""
    return math.ceil(math.log2(2 * comparisons / MISS_RATE))


@lru_cache(maxsize=1024)
def _interval_rank(rounds: int, comparisons: int) -> int:
    """The largest k for which the k-th smallest and k-th largest samples enclose the median, by the sign test."""
    allowed, tail = MISS_RATE / comparisons / 2, 0.0
    for k in range(rounds + 1):
        ways = math.lgamma(rounds + 1) - math.lgamma(k + 1) - math.lgamma(rounds - k + 1)
        tail += math.exp(ways - rounds * math.log(2))
        if tail > allowed:
            break
    return k


def paired_ratio(seconds: Sequence[float], baseline: Sequence[float], comparisons: int = 1) -> Ratio:
    """The median of the per-round ratios, with an interval that holds jointly over `comparisons` of them."""
    logs = sorted(math.log(a / b) for a, b in zip(seconds, baseline, strict=True))
    rank = _interval_rank(len(logs), comparisons)
    low, high = (logs[rank - 1], logs[-rank]) if rank else (-math.inf, math.inf)
    return Ratio(math.exp(median(logs)), math.exp(low), math.exp(high))
