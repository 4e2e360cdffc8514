"""The candidates, the bounds that probes put on them, and a bisection with one probe to spare."""

from collections.abc import Iterable
from dataclasses import dataclass, field


def candidates(maximum: int, rows: int | None = None, minimum: int = 1) -> list[int]:
    """The minimum, the powers of two above it, and the maximum or the row count, whichever is smaller."""
    top = max(minimum, maximum if rows is None else min(maximum, rows))
    return sorted({top, *(max(minimum, 2**power) for power in range(top.bit_length()))})


def most_probes(count: int) -> int:
    """ceil(log2(count)) + 1, for `count` candidates of which none may fit."""
    return (count - 1).bit_length() + 1


def nearest_allowed(wish: int, count: int, probes_left: int) -> int:
    """The index nearest to `wish`, among `count` open sizes, after which bisection still ends in time."""
    outcomes = 1 << max(probes_left - 1, 0)  # that the later probes can tell apart
    return max(0, min(max(wish, count - outcomes), outcomes - 1, count - 1))


@dataclass
class Bounds:
    """What is known, given that a size fits whenever a larger one does."""

    fitted: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)

    def add(self, size: int, fitted: bool) -> None:
        (self.fitted if fitted else self.failed).add(size)

    @property
    def low(self) -> int | None:
        return max(self.fitted - self.failed, default=None)

    @property
    def high(self) -> int | None:
        low = self.low or 0
        return min((size for size in self.failed if size > low), default=None)

    def undecided(self, sizes: Iterable[int]) -> list[int]:
        low, high = self.low or 0, self.high
        return [size for size in sizes if size > low and (high is None or size < high)]
