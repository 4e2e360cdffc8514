"""`tune`: the fastest setting of several knobs that keeps the answer, within a memory budget."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from kernelscope.call.call import as_call, name_of
from kernelscope.engine.examination import Examination, allowance_of, examine_working_call
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.errors import KernelscopeError
from kernelscope.measure.memory import probe_memory_limit
from kernelscope.optimize.search import KnobChoices, SettingSearch
from kernelscope.optimize.trials import Trial, Trials
from kernelscope.optimize.tune.knobs import REQUIRED, Knob, read_knobs
from kernelscope.optimize.tune.report import TuneReport
from kernelscope.quantities import parse_bytes
from kernelscope.results.result import Result

MAX_FINALISTS = 3

# A knob may have no effect if its values come this close in the search, and then its two ends in a short race.
ROUGHLY_FLAT, FLAT = 2, 1.1
FLAT_ROUNDS = 3

# Once a setting has given another answer, this many more are judged. They show how common that is, and where no setting
# is the user's own, whether the first one's answer is the usual one.
WITNESSES = 5

# A required keyword's first value may be one that raises.
FIRST_TRIES = 4


def tune(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    knobs: Mapping[str, Iterable[Any]],
    budget: int | float | str | None = None,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Search for the fastest setting of `knobs` that gives the same answer. `result.best` is that setting.

    A knob is a keyword of `fn`, an attribute such as `encoder.layer.*.chunk_size`, or `threads`. `budget` limits the
    peak that a call allocates. Ctrl-C raises KeyboardInterrupt, whose `result` holds what was learnt until then.

    Findings: `wrong`, `imprecise`, `crash`, `raises`, `does_not_fit`, `slower_than_given`, `only_at_this_size`,
    `no_effect` and `at_the_edge`.

    >>> import torch
    >>> def row_sums(x, rows=64):
    ...     return torch.cat([(part @ x.T).sum(1) for part in x.split(rows)])
    >>> tune(row_sums, (torch.rand(1024, 8),), knobs={"rows": [1, 64, 1024]}, budget="1MiB").best
    {'rows': 64}
    """
    call, name = as_call(fn, args, kwargs), name or name_of(fn)
    limit = None if budget is None else parse_bytes(budget, "budget")
    known, allowance = read_knobs(knobs, call), allowance_of(max_seconds)
    required = [knob for knob in known if knob.given is REQUIRED]
    examined, failures = partial(examine_working_call, investigation="tune", max_memory=probe_memory_limit()), []
    for shift in range(FIRST_TRIES if required else 1):
        first = {knob.name: knob.values[(knob.start - shift) % len(knob.values)] for knob in required}
        try:
            result = examined(call.with_keywords(**first), name, allowance, partial(_tune, known, limit, first))
        except KernelscopeError as failure:
            failures.append(failure)
            continue
        if "best" in result.details or not required or shift == FIRST_TRIES - 1:
            return replace(result, details={"best": None, "plan": None, "trace": []} | result.details)
    raise failures[0]


def _tune(knobs: list[Knob], budget: int | None, first: dict[str, Any], examination: Examination) -> Result:
    return _Tuning(examination, knobs, budget, first).run()


class _Tuning:
    def __init__(self, examination: Examination, knobs: list[Knob], budget: int | None, first: dict[str, Any]) -> None:
        self.knobs = knobs
        self.trials = Trials(examination, budget=budget, holds_threads=True)
        axes = [KnobChoices(knob.name, knob.changes, knob.is_ordered) for knob in knobs]
        self.search = SettingSearch(self.trials, axes, tuple(knob.start for knob in knobs))
        self.report = TuneReport(knobs, self.search, first)

    def run(self) -> Result:
        trials = self.trials
        with trials.running(self.report.result):
            trials.measure(trials.given)
            if not trials.proofs.obstacle:
                self.search.run()
                self._ask_witnesses()
                self._finish(self._finalists())
        return self.report.result()

    def _finalists(self) -> list[Trial]:
        """The first of them is wrong at no other size. One that merely raises there is kept to its sizes."""
        trials = self.trials
        while finalists := trials.finalists(MAX_FINALISTS):
            proof = trials.proofs.proof(finalists[0].changed, is_unlimited=bool(trials.budget))
            if not (failure := proof.wrong_answer):
                break
            finalists[0].objection, trials.leader = failure.text, None
            self.report.wrong_elsewhere.append(finalists[0])
            trials.promote(trials.tried.values())
        return finalists

    def _ask_witnesses(self) -> None:
        tried = self.trials.tried.values()
        if any(trial.verdict and trial.verdict.status in OF_VALUES for trial in tried):
            unjudged = [trial for trial in tried if trial.cost and not trial.verdict]
            for trial in islice(unjudged[:: max(1, len(unjudged) // WITNESSES)], WITNESSES):
                self.trials.is_right(trial)

    def _ends_if_flat(self, number: int, leader: Trial) -> list[Trial]:
        """The leader with the knob's first value and with its last, if those seem to make no difference."""
        search, trials = self.search, self.trials
        line = [search.at(search.moved({number: index})) for index in range(len(self.knobs[number].values))]

        def are_alike(others: list[Trial], factor: float) -> bool:
            peaks = {trial.cost and trial.cost.peak_bytes for trial in (leader, *others)}
            return len(peaks) == 1 and all(not t.objection and t.seconds < factor * leader.seconds for t in others)

        known = [trials.tried[changed] for changed in line if changed in trials.tried]
        if len(line) < 2 or not (are_alike(known, ROUGHLY_FLAT) and trials.has_time(40 * leader.seconds)):
            return []
        ends = [trials.attempt(changed, "to see whether the knob matters") for changed in (line[0], line[-1])]
        if not are_alike(ends, ROUGHLY_FLAT):
            return []
        trials.rank(list(dict.fromkeys([leader, *ends])), FLAT_ROUNDS)
        return ends if are_alike(ends, FLAT) else []

    def _finish(self, finalists: list[Trial]) -> None:
        if finalists:
            winner, self.report.finalists = finalists[0], finalists
            flat = {knob.name: self._ends_if_flat(number, winner) for number, knob in enumerate(self.knobs)}
            self.report.ends = {name: ends for name, ends in flat.items() if ends}
            others = [*finalists, *(trial for ends in self.report.ends.values() for trial in ends)]
            self.trials.confirm(winner, [trial for trial in others if trial is not winner])
            self.report.is_finished = True
