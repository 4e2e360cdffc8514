"""`ks.check_ranks`: several ranks against each other, and against one rank on the whole batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

from kernelscope.checks.runs import rank_gaps
from kernelscope.checks.runs.frame import Job, NotRun, RunsCheck
from kernelscope.checks.runs.one_rank import RankRun, Setting, run_rank, samples_in
from kernelscope.checks.runs.rank_gaps import Rounding, of_kind
from kernelscope.checks.runs.values import Gap, differing, first_of
from kernelscope.engine.judge import GROSS, SENSITIVE, SLIGHT
from kernelscope.errors import UsageError
from kernelscope.quantities import join_words, parse_count, some
from kernelscope.results.ledger import Entry, Reason, When
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime
from kernelscope.worker.team import Ending, run_together

# Each rank is a process with the whole model. More than this on one machine is a slip.
MAX_RANKS = 16

# Ranks that are not blocked are stopped after this long, plus this many times what one rank took on the whole batch.
PATIENCE_SECONDS = 10
SLOWDOWN = 5

JITTER_RUNS = 3

EACH_OTHER, WITH_ONE = "the ranks against each other", "the ranks against one rank"

ADVICE = {
    "waits": "Every rank must make the same collective calls in the same order. Look for one under a test of the "
    "rank or of the data, such as a skipped batch.",
    "dies": "Fix that first. One rank on the whole batch does not fail.",
    "start": "Seed build alike on every rank, or broadcast the weights from rank 0, as DDP does when it wraps a model.",
    "not averaged": "Put these weights inside DDP or FSDP, call the wrapper and not its .module, and make the last "
    "backward pass outside no_sync(). Or all_reduce the gradients before they are used.",
    "settings": "Give the optimizer the same settings on every rank, and for any number of ranks. Step the scheduler "
    "once on each rank, and all_reduce any metric that it watches.",
    "own count": "all_reduce the count. Divide the sum of the losses by that total, and multiply by the number of "
    "ranks, since DDP and FSDP average the gradients.",
    "scale": "DDP and FSDP average the gradients over the ranks. Multiply the loss by {:.3g}, or make it a mean over "
    "the rank's own samples.",
    "gradients": "Look for a loss that relates samples across the batch, which needs an all_gather with gradients, for "
    "clipping before the gradients are averaged, and for a count that is not all_reduced.",
    "buffers": "all_reduce what is added to a buffer, unless each rank is meant to keep its own.",
    "update": "The gradients do not explain it. Look at what changes the weights besides the optimizer's step, and at "
    "whether every rank makes that step.",
}
RANDOM = (
    "it draws random numbers, which differ once the batch is split. Draw them beforehand, and pass them in the batch."
)
OTHER_START = "build gives other weights each time, or on each rank. Seed it alike everywhere."


class _Failed(Exception):
    """The endings of ranks of which not all have answered."""


class RanksCheck(RunsCheck):
    name, has_peers = "ranks", True
    basis = "The ranks were compared with each other, and with one rank on the whole batch."
    ranks = 2
    patience = math.inf
    autocasts = False  # the step does not run without it

    def _run(self, setting: Setting) -> list[RankRun]:
        store = Path(mkdtemp(dir=self.folder)) / "store"
        setting = replace(setting, store=store, autocasts=setting.autocasts or self.autocasts)
        self.runner.progress(self.allowance.spent / self.allowance.seconds)
        probes = [partial(run_rank, self.job, setting, rank) for rank in range(setting.ranks)]
        endings = run_together(self.processes, probes, self.allowance, self.patience)
        outcomes = [each.outcome for each in endings if each.outcome]
        for outcome in outcomes:
            if outcome.status in ("stalled", "memory"):
                raise NotRun(outcome.message)
            if outcome.note and outcome.note.is_misuse:
                self.require_success(outcome.note)
        runs = [outcome.value for outcome in outcomes if outcome.value]
        if len(runs) < setting.ranks:
            raise _Failed(*endings)
        return runs

    def explore(self) -> None:
        try:
            self._compare(*self._first_runs())
        except _Failed as failed:
            self._report_failure(failed.args)

    def _one_rank(self) -> RankRun:
        try:
            return self._run(Setting(1))[0]
        except _Failed as failed:
            outcome = failed.args[0].outcome
            if not (outcome and outcome.note and "autocast" in outcome.note.calmed):
                raise
        self.autocasts = True
        return self._run(Setting(1))[0]

    def _first_runs(self) -> tuple[RankRun | None, list[RankRun]]:
        """One rank alone, if the code can run so, and then the ranks as a launcher would start them."""
        as_given = Setting(self.ranks, is_calm=False, same_seeds=False, autocasts=True)
        try:
            one = self._one_rank()
        except _Failed as failed:
            alone: Ending[RankRun] = failed.args[0]
        else:
            self.patience = PATIENCE_SECONDS + SLOWDOWN * self.ranks * one.seconds
            self.import_once(one.imported)
            return one, self._run(as_given)
        try:
            runs = self._run(as_given)
        except _Failed as failed:
            errors = [_error_of(each) for each in failed.args]
            if _error_of(alone) and set(errors) <= {_error_of(alone), ""} and any(errors):
                self.require_success(alone.outcome.note)  # type: ignore[union-attr]
            raise
        detail = f"one rank alone {_what_became_of(alone)}. Let build and step work for any number of ranks."
        self.ledger.not_judged(WITH_ONE, Reason.REFERENCE_FAILS, detail, essential=True)
        return None, runs

    def _report_failure(self, endings: Sequence[Ending[RankRun]]) -> None:
        """A rank that dies takes the others with it, so the first to end is the cause."""
        ended = [(rank, each.outcome) for rank, each in enumerate(endings) if each.outcome and not each.outcome.value]
        if ended:
            rank, outcome = min(ended, key=lambda each: (each[1].status != "crashed", each[1].seconds))
            kind, why = "crash" if outcome.status == "crashed" else "raises", "dies"
            line, summary = _line_of(endings[rank]), f"Rank {rank} of {len(endings)} {_what_became_of(endings[rank])}."
            if "gloo" in outcome.message and kind == "crash":  # it aborts on a message of another size than expected
                places = [f"rank {at} is at {_line_of(each) or 'no known line'}" for at, each in enumerate(endings)]
                why, summary = "waits", f"The ranks make different collective calls: {join_words(places)}."
        else:
            stopped = [rank for rank, each in enumerate(endings) if not each.outcome]
            rank = min(stopped, key=lambda rank: (endings[rank].is_blocked, not endings[rank].line))
            kind, why, line = "hang", "waits", endings[rank].line
            each_rank = [f"rank {rank} {_what_became_of(each)}" for rank, each in enumerate(endings)]
            summary = f"The ranks never finish: {join_words(each_rank)}."
        self.ledger.entries.append(Entry(f"{len(endings)} ranks", "differed", kind))
        self.fault(kind, why, summary, ADVICE[why], rank=rank, source=line)

    def _compare(self, one: RankRun | None, runs: list[RankRun]) -> None:
        found = rank_gaps.between_ranks(runs)
        faulty = [gap for gap in found if gap.share > SLIGHT]
        if not any(gap.step == 1 for gap in faulty):  # the first step may broadcast the weights, as a Trainer does
            found, faulty = ([gap for gap in each if gap.step] for each in (found, faulty))
        schedules = [] if faulty else rank_gaps.own_on_each_rank(runs, "schedule")
        self.enter(EACH_OTHER, runs[0].states, found, faulty or schedules)
        if faulty:
            self._report_drift(runs, first_of(faulty))
        elif schedules:
            gap = schedules[0]
            summary = f"Each rank has its own {gap.name} after step {gap.step}, so their learning rates will part."
            self._report("settings", summary, gap)
        elif self.proves_something(runs[0].states) and one:
            rounding = Rounding(one, runs[0])
            if one.calmed or rounding.other_starts or rounding.beyond(rounding.gaps(runs[0])):
                is_the_same_run = not (one.calmed or rounding.other_starts or rank_gaps.draws_otherwise(one, runs))
                runs = runs if is_the_same_run else self._run(Setting(self.ranks))
            self._compare_with_one(one, runs)
            self._report_own_buffers(runs)

    def _report_own_buffers(self, runs: list[RankRun]) -> None:
        """Batch norm's are not among them, since it keeps no statistics in these runs."""
        if found := rank_gaps.own_on_each_rank(runs, "buffer"):
            names = some(list(dict.fromkeys(gap.name for gap in found)), "buffer")
            summary = f"Each rank updates {names} from its own share, so a checkpoint holds only one rank's."
            self.fault("wrong", "buffers", summary, ADVICE["buffers"], When.DOUBTFUL, **found[0].figures())

    def _report_drift(self, runs: list[RankRun], gap: Gap) -> None:
        own = runs[0].states[gap.step]
        other = next(run.states[gap.step] for run in runs if gap.name in differing(run.states[gap.step], own))
        unshared = rank_gaps.unshared_gradients(own, other)
        settings = rank_gaps.other_settings(runs[1:], runs[0], gap.step)
        if not gap.step:
            why, cause = "start", "They start from different weights."
        elif unshared:
            why, cause = "not averaged", f"Each rank keeps its own {some(unshared, 'gradient')}."
        else:
            why, cause = ("settings", f"On one rank, {settings}.") if settings else ("update", "")
        self._report(why, f"The ranks disagree with each other: {_at(gap)}. {cause}", gap)

    def _report(self, why: str, summary: str, gap: Gap, advice: str = "", **data: Any) -> None:
        self.fault("wrong", why, summary.strip(), advice or ADVICE[why], **gap.figures(), **data)

    def _compare_with_one(self, one: RankRun, runs: list[RankRun]) -> None:
        rounding = Rounding(one, runs[0])
        if rounding.other_starts:
            self.ledger.not_judged(WITH_ONE, Reason.DOES_NOT_REPEAT, OTHER_START)
            return
        if unmatched := rounding.unmatched:
            detail = "one rank alone has no weight of that name and shape."
            self.ledger.not_judged(some(unmatched, "weight"), Reason.CANNOT_COMPARE, detail, is_value=True)
        if not self.proves_something(one.states):
            return
        if one.calmed:
            what = f"what {join_words(sorted(one.calmed))} would do on one rank"
            detail = "its effect rightly depends on the split, so it was switched off for the comparison with one rank."
            self.ledger.not_judged(what, Reason.DOES_NOT_APPLY, detail)
        found = rounding.gaps(runs[0], with_gradients=rank_gaps.gradients_decide(one, runs))
        for seed in range(JITTER_RUNS):
            if rounding.beyond(found):
                rounding.learn(self._run(Setting(1, jitter=rounding.eps, jitter_seed=seed))[0])
        faulty = rounding.beyond(found)
        if faulty and rank_gaps.draws_otherwise(one, runs):
            self.ledger.not_judged(WITH_ONE, Reason.RANDOM, RANDOM, essential=True)
        elif not faulty and any(gap.share > GROSS for gap in rounding.first_gradients(found)):
            self.ledger.not_judged(WITH_ONE, Reason.ROUNDING, SENSITIVE, essential=True)
        else:
            self.enter(WITH_ONE, one.states, found, faulty)
            if faulty:
                self._report_against_one(one, runs, faulty)

    def _report_against_one(self, one: RankRun, runs: list[RankRun], faulty: list[Gap]) -> None:
        step = first_of(faulty).step
        own, expected = runs[0].states[step], one.states[step]
        of_gradients = [gap for gap in faulty if gap.step == step and gap.name in of_kind(expected, "gradient")]
        gap = first_of(of_gradients or faulty)
        summary = f"{self.ranks} ranks train otherwise than one rank on the whole batch: {_at(gap)}."
        if factor := rank_gaps.common_factor(own, expected):
            cause = f"Every gradient is {factor:.3g} times as large."
            self._report("scale", f"{summary} {cause}", gap, ADVICE["scale"].format(1 / factor), factor=factor)
        elif not of_gradients and (settings := rank_gaps.other_settings(runs[:1], one, step)):
            self._report("settings", f"{summary} On {self.ranks} ranks, {settings}.", gap)
        elif found := self._own_count(step):
            site, counts = found
            each_rank = join_words([f"{count:g} on rank {rank}" for rank, count in enumerate(counts)])
            self._report("own count", f"{summary} Cause: {site} divides by {each_rank}.", gap, source=site)
        else:
            gradients_agree = of_kind(expected, "gradient") and not of_gradients
            self._report("update" if gradients_agree else "gradients", summary, gap)

    def _own_count(self, step: int) -> tuple[str, tuple[float, ...]] | None:
        """The first op on the way to the loss that divides by another number on each rank."""
        with suppress(_Failed, NotRun, OutOfTime):
            runs = self._run(Setting(self.ranks, watches_step=step))
            for site in runs[0].divisors:
                for counts in zip(*(run.divisors.get(site, ()) for run in runs), strict=False):
                    if max(counts) - min(counts) > SLIGHT * abs(max(counts)):
                        return site, counts
        return None


def _at(gap: Gap) -> str:
    return f"{f'in step {gap.step}' if gap.step else 'after build'}, {gap}"


def _error_of(ending: Ending[RankRun]) -> str:
    return str(ending.outcome.note.error) if ending.outcome and ending.outcome.note else ""


def _line_of(ending: Ending[RankRun]) -> str:
    return str(ending.outcome.note.line) if ending.outcome and ending.outcome.note else ending.line


def _what_became_of(ending: Ending[RankRun]) -> str:
    outcome, place = ending.outcome, f" at {ending.line}" if ending.line else ""
    if not outcome:
        return f"{'waits' if ending.is_blocked else 'is still'}{place or ' after a step'}"
    if outcome.note:
        return f"fails in {outcome.note.doing}: {outcome.note.error}"
    if outcome.status == "raised":
        return f"raises {outcome.message}"
    return "has made all its steps" if outcome.value else f"{outcome.message}{place}"


def check_ranks(
    build: Callable[[], Any],
    batches: Iterable[Any],
    *,
    ranks: int = 2,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Whether several ranks, each with its share of every batch, agree with each other and with one rank on the whole.

    `build()` runs in each rank, with the process group set up, and returns `step(batch)`. Each tensor of a batch is
    split evenly along dimension 0. The group uses gloo on loopback, and NCCL if there is a GPU for each rank.

    The weights and the gradients that the optimizer is given must agree. For the comparison with one rank, dropout and
    autocast are off, and batch norm uses its running statistics. A rank that dies or waits for ever is a finding.
    """
    if not torch.distributed.is_available():
        raise UsageError("check_ranks needs torch.distributed, which this build of torch lacks.")
    if not 2 <= (count := parse_count(ranks, "ranks")) <= MAX_RANKS:
        raise UsageError(f"ranks must be from 2 to {MAX_RANKS}, not {count}.")
    job = Job.of(build, batches, least=1)
    for index, batch in enumerate(job.batches):
        samples_in(batch, count, f"batches[{index}]")
    check = RanksCheck(job, max_seconds, name)
    check.ranks = count
    return check.run()
