"""The map of grain against size for the user's own kernel. Each grain is judged before it is timed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kernelscope.calls.cases import Case
from kernelscope.engine.verdict import Status
from kernelscope.errors import UsageError
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import BUSY
from kernelscope.measure.statistics import rounds_needed
from kernelscope.measure.timing import Alternative, sample
from kernelscope.quantities import parse_count, parse_counts, plural
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.speed.sweep import DEFAULT_MAX_SECONDS, Size, Sweep, planned_sizes
from kernelscope.subjects import grain_race
from kernelscope.subjects.grain_answers import Answer, judge_grains
from kernelscope.subjects.grain_choice import choice_among
from kernelscope.subjects.grain_kernel import Kernel, as_kernel
from kernelscope.subjects.grain_race import BASELINE, Raced, Row
from kernelscope.subjects.grain_verdicts import Answers, findings_of, summary_of, untested_of

MAX_GRAINS = 16

# A grain this many times slower than one thread is raced apart, since it would leave the others too few rounds.
FAR_SLOWER = 8

# A round also has the control, and the untimed calls that warm a fast kernel.
ROUND_OVERHEAD = 2.5

UNTIMED = dict.fromkeys(("seconds", "ratio", "low", "high", "verdict"))


def default_grains(kernel: Kernel, sizes: Sequence[int], quick: bool) -> list[int]:
    """Powers of four and the kernel's own grain. They move up where that or the sizes are large, as elements are."""
    grains = grain_race.powers_of_four(quick)
    while grains[-1] < max(max(sizes, default=1) // 16, 2 * (kernel.own or 0)):
        grains = [4 * grain for grain in grains]
    return sorted({*grains, *filter(None, [kernel.own])})


def parse_grains(grains: Iterable[int]) -> list[int]:
    listed = sorted(set(parse_counts(grains, "grains")))
    if len(listed) > MAX_GRAINS:
        raise UsageError(f"grains has {len(listed)} values, over the limit of {MAX_GRAINS}. Give fewer.")
    return listed


def _rough_seconds(alternative: Alternative, threads: int) -> float:
    torch.set_num_threads(threads)
    return min(sample(alternative, 1)[0] for _ in range(2))


def _race(kernel: Kernel, size: Size, grains: Sequence[int], threads: int, quick: bool, seconds: float) -> list[Raced]:
    """The probe, which runs in isolation. Grains that would take more than `seconds` are left out."""
    as_given, call = kernel.case.alternative(size, BASELINE)
    baseline = replace(kernel.alternative(as_given, call, kernel.own) if kernel.own else as_given, threads=1)
    names: dict[str, int | None] = {BASELINE: kernel.own} | {kernel.label(grain): grain for grain in grains}
    others = [replace(kernel.alternative(as_given, call, grain), name=kernel.label(grain)) for grain in grains]
    serial = _rough_seconds(baseline, 1)
    rough = {other.name: _rough_seconds(other, threads) for other in others}
    slow = [other for other in others if rough[other.name] > FAR_SLOWER * serial]
    races = []
    for group in filter(None, ([other for other in others if other not in slow], slow)):
        needed = ROUND_OVERHEAD * rounds_needed(len(group)) * (serial + sum(rough[each.name] for each in group))
        if needed <= seconds:
            seconds -= needed
            stretch = max(grain_race.STRETCH_SECONDS, needed)
            races.append(grain_race.race_grains(baseline, group, names, threads, quick=quick, stretch_seconds=stretch))
    return races


@dataclass
class _Map:
    kernel: Kernel
    sweep: Sweep
    grains: list[int]
    quick: bool
    answers: Answers = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
    busy: list[Size] = field(default_factory=list)

    def measure(self) -> None:
        sweep = self.sweep
        sweep.scout_planned()
        sizes = sweep.usable
        for done, size in enumerate(sizes):
            if sweep.remaining <= 0:
                sweep.skipped[size] = sweep.out_of_time
                continue
            # A grain that did not finish at a smaller size would only use up the time.
            stuck = {grain: answer for (_, grain), answer in self.answers.items() if answer.status == "hang"}
            answers = judge_grains(self.kernel, sweep, size, [grain for grain in self.grains if grain not in stuck])
            answers |= dict.fromkeys(stuck, Answer("skipped", "it did not finish at a smaller size."))
            self.answers |= {(size, grain): answers[grain] for grain in self.grains}
            # The largest sizes come last and take longest, so each may use a good share of what is left.
            seconds = sweep.remaining / min(len(sizes) - done, 2)
            self._add_rows(size, self._time(size, [g for g in self.grains if answers[g].status == "ok"], seconds))

    def _time(self, size: Size, grains: list[int], seconds: float) -> list[Raced]:
        if not grains or self.sweep.remaining <= 0:
            return []
        probe = partial(_race, self.kernel, size, grains, self.sweep.threads, self.quick, seconds)
        for attempt in range(1, grain_race.ATTEMPTS + 1):
            outcome = self.sweep.run(probe, seconds)
            if outcome.value is None:
                break
            self.samples += [{"size": size, "attempt": attempt, **s} for each in outcome.value for s in each.samples]
            is_last = attempt == grain_race.ATTEMPTS or outcome.seconds * attempt > seconds / 4
            if is_last or all(each.cores_were_free for each in outcome.value):
                return outcome.value
        if len(grains) > 1:  # one of them fails only when it is called many times
            return [each for grain in grains for each in self._time(size, [grain], seconds / len(grains))]
        status: Status = (
            "crash" if outcome.status == "crashed" else "raises" if outcome.status == "raised" else "skipped"
        )
        self.answers[size, grains[0]] = Answer(status, f"{outcome.message}, while it was timed")
        return []

    def _add_rows(self, size: Size, races: list[Raced]) -> None:
        timed = {row["name"]: row for each in reversed(races) for row in each.rows}
        if not all(each.cores_were_free for each in races):
            self.busy.append(size)
        if BASELINE in timed:
            self.rows.append({"size": size, **timed[BASELINE]})
        for grain in self.grains:
            name, answer = self.kernel.label(grain), self.answers[size, grain]
            row = timed.get(name, {"name": name, "grain": grain, **UNTIMED})
            if answer.status == "ok" and name not in timed:
                answer = self.answers[size, grain] = Answer("skipped", f"its timing is {self.sweep.out_of_time}")
            self.rows.append({"size": size, **row, "verdict": row["verdict"] or answer.status})

    def result(self, untested: list[Untested]) -> Result:
        sweep, findings = self.sweep, findings_of(self.kernel, self.sweep, self.answers)
        busy = [Untested(sweep.describe(self.busy), BUSY)] if self.busy else []
        details = {"threads": sweep.threads, "argument": self.kernel.argument, "own_grain": self.kernel.own}
        summary = summary_of(self.kernel, sweep.threads, self.rows)
        if not busy and (choice := choice_among(self.kernel, self.rows)):
            summary, findings = f"{summary} {choice}", findings + choice.findings(sweep)
        return sweep.result(
            "grain_map",
            summary=summary,
            decided=bool(findings) or any(map(grain_race.is_decided, self.rows)),
            findings=findings,
            untested=[*untested, *busy, *untested_of(self.kernel, sweep, self.answers)],
            details=details,
            rows=self.rows,
            samples=self.samples,
        )


def map_grains(
    case: Case | Callable[..., Any] | str,
    grain: str = "grain",
    sizes: Iterable[int] | None = None,
    *,
    grains: Iterable[int] | None = None,
    threads: int | None = None,
    max_seconds: float | None = None,
    max_memory: int | str | None = None,
    quick: bool = False,
) -> Result:
    """Judge and time each of `grains` at each size of a case, against the call as given on one thread.

    `grain` names the argument of the case's callable that takes them. `threads` defaults to the usable cores.
    """
    kernel, cores = as_kernel(case, grain), machine.usable_cores()
    count = cores if threads is None else parse_count(threads, "threads")
    if count > cores:
        raise UsageError(f"threads is {count}, but this process may use {plural(cores, 'core')}.")
    planned = planned_sizes(kernel.case, sizes)
    if quick and sizes is None:
        planned = planned[::-3]
    tried = default_grains(kernel, planned, quick) if grains is None else parse_grains(grains)
    allowed = DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds
    study = _Map(kernel, Sweep(kernel.case, planned or None, count, allowed, max_memory), tried, quick)
    if count > 1:
        with study.sweep.processes, progress_bar(f"grains of {kernel.case.name}") as study.sweep.progress:
            study.measure()
    return study.result([] if count > 1 else [grain_race.ONE_THREAD_ONLY])
