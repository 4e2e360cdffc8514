"""Cliffs: adjacent sizes whose times differ by far more than their work does."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from kernelscope.call.cases import Case, as_case
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import BUSY
from kernelscope.measure.state import thread_count
from kernelscope.measure.statistics import UNITY, rounds_needed
from kernelscope.profile.scans.cliff_causes import Side, explain, profile_ops
from kernelscope.profile.scans.size_steps import CLIFF, SCREEN_ROUNDS, SUSPECT, Window, time_window
from kernelscope.profile.scans.sweep import DEFAULT_MAX_SECONDS, Sweep
from kernelscope.quantities import format_ranges, format_seconds, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

# A range is split into this many steps: enough for their median to ignore one cliff.
STEPS = 4

# A case may accept only multiples of one of these.
MULTIPLES = (1, 2, 4, 8, 16, 32, 64)

# Beyond this many, the case is rough everywhere, as an FFT is, and a longer list teaches nothing.
MAX_CLIFFS = 6

SECONDS_PER_STEP = 0.3
MAX_ATTEMPTS = 3

ADVICE = {
    "page_faults": "Blocks over 32 MiB come fresh from the system on each call: use smaller chunks, or reuse out=.",
    "parallel": "The op starts to use threads here. scan_threads shows from which size they pay.",
}

Span = tuple[int, int]


@dataclass(frozen=True)
class _Cliff:
    span: Span
    window: Window

    @property
    def slow(self) -> int:
        return self.span[self.window.ratio(*self.span).ratio > 1]


def scan_sizes(
    case: Case | Callable[..., Any] | str,
    sizes: Iterable[int] | None = None,
    *,
    max_seconds: float = DEFAULT_MAX_SECONDS,
    max_memory: int | str | None = None,
) -> Result:
    """Find cliffs between the given sizes, and narrow each to two adjacent sizes.

    Findings: `cliff`, `crash` and `hang`. A cliff's `data` has its two `sizes`, the `slow_size`, and what `changed`
    between them. A row is a `size` in a `window` of sizes timed together, with `purpose` and `page_faults`.

    >>> import torch
    >>> def small_bmm(side=7):
    ...     return torch.bmm, (torch.randn(500, side, side), torch.randn(500, side, side))
    >>> scan_sizes(small_bmm, [6, 9], max_seconds=2).subject
    'small_bmm'
    """
    # More threads than cores would turn every parallel op into a cliff.
    threads = min(torch.get_num_threads(), machine.usable_cores())
    sweep = Sweep(as_case(case), sizes, threads, max_seconds, max_memory)
    scan = _Scan(sweep)
    if len(sweep.planned) > 1:
        runner = sweep.runner
        with thread_count(threads), runner.processes, progress_bar(f"sizes of {sweep.case.name}") as runner.progress:
            scan.measure()
    return scan.result()


class _Scan:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        self.windows: list[tuple[str, Window]] = []
        self.screened: list[Span] = []
        self.suspects: list[tuple[float, int, int]] = []
        self.cliffs: list[_Cliff] = []
        self.open: dict[str, list[Span]] = {}
        self.findings: list[Finding] = []
        self.grid: list[int] = []

    def measure(self) -> None:
        sweep = self.sweep
        sweep.scout_planned()
        self.grid = [size for size in sweep.usable if size]
        own = sweep.case.default_size or 1
        # Nearest to the user's size first. Half of the time is kept for narrowing, and whatever it leaves comes back.
        spans = sorted(pairwise(self.grid), key=lambda span: abs(math.log(span[0] * span[1] / own**2)))
        while (spans or self.suspects) and len(self.cliffs) < MAX_CLIFFS:
            if spans and (not self.suspects or sweep.remaining > sweep.max_seconds * 0.6):
                span = spans.pop(0)
                if self._screen(span, self._split(span), "screen"):
                    self.screened.append(span)
            else:
                self.suspects.sort()
                self._narrow(self.suspects.pop()[1:])
        for span in spans + [suspect[1:] for suspect in self.suspects]:
            self._leave(span, f"the scan stops at {MAX_CLIFFS} cliffs. Give a narrower range of sizes.")
        self.findings = [self._finding(cliff) for cliff in self._distinct()]

    def _leave(self, span: Span, reason: str) -> None:
        self.open.setdefault(reason, []).append(span)

    def _split(self, span: Span) -> list[int]:
        small, large = span
        if large - small <= STEPS + 1:
            wanted = list(range(small + 1, large))
        else:
            wanted = [round(small * (large / small) ** (step / STEPS)) for step in range(1, STEPS)]
        if self.sweep.failures:
            wanted = [self._accepted(size, span) for size in wanted]
        return sorted({small, *wanted, large})

    def _accepted(self, size: int, span: Span) -> int:
        """A size near this one and inside the span that the case takes, or else the span's start."""
        nearby = (multiple * round(size / multiple) for multiple in MULTIPLES)
        inside = (other for other in nearby if span[0] < other < span[1] and self.sweep.remaining > 0)
        return next(filter(self.sweep.scout, inside), span[0])

    def _time(self, span: Span, sizes: Sequence[int], purpose: str, *, control: bool = False) -> Window | None:
        """Time the sizes together. If that fails, scouting them one by one finds which to leave out."""
        sweep, step = self.sweep, span if purpose == "confirm" else None
        scouts = [sweep.scouts[min(sweep.usable, key=lambda known: abs((known or 0) - size))] for size in sizes]
        building = sum(scout.total_seconds for scout in scouts)
        needed = sum(scout.seconds for scout in scouts) * (rounds_needed() if step else SCREEN_ROUNDS)
        if building + needed > sweep.remaining:
            self._leave(span, sweep.out_of_time)
            return None
        seconds = min(max(SECONDS_PER_STEP, 6 * needed), sweep.remaining)
        probe = partial(time_window, sweep.case, sizes, seconds, step=step, control=control)
        outcome = sweep.run(probe, seconds + building)
        if outcome.value:
            self.windows.append((purpose, outcome.value))
            return outcome.value
        failed = set() if step else {size for size in sizes if not sweep.scout(size)}
        if failed and failed.isdisjoint(span):
            return self._time(span, self._split(span), purpose)
        self._leave(span, f"timing these sizes together failed: {outcome.message}")
        return None

    def _screen(self, span: Span, sizes: Sequence[int], purpose: str) -> bool:
        window = self._time(span, sizes, purpose)
        if window and purpose == "narrow" and len(window.sizes) == 2:
            self._confirm(span)
        elif window:
            self.suspects += [departure for departure in window.departures() if departure[0] > SUSPECT]
        return window is not None

    def _narrow(self, span: Span) -> None:
        sizes = self._split(span)
        if len(sizes) > 2:
            self._screen(span, sizes, "narrow")
        else:
            self._confirm(span)

    def _confirm(self, span: Span) -> None:
        """A cliff stands when two new processes show it, with its sizes allocated in opposite orders."""
        sweep, (small, large) = self.sweep, span
        if sweep.remaining <= 0:
            return self._leave(span, sweep.out_of_time)
        around = (2 * small - large, small, large, 2 * large - small)
        sizes = [size for size in around if self.grid[0] <= size <= self.grid[-1] and sweep.scout(size)]
        if small not in sizes or large not in sizes:
            return self._leave(span, "the case does not always run at these sizes.")
        control = sweep.threads > 1 and sweep.scouts[small].wakes_threads != sweep.scouts[large].wakes_threads
        agreeing: list[Window] = []
        reason = f"repeated timings did not settle whether the time jumps by a factor of {CLIFF} here."
        for _ in range(MAX_ATTEMPTS):
            if not (window := self._time(span, sizes[::-1] if agreeing else sizes, "confirm", control=control)):
                return None
            if not window.race.cores_were_free:
                reason = BUSY
            elif (verdict := window.is_cliff(*span)) is False:
                return None
            elif verdict:
                agreeing.append(window)
            if len(agreeing) == 2 and len({_Cliff(span, window).slow for window in agreeing}) == 1:
                return self.cliffs.append(_Cliff(span, window))
        return self._leave(span, reason)

    def _distinct(self) -> list[_Cliff]:
        """One slow size between two fast ones is one cause, so it is reported by its lower edge alone."""
        by_slow_size = {cliff.slow: cliff for cliff in sorted(self.cliffs, key=lambda cliff: cliff.span, reverse=True)}
        return sorted(by_slow_size.values(), key=lambda cliff: -cliff.window.excess(*cliff.span).ratio)

    def _side(self, size: int, window: Window) -> Side:
        series, scout = window.samples[str(size)], self.sweep.scouts[size]
        ops = self.sweep.run(partial(profile_ops, self.sweep.case, size), scout.total_seconds).value
        return Side(size, window.seconds(size), series.faults_per_call, scout.wakes_threads, ops)

    def _finding(self, cliff: _Cliff) -> Finding:
        case, (small, large), slow = self.sweep.case, cliff.span, cliff.slow
        sides = [self._side(size, cliff.window) for size in cliff.span]
        cause, data = explain(*sides)
        ratio = cliff.window.ratio(small, large)
        ratio, fast = (ratio, small) if slow == large else (ratio.inverse(), large)
        alone = sum(other.slow == slow for other in self.cliffs) > 1
        if alone:
            advice = f"The sizes on both sides are fast: avoid {case.size_name}={slow:,}, or pad past it."
        elif slow == small:
            advice = f"The larger size is the faster: pad {case.size_name} up to {large:,} if your problem allows it."
        else:
            advice = f"Keep {case.size_name} at {small:,} or below, or split the work, if your problem allows it."
        return Finding(
            kind="cliff",
            severity="warning",
            key=f"cliff:{case.name}:{small}-{large}",
            summary=f"{case.name} at {case.size_name}={slow:,} is {ratio.against(f'at {fast:,}')}, "
            f"which takes {format_seconds(cliff.window.seconds(fast))}: {cause}.",
            advice=" ".join([advice, *(ADVICE[what] for what in data["changed"] if what in ADVICE)]),
            data={
                "sizes": [small, large],
                "slow_size": slow,
                "seconds": [side.seconds for side in sides],
                **asdict(ratio),
                "threads": self.sweep.threads,
                **data,
            },
            repro=f"# once with the case at {case.size_name}={small}, and once at {large}\nimport timeit\n"
            "print(sorted(timeit.repeat(lambda: fn(*args, **kwargs), number=3, repeat=9))[4] / 3)",
        )

    def result(self) -> Result:
        sweep = self.sweep
        untested = [Untested(f"cliffs within {_describe(spans)}", reason) for reason, spans in self.open.items()]
        if len(self.grid) < 2:
            no_size = "the case has no size: give it a first parameter with an int default."
            untested.append(Untested("cliffs", "this needs two sizes that run." if sweep.planned else no_size))
        found = plural(len(self.findings), "cliff") if self.findings else f"No cliff of {CLIFF} times or more"
        undecided = [span for spans in self.open.values() for span in spans]
        left = f". A cliff could be neither confirmed nor ruled out within {_describe(undecided)}" if undecided else ""
        rows, samples = [], []
        for number, (purpose, window) in enumerate(self.windows, 1):
            samples += window.race.saved(window=number)
            for before, size in pairwise([0, *window.sizes]):
                faults = window.samples[str(size)].faults_per_call
                measured = {"size": size, "seconds": window.seconds(size), "page_faults": faults}
                step = asdict(window.ratio(before, size) if before else UNITY)
                rows.append({"window": number, "purpose": purpose, **measured, **step})
        return sweep.result(
            "scan_sizes",
            summary=f"{found} confirmed within {_describe(self.screened)}, on {plural(sweep.threads, 'thread')}{left}."
            if self.screened
            else "Nothing could be decided about sizes.",
            decided=bool(self.screened),
            findings=self.findings,
            untested=untested,
            details={"threads": sweep.threads},
            rows=rows,
            samples=samples,
        )


def _describe(spans: Iterable[Span]) -> str:
    joined: list[Span] = []
    for small, large in sorted(spans):
        if joined and small <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(large, joined[-1][1]))
        else:
            joined.append((small, large))
    return "sizes " + format_ranges(joined)
