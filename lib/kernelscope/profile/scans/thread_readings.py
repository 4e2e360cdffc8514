"""One size of a case, timed on one thread and on several, beside a control."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from kernelscope.call.cases import Case
from kernelscope.measure.race import Control, Race, race
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio, rounds_needed
from kernelscope.measure.timing import Effort
from kernelscope.profile.scans.sweep import FirstLook, Size

# Threads hurt when they cost this factor, and make no difference when the ratio is shown to lie within it.
MATERIAL = 1.15

MIN_SECONDS = 0.05

Effect = Literal["hurts", "pays", "flat", "unclear"]


@dataclass(frozen=True)
class ThreadReading:
    """`ratio` is the time on `threads` threads over the time on one."""

    size: Size
    threads: int
    seconds: float
    serial_seconds: float
    ratio: Ratio
    control: float
    valid: bool  # the control has shown that the cores were free
    wakes_threads: bool | None

    @property
    def effect(self) -> Effect:
        ratio = self.ratio
        if not self.valid:
            return "unclear"
        if ratio.verdict == "slower" and ratio.ratio >= MATERIAL:
            return "hurts"
        if ratio.verdict == "faster":
            return "pays"
        if ratio.low >= 1 / MATERIAL and ratio.high <= MATERIAL:
            return "flat"
        # A call that wakes no worker needs no narrow interval, only one that agrees.
        agrees = 0 < ratio.low <= 1 <= ratio.high and 1 / MATERIAL < ratio.ratio < MATERIAL
        return "flat" if self.wakes_threads is False and agrees else "unclear"

    @property
    def gains_nothing(self) -> bool:
        never_woken = self.effect == "flat" and self.wakes_threads is False
        return self.valid and (never_woken or self.ratio.low >= 1 / (1 + NOISE_FLOOR))

    def row(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "threads": self.threads,
            "seconds": self.seconds,
            "serial_seconds": self.serial_seconds,
            **asdict(self.ratio),
            "verdict": self.ratio.verdict if self.valid else "inconclusive",
            "effect": self.effect,
            "control_speedup": self.control,
            "wakes_threads": self.wakes_threads,
        }


def readings(size: Size, counts: Sequence[int], scout: FirstLook, timed: Race) -> list[ThreadReading]:
    serial = timed.samples["threads=1"]
    return [
        ThreadReading(
            size,
            threads,
            timed.seconds(f"threads={threads}", serial.name),
            serial.typical_seconds,
            timed.ratio(f"threads={threads}", serial.name, len(counts)),
            timed.speedups[threads],
            timed.was_free(threads),
            scout.wakes_threads,
        )
        for threads in counts
    ]


def time_threads(case: Case, size: Size, counts: Sequence[int], scout: FirstLook, seconds: float) -> Race:
    """The probe, which runs in isolation."""
    subject, _ = case.alternative(size, "")
    alternatives = [replace(subject, name=f"threads={threads}", threads=threads) for threads in (1, *counts)]

    def settled(so_far: Race) -> bool:
        return all(r.effect != "unclear" or not r.valid for r in readings(size, counts, scout, so_far))

    effort = Effort(seconds, MIN_SECONDS, rounds_needed(len(counts)))
    return race(alternatives, effort, settled, control=Control(counts, scout.seconds))
