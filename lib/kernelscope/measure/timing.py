"""Paired timing: short rounds in which every alternative runs once, in changing order."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import repeat
from statistics import median
from typing import Any

import torch

from kernelscope.measure.devices import DeviceWatch, gpu_in_use, gpus_in_use, has_unsupported_accelerator, synchronize
from kernelscope.measure.heap import holes_filled
from kernelscope.measure.progress import Progress, no_progress
from kernelscope.measure.state import switch_threads, thread_count
from kernelscope.measure.threadpool import wait_for_idle_threads
from kernelscope.systems import is_posix

if is_posix():  # `ks.apply` imports this module on Windows too
    import resource

# A sample repeats its call for about this long. Short samples share their noise with their neighbours in the round.
SAMPLE_SECONDS = 3e-4

# On CUDA the two synchronisations around a sample cost tens of microseconds, which a longer sample dilutes.
CUDA_SAMPLE_SECONDS = 3e-3

MAX_CALLS_PER_SAMPLE = 10_000
MAX_ROUNDS = 5_000

# Alternatives this close in speed make equally many calls, so that a sample's cold first call weighs the same in each.
SIMILAR_SPEED = 3

# Above this, what a call finds in the caches no longer matters enough to pay for an untimed call before each sample.
REWARM_BELOW_SECONDS = 0.01

# Every look at the samples is a chance to stop on a lucky streak, so there are few: at these multiples of the last.
LOOK_GROWTH = 1.5

Clock = Callable[[], float]


@dataclass(frozen=True)
class Alternative:
    """Something to time. `setup` makes the arguments of each call, outside the timed region."""

    name: str
    call: Callable[..., object]
    setup: Callable[[], Sequence[Any]] | None = None
    threads: int | None = None
    rewarm: bool = False  # make untimed calls before each sample, to refill caches and wake the thread pool
    waits: bool = False  # and before those, wait until the threads of the others have stopped spinning
    sample_seconds: float | None = None
    calls: int | None = None  # in a sample, for a call that is warm already and whose time is known
    own_heap: bool = False  # keep the blocks that the others freed from serving this one's large allocations


@dataclass
class Series:
    """One alternative's samples, one for each round. `seconds` is per call, and the counters are per sample."""

    name: str
    calls: int
    seconds: list[float] = field(default_factory=list)
    page_faults: list[int] = field(default_factory=list)
    context_switches: list[int] = field(default_factory=list)

    @property
    def typical_seconds(self) -> float:
        return median(self.seconds)

    @property
    def faults_per_call(self) -> float:
        return median(self.page_faults) / self.calls


Samples = dict[str, Series]


@dataclass(frozen=True)
class Effort:
    """When to stop: at `max_seconds` in any case, and when settled once both minimums are met."""

    max_seconds: float
    min_seconds: float
    min_rounds: int
    stretch_seconds: float = 0  # slow calls may go on this long, to reach three times `min_rounds`


def _time_calls(call: Callable[..., object], args: Sequence[Any], calls: int, clock: Clock) -> float:
    gpus = gpus_in_use()  # a call may work on any of them, and on any stream
    synchronize(gpus)
    start = clock()
    for _ in repeat(None, calls):
        call(*args)
    if gpus:
        synchronize(gpus)
    return clock() - start


def sample(alternative: Alternative, calls: int, clock: Clock = time.perf_counter) -> tuple[float, int, int]:
    """Seconds per call, and the page faults and context switches of all the calls."""
    seconds, faults, switches = 0.0, 0, 0
    for batch in repeat(1, calls) if alternative.setup else [calls]:
        args = alternative.setup() if alternative.setup else ()
        before = resource.getrusage(resource.RUSAGE_SELF)
        seconds += _time_calls(alternative.call, args, batch, clock)
        after = resource.getrusage(resource.RUSAGE_SELF)
        faults += after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt
        switches += after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw
    # No clock resolves less, a ratio needs a positive time, and five digits keep saved samples small.
    return float(f"{max(seconds / calls, 1e-10):.5g}"), faults, switches


def _use_threads(alternative: Alternative) -> None:
    if alternative.threads and alternative.threads != torch.get_num_threads():
        switch_threads(alternative.threads)


def sample_seconds() -> float:
    return CUDA_SAMPLE_SECONDS if gpu_in_use() else SAMPLE_SECONDS


def _calibrate(alternative: Alternative, clock: Clock) -> int:
    """Warm the call up, and count how many calls fill a sample. Setup counts, so that a slow one leaves rounds."""
    if alternative.calls:
        return alternative.calls
    _use_threads(alternative)
    with DeviceWatch() if has_unsupported_accelerator() else nullcontext():
        sample(alternative, 1, clock)
    target = alternative.sample_seconds or sample_seconds()
    calls, each = 1, float("inf")
    for _ in range(4):
        start = clock()
        sample(alternative, calls, clock)
        each = min(each, max(clock() - start, 1e-10) / calls)
        calls = max(1, min(round(target / each), MAX_CALLS_PER_SAMPLE))
        if each > REWARM_BELOW_SECONDS:
            break
    return calls


def _order(alternatives: Sequence[Alternative], round_index: int) -> list[Alternative]:
    """A new order, then its reverse. A mere rotation would leave each alternative in the wake of the same other."""
    pair, second = divmod(round_index, 2)
    order = random.Random(pair).sample(alternatives, len(alternatives))
    return order[::-1] if second else order


def run_rounds(
    alternatives: Sequence[Alternative],
    effort: Effort,
    settled: Callable[[Samples], bool] = lambda samples: True,
    *,
    clock: Clock = time.perf_counter,
    progress: Progress = no_progress,
) -> Samples:
    """Time the alternatives round after round, at least once, until `settled` or out of time."""
    threads = torch.get_num_threads()
    alternatives = [replace(alternative, threads=alternative.threads or threads) for alternative in alternatives]
    with thread_count(threads):
        counts = [_calibrate(alternative, clock) for alternative in alternatives]
        samples = {a.name: Series(a.name, calls) for a, calls in zip(alternatives, _evened(counts), strict=True)}
        start, next_look = clock(), effort.min_rounds
        for rounds in range(1, MAX_ROUNDS + 1):
            for alternative in _order(alternatives, rounds - 1):
                _add_sample(alternative, samples[alternative.name], clock)
            spent = clock() - start
            allowed = max(effort.max_seconds, min(effort.stretch_seconds, 3 * effort.min_rounds * spent / rounds))
            progress(spent / allowed)
            if spent + spent / rounds / 2 > allowed:
                break
            if rounds >= next_look and spent >= effort.min_seconds:
                if settled(samples):
                    break
                next_look = int(rounds * LOOK_GROWTH)
    return samples


def _evened(counts: Sequence[int]) -> list[int]:
    """Counts near the first alternative's drop to the smallest of them. None rises: its call may be very slow."""
    near = [calls for calls in counts if 1 / SIMILAR_SPEED <= calls / counts[0] <= SIMILAR_SPEED]
    return [min(near) if calls in near else calls for calls in counts]


def _add_sample(alternative: Alternative, series: Series, clock: Clock) -> None:
    _use_threads(alternative)
    fast = min(series.seconds[-3:], default=0) < REWARM_BELOW_SECONDS
    if alternative.waits:
        wait_for_idle_threads()
    with holes_filled() if alternative.own_heap else nullcontext():
        if alternative.rewarm and fast:
            sample(alternative, 1 + series.calls // 3, clock)
        seconds, faults, switches = sample(alternative, series.calls, clock)
    series.seconds.append(seconds)
    series.page_faults.append(faults)
    series.context_switches.append(switches)
