"""A race: alternatives timed in the same rounds, beside a control that shows whether the cores were free."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import median
from typing import Any, TypeVar

import torch

from kernelscope.measure import machine
from kernelscope.measure.devices import gpu_in_use
from kernelscope.measure.state import thread_count
from kernelscope.measure.statistics import UNITY, Ratio, paired_ratio, rounds_needed
from kernelscope.measure.threadpool import CONTROL_ELEMENTS
from kernelscope.measure.timing import SAMPLE_SECONDS, Alternative, Effort, Samples, run_rounds
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result

# The control's samples last as long as the subject's, up to several scheduler slices. Shorter ones would slip
# between the turns of a competing process that the subject's calls cannot avoid.
MAX_CONTROL_SECONDS = 0.012
CONTROL_EFFORT = Effort(max_seconds=0.2, min_seconds=0.1, min_rounds=5)

# Each added thread must add this share of one core's throughput. The second half of an SMT core adds about 0.3.
MIN_EFFICIENCY = 0.2

# Cores are often taken for a moment only, so a spoiled race may be run this many times in all.
ATTEMPTS = 3

BUSY = "the other cores were busy, so threads could not be timed. Run again on a quiet machine."
ON_ONE_THREAD = "the other cores were busy, so one thread was used. Run again on a quiet machine."
THAT_IS_ON_ONE_THREAD = " That is on one thread, since the other cores were busy."

T = TypeVar("T")


@dataclass(frozen=True)
class Control:
    """The thread counts that must be shown to scale, and how long one sample of the subject takes.

    `wrap` is for a subject that must know when the control runs.
    """

    counts: Sequence[int]
    subject_seconds: float = 0
    wrap: Callable[[Alternative], Alternative] = lambda alternative: alternative


@dataclass(frozen=True)
class Race:
    """`speedups` has the control's throughput on each thread count, over its throughput on one thread."""

    samples: Samples
    speedups: dict[int, float]
    threads: int

    def was_free(self, threads: int) -> bool:
        return threads not in self.speedups or self.speedups[threads] >= 1 + MIN_EFFICIENCY * (threads - 1)

    @property
    def cores_were_free(self) -> bool:
        return all(map(self.was_free, self.speedups))

    def ratio(self, name: str, baseline: str, comparisons: int = 1) -> Ratio:
        if name == baseline:
            return UNITY
        return paired_ratio(self.samples[name].seconds, self.samples[baseline].seconds, comparisons)

    def seconds(self, name: str, baseline: str) -> float:
        """The baseline's median times the paired ratio. Two medians would drift apart, and contradict that ratio."""
        return self.samples[baseline].typical_seconds * self.ratio(name, baseline).ratio

    def figures(self, name: str, baseline: str, comparisons: int = 1) -> dict[str, Any]:
        """Its time, ratio and verdict, as a row of a result has them."""
        ratio = self.ratio(name, baseline, comparisons)
        verdict = "baseline" if name == baseline else ratio.verdict
        return {"seconds": self.seconds(name, baseline), **asdict(ratio), "verdict": verdict}

    def rows(self, comparisons: int | None = None) -> list[dict[str, Any]]:
        """Each alternative against the first. Give `comparisons` if the intervals must hold over other races too."""
        first, *others = self.samples
        return [{"name": name, **self.figures(name, first, comparisons or len(others))} for name in self.samples]

    def is_decided(self, comparisons: int | None = None) -> bool:
        return all(row["verdict"] != "inconclusive" for row in self.rows(comparisons))

    def saved(self, **labels: Any) -> list[dict[str, Any]]:
        """The samples as a result keeps them."""
        return [{**labels, **asdict(series)} for series in self.samples.values()]


def _control_call(threads: int) -> Callable[[], object]:
    """One grain of lgamma for each thread: pure arithmetic, in cache, and the same cost for any thread count."""
    values = torch.full((threads * CONTROL_ELEMENTS,), 0.7, dtype=torch.float32, device="cpu")
    return partial(torch.lgamma, values, out=torch.empty_like(values))


def _controls(counts: Iterable[int], subject_seconds: float) -> list[Alternative]:
    seconds = min(max(subject_seconds, SAMPLE_SECONDS), MAX_CONTROL_SECONDS)
    return [
        Alternative(f"control on {count}", _control_call(count), threads=count, rewarm=True, sample_seconds=seconds)
        for count in (1, *counts)
    ]


def _speedups(samples: Samples, counts: Iterable[int]) -> dict[int, float]:
    speedups = {}
    for count in counts:
        pairs = zip(samples["control on 1"].seconds, samples[f"control on {count}"].seconds, strict=True)
        speedups[count] = count * median(one / many for one, many in pairs)
    return speedups


def race(
    alternatives: Sequence[Alternative],
    effort: Effort,
    settled: Callable[[Race], bool] = lambda race: True,
    *,
    control: Control | None = None,
    attempts: int = 1,
    **options: Any,
) -> Race:
    """Rounds until `settled` or out of time. A race on busy cores is run again, up to `attempts` in all.

    The `options` are those of `run_rounds`.
    """
    counts = sorted(set(control.counts) - {1}) if control else []
    beside = list(map(control.wrap, _controls(counts, control.subject_seconds))) if control and counts else []
    threads = torch.get_num_threads()

    def so_far(samples: Samples) -> Race:
        return Race(samples, _speedups(samples, counts), threads)

    for _ in range(attempts):
        outcome = so_far(run_rounds([*alternatives, *beside], effort, lambda s: settled(so_far(s)), **options))
        if outcome.cores_were_free:
            break
    return outcome


def against_first(alternatives: Sequence[Alternative], seconds: float) -> Race:
    """Rounds until each of the others has a verdict against the first, or the time is over."""
    return race(alternatives, Effort(seconds, seconds / 20, rounds_needed(len(alternatives) - 1)), Race.is_decided)


def cores_are_free(threads: int) -> bool:
    if threads == 1 or gpu_in_use():
        return True
    return race([], CONTROL_EFFORT, control=Control([threads], MAX_CONTROL_SECONDS)).cores_were_free


def on_free_cores(measure: Callable[[], T], threads: int) -> T:
    """Measure on that many threads while the cores are free, and otherwise on one, where busy cores favour nothing.

    The control runs before and after. Within a model's rounds, its change of thread count would empty oneDNN's cache.
    """
    with thread_count(threads):
        if cores_are_free(threads):
            measured = measure()
            if cores_are_free(threads):
                return measured
    with thread_count(1):
        return measure()


def on_one_thread(threads: int) -> Untested:
    return Untested(f"timing on {threads} threads", ON_ONE_THREAD)


def own_cores_are_free() -> bool:
    return cores_are_free(min(torch.get_num_threads(), machine.usable_cores()))


def between_controls(measure: Callable[[], T]) -> tuple[T, bool]:
    """For what must be measured on the user's own thread count. Also, whether the cores were free."""
    before = own_cores_are_free()
    return measure(), before and own_cores_are_free()


def beside_busy_cores(result: Result) -> Result:
    """A threaded call can then take many times its usual time, so each sentence that gives a time says so."""
    summary = f"{result.summary} The cores were busy, which distorts times: run again on a quiet machine."
    return replace(result, summary=summary, details=result.details | {"busy": True})


def noting_one_thread(result: Result) -> Result:
    """If busy cores made it time on one thread, each finding that gives a ratio says so."""
    if all(item.reason != ON_ONE_THREAD for item in result.untested):
        return result
    note = THAT_IS_ON_ONE_THREAD
    findings = [
        replace(each, summary=each.summary + note) if "ratio" in each.data else each for each in result.findings
    ]
    return replace(result, findings=findings)


def was_busy(result: Result) -> bool:
    return "busy" in result.details or any(item.reason in (BUSY, ON_ONE_THREAD) for item in result.untested)
