"""The result of `tune`."""

from dataclasses import asdict
from typing import Any

from kernelscope.engine.findings import sentence
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.measure import machine
from kernelscope.measure.statistics import NOISE_FLOOR
from kernelscope.optimize.search import SettingSearch
from kernelscope.optimize.trials import Trial
from kernelscope.optimize.tune.knobs import Knob
from kernelscope.quantities import format_bytes, format_seconds, join_words, plural, some
from kernelscope.results.finding import Finding, Severity, Untested
from kernelscope.results.result import Result
from kernelscope.results.values import encode, text_of

COLUMNS = ("setting", "outcome", "seconds", "peak_bytes", "ratio", "low", "high", "reason", "detail")


def _label(trial: Trial) -> str:
    return ", ".join(change.name for change in trial.changed.changes)


class TuneReport:
    """`first` has the values that stood in for keywords without a default. `ends` has each flat knob's two ends."""

    def __init__(self, knobs: list[Knob], search: SettingSearch, first: dict[str, Any]) -> None:
        self.name, self.first, self.knobs, self.search = search.trials.examination.name, first, knobs, search
        self.trials, self.has_default = search.trials, not first
        self.baseline = ", ".join(f"{name}={text_of(value)}" for name, value in first.items()) or "the call as given"
        self.finalists: list[Trial] = []
        self.ends: dict[str, list[Trial]] = {}
        self.wrong_elsewhere: list[Trial] = []  # at another size
        self.is_finished = False

    def _with_status(self, *statuses: str) -> list[Trial]:
        return [t for t in self.trials.tried.values() if t.verdict and t.verdict.status in statuses]

    @property
    def best(self) -> Trial | None:
        """Without a default, nothing says that the first answer is the right one, unless most settings give it."""
        is_disputed = not self.has_default and len(self._with_status(*OF_VALUES)) >= len(self._with_status("ok"))
        return None if is_disputed else self.trials.pick

    def _setting(self, trial: Trial) -> dict[str, Any]:
        point = self.search.points[trial.changed]
        return {knob.name: knob.values[index] for knob, index in zip(self.knobs, point, strict=True)}

    def _is_as_given(self, trial: Trial) -> bool:
        """Then any difference from the call as given is noise."""
        return all(map(Knob.is_as_given, self.knobs, self._setting(trial).values()))

    def _ties(self) -> list[Trial]:
        others = (trial for trial in self.finalists if trial is not self.best)
        return [trial for trial in others if trial.against_winner and trial.against_winner.verdict != "slower"]

    def _outcome(self, trial: Trial) -> str:
        status = trial.verdict.status if trial.verdict else "ok"
        if trial.is_out_of_memory:
            return "out_of_memory"
        if trial in self.wrong_elsewhere or status == "refuses":
            return "wrong"
        if status != "ok":
            return {"imprecise": "wrong", "overrun": "wrong", "skipped": "untested"}.get(status, status)
        if not self.trials.fits(trial):
            return "over_budget"
        return "best" if trial is self.best else "tied" if trial in self._ties() else "slower"

    def _attempt(self, trial: Trial) -> dict[str, Any]:
        return {
            "setting": encode(self._setting(trial)),
            "outcome": self._outcome(trial),
            **trial.figures(),
            "reason": trial.reason,
            "detail": trial.objection,
        }

    def _row(self, trial: Trial) -> dict[str, Any]:
        values = {
            f"knob {name}" if name in COLUMNS else name: text_of(v) if isinstance(encode(v), dict | list) else encode(v)
            for name, v in self._setting(trial).items()
        }
        ratio = asdict(trial.against_winner) if trial.against_winner else {}
        return {**values, **self._attempt(trial), "setting": _label(trial), **ratio}

    def _finding(
        self, kind: str, severity: Severity, summary: str, advice: str, topic: str = "", **data: Any
    ) -> Finding:
        key = ":".join(filter(None, (kind, self.name, "tune", topic)))
        return Finding(kind=kind, severity=severity, key=key, summary=summary, advice=advice, data=data)

    def _faults(self) -> list[Finding]:
        findings = []
        kinds: list[tuple[str, Severity, tuple[str, ...]]] = [
            ("wrong", "error", ("wrong", "overrun")),
            ("imprecise", "warning", ("imprecise",)),
            ("crash", "warning", ("crash",)),
            ("raises", "note", ("raises", "hang")),
        ]
        for kind, severity, statuses in kinds:
            if faulty := self._with_status(*statuses):
                first, names = faulty[0], [_label(trial) for trial in faulty]
                more = f" The same was seen with {plural(len(faulty) - 1, 'other setting')}." if faulty[1:] else ""
                is_of_values = kind in OF_VALUES
                against = f" and against {self.baseline}" if is_of_values else ""
                advice = "Such settings were passed over. Leave them out, or make the code handle them."
                if is_of_values:
                    advice = (
                        "A knob must not change the answer. Look at how the last block and any remainder are handled."
                    )
                summary = sentence(f"With {names[0]}{against}, {first.objection}") + more
                findings.append(self._finding(kind, severity, summary, advice, settings=names))
        return findings

    def _has_no_effect(self, knob: Knob) -> bool:
        ends = self.ends.get(knob.name, [])
        ratios = [trial.against_winner for trial in ends]
        is_flat = all(r and r.verdict in ("same", "inconclusive") and abs(r.ratio - 1) <= NOISE_FLOOR for r in ratios)
        return bool(ends) and is_flat and len({trial.cost.peak_bytes for trial in ends if trial.cost}) == 1

    def _notes(self, best: Trial) -> list[Finding]:
        notes = []
        for knob, index in zip(self.knobs, self.search.points[best.changed], strict=True):
            first, last, value = map(text_of, (knob.values[0], knob.values[-1], knob.values[index]))
            if self._has_no_effect(knob):
                summary = f"{knob.name} has no effect: {first} and {last} take the same time and the same memory."
                advice = "If it should have one, check that the code reads it, and that the input is large enough."
                notes.append(self._finding("no_effect", "note", summary, advice, knob.name, knob=knob.name))
            elif knob.is_ordered and len(knob.values) > 1 and knob.name not in self.ends:
                uses_all_cores = knob.is_threads and knob.values[-1] >= machine.usable_cores()
                is_top = index == len(knob.values) - 1 and not uses_all_cores
                if is_top or (index == 0 and knob.values[0] not in (0, 1)):
                    end = "largest" if is_top else "smallest"
                    summary = f"The best {knob.name}, {value}, is the {end} of its list."
                    advice = f"A {'larger' if is_top else 'smaller'} one may be faster still: add some, and tune again."
                    notes.append(self._finding("at_the_edge", "note", summary, advice, knob.name, knob=knob.name))
        could_be_kept = self.has_default and self.trials.fits(self.trials.given) and not self._is_as_given(best)
        if best.ratio and best.ratio.verdict == "slower" and could_be_kept:
            summary = f"The best of these settings is {best.ratio.against('the call as given')}."
            notes.append(self._finding("slower_than_given", "warning", summary, "Keep the setting that you have."))
        return notes

    def _without_a_pick(self) -> tuple[str, list[Finding]]:
        trials, leader = self.trials, self.trials.leader
        if not leader:
            tried = "No pick: no setting was shown to work and keep the answer."
            return tried if trials.tried else "Nothing was tuned.", []
        if trials.fits(leader):
            return "No pick: the settings give different answers, and none of them is known to be the right one.", []
        summary = (
            f"No setting was found that fits in {format_bytes(trials.budget or 0)}. The least peak is "
            f"{format_bytes(leader.peak_bytes)}, with {_label(leader)}."
        )
        advice = "Raise the budget, or add values that need less. ks.trace_memory shows what holds the peak."
        return summary, [self._finding("does_not_fit", "error", summary, advice, least_bytes=leader.peak_bytes)]

    def _summary(self, best: Trial) -> str:
        trials = self.trials
        within = f" within {format_bytes(trials.budget)}" if trials.budget else ""
        start = "The answer depends on the setting. Of those that keep it, the" if self._with_status("wrong") else "The"
        text = f"{start} fastest setting {'found' if self.is_finished else 'so far'}{within} is {_label(best)}: "
        text += f"{format_seconds(best.seconds)} a call, at a peak of {format_bytes(best.peak_bytes)}."
        if self._is_as_given(best):
            text += " That is the call as given, so keep it."
        elif best.ratio:
            text += f" That is {best.ratio.against(self.baseline)}."
        if ties := self._ties():
            text += f" It ties with {join_words([f'({_label(trial)})' for trial in ties])}, as far as the timings show."
        spent = format_seconds(trials.runner.allowance.spent)
        text += f" {len(trials.tried):,} of {plural(self.search.size, 'setting')} were tried, in {spent}."
        return text

    def result(self) -> Result:
        trials, best = self.trials, self.best
        summary, findings = (self._summary(best), self._notes(best)) if best else self._without_a_pick()
        findings += self._faults()
        for trial in self.wrong_elsewhere[:1]:
            summary_of_it = sentence(f"With {_label(trial)}, {trial.objection}")
            advice = "Such settings were passed over. Look at how the last block and any remainder are handled."
            names = list(map(_label, self.wrong_elsewhere))
            findings.append(self._finding("only_at_this_size", "warning", summary_of_it, advice, settings=names))
        untested = []
        if obstacle := trials.proofs.known_obstacle:
            untested.append(Untested("whether the settings give the same answer", obstacle, essential=True))
        if unjudged := [trial for trial in self._with_status("untested", "skipped") if not trial.is_out_of_memory]:
            names = [f"({_label(trial)})" for trial in unjudged]
            untested.append(Untested(some(names, "setting"), sentence(unjudged[0].objection)))
        details: dict[str, Any] = {"best": None, "plan": None}
        if best:
            proof = trials.proofs.known_proof(best.changed)
            findings += proof.findings(self.name)
            untested += proof.untested
            details = {
                "best": encode(self._setting(best)),
                **best.figures(),
                "tied": [_label(trial) for trial in self._ties()],
                **proof.details(trials.subject.call, defaults=self.first, budget=trials.budget),
                **({"code": ""} if self._is_as_given(best) else {}),
            }
        return trials.result(
            "tune",
            summary,
            "the rest of the search",
            untested,
            decided=(bool(best) and self.is_finished) or any(finding.severity == "error" for finding in findings),
            findings=findings,
            details={
                **details,
                "knobs": [knob.name for knob in self.knobs],
                "settings": self.search.size,
                "budget_bytes": trials.budget,
                "trace": list(map(self._attempt, trials.tried.values())),
            },
            rows=list(map(self._row, trials.tried.values())),
        )
