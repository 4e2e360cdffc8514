"""The changes that were tried, ranked by end-to-end gain, with which of them to make."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kernelscope.engine.examination import Examination
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.measure import machine
from kernelscope.measure.race import noting_one_thread
from kernelscope.quantities import format_seconds, join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.speed.changes import CHUNKS, THREADS
from kernelscope.speed.thread_readings import MATERIAL
from kernelscope.speed.trace import Recording
from kernelscope.speed.trials import Trial, Trials

NO_GAIN = {"same": "no gain", "slower": "slower", "inconclusive": "no gain was shown"}


def try_changes(
    examination: Examination, recording: Recording, *, chunk_size: int | None, faults: Sequence[Finding]
) -> Result:
    """`faults` are what `check_layouts` found. A change into a layout that has an error is never recommended."""
    unsafe = {layout for fault in faults if fault.severity == "error" for layout in fault.data.get("layouts", [])}
    trials = Trials(examination.subject, examination.runner, recording)
    is_wrong = any(fault.severity == "error" and fault.data.get("as_given") for fault in faults)
    ranking = _Ranking(trials, examination.name, unsafe, is_wrong)
    trials.run(chunk_size, lambda trial: not ranking.objection(trial))
    return noting_one_thread(ranking.result())


class _Ranking:
    def __init__(self, trials: Trials, name: str, unsafe: set[str], is_wrong_as_given: bool) -> None:
        self.trials, self.name, self.unsafe, self.is_wrong_as_given = trials, name, unsafe, is_wrong_as_given

    def objection(self, trial: Trial) -> str:
        verdict = trial.verdict
        if self.is_wrong_as_given:  # so agreeing with the call as given proves nothing, and differing may be the cure
            return "the call is wrong as given, and that must be fixed first"
        if verdict.status in OF_VALUES:
            first = verdict.differences[0]
            return f"the result differs: {first.ref.name(self.trials.subject)} {first}"
        if verdict.status in ("untested", "skipped"):
            return "its result could not be judged"
        if verdict.status != "ok":
            return f"it fails: {verdict.detail or 'it writes outside a tensor'}"
        if faulty := sorted({change.layout for change in trial.changed.changes} & self.unsafe):
            return f"an error was found with {join_words(faulty)} tensors"
        return ""

    def _recommended(self, trial: Trial) -> bool:
        return bool(trial.confirmed and trial.ratio and trial.ratio.verdict == "faster" and not self.objection(trial))

    def _outcome(self, trial: Trial) -> str:
        if self._recommended(trial):
            return "recommended"
        objection = self.objection(trial)
        if not trial.ratio:
            return objection or "not timed"
        if trial.ratio.verdict == "faster":
            return f"faster, but {objection or 'it was measured only once'}"
        timing = NO_GAIN[trial.ratio.verdict]
        return f"{timing}, and {objection}" if objection else timing

    def _row(self, trial: Trial) -> dict[str, Any]:
        given, cost, ratio = self.trials.given.cost, trial.cost, trial.ratio
        assert given
        held = cost.held_bytes - given.held_bytes if cost else None
        return {
            "change": trial.name,
            "line": "\n".join(change.line for change in trial.changed.changes),
            "recommended": self._recommended(trial),
            "outcome": self._outcome(trial),
            "gain": 1 / ratio.ratio if ratio else None,
            **(asdict(ratio) if ratio else dict.fromkeys(("ratio", "low", "high"))),
            "verdict": ratio.verdict if ratio else None,
            "seconds": trial.seconds,
            "difference": self.trials.judge.output_errors.get(trial.changed) if self.trials.can_judge else None,
            "weight_bytes": held,
            "memory_bytes": cost.peak_bytes - given.peak_bytes + (held or 0) if cost else None,
        }

    def _findings(self, recommended: Sequence[Trial]) -> list[Finding]:
        large = [trial for trial in recommended if trial.ratio and trial.ratio.ratio <= 1 / MATERIAL]
        layouts = [trial for trial in large if trial.changed.groups.isdisjoint((THREADS, CHUNKS))]
        fewer = [t for t in large if t.changed.groups == {THREADS} and (t.changed.threads or 0) < self.trials.threads]
        causes = (("slow_layout", ":end_to_end", layouts), ("threads_hurt", "", fewer))
        return [
            Finding(
                kind=kind,
                severity="warning",
                key=f"{kind}:{self.name}{suffix}",
                summary=f"End to end, {self.name} is {self._gain(trials[0])}.",
                advice="Make this change: " + "; ".join(change.line for change in trials[0].changed.changes),
                data=self._row(trials[0]),
            )
            for kind, suffix, trials in causes
            if trials
        ]

    def _gain(self, trial: Trial) -> str:
        assert trial.ratio
        return f"{trial.ratio.against()} with {trial.name}"

    def result(self) -> Result:
        trials = self.trials
        ranked = sorted(
            trials.tried, key=lambda t: (not self._recommended(t), t.ratio.ratio if t.ratio else float("inf"))
        )
        recommended, timed = [t for t in ranked if self._recommended(t)], [t for t in ranked if t.ratio]
        untested = list(trials.untested)
        if unclear := [t.name for t in timed if t.ratio and t.ratio.verdict == "inconclusive" and t.promising]:
            untested.append(Untested(f"the gain of {join_words(unclear)}", "it looks faster, but not beyond doubt."))
        summary = "No change was timed."
        if trials.given.seconds:
            where = "" if machine.facts()["gpu"] else f" on {plural(trials.threads, 'thread')}"
            best = f"it is {self._gain(recommended[0])}" if recommended else "none is recommended"
            summary = (
                f"A call takes {format_seconds(trials.given.seconds)}{where}. "
                f"Of {plural(len(ranked), 'change')} tried end to end, {best}."
            )
        return Result(
            investigation="try_changes",
            subject=self.name,
            summary=summary,
            decided=any(t.ratio and t.ratio.verdict != "inconclusive" for t in timed),
            machine=machine.facts(),
            findings=self._findings(recommended),
            untested=untested,
            details={"seconds": trials.given.seconds, "threads": trials.threads},
            rows=[self._row(trial) for trial in ranked],
            samples=trials.samples,
        )
