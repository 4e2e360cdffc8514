"""`speed_up`: the plan that makes a call fastest and keeps its answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from kernelscope.call.call import Call, as_call, further_calls, name_of
from kernelscope.checks.batch.check import BatchCheck
from kernelscope.checks.compile import toolchain
from kernelscope.checks.compile.check import FIRST_START_SECONDS, START_SECONDS
from kernelscope.engine.examination import Examination, allowance_of, examine_working_call
from kernelscope.engine.verdict import FAULTS
from kernelscope.measure.race import own_cores_are_free
from kernelscope.measure.statistics import NOISE_FLOOR, rounds_needed
from kernelscope.optimize.search import SettingSearch
from kernelscope.optimize.speed_up.catalogue import CHUNKS, COMPILER, LEFT_TO_THE_COMPILER, Catalogue
from kernelscope.optimize.speed_up.examples import for_each_size
from kernelscope.optimize.speed_up.layouts import INPUT, WEIGHTS
from kernelscope.optimize.speed_up.ranking import Ranking
from kernelscope.optimize.speed_up.runtimes import AHEAD, Runtimes, chosen_runtimes
from kernelscope.optimize.speed_up.slowdowns import slowdowns
from kernelscope.optimize.splits import BATCH
from kernelscope.optimize.trials import USUAL_PATIENCE, Trial, Trials, round_seconds
from kernelscope.plans.plan import HANDLING_OPS
from kernelscope.plans.runtimes import RUNTIMES
from kernelscope.profile.changed_call import THREADS, Change, Changed
from kernelscope.profile.layouts.trace import Trace, traced
from kernelscope.quantities import join_words
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import Allowance

DEFAULT_MAX_SECONDS = 280

# Compiling one op takes about this long, and this many times more with gradients or with sizes that vary.
OP_SECONDS = 0.04
HARDER = 2

# To enter torch.compile's code and check its guards takes up to this long for a large model.
ENTERING_SECONDS = 1e-3

# The changes that lost get a race with intervals, as far as that fits in this time.
LOSERS_SECONDS = 8

# To show a gain of a tenth on a noisy machine takes this many times the fewest rounds.
WINNERS_PATIENCE = 12

BATCH_CHECK_SHARE = 0.2

# Each takes a trace, and a further one would move only a few products.
INT8_TRIALS = 5

# Another runtime takes the place of every change but these.
AROUND_A_RUNTIME = {BATCH, CHUNKS, THREADS}


def speed_up(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    examples: Sequence[Sequence[Any]] | None = None,
    lossy: bool = False,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Try the well-known changes, alone and combined, and return the fastest plan that keeps the answer.

    `ks.apply(result, fn)` follows the plan, and `result.code` is the same in plain torch. With `lossy`, bfloat16 and
    int8 are tried, and outputs may change at padded positions. The call keeps your grad mode, so wrap inference in
    `torch.no_grad()`.

    `examples` has further tuples of arguments, each with the same `kwargs`. Those that one plan does not serve get
    plans of their own, which are the result's `parts`.

    Findings: `denormals`, `slow_first_call`, `slow_layout`, `threads_hurt` and `keeps_graph`. `details` has `change`,
    `gain`, `gain_interval`, `lossy_gain`, `memory_bytes`, `setup_seconds`, `calls_to_repay`, `not_tried`, `shares` and
    `keeps_state` (whether a call changes what the next would find).
    The table has a row for each `change` tried, with `line` (an edit that does the same), `recommended`, `outcome`,
    `gain`, `difference` (in the outputs), `lossy`, `memory_bytes`, `weight_bytes` and `setup_seconds`.
    """
    call, allowance = as_call(fn, args, kwargs), allowance_of(max_seconds, DEFAULT_MAX_SECONDS)
    chosen_runtimes()  # a mistake in that setting is refused before the work

    def work(examination: Examination) -> Result:
        return replace(try_changes(examination, traced(examination)[1], lossy=lossy), investigation="speed_up")

    def search(example: Call, share: Allowance) -> Result:
        return examine_working_call(example, name or name_of(fn), share, work, investigation="speed_up")

    return for_each_size([call, *further_calls(fn, examples, kwargs)], allowance, search)


def _veto(checks: Mapping[str, Result], changed: Changed) -> str:
    """What the correctness checks have against a change, beyond what the judge sees of it."""
    faults = [finding for check in checks.values() for finding in check.findings if finding.severity != "note"]
    # Then agreeing proves nothing, and differing may be the cure.
    if any(fault.data.get("as_given") and fault.severity == "error" for fault in faults):
        return "the call is wrong as given, and that must be fixed first"
    unsafe = {layout for fault in faults if fault.kind in FAULTS for layout in fault.data.get("layouts", [])}
    if faulty := sorted({change.layout for change in changed.changes} & unsafe):
        return f"a fault was found with {join_words(faulty)} tensors"
    compiled = checks["check_compile"].findings if "check_compile" in checks and changed.uses_inductor else []
    is_faulty = any(fault.kind in ("wrong", "crash", "raises") for fault in compiled)
    return "check_compile found a fault" if is_faulty else ""


def _has_many_sizes(trial: Trial) -> bool:
    return any(step.kind == "sorted_by_length" for step in trial.changed.plan)


class _SpeedUp:
    def __init__(self, examination: Examination, recording: Trace, checks: Mapping[str, Result], lossy: bool) -> None:
        self.examination, self.recording, self.checks, self.lossy = examination, recording, checks, lossy
        self.trials = Trials(examination, margin=NOISE_FLOOR, veto=partial(_veto, checks))
        self.ranking = Ranking(self.trials, recording, lossy)

    @property
    def leader(self) -> Trial:
        return self.trials.leader or self.trials.given

    def _check_batch(self) -> Result:
        known = self.checks.get("check_batch")
        return known or BatchCheck(replace(self.examination.share(BATCH_CHECK_SHARE), by_name=True)).run()

    def run(self, chunk_size: int | None) -> None:
        trials, ranking, lossy = self.trials, self.ranking, self.lossy
        if not (cost := trials.measure(trials.given).cost):
            trials.untested.append(Untested("every change", f"as given, {trials.given.objection}"))
            return
        trials.leader = trials.given
        ranking.findings, untested = slowdowns(self.examination, cost.seconds)
        trials.untested += untested
        catalogue = Catalogue(self.examination, self.recording, cost, lossy)
        ranking.not_tried = catalogue.not_tried
        catalogue.gather(self._check_batch, chunk_size, any(each.kind == "denormals" for each in ranking.findings))
        runtimes = Runtimes(catalogue, trials)
        compiling = self._compile_seconds(catalogue, self.leader) if catalogue.compilers(has_many_sizes=False) else 0
        on_onnx = [runtime for runtime in runtimes.versions if runtime != AHEAD]
        for needed in (*[runtimes.seconds] * len(on_onnx), compiling):
            trials.set_aside += needed if trials.has_time(needed) else 0
        self._search(catalogue)
        trials.set_aside, in_torch = 0, self.leader
        for runtime in on_onnx:
            self._try_runtime(runtimes, runtime, in_torch)
        with trials.for_slow_starters():
            self._compile(catalogue, in_torch)
        if AHEAD in runtimes.versions:
            self._compile_ahead(catalogue, runtimes, in_torch)
        if THREADS in self.leader.changed.groups:
            self._fall_back_if_busy()
        exact = self.leader
        base = in_torch if lossy and exact.changed.is_on_a_runtime else exact  # autocast does not reach into a runtime
        further = [self._with(change, base) for change in catalogue.lossy()]
        if lossy:
            trials.advance(further, "it was asked for")
            if "openvino" in runtimes.versions:
                self._try_runtime(runtimes, "openvino", in_torch, "bfloat16")
            if trials.has_time(3 * runtimes.seconds) and runtimes.products:
                self._try_int8(runtimes, in_torch)
        self._confirm(exact)
        if not lossy:
            self._time_what_is_not_allowed(further)

    def _time_what_is_not_allowed(self, proposals: list[Changed]) -> None:
        trials, reason = self.trials, "to see what lossy=True would gain"
        tried = [trials.attempt(changed, reason) for changed in proposals if trials.has_time(4 * self.leader.seconds)]
        best = min(tried, key=lambda trial: trial.seconds, default=None)
        if best and best.seconds < self.leader.seconds and trials.is_right(best):
            trials.confirm(best)

    def _search(self, catalogue: Catalogue) -> None:
        axes = catalogue.axes
        search = SettingSearch(self.trials, axes, (0,) * len(axes))
        search.sweep(is_first=True)
        numbers = {axis.name: number for number, axis in enumerate(axes)}
        if INPUT in numbers and WEIGHTS in numbers:  # one layout for both may pay where each alone does not
            inputs, weights = (list(enumerate(axes[numbers[name]].choices)) for name in (INPUT, WEIGHTS))
            pairs = product(inputs, weights)
            alike = [(i, j) for (i, one), (j, other) in pairs if one and other and one.layout == other.layout]
            points = [search.moved({numbers[INPUT]: i, numbers[WEIGHTS]: j}) for i, j in alike]
            search.advance(points, "one layout for both")

    def _compile_seconds(self, catalogue: Catalogue, base: Trial) -> float:
        subject, (_, calls) = self.examination.subject, catalogue.repeated_model or (None, 1)
        is_harder = catalogue.uses_gradients or calls > 1 or _has_many_sizes(base)
        start = START_SECONDS if toolchain.is_warm() else FIRST_START_SECONDS
        return start + OP_SECONDS * subject.behavior.ops / calls * (HARDER if is_harder else 1)

    def _with(self, change: Change, trial: Trial) -> Changed:
        dropped = {change.group, *(LEFT_TO_THE_COMPILER if change.group == COMPILER else ())}
        kept = [each for each in trial.changed.changes if each.group not in dropped]
        if any(step.is_on_a_runtime for step in change.steps):
            kept = [each for each in kept if each.group in AROUND_A_RUNTIME]
        elif change.group == COMPILER:
            kept = [each for each in kept if HANDLING_OPS.isdisjoint(step.kind for step in each.steps)]
        if change.padded and not trial.changed.is_on_a_runtime:  # torch would compile again for each length
            kept = [each for each in kept if each.group != COMPILER]
        return Changed((*kept, change))

    def _try_if_there_is_time(self, name: str, changed: Callable[[], Changed | None], needed: float) -> Trial | None:
        """For a change that takes long to set up. Running out of time for it does not cut the whole search short."""
        trials, proposal = self.trials, None
        was_cut_short, trials.was_cut_short = trials.was_cut_short, False
        had_time = trials.has_time(needed)
        if had_time and (proposal := changed()):
            trials.advance([proposal], "it is slow to set up, so it comes after the quick changes")
        if trials.was_cut_short or not had_time:
            more = HARDER * needed if had_time else needed + trials.reserve
            trials.untested.append(Untested(name, trials.runner.allowance.shortfall(more)))
            self.ranking.out_of_time.append(name)
        trials.was_cut_short = was_cut_short
        return trials.tried.get(proposal) if proposal else None

    def _try_runtime(
        self, runtimes: Runtimes, runtime: str, base: Trial, precision: str = "float32", seconds: float = 0
    ) -> None:
        """On the whole call, and only if that fails on its modules. `seconds` are for compiling."""
        needed = runtimes.seconds + seconds
        proposals = (self._with(change, base) for change in runtimes.changes(runtime, precision))
        while trial := self._try_if_there_is_time(RUNTIMES[runtime], partial(next, proposals, None), needed):
            if not trial.objection:
                return

    def _try_int8(self, runtimes: Runtimes, base: Trial) -> None:
        """A bisection for the fewest products that must stay in float32. It tries none first."""
        too_few, enough, kept = -1, len(runtimes.products), 0
        for _ in range(INT8_TRIALS):
            changed = partial(self._with, runtimes.in_int8(kept), base)
            if not (trial := self._try_if_there_is_time("int8", changed, runtimes.seconds)) or not trial.cost:
                return
            too_few, enough = (too_few, kept) if self.trials.is_right(trial) else (kept, enough)
            if (kept := (too_few + enough) // 2) == too_few:
                return

    def _compile(self, catalogue: Catalogue, base: Trial) -> None:
        """Each takes long, so the second is tried only if the first gains nothing on the best plan in torch."""
        needed, trial = self._compile_seconds(catalogue, base), None
        for change in catalogue.compilers(has_many_sizes=_has_many_sizes(base)):
            if trial and not trial.objection and trial.seconds * (1 + NOISE_FLOOR) < base.seconds:
                catalogue.not_tried[f"{change.name} without freezing"] = "it is seldom the faster of the two."
            else:
                trial = self._try_if_there_is_time(change.name, partial(self._with, change, base), needed)

    def _compile_ahead(self, catalogue: Catalogue, runtimes: Runtimes, base: Trial) -> None:
        """It makes the code that torch.compile does, and enters it more quickly."""
        name, seconds = RUNTIMES[AHEAD], self.leader.seconds
        compiled = (trial for trial in self.trials.tried.values() if trial.changed.uses_inductor)
        if not any(trial.seconds < seconds + ENTERING_SECONDS and not trial.objection for trial in compiled):
            catalogue.not_tried[name] = "it makes the same code as torch.compile, which was not close to the best."
        elif seconds > ENTERING_SECONDS / NOISE_FLOOR:
            catalogue.not_tried[name] = "it only saves the time to enter compiled code, which is too small a share."
        else:
            with self.trials.for_slow_starters():
                self._try_runtime(runtimes, AHEAD, base, seconds=HARDER * self._compile_seconds(catalogue, base))

    def _fall_back_if_busy(self) -> None:
        """On busy cores no thread count is recommended, so the best plan without one should get the last race."""
        trials = self.trials
        rest = Changed(tuple(change for change in self.leader.changed.changes if change.group != THREADS))
        others = [t for t in trials.tried.values() if t.is_judged_right and THREADS not in t.changed.groups]
        if (others or rest.changes) and self.examination.runner.run(own_cores_are_free).value is False:
            trials.leader = min([trials.given, *others], key=lambda trial: trial.seconds)
            trials.advance([rest], "the cores are busy")

    def _confirm(self, exact: Trial) -> None:
        """The winner races alone, so that it gets all the rounds. Then as many of the losers as take little time."""
        trials = self.trials
        if THREADS in self.leader.changed.groups and self.leader is not exact:
            self._fall_back_if_busy()
        winner = self.leader
        if winner is not trials.given:
            trials.proofs.proof(winner.changed)
            trials.confirm(winner, [] if exact is winner else [exact], patience=WINNERS_PATIENCE)
        others = sorted((t for t in trials.tried.values() if t.cost and not t.ratio), key=lambda trial: trial.seconds)
        seconds, racing = min(LOSERS_SECONDS, trials.spare_seconds), list[Trial]()
        for trial in others:
            runners = [trials.given, *racing, trial]
            if rounds_needed(len(runners)) * round_seconds(runners) < seconds:
                racing.append(trial)
        if racing:
            trials.confirm(racing[0], racing[1:], patience=USUAL_PATIENCE)
        for trial in racing:
            if trial.ratio and trial.ratio.verdict == "faster":
                trials.is_right(trial)
        if best := self.ranking.best():
            trials.proofs.proof(best.changed)


def try_changes(
    examination: Examination,
    recording: Trace,
    *,
    chunk_size: int | None = None,
    checks: Mapping[str, Result] = {},
    lossy: bool = False,
) -> Result:
    """`checks` has the correctness checks' results, by investigation."""
    work = _SpeedUp(examination, recording, checks, lossy)
    with work.trials.running(work.ranking.result):
        work.run(chunk_size)
    return work.ranking.result()
