"""Trying changes to a call: what each costs, which leads, and whether a fresh race bears that out.

`tune`, `fit` and `speed_up` differ only in which changes they propose.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from kernelscope.engine.examination import Examination
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Difference, Verdict, of_lost_probe
from kernelscope.measure.race import ATTEMPTS, Race, beside_busy_cores
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio, rounds_needed
from kernelscope.measure.timing import REWARM_BELOW_SECONDS, Effort
from kernelscope.optimize.proofs import Proofs
from kernelscope.optimize.trial_probes import ROUGH_SAMPLES, Cost, cost_of, race_changes
from kernelscope.profile.changed_call import Changed, forget_built_plans
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime
from kernelscope.worker.watching import Outcome

# A change that looks this much slower than the leader in a rough timing is not raced. It takes the larger factor
# for a fast call, whose timing is rougher, and where there are only a few changes to try.
CLEAR_LOSS, SURE_LOSS = 1.15, 1.5
MAX_RACED = 4

# A short race only steers the search. Fast calls get more rounds, as many as fit in this time for each runner.
SHORT_ROUNDS, SHORT_SECONDS = 2, 0.006
PLAYOFF_ROUNDS = 7

# One slow moment of the machine can drop a good change. So this many of the best are raced again, in a race that takes
# at most such a share of the time that the search has taken.
RECALLED, RECALL_SHARE = 10, 0.2

# On a noisy machine, a race for a place in a plan goes on until one side has won this many standard deviations more
# rounds than the other. It takes at most so many rounds, and such a share of the spare time.
CLEAR_LEAD, MOST_PLAYOFF_ROUNDS, PLAYOFF_SHARE = 1.8, 40, 0.12

# Compiled code takes several times as long to start as a graph on another runtime, and must beat it by this much.
SLOW_START_MARGIN = 0.15

# The last race may take a few seconds, or this many times the rounds that an interval needs.
USUAL_PATIENCE = 3
# A gain is settled once its interval is no wider than this factor.
QUOTED_WIDTH = 1.25
MIN_RACE_SECONDS, LONG_RACE_SECONDS = 0.2, 4
CONTROL_SECONDS = 0.8  # before and after it, with the settling of the heap

# Judging a change makes about this many calls.
JUDGING_CALLS = 4

INTERRUPTED = "the search was interrupted."


@dataclass(eq=False)
class Trial:
    changed: Changed
    reason: str = ""
    cost: Cost | None = None
    verdict: Verdict | None = None  # None until it is judged
    is_out_of_memory: bool = False
    objection: str = ""
    seconds: float = math.inf  # the best estimate so far, on the scale of the leader's
    ratio: Ratio | None = None  # against the baseline, from the last race alone
    against_winner: Ratio | None = None
    leader_before: "Trial | None" = None
    leader_after: "Trial | None" = None  # None if it was only timed, with no chance to lead
    rough_gain: float | None = None  # over the baseline, as the search saw it then

    @property
    def name(self) -> str:
        return self.changed.name

    @property
    def is_judged_right(self) -> bool:
        return self.verdict is not None and not self.objection

    @property
    def peak_bytes(self) -> int:
        assert self.cost
        return self.cost.peak_bytes

    def figures(self) -> dict[str, Any]:
        """As a row of a result has them."""
        return {"seconds": self.seconds if self.cost else None, "peak_bytes": self.peak_bytes if self.cost else None}


def round_seconds(racing: Sequence[Trial]) -> float:
    """A call is warmed again after each change of the thread count."""
    return sum(trial.seconds for trial in racing) * (2 if any(trial.changed.threads for trial in racing) else 1)


def _at_once(so_far: Race) -> bool:
    return True


def _last_has_a_verdict(so_far: Race) -> bool:
    last = len(so_far.samples) - 1
    ratio = so_far.ratio(str(last), "0", last)
    return ratio.high < QUOTED_WIDTH * ratio.low if ratio.verdict == "faster" else ratio.verdict != "inconclusive"


def _each_wins_or_loses(margin: float, so_far: Race) -> bool:
    first, *others = (so_far.samples[str(index)].seconds for index in range(len(so_far.samples)))
    wins = (sum(own * (1 + margin) < lead for own, lead in zip(each, first, strict=True)) for each in others)
    return all(abs(2 * won - len(first)) >= CLEAR_LEAD * math.sqrt(len(first)) for won in wins)


class Trials:
    """The `leader` is the fastest so far that is within the budget and was judged right. Until one is, the leanest.

    A change must beat it by `margin`, or else by the noise. With `holds_threads`, a thread count is set before the
    clock starts.
    """

    def __init__(
        self,
        examination: Examination,
        proofs: Proofs | None = None,
        *,
        budget: int | None = None,
        margin: float = 0,
        holds_threads: bool = False,
        warms_up: bool = True,
        veto: Callable[[Changed], str] = lambda changed: "",
    ) -> None:
        self.examination, self.subject, self.runner = examination, examination.subject, examination.runner
        self.proofs = proofs or Proofs(examination)
        self.budget, self.margin, self.veto = budget, margin, veto
        self.holds_threads, self.warms_up = holds_threads, warms_up
        self.given = Trial(Changed(self.proofs.baseline), "the baseline", verdict=Verdict("ok"))
        self.leader: Trial | None = None
        self.tried: dict[Changed, Trial] = {}
        self._since_last_race: list[Trial] = []
        self.untested: list[Untested] = []
        self.samples: list[dict[str, Any]] = []
        self.lost_race: Outcome[Any] | None = None
        self.set_aside, self._seconds = 0.0, self.runner.allowance.left  # for a later stage, and for everything
        self.was_busy = self.was_interrupted = self.was_cut_short = False

    @contextmanager
    def running(self, so_far: Callable[[], Result] | None = None) -> Iterator[None]:
        """In one worker, which keeps what it has built. The end of the allowance ends the block.

        Ctrl-C goes on to stop the program, with the result `so_far` as its `result`.
        """
        try:
            with self.runner.processes.for_timing():
                yield
        except OutOfTime:
            self.was_cut_short = True
        except KeyboardInterrupt as interrupt:
            self.was_interrupted = True
            if so_far:
                vars(interrupt)["result"] = so_far()
            raise
        finally:
            forget_built_plans()

    @contextmanager
    def for_slow_starters(self) -> Iterator[None]:
        margin, leader = self.margin, self.leader
        if leader and leader.changed.is_on_a_runtime:
            self.margin = SLOW_START_MARGIN
        try:
            yield
        finally:
            self.margin = margin

    def _threads(self, trial: Trial) -> int | None:
        return trial.changed.threads if self.holds_threads else None

    def measure(self, trial: Trial) -> Trial:
        probe = partial(cost_of, self.subject, trial.changed, self._threads(trial), self.warms_up)
        is_given = trial is self.given
        runner = self.runner if is_given else self.runner.share(self.spare_seconds / self.runner.allowance.left)
        compiling = runner.allowance.left if trial.changed.is_compiled else 0
        outcome = runner.run(probe, runs=ROUGH_SAMPLES, seconds=compiling, confirm=False)
        if cost := outcome.value:
            trial.cost, trial.seconds = cost, cost.seconds
            self._since_last_race.append(trial)
        else:
            trial.is_out_of_memory = outcome.status == "memory"
            trial.verdict = Verdict("raises", outcome.message) if outcome.status == "raised" else of_lost_probe(outcome)
            trial.objection = "it runs out of memory" if trial.is_out_of_memory else f"it fails: {outcome.message}"
        return trial

    def attempt(self, changed: Changed, reason: str) -> Trial:
        """Its cost, which is measured once."""
        if changed not in self.tried:
            self.tried[changed] = self.measure(Trial(changed, reason, leader_before=self.leader))
        return self.tried[changed]

    def fits(self, trial: Trial) -> bool:
        return bool(trial.cost and trial.cost.peak_bytes <= (self.budget or math.inf))

    @property
    def pick(self) -> Trial | None:
        """The leader, once one is within the budget."""
        return self.leader if self.leader and self.fits(self.leader) else None

    def is_right(self, trial: Trial) -> bool:
        if trial.verdict is None:
            assert trial.cost
            verdict = self.proofs.verdict(trial.changed)
            new = sorted(trial.cost.shared - self.given.cost.shared) if self.given.cost else []
            if verdict.status == "ok" and new:
                sharing = Difference(Ref("output", new[0][0]), math.inf, sharing=new[0][1])
                verdict = Verdict("wrong", differences=(sharing,))
            trial.verdict, trial.objection = verdict, self.veto(trial.changed) or self.proofs.objection(verdict)
        return not trial.objection

    @property
    def reserve(self) -> float:
        """The seconds that must be left for judging, and once something fits, for the last race."""
        given = self.given.seconds if self.given.cost else 0
        racing = rounds_needed() * (given + self.pick.seconds) if self.pick else 0
        return MIN_RACE_SECONDS + 1.5 * (racing + JUDGING_CALLS * given)

    @property
    def spare_seconds(self) -> float:
        """A search gets a third of its time even if that leaves the last race too few rounds."""
        return max(0, self.runner.allowance.left - min(self.reserve + self.set_aside, 2 / 3 * self._seconds))

    def has_time(self, seconds: float = 0) -> bool:
        return self.spare_seconds > seconds

    def _effort(self, racing: Sequence[Trial], rounds: int, patience: int) -> Effort:
        each = round_seconds(racing)
        if not patience:
            least = SHORT_SECONDS * len(racing) * rounds / SHORT_ROUNDS
            longer = min(MOST_PLAYOFF_ROUNDS * each, PLAYOFF_SHARE * self.spare_seconds) if self.margin else 0
            return Effort(max(3 * least, 3 * rounds * each, longer), least, rounds)
        most = max(LONG_RACE_SECONDS, patience * rounds * each)
        left = self.runner.allowance.left
        at_hand = max(1e-3, 0.8 * left - each - CONTROL_SECONDS, min(0.8 * left - each, 1.2 * rounds * each))
        return Effort(min(most, at_hand), MIN_RACE_SECONDS, rounds)

    def _race(
        self, racing: Sequence[Trial], rounds: int, settled: Callable[[Race], bool], *, patience: int = 0
    ) -> Race | None:
        """Only the last race has `patience`."""
        effort, is_last = self._effort(racing, rounds, patience), bool(patience)
        runners = [(trial.changed, trial.seconds, self._threads(trial)) for trial in racing]
        probe = partial(race_changes, self.subject, runners, effort, is_last, settled)
        outcome = self.runner.run(probe, runs=len(racing), seconds=5 * effort.max_seconds, confirm=False)
        if not outcome.value:
            self.lost_race = outcome
            self.untested.append(Untested(f"the timing of {racing[-1].name}", f"the run failed: {outcome.message}"))
            return None
        timed, were_free = outcome.value
        self.was_busy = not were_free if is_last else self.was_busy
        return timed

    def _follow_drift(self, leader: Trial, seconds: float) -> None:
        """The machine drifts, so every older estimate moves as the leader's time has."""
        drift = seconds / leader.seconds
        for trial in (self.given, *self.tried.values()):
            if trial is leader or trial is self.given or trial not in self._since_last_race:
                trial.seconds *= drift
        self._since_last_race.clear()

    def rank(self, racing: Sequence[Trial], rounds: int, settled: Callable[[Race], bool] = _at_once) -> None:
        """A short race, which puts each one's `seconds` on the scale of the first."""
        if len(racing) > 1 and (timed := self._race(racing, rounds, settled)):
            self._follow_drift(racing[0], timed.samples["0"].typical_seconds)
            for index, trial in enumerate(racing):
                trial.seconds = racing[0].seconds * timed.ratio(str(index), "0").ratio

    def _standing(self, trial: Trial) -> tuple[bool, float]:
        return (False, trial.seconds) if self.fits(trial) else (True, trial.peak_bytes)

    def _best_that_is_right(self, trials: Iterable[Trial]) -> Trial | None:
        return next(filter(self.is_right, sorted(trials, key=self._standing)), None)

    def advance(self, proposals: Iterable[Changed], reason: str) -> bool:
        """Measure those that are new, race the close ones, and judge the best. Returns whether the leader changed."""
        new = []
        for changed in dict.fromkeys(proposals):
            if changed not in self.tried and changed != self.given.changed:
                try:
                    if not self.has_time(2 * self.leader.seconds if self.leader else 0):
                        raise OutOfTime
                    new.append(self.attempt(changed, reason))
                except OutOfTime:
                    self.was_cut_short = True
                    break
        leader, has_moved = self.leader, self.promote(new)
        for trial in new:
            leader = trial if trial is self.leader else leader
            trial.leader_after, trial.rough_gain = leader, self.gain(trial)
        return has_moved

    def gain(self, trial: Trial) -> float | None:
        return self.given.seconds / trial.seconds if self.given.cost and trial.cost and trial.seconds else None

    def _faster_than(self, leader: Trial, group: Sequence[Trial]) -> list[Trial]:
        """A change that would have to earn its place in a plan gets a second race, unless it is far ahead or behind."""
        clear = CLEAR_LOSS if leader.seconds > REWARM_BELOW_SECONDS and not self.margin else SURE_LOSS
        # Compiled code takes a few calls to reach its speed, and has cost too much to be dropped for one of those.
        group = [t for t in group if self.fits(t) and (t.seconds < clear * leader.seconds or t.changed.is_compiled)]
        self.rank([leader, *group], SHORT_ROUNDS)
        group = [trial for trial in group if trial.seconds < CLEAR_LOSS * leader.seconds or trial.changed.is_compiled]
        is_close = any(trial.seconds * clear > leader.seconds for trial in group)
        if self.margin and is_close and self.has_time(PLAYOFF_ROUNDS * leader.seconds * (1 + len(group))):
            self.rank([leader, *group], PLAYOFF_ROUNDS, partial(_each_wins_or_loses, self.margin))
        return [trial for trial in group if trial.seconds * (1 + (self.margin or NOISE_FLOOR)) < leader.seconds]

    def promote(self, trials: Iterable[Trial]) -> bool:
        """The best of these takes the lead, if it beats the leader and is right. Returns whether one did."""
        before = self.leader
        waiting = sorted((trial for trial in trials if trial.cost and not trial.objection), key=self._standing)
        while waiting:
            if leader := self.pick:
                better, waiting = self._faster_than(leader, waiting[:MAX_RACED]), waiting[MAX_RACED:]
                self.leader = self._best_that_is_right(better) or leader
                if self.leader is not leader or not better:
                    break
            else:
                trial = waiting.pop(0)
                is_better = not self.leader or self._standing(trial) < self._standing(self.leader)
                if is_better and (not self.fits(trial) or self.is_right(trial)):
                    self.leader = trial
        return self.leader is not before

    def race_the_best_again(self) -> bool:
        """Returns whether one that had been dropped takes the lead."""
        if not (leader := self.pick):
            return False
        hopes = {
            trial: min(trial.seconds, trial.cost.seconds)
            for trial in self.tried.values()
            if trial.cost and self.fits(trial) and not trial.objection and trial is not leader
        }
        racing, seconds = [leader], min(RECALL_SHARE * self.runner.allowance.spent, self.spare_seconds)
        for trial in sorted(hopes, key=hopes.__getitem__)[:RECALLED]:
            if PLAYOFF_ROUNDS * round_seconds([*racing, trial]) < seconds:
                racing.append(trial)
        self.rank(racing, PLAYOFF_ROUNDS)
        ahead = [trial for trial in racing if trial.seconds * (1 + NOISE_FLOOR) < leader.seconds]
        self.leader = self._best_that_is_right(ahead) or leader
        return self.leader is not leader

    def finalists(self, count: int) -> list[Trial]:
        """The leader and those close to it, all judged right, in the order of a longer race."""
        if not (leader := self.pick):
            return []
        chosen = [leader]
        for trial in sorted(filter(self.fits, self.tried.values()), key=self._standing):
            is_close = trial.seconds < (1 + 3 * NOISE_FLOOR) * leader.seconds
            needed = (PLAYOFF_ROUNDS + rounds_needed()) * trial.seconds * (1 + len(chosen))
            has_room = len(chosen) < count and self.has_time(needed)
            if trial is not leader and is_close and has_room and self.is_right(trial):
                chosen.append(trial)
        self.rank(chosen, PLAYOFF_ROUNDS)
        chosen.sort(key=lambda trial: trial.seconds * (1 if trial is self.leader else 1 + self.margin))
        self.leader = chosen[0]
        return chosen

    def confirm(self, winner: Trial, others: Sequence[Trial] = (), *, patience: int = 0, thoroughness: int = 1) -> None:
        """A fresh race against the baseline. The search has favoured the lucky, so only these ratios are quoted.

        With `patience` it goes on until the winner's gain is settled, for up to that many times the fewest rounds.
        It takes at least `thoroughness` times the fewest, so that one stall leaves no interval open.
        """
        settled = _last_has_a_verdict if patience else _at_once
        racing = list(dict.fromkeys([*([self.given] if self.given.cost else []), *others, winner]))
        comparisons = len(racing) - 1
        rounds = thoroughness * rounds_needed(max(1, comparisons))
        for _ in range(ATTEMPTS if comparisons else 0):
            start = time.perf_counter()
            if not (timed := self._race(racing, rounds, settled, patience=patience or USUAL_PATIENCE)):
                return
            attempt = self.samples[-1]["attempt"] + 1 if self.samples else 1
            self.samples += [
                asdict(timed.samples[str(index)]) | {"name": trial.name, "attempt": attempt}
                for index, trial in enumerate(racing)
            ]
            self._follow_drift(winner, timed.samples[str(racing.index(winner))].typical_seconds)
            for index, trial in enumerate(racing):
                trial.seconds = timed.samples[str(index)].typical_seconds
                trial.ratio = timed.ratio(str(index), "0", comparisons) if self.given.cost else None
                trial.against_winner = timed.ratio(str(index), str(racing.index(winner)), comparisons)
            if not self.was_busy or self.runner.allowance.left < 1.5 * (time.perf_counter() - start):
                return

    def result(self, investigation: str, summary: str, rest: str, untested: list[Untested], **fields: Any) -> Result:
        """With all that the trials left untested. `rest` names the part of the search that an early end leaves out."""
        reason = INTERRUPTED if self.was_interrupted else self.runner.allowance.shortfall()
        early_end = [Untested(rest, reason)] if self.was_interrupted or self.was_cut_short else []
        untested = [*early_end, *self.proofs.untested, *self.untested, *untested]
        summary = f"Interrupted. {summary}" if self.was_interrupted else summary
        result = self.examination.result(investigation, summary, untested=untested, samples=self.samples, **fields)
        return beside_busy_cores(result) if self.was_busy else result
