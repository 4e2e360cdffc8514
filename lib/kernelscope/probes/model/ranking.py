"""The changes that were tried, ranked by end-to-end gain, with which of them to make."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kernelscope.measure import machine
from kernelscope.measure.cases import Call
from kernelscope.measure.progress import progress_bar
from kernelscope.probes.model.changes import CHUNKS, THREADS
from kernelscope.probes.model.trace import Recording
from kernelscope.probes.model.trials import Trial, Trials
from kernelscope.probes.thread_readings import MATERIAL
from kernelscope.quantities import format_seconds, join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.tuner.outputs import agreement, difference

NO_GAIN = {"same": "no gain", "slower": "slower", "inconclusive": "no gain was shown"}


def try_changes(
    call: Call,
    name: str,
    recording: Recording,
    max_seconds: float,
    *,
    chunk_size: int | None,
    faults: Sequence[Finding],
) -> Result:
    """`faults` are what `check_layouts` found. A change into a layout that has an error is never recommended."""
    unsafe = {layout for fault in faults if fault.severity == "error" for layout in fault.data.get("layouts", [])}
    with progress_bar(f"changes to {name}") as progress:
        trials = Trials(call, recording, max_seconds, progress)
        ranking = _Ranking(trials, name, unsafe)
        trials.run(chunk_size, lambda trial: not ranking.objection(trial))
    return ranking.result()


class _Ranking:
    def __init__(self, trials: Trials, name: str, unsafe: set[str]) -> None:
        self.trials, self.name, self.unsafe = trials, name, unsafe

    def _comparable(self, trial: Trial) -> bool:
        given = self.trials.given.seen
        return bool(
            given and trial.seen and not given.drew_random and agreement(given.output, given.output)[0] == "same"
        )

    def objection(self, trial: Trial) -> str:
        given = self.trials.given.seen
        if not (given and trial.seen):
            return f"it fails: {trial.failure}"
        verdict, how = agreement(given.output, trial.seen.output)
        if verdict in ("wrong", "imprecise") and not given.drew_random:
            return f"the result differs {how}"
        if faulty := sorted({change.layout for change in trial.changes} & self.unsafe):
            return f"an error was found with {join_words(faulty)} tensors"
        return ""

    def _recommended(self, trial: Trial) -> bool:
        return bool(trial.confirmed and trial.ratio and trial.ratio.verdict == "faster" and not self.objection(trial))

    def _outcome(self, trial: Trial) -> str:
        if self._recommended(trial):
            return "recommended"
        timing = NO_GAIN.get(trial.ratio.verdict, "faster") if trial.ratio else "not timed" * bool(trial.seen)
        objection = self.objection(trial) or "it was measured only once" * (timing == "faster")
        return (", but " if timing == "faster" else ", and ").join(filter(None, (timing, objection)))

    def _row(self, trial: Trial) -> dict[str, Any]:
        given, seen, ratio = self.trials.given.seen, trial.seen, trial.ratio
        assert given
        held = seen.held_bytes - given.held_bytes if seen else None
        return {
            "change": trial.name,
            "line": "\n".join(change.line for change in trial.changes),
            "recommended": self._recommended(trial),
            "outcome": self._outcome(trial),
            "gain": 1 / ratio.ratio if ratio else None,
            **(asdict(ratio) if ratio else dict.fromkeys(("ratio", "low", "high"))),
            "verdict": ratio.verdict if ratio else None,
            "seconds": trial.seconds,
            "difference": difference(given.output, seen.output) if seen and self._comparable(trial) else None,
            "weight_bytes": held,
            "memory_bytes": seen.peak_bytes - given.peak_bytes + (held or 0) if seen else None,
        }

    def _findings(self, recommended: Sequence[Trial]) -> list[Finding]:
        large = [trial for trial in recommended if trial.ratio and trial.ratio.ratio <= 1 / MATERIAL]
        layouts = [trial for trial in large if trial.groups.isdisjoint((THREADS, CHUNKS))]
        fewer = [t for t in large if t.groups == {THREADS} and (t.changes[0].threads or 0) < self.trials.threads]
        causes = (("slow_layout", ":end_to_end", layouts), ("threads_hurt", "", fewer))
        return [
            Finding(
                kind=kind,
                severity="warning",
                key=f"{kind}:{self.name}{suffix}",
                summary=f"End to end, {self.name} is {self._gain(trials[0])}.",
                advice="Make this change: " + "; ".join(change.line for change in trials[0].changes),
                data=self._row(trials[0]),
            )
            for kind, suffix, trials in causes
            if trials
        ]

    def _gain(self, trial: Trial) -> str:
        assert trial.ratio
        return f"{trial.ratio.inverse()} as fast with {trial.name}"

    def result(self) -> Result:
        trials = self.trials
        ranked = sorted(
            trials.tried, key=lambda t: (not self._recommended(t), t.ratio.ratio if t.ratio else float("inf"))
        )
        recommended, timed = [t for t in ranked if self._recommended(t)], [t for t in ranked if t.ratio]
        untested = list(trials.untested)
        if unclear := [t.name for t in timed if t.ratio and t.ratio.verdict == "inconclusive" and t.promising]:
            untested.append(Untested(f"the gain of {join_words(unclear)}", "it looks faster, but not beyond doubt."))
        if timed and not self._comparable(timed[0]):
            reason = "the call draws random numbers, or returns and writes nothing but zeros and NaN."
            untested.append(Untested("whether the changes alter the result", reason))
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
