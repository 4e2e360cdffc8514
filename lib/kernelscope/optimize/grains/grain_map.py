"""The map of grain against size for the user's own kernel. Only grains that keep the answer are raced."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

from kernelscope.call.cases import Case
from kernelscope.engine.examination import Examination, examine
from kernelscope.engine.verdict import OF_VALUES, Status
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import BUSY
from kernelscope.measure.state import preserved_state, thread_count
from kernelscope.measure.statistics import rounds_needed
from kernelscope.optimize.grains.choice import choice_among
from kernelscope.optimize.grains.findings import Answer, Answers, findings_of, summary_of, untested_of
from kernelscope.optimize.grains.kernel import Kernel, as_kernel
from kernelscope.optimize.grains.rows import BASELINE, ONE_THREAD_ONLY, Row, is_decided, powers_of_four
from kernelscope.optimize.proofs import Proofs
from kernelscope.optimize.trials import Trial, Trials, round_seconds
from kernelscope.profile.changed_call import Changed
from kernelscope.profile.scans.sweep import DEFAULT_MAX_SECONDS, Size, Sweep, planned_sizes
from kernelscope.quantities import parse_count, parse_counts, plural
from kernelscope.results import ledger
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import Allowance

MAX_GRAINS = 16

# A grain this many times slower than one thread is raced apart, since it would leave the others too few rounds.
FAR_SLOWER = 8

# The default sizes, in multiples of the case's own.
USUAL_SIZES, QUICK_SIZES = (1 / 64, 1 / 4, 1, 4), (1 / 64, 1)

DRAWS = "the call draws random numbers, and another grain may draw others, so its answer cannot be judged."

UNTIMED = dict.fromkeys(("seconds", "ratio", "low", "high", "verdict"))


def default_grains(kernel: Kernel, sizes: Sequence[int], quick: bool) -> list[int]:
    """Powers of four and the kernel's own grain. They move up where that or the sizes are large, as elements are."""
    grains = powers_of_four(quick)
    while grains[-1] < max(max(sizes, default=1) // 16, 2 * (kernel.own or 0)):
        grains = [4 * grain for grain in grains]
    return sorted({*grains, *filter(None, [kernel.own])})


def default_sizes(own: int, grains: Sequence[int], quick: bool) -> list[int]:
    """With two that no grain divides. The small one leaves a last block of one, and the large one a nearly full one."""

    def uneven(least: int) -> int:
        return next(size for size in count(least) if all(size % grain for grain in grains if grain > 1))

    usual = [max(1, round(own * factor)) for factor in (QUICK_SIZES if quick else USUAL_SIZES)]
    return [*usual, uneven(own // 16 + 1), uneven(8 * own - 1)]


def parse_grains(grains: Iterable[int]) -> list[int]:
    listed = sorted(set(parse_counts(grains, "grains")))
    if len(listed) > MAX_GRAINS:
        raise UsageError(f"grains has {len(listed)} values, over the limit of {MAX_GRAINS}. Give fewer.")
    return listed


@dataclass
class _Map:
    kernel: Kernel
    sweep: Sweep
    grains: list[int]
    quick: bool
    answers: Answers = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    samples: list[Row] = field(default_factory=list)
    busy: set[Size] = field(default_factory=set)
    untimed: set[Size] = field(default_factory=set)

    def measure(self) -> None:
        sweep = self.sweep
        with sweep.runner.processes:
            sweep.scout_planned()
        sizes = sweep.usable
        for done, size in enumerate(sizes):
            if sweep.remaining <= 0:
                sweep.skipped[size] = sweep.out_of_time
                continue
            # The largest sizes come last and take longest, so each may use a good share of what is left.
            self._measure(size, sweep.runner.allowance.share(1 / min(len(sizes) - done, 2)))
            sweep.runner.progress(sweep.runner.allowance.spent / sweep.max_seconds)

    def _measure(self, size: Size, allowance: Allowance) -> None:
        """The size has been scouted, so its tensors are known to fit in memory."""
        sweep, timed, reason = self.sweep, dict[str, Row](), self.sweep.out_of_time
        with preserved_state():
            call = self.kernel.case.build(size)
        work, make = partial(self._try_grains, size, timed), partial(self.kernel.case.build, size)
        examined = partial(examine, investigation="grains", make=make, max_memory=sweep.max_memory)
        try:
            with thread_count(sweep.threads):
                for lost in examined(call, self.kernel.case.name, allowance, work):
                    reason = lost.untested[0].reason
        except KernelscopeError as error:
            reason = str(error)
        if BASELINE in timed:
            self.rows.append({"size": size, "name": BASELINE, "grain": self.kernel.own, **timed[BASELINE]})
        for grain in self.grains:
            name, answer = self.kernel.label(grain), self.answers.setdefault((size, grain), Answer("untested", reason))
            if answer.status == "ok" and name not in timed:
                self.untimed.add(size)
            verdict = "differs" if answer.status in OF_VALUES else "skipped" if answer.status == "ok" else answer.status
            row = timed.get(name, UNTIMED | {"verdict": verdict})
            self.rows.append({"size": size, "name": name, "grain": grain, **row})

    def _try_grains(self, size: Size, timed: dict[str, Row], examination: Examination) -> list[Result]:
        kernel, right = self.kernel, dict[int, Trial]()
        stuck = {grain for (_, grain), answer in self.answers.items() if answer.status == "hang"}
        trials = Trials(examination, Proofs(examination, kernel.setting(kernel.own, 1)), holds_threads=True)
        with trials.running():
            trials.measure(trials.given)
            for grain in self.grains:
                if grain in stuck:  # it would only use up the time
                    self.answers[size, grain] = Answer("skipped", "it did not finish at a smaller size.")
                    continue
                trial = trials.attempt(Changed(kernel.setting(grain, self.sweep.threads)), "a grain")
                if trials.is_right(trial):
                    right[grain] = trial
                assert trial.verdict
                self.answers[size, grain] = answer = Answer.of(trial.verdict, trials.subject)
                if answer.status in OF_VALUES and trials.subject.behavior.draws:
                    self.answers[size, grain] = Answer("untested", DRAWS)
                elif answer.status in OF_VALUES:
                    alone = None if grain == kernel.own else trials.proofs.verdict(Changed(kernel.setting(grain, 1)))
                    self.answers[size, grain] = replace(answer, needs_threads=not alone or alone.status == "ok")
            slow = {grain: trial for grain, trial in right.items() if trial.seconds > FAR_SLOWER * trials.given.seconds}
            for group in ({grain: trial for grain, trial in right.items() if grain not in slow}, slow):
                self._race(size, timed, trials, group)
        return []

    def _race(self, size: Size, timed: dict[str, Row], trials: Trials, group: dict[int, Trial]) -> None:
        racing, raced_before = [trials.given, *group.values()], len(trials.samples)
        if not (group and trials.given.cost):
            return
        if rounds_needed(len(group)) * round_seconds(racing) > trials.runner.allowance.left:
            return
        trials.lost_race = None
        trials.confirm(racing[-1], racing[:-1], thoroughness=2 if self.quick else 4)
        if trials.lost_race and len(group) > 1:  # one of them fails only when it is called many times
            for grain, trial in group.items():
                self._race(size, timed, trials, {grain: trial})
        elif lost := trials.lost_race:
            status: Status = "crash" if lost.status == "crashed" else "raises" if lost.status == "raised" else "skipped"
            self.answers[size, min(group)] = Answer(status, f"{lost.message}, while it was timed")
        else:
            names = {trials.given.name: BASELINE} | {each.name: self.kernel.label(g) for g, each in group.items()}
            new = trials.samples[raced_before:]
            self.samples += [each | {"size": size, "name": names[each["name"]]} for each in new]
            if trials.was_busy:
                self.busy.add(size)
            for trial in racing:
                assert trial.ratio
                verdict = "inconclusive" if trials.was_busy else trial.ratio.verdict
                row = {"seconds": trial.seconds, **asdict(trial.ratio), "verdict": verdict}
                timed.setdefault(names[trial.name], row | {"verdict": "baseline"} if trial is trials.given else row)

    def result(self, untested: list[Untested]) -> Result:
        sweep, findings = self.sweep, findings_of(self.kernel, self.sweep, self.answers)
        gaps = {BUSY: self.busy, sweep.out_of_time: self.untimed}
        times = [Untested(f"times at {sweep.describe(sizes)}", reason) for reason, sizes in gaps.items() if sizes]
        details = {"threads": sweep.threads, "argument": self.kernel.argument, "own_grain": self.kernel.own}
        summary = summary_of(self.kernel, sweep.threads, self.answers, self.rows)
        if ledger.verdict(findings, untested) == ledger.WRONG:
            summary = f"{ledger.WRONG}: {summary}"
        if not self.busy and (choice := choice_among(self.kernel, self.rows)):
            summary, findings = f"{summary} {choice}", findings + choice.findings(sweep)
        return sweep.result(
            "grain_map",
            summary=summary,
            decided=bool(findings) or any(map(is_decided, self.rows)),
            findings=findings,
            untested=[*untested, *times, *untested_of(self.kernel, sweep, self.answers)],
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

    The case must run as it is, with the grain that you use now. `grains` takes up to 16 values: by default your own and
    eight powers of four. The default `sizes` include two that no grain divides. The table has a row for each `size` and
    `grain`, whose `verdict` is that of its time, or else why it was not timed. Your own grain gets the warning
    `slow_grain` if it is clearly slower than the one recommended. None is recommended if the cores were busy, or if any
    answer `differs`: the call as given may be the wrong one.
    """
    kernel, cores = as_kernel(case, grain), machine.usable_cores()
    used = cores if threads is None else parse_count(threads, "threads")
    if used > cores:
        raise UsageError(f"threads is {used}, but this process may use {plural(cores, 'core')}.")
    planned = planned_sizes(kernel.case, sizes)
    tried = default_grains(kernel, planned, quick) if grains is None else parse_grains(grains)
    if sizes is None and kernel.case.default_size:
        planned = default_sizes(kernel.case.default_size, [*tried, kernel.own or 1], quick)
    allowed = DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds
    study = _Map(kernel, Sweep(kernel.case, planned or None, used, allowed, max_memory), tried, quick)
    if used > 1:
        with progress_bar(f"grains of {kernel.case.name}") as study.sweep.runner.progress:
            study.measure()
    return study.result([] if used > 1 else [ONE_THREAD_ONLY])
