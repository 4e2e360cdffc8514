"""Trying changes to a model, alone and combined: what each does to the result, the memory and the whole call's time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from kernelscope.calls.subject import Subject
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.references import Reference
from kernelscope.engine.verdict import Verdict
from kernelscope.measure import machine
from kernelscope.measure.devices import is_gpu
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.memory import peak_memory
from kernelscope.measure.race import ATTEMPTS, BUSY, Control, Race, against_first, on_free_cores, on_one_thread
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio, rounds_needed
from kernelscope.measure.timing import sample
from kernelscope.process.runner import OutOfTime, Runner
from kernelscope.quantities import join_words
from kernelscope.results.finding import Untested
from kernelscope.speed import changes
from kernelscope.speed.changed import AS_GIVEN, Bench, Change, Changed
from kernelscope.speed.changes import INPUT, THREADS, WEIGHTS
from kernelscope.speed.trace import Recording, places

# The shares of the time left that go to the first race, and then to the race of thread counts.
SCREEN_SHARE = 0.5
THREADS_SHARE = 0.3

# However fast the call, more rounds than this many seconds hold settle nothing further.
CALLS_PER_TRIAL = 150
MIN_RACE_SECONDS = 1.0

# The last race leaves this share of the time unused, since a race that is cut short gives nothing.
SPARE_SHARE = 0.25

MAX_FINALISTS = 4

UNJUDGED = "the call's results do not repeat, or are nothing but zeros and NaN."


@dataclass(frozen=True)
class Cost:
    """Of one run with some changes made."""

    held_bytes: int
    peak_bytes: int
    seconds: float


@dataclass
class Trial:
    changed: Changed
    cost: Cost | None = None
    verdict: Verdict = field(default_factory=lambda: Verdict("untested"))
    ratio: Ratio | None = None
    seconds: float | None = None
    confirmed: bool = False  # the ratio is from a second race, which the first did not influence

    @property
    def name(self) -> str:
        return self.changed.name

    @property
    def promising(self) -> bool:
        return self.ratio is not None and self.ratio.ratio < 1 / (1 + NOISE_FLOOR)


def _cost(subject: Subject, changed: Changed) -> Cost:
    with Bench(subject) as bench:
        seconds = min(sample(bench.alternative(changed), 1)[0] for _ in range(2))
        run = bench.prepare(changed)
        modules = subject.reached.of_type(nn.Module)
        weights = {weight.data_ptr(): weight.nbytes for node in modules for weight in node.value.parameters(False)}
        with peak_memory(subject.device) as usage:
            run()
    return Cost(sum(weights.values()), usage.peak, seconds)


def _race(subject: Subject, sets: Sequence[Changed], threads: int, seconds: float, each: float, attempts: int) -> Race:
    """The first set is the baseline."""
    counts = {changed.threads or threads for changed in sets}
    torch.set_num_threads(threads)
    with settled_heap(), Bench(subject) as bench:
        # A new thread count empties oneDNN's cache.
        alternatives = [bench.alternative(changed, warm_each_time=len(counts) > 1) for changed in sets]
        if len(counts) > 1:
            return against_first(alternatives, seconds, control=Control([max(counts)], each), attempts=attempts)
        return on_free_cores(partial(against_first, alternatives, seconds), threads, attempts)


class Trials:
    def __init__(self, subject: Subject, runner: Runner, recording: Recording) -> None:
        self.subject, self.runner, self.recording = subject, runner, recording
        self.judge = Judge[Changed](subject, runner)
        self.threads = torch.get_num_threads()
        self.given = Trial(AS_GIVEN)
        self.tried: list[Trial] = []
        self.untested: list[Untested] = []
        self.samples: list[dict[str, Any]] = []
        self.can_judge = False

    def run(self, chunk_size: int | None, is_safe: Callable[[Trial], bool]) -> None:
        try:
            self._judge_as_given()
        except OutOfTime:
            self.untested.append(Untested("every change", self.runner.allowance.shortfall()))
        if not self.given.cost:
            return
        self._time(self._planned(chunk_size), SCREEN_SHARE)
        cores = machine.usable_cores()
        if not is_gpu(self.subject.device) and self.threads == torch.get_num_threads():
            counts = sorted({1, max(1, cores // 2), cores} - {self.threads})
            self._time([Trial(Changed((changes.thread_change(count),))) for count in counts], THREADS_SHARE)
        self._time(self._finalists(is_safe), 1 - SPARE_SHARE, confirming=True)

    def _judge_as_given(self) -> None:
        if self.subject.habits.returns_graph:
            self.judge.subject, _ = with_gradients(self.subject, self.runner, AS_GIVEN)
        reference = self.judge.first_reference(AS_GIVEN)
        if isinstance(reference, Reference):
            self.can_judge = not (reference.expected.is_vacuous or self.judge.cannot_judge(reference))
        outcome = self.runner.run(partial(_cost, self.subject, AS_GIVEN), runs=3)
        self.given.cost = outcome.value
        if not outcome.value:
            self.untested.append(Untested("every change", f"the call as given failed: {outcome.message}"))
        elif not self.can_judge:
            self.untested.append(Untested("whether the changes alter the result", UNJUDGED))

    def _planned(self, chunk_size: int | None) -> list[Trial]:
        shares: dict[str, float] = {}
        for op in self.recording.ops:
            if op.multiplies:
                shares[op.multiplies] = shares.get(op.multiplies, 0) + op.seconds / self.recording.seconds
        found = [changes.chunk_change(chunk_size)] if chunk_size else []
        found += changes.storage_changes(self.subject, shares)
        found += changes.weight_changes(self.subject)
        found += changes.input_changes(self.subject)
        if origins := places([op.site for op in self.recording.ops if op.makes_ambiguous]):
            found.append(changes.repair_inside(origins))
        pairs = product(*([change for change in found if change.group == group] for group in (INPUT, WEIGHTS)))
        alike = [pair for pair in pairs if pair[0].layout == pair[1].layout]
        return [Trial(Changed(made)) for made in (*((change,) for change in found), *alike)]

    def _finalists(self, is_safe: Callable[[Trial], bool]) -> list[Trial]:
        """The best, then the best of each kind together, then the rest."""
        promising = (trial for trial in self.tried if trial.promising)
        ranked = sorted(promising, key=lambda trial: (not is_safe(trial), trial.ratio and trial.ratio.ratio))
        together: list[Change] = []
        for trial in filter(is_safe, ranked):
            if _kinds(trial.changed.groups).isdisjoint(_kinds({change.group for change in together})):
                together += trial.changed.changes
        is_new = ranked and len(together) > len(ranked[0].changed.changes)
        combined = [Trial(Changed(tuple(together)))] if is_new else []
        return [*ranked[:1], *combined, *ranked[1:]][:MAX_FINALISTS]

    def _examine(self, trial: Trial) -> None:
        """The whole observation is judged with the change in place: outputs, gradients and all that is written."""
        trial.verdict = self.judge.verdict(trial.changed)
        if trial.verdict.status == "ok" and not self.can_judge:
            trial.verdict = Verdict("untested", UNJUDGED)
        if trial.verdict.status not in ("raises", "crash", "hang"):
            trial.cost = self.runner.run(partial(_cost, self.subject, trial.changed), runs=3).value
        self.tried.append(trial)

    def _time(self, trials: Sequence[Trial], share: float, *, confirming: bool = False) -> None:
        """As many of the trials as that share of the time has room for, from the first."""
        assert self.given.cost
        each, allowance = self.given.cost.seconds, self.runner.allowance.share(share)
        racing: list[Trial] = []
        with suppress(OutOfTime):
            for trial in trials:
                calls = rounds_needed(len(racing) + 1) + 4
                if any(THREADS in other.changed.groups for other in (*racing, trial)):
                    calls *= 2  # each timed call has an untimed one before it
                if calls * each * (2 + len(racing)) > allowance.left:
                    break
                if trial not in self.tried:
                    self._examine(trial)
                if trial.cost:
                    racing.append(trial)
        if skipped := [trial.name for trial in trials if trial not in self.tried]:
            self.untested.append(Untested(f"the speed of {join_words(skipped)}", allowance.shortfall()))
        if racing:
            enough = max(MIN_RACE_SECONDS, CALLS_PER_TRIAL * each * (1 + len(racing)))
            if reason := self._race(racing, max(each, min(enough, allowance.left)), confirming):
                what = "a second timing" if confirming else "timing"
                self.untested.append(Untested(f"{what} of {join_words([trial.name for trial in racing])}", reason))

    def _race(self, racing: Sequence[Trial], seconds: float, confirming: bool) -> str:
        """Returns why it gave nothing, if it did not."""
        assert self.given.cost
        sets, each = [trial.changed for trial in (self.given, *racing)], self.given.cost.seconds
        attempts = max(1, min(ATTEMPTS, int(self.runner.allowance.left / seconds) - 1))
        probe = partial(_race, self.subject, sets, self.threads, seconds, each, attempts)
        try:
            outcome = self.runner.apart().run(
                probe, runs=20 * len(sets), seconds=2 * (attempts + 1) * seconds, confirm=False
            )
        except OutOfTime:
            return self.runner.allowance.shortfall()
        if not (race := outcome.value):
            return f"the probe failed: {outcome.message}"
        if not race.cores_were_free:
            return BUSY
        if race.threads != self.threads:
            self.untested.append(on_one_thread(self.threads))
            self.threads = race.threads
        self.samples += race.saved(attempt=self.samples[-1]["attempt"] + 1 if self.samples else 1, threads=self.threads)
        self.given.seconds = race.samples[AS_GIVEN.name].typical_seconds
        for trial in racing:
            trial.ratio = race.ratio(trial.name, AS_GIVEN.name, len(racing))
            trial.seconds, trial.confirmed = race.samples[trial.name].typical_seconds, confirming
        return ""


def _kinds(groups: set[str]) -> set[str]:
    """The layouts of input and weights were raced in pairs already, so they combine as one."""
    return {INPUT if group == WEIGHTS else group for group in groups}
