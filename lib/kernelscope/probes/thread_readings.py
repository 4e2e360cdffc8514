"""One size of a case, timed on one thread and on several, beside a control."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from kernelscope.measure.cases import Case
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio, paired_ratio, rounds_needed
from kernelscope.measure.threadpool import control_speedup, controls, scales
from kernelscope.measure.timing import Effort, Samples, run_rounds
from kernelscope.probes.sweep import Scout, Size

# Threads hurt when they cost this factor, and make no difference when the ratio is shown to lie within it.
MATERIAL = 1.15

MIN_SECONDS = 0.05

Effect = Literal["hurts", "pays", "flat", "unclear"]


@dataclass(frozen=True)
class Reading:
    """`ratio` is the time on `threads` threads over the time on one."""

    size: Size
    threads: int
    seconds: float
    serial_seconds: float
    ratio: Ratio
    control: float
    wakes_threads: bool | None

    @property
    def valid(self) -> bool:
        return scales(self.control, self.threads)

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


def readings(size: Size, counts: Sequence[int], scout: Scout, samples: Samples) -> list[Reading]:
    serial = samples["threads=1"]
    return [
        Reading(
            size,
            threads,
            samples[f"threads={threads}"].typical_seconds,
            serial.typical_seconds,
            paired_ratio(samples[f"threads={threads}"].seconds, serial.seconds, len(counts)),
            control_speedup(samples, threads),
            scout.wakes_threads,
        )
        for threads in counts
    ]


def time_threads(case: Case, size: Size, counts: Sequence[int], scout: Scout, seconds: float) -> Samples:
    """The probe, which runs in isolation."""
    subject, _ = case.alternative(size, "")
    alternatives = [replace(subject, name=f"threads={threads}", threads=threads) for threads in (1, *counts)]

    def settled(samples: Samples) -> bool:
        return all(r.effect != "unclear" or not r.valid for r in readings(size, counts, scout, samples))

    effort = Effort(seconds, MIN_SECONDS, rounds_needed(len(counts)))
    return run_rounds(alternatives + controls(counts, scout.seconds), effort, settled)
