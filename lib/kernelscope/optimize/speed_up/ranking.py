"""The result of `speed_up`: one plan, the changes that lost, those not tried, and where the time goes."""

import math
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from kernelscope.engine.verdict import percent
from kernelscope.measure.devices import gpu_in_use
from kernelscope.measure.race import BUSY
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio
from kernelscope.optimize.proved_plan import Proof
from kernelscope.optimize.speed_up.batches import PADDING_NOTE
from kernelscope.optimize.speed_up.layouts import INPUT, STORAGE, WEIGHTS
from kernelscope.optimize.trials import Trial, Trials
from kernelscope.profile.changed_call import AS_GIVEN, THREADS
from kernelscope.profile.layouts.trace import Trace
from kernelscope.profile.scans.thread_readings import MATERIAL
from kernelscope.quantities import format_bytes, format_seconds, plural, some
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

NO_GAIN = {"same": "no gain", "slower": "slower", "inconclusive": "no gain was shown"}

MAX_SHARES = 6

LOSSY_NOTE = "This plan loses precision, which may change a label where two scores are close."


class Ranking:
    def __init__(self, trials: Trials, recording: Trace, allows_loss: bool) -> None:
        self.name, self.trials, self.recording = trials.examination.name, trials, recording
        self.findings: list[Finding] = []
        self.not_tried: dict[str, str] = {}
        self.out_of_time: list[str] = []  # the ways of compiling that there was no time for
        self.allows_loss = allows_loss

    def _is_recommended(self, trial: Trial) -> bool:
        is_allowed = self.allows_loss or not trial.changed.is_lossy
        return self._is_a_gain(trial) and is_allowed and not self._faster_part(trial)

    def _faster_part(self, trial: Trial) -> Trial | None:
        """A confirmed gain that is at least as large with only some of its changes."""
        parts = (each for each in self.trials.tried.values() if set(each.changed.changes) < set(trial.changed.changes))
        gains = (each for each in parts if self._is_a_gain(each) and each.ratio and trial.ratio)
        return next((each for each in gains if each.ratio.ratio <= trial.ratio.ratio), None)  # type: ignore[union-attr]

    def _is_a_gain(self, trial: Trial) -> bool:
        is_faster = trial.ratio is not None and trial.ratio.verdict == "faster"
        is_distorted = self.trials.was_busy and THREADS in trial.changed.groups
        return is_faster and trial.is_judged_right and not is_distorted

    def _ranked(self) -> list[Trial]:
        """The search's winner stays first, unless its interval lies wholly above another's."""
        leader = self.trials.leader
        least = leader.ratio.low if leader and leader.ratio else math.inf

        def standing(trial: Trial) -> tuple[bool, bool, float]:
            leads = trial is leader or (trial.ratio is not None and trial.ratio.high < least)
            return not self._is_recommended(trial), not leads, (self._ratio(trial) or Ratio(math.inf, 0, 0)).ratio

        return sorted(self.trials.tried.values(), key=standing)

    def best(self, *, may_be_lossy: bool = True) -> Trial | None:
        allowed = (trial for trial in self._ranked() if may_be_lossy or not trial.changed.is_lossy)
        return next(filter(self._is_recommended, allowed), None)

    def _ratio(self, trial: Trial) -> Ratio | None:
        """Outside the last race it is a rough figure, which has no interval."""
        return trial.ratio or (Ratio(trial.seconds / self.trials.given.seconds, 0, math.inf) if trial.cost else None)

    def _outcome(self, trial: Trial) -> str:
        if self._is_recommended(trial):
            return "recommended" if trial is self.best() else "faster too, but not the plan"
        if not (ratio := self._ratio(trial)):
            return trial.objection
        if self._is_a_gain(trial):
            part = self._faster_part(trial)
            return f"faster, but no faster than {part.name} alone" if part else "faster, but it needs lossy=True"
        if ratio.verdict == "faster" or (not ratio.low and ratio.ratio < 1 / (1 + NOISE_FLOOR)):
            other = "the cores were busy" if trial.ratio and self.trials.was_busy else "it was not confirmed"
            return f"faster, but {trial.objection or other}"
        timing = NO_GAIN[ratio.verdict] if trial.ratio else "no gain in a rough timing"
        return f"{timing}, and {trial.objection}" if trial.objection else timing

    def _line(self, trial: Trial) -> str:
        """Nothing unless each of its changes can be made in a line."""
        lines = [change.line for change in trial.changed.changes]
        return "\n".join(lines) if all(lines) else ""

    def _row(self, trial: Trial) -> dict[str, Any]:
        given, cost, ratio = self.trials.given.cost, trial.cost, self._ratio(trial)
        assert given
        is_measured = cost and not trial.changed.is_on_a_runtime  # its memory is not torch's
        return {
            "change": trial.name,
            "line": self._line(trial),
            "recommended": self._is_recommended(trial),
            "outcome": self._outcome(trial),
            "gain": 1 / ratio.ratio if ratio else None,
            **(asdict(ratio) if ratio else dict.fromkeys(("ratio", "low", "high"))),
            "verdict": ratio.verdict if ratio else None,
            "seconds": trial.seconds if cost else None,
            "difference": self.trials.proofs.differences.get(trial.changed),
            "weight_bytes": cost.held_bytes if cost and is_measured else None,
            "memory_bytes": cost.peak_bytes - given.peak_bytes + cost.held_bytes if cost and is_measured else None,
            "setup_seconds": cost.setup_seconds if cost else None,
            "lossy": trial.changed.is_lossy,
        }

    def _step(self, trial: Trial) -> dict[str, Any]:
        """The rows are ranked, and so have lost the order of the search."""
        before = trial.leader_before or self.trials.given
        return {
            "change": trial.name,
            "parts": [change.name for change in trial.changed.changes],
            "parts_of_leader": [change.name for change in before.changed.changes],
            "reason": trial.reason,
            "gain": trial.rough_gain or self.trials.gain(trial),
            "passed": trial.is_judged_right,
            "objection": trial.objection,
            "difference": self.trials.proofs.differences.get(trial.changed),
            "leader": (trial.leader_after or before).name,
        }

    def _gain(self, trial: Trial) -> str:
        assert trial.ratio
        return f"{trial.ratio.against()} with {trial.name}"

    def _costly_behavior(self) -> list[Finding]:
        name, ranked = self.name, [] if self.trials.was_busy else self._ranked()
        large = [t for t in ranked if self._is_recommended(t) and t.ratio and t.ratio.ratio <= 1 / MATERIAL]
        with_lines = [t for t in large if self._line(t)]
        layouts = [t for t in with_lines if t.changed.groups <= {INPUT, WEIGHTS, STORAGE}]
        threaded = [t for t in large if t.changed.groups == {THREADS}]
        fewer = [t for t in threaded if (t.changed.threads or 0) < torch.get_num_threads()]
        causes = (("slow_layout", ":end_to_end", layouts), ("threads_hurt", "", fewer))
        return [
            Finding(
                kind=kind,
                severity="warning",
                key=f"{kind}:{name}{suffix}",
                summary=f"End to end, {name} is {self._gain(trials[0])}.",
                advice="Make this change: " + "; ".join(change.line for change in trials[0].changed.changes),
                data=self._row(trials[0]),
            )
            for kind, suffix, trials in causes
            if trials
        ]

    def _graph_note(self) -> list[Finding]:
        subject, name = self.trials.subject, self.name
        modules = subject.reached.of_type(nn.Module)
        is_training = any(node.value.training for node in modules)
        is_wanted = is_training or any(each.requires_grad for each in subject.arguments)
        if is_wanted or not (modules and subject.behavior.returns_graph):
            return []
        note = Finding(
            kind="keeps_graph",
            severity="note",
            key=f"keeps_graph:{name}",
            summary=f"{name} is in eval mode and still builds a graph, so every change had to keep the gradients.",
            advice="If you never call backward, run this again under torch.no_grad(), which allows more changes.",
        )
        return [note]

    def _plan(self, best: Trial | None, proof: Proof) -> dict[str, Any]:
        """Without a gain it is a plan with no step, so that `ks.apply` still gives a function that works."""
        call = self.trials.subject.call
        if not best:
            return proof.details(call)
        assert best.cost and best.ratio  # noqa: PT018
        saved, notes = self.trials.given.seconds * (1 - best.ratio.ratio), self._notes(best)
        row = self._row(best)
        return {
            **proof.details(call, notes),
            **{name: row[name] for name in ("change", "gain", "memory_bytes", "setup_seconds", "difference", "lossy")},
            "gain_interval": [1 / best.ratio.high, 1 / best.ratio.low],
            "calls_to_repay": math.ceil(best.cost.setup_seconds / saved),
        }

    def _notes(self, best: Trial) -> list[str]:
        notes = [PADDING_NOTE] if any(change.padded for change in best.changed.changes) else []
        if any(change.is_lossy for change in best.changed.changes):
            moved = percent(self.trials.proofs.differences.get(best.changed, 0))
            notes.append(f"{LOSSY_NOTE} In the proof, the outputs moved by up to {moved} of their largest value.")
        return notes

    def _forbidden(self) -> Trial | None:
        """What `lossy=True` would have allowed, if that is faster than the plan."""
        lossy = (t for t in self._ranked() if t.changed.is_lossy and self._is_a_gain(t) and not self.allows_loss)
        trial, best = next(lossy, None), self.best()
        is_no_faster = trial and trial.ratio and best and best.ratio and best.ratio.ratio <= trial.ratio.ratio
        return None if is_no_faster else trial

    def _unconfirmed(self, seconds: float) -> str:
        """A sentence on the change that looked clearly faster than this, if no race has settled that."""
        allowed = (
            t for t in self._ranked() if t.cost and not t.objection and (self.allows_loss or not t.changed.is_lossy)
        )
        likely = (t for t in allowed if not self._is_a_gain(t) and t.seconds * MATERIAL < seconds)
        if not (fastest := min(likely, key=lambda trial: trial.seconds, default=None)):
            return ""
        remedy = "on a quiet machine" if self.trials.was_busy else "with more time"
        return f"One looked faster but was not confirmed, so try again {remedy}: {fastest.name}."

    def _summary(self, best: Trial | None, plan: dict[str, Any]) -> str:
        trials = self.trials
        if not trials.given.cost or not trials.tried:
            return "No change was timed."
        where = "" if gpu_in_use() else f" on {plural(torch.get_num_threads(), 'thread')}"
        start = f"A call takes {format_seconds(trials.given.seconds)}{where}."
        if not best:
            left = [*self.out_of_time, *self.not_tried]
            hope = self._unconfirmed(trials.given.seconds) or "A faster one may still exist."
            return (
                f"{start} Of {plural(len(trials.tried), 'change')} tried, none was shown to be faster and keep the "
                f"answer. {hope} Not tried: {'; '.join(dict.fromkeys(left))}."
            )
        change = plan["memory_bytes"]
        memory = f"{format_bytes(abs(change))} {'more' if change > 0 else 'less'}" if change else "no more"
        cost = f"That takes {memory} memory"
        if change is None:
            cost = "That takes a copy of the weights, memory that was not measured"
        setup = "no time to set up"
        if calls := plan["calls_to_repay"]:
            setup = f"{format_seconds(plan['setup_seconds'])} once, which {plural(calls, 'call')} will repay"
        sentences = [
            f"{start} It is {self._gain(best)}.",
            f"{cost}, and {setup}.",
            *self._notes(best),
            plan["conditions"],
            self._unconfirmed(best.seconds / MATERIAL),
        ]
        if best.changed.is_lossy:
            exact = self.best(may_be_lossy=False)
            sentences.append(
                f"Without lossy=True it is {self._gain(exact)}." if exact else "No gain was found without lossy=True."
            )
        return " ".join(filter(None, sentences))

    def result(self) -> Result:
        trials, ranked, best = self.trials, self._ranked(), self.best()
        untested = []
        promising = (t for t in ranked if t.ratio and t.ratio.ratio < 1 / (1 + NOISE_FLOOR) and not t.objection)
        if unclear := [t.name for t in promising if t.ratio and t.ratio.verdict == "inconclusive" and not best]:
            what = f"the gain of {some(unclear, 'change')}"
            untested.append(Untested(what, "it looks faster, but not beyond doubt."))
        if trials.was_busy and any(THREADS in trial.changed.groups for trial in ranked):
            untested.append(Untested("other thread counts", BUSY))
        if trials.proofs.known_obstacle:
            untested.append(Untested("whether the changes alter the result", trials.proofs.known_obstacle))
        proof = trials.proofs.known_proof(best.changed if best else AS_GIVEN)
        plan = self._plan(best, proof)
        summary = self._summary(best, plan)
        if (lossy := self._forbidden()) and lossy.ratio:
            plan["lossy_gain"] = 1 / lossy.ratio.ratio
            summary += f" With lossy=True it would be {self._gain(lossy)}. {PADDING_NOTE}"
        is_open = unclear or trials.was_cut_short or trials.was_interrupted or trials.proofs.known_obstacle
        return trials.result(
            "try_changes",
            summary,
            "some of the changes",
            [*untested, *proof.untested],
            decided=bool(best or (ranked and not is_open)),
            findings=[*self._costly_behavior(), *self.findings, *self._graph_note(), *proof.findings(self.name)],
            details={
                "seconds": trials.given.seconds if trials.given.cost else None,
                "threads": torch.get_num_threads(),
                "keeps_state": trials.subject.behavior.keeps_state,
                **plan,
                "history": list(map(self._step, trials.tried.values())),
                "not_tried": self.not_tried,
                "shares": dict(list(self.recording.shares.items())[:MAX_SHARES]),
            },
            rows=[self._row(trial) for trial in ranked],
        )
