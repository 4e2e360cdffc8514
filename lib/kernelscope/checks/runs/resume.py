"""`ks.check_resume`: a run that is saved, rebuilt and loaded, against one that never stopped."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import mkdtemp
from typing import Any

from torch import Size, Tensor

from kernelscope.checks.runs.frame import Job, NotRun, RunsCheck
from kernelscope.checks.runs.resumed_run import LATER_RATE, Course, ResumedRun, run_course
from kernelscope.checks.runs.values import (
    Gap,
    Snapshot,
    Value,
    contrast,
    differing,
    first_of,
    gaps,
    size,
    update_of,
)
from kernelscope.engine.judge import NARROW, SLIGHT
from kernelscope.quantities import some
from kernelscope.results.ledger import Entry, Reason, When
from kernelscope.results.result import Result

# A tensor is taken for an average of a weight if it has its shape and points this nearly the same way. Fewer elements
# than this may do so by chance.
ALIGNED = 0.9
MIN_ELEMENTS = 8

ADVICE = {
    "torch's generator": "Save torch.get_rng_state(), and give it to torch.set_rng_state() at the end of load.",
    "Python's generator": "Save random.getstate(), and give it to random.setstate() at the end of load.",
    "NumPy's generator": "Save numpy.random.get_state(), and give it to numpy.random.set_state() at the end of load.",
    "other data": "Save the place in the data and the seed that shuffles it. When you load, skip what has been read.",
    "second resume": "Save counts from the start of the whole run, and not from the start of the process.",
    "other weights": "Load the weights in place, without assign=True. Or make the optimizer after loading them.",
    "hidden state": "Restoring all the state that can be read did not mend it. Look for an iterator, a file or a "
    "library's own state, and for a load that makes new objects which step does not use.",
}
BY_KIND = {
    "optimizer": "Save the optimizer's state_dict(), and load it after the optimizer and its scheduler are made.",
    "schedule": "Save {}.state_dict(), and load it with load_state_dict().",
    "scale": "Save {}.state_dict(), which holds the loss scale, and load it with load_state_dict().",
    "weight": "Save {}.state_dict() as it is, and see that load_state_dict() gets every key of it.",
    "buffer": "Save {}.state_dict(), which has its buffers too, and load it with load_state_dict().",
    "generator": "Save the state of {}, and set it at the end of load.",
}
NO_EFFECT = "load does not restore it. That changed no weight in these steps, as with a log or a timer."
UNREPEATABLE = "two runs from the same state differ. ks.check_repeat(step, (batch,)) looks for the cause."


def _is_an_average(value: Value, weights: Sequence[Value]) -> bool:
    content = value.content
    if not isinstance(content, Tensor) or content.numel() < MIN_ELEMENTS:
        return False
    alike = [each.content for each in weights if each.shape == value.shape and each.content.shape == content.shape]
    return any(float(content @ each) > ALIGNED * size(content) * size(each) for each in alike)


def _results(states: dict[int, Snapshot]) -> list[str]:
    """What a run is for, and what decides its later steps. Any other state matters only if it changes one of these."""
    start, end = states[0], states[max(states)]
    weights = [value for state in (start, end) for value in state.values() if value.kind == "weight"]
    flat = (sum(Size(value.shape).numel() for value in end.values() if value.kind == "weight"),)
    moving = [each for name, each in end.items() if each.kind == "other" and update_of(name, end, states[1])]
    averages = {each.owner for each in moving if each.shape == flat or _is_an_average(each, weights)}
    averages -= {end[name].owner for name in end if name.endswith(".grad")}

    def matters(name: str, value: Value) -> bool:
        if not isinstance(value.content, Tensor):
            return value.kind == "optimizer" and name.endswith("['lr']")
        is_a_schedule = name == LATER_RATE.format(value.owner)
        return value.kind in ("weight", "buffer", "optimizer", "scale") or value.owner in averages or is_a_schedule

    return [name for name, value in end.items() if matters(name, value)]


def _needed(owners: list[str], given: list[str], mends: Callable[[list[str]], bool]) -> list[str]:
    """The fewest of the `owners` that mend the run, beside the `given`. All of them together do, and none does not."""
    if len(owners) <= 1:
        return owners
    first, second = owners[: len(owners) // 2], owners[len(owners) // 2 :]
    of_second = [] if mends(given + first) else _needed(second, given + first, mends)
    return of_second if of_second and mends(given + of_second) else _needed(first, given + of_second, mends) + of_second


class ResumeCheck(RunsCheck):
    name = "resume"
    basis = "Each resumed run was compared with one that never stopped."

    def _run(self, course: Course) -> ResumedRun:
        self.processes.renew()
        outcome = self.runner.run(partial(run_course, self.job, course), seconds=self.allowance.left, confirm=False)
        if outcome.status in ("crashed", "raised"):
            return ResumedRun(doing="the run", error=outcome.message)
        if outcome.value is None:
            raise NotRun(outcome.message)
        return outcome.value

    def _from_the_start(self, saves: tuple[int, ...], carried: Iterable[str] = ()) -> tuple[Course, ResumedRun]:
        course = Course(Path(mkdtemp(dir=self.folder)), saves, carried=frozenset(carried))
        self.require_success(run := self._run(course))
        return course, run

    def _gaps(self, run: ResumedRun, expected: ResumedRun) -> list[Gap]:
        """From its first step on, since load may leave some of its work to that."""
        steps, start = list(run.states)[1:], expected.states[0]
        return [
            gap for step in steps for gap in gaps(step, self.results, run.states[step], expected.states[step], start)
        ]

    def _beyond_noise(self, found: Iterable[Gap]) -> list[Gap]:
        return [gap for gap in found if gap.share > max(SLIGHT, self.noise.get((gap.step, gap.name), 0))]

    def _learn_noise(self, run: ResumedRun, again: ResumedRun, start: Snapshot) -> bool:
        """Kernels that add in any order move a few values a little. False if there is more, which hides any fault."""
        found = self._gaps(run, replace(again, states={0: start} | again.states))
        self.noise |= {(gap.step, gap.name): NARROW.sensitivity * gap.share for gap in found}
        return not found or median(gap.share for gap in found if gap.step == found[0].step) <= SLIGHT

    def explore(self) -> None:
        count = len(self.job.batches)
        self.noise: dict[tuple[int, str], float] = {}
        self.stops = tuple(sorted({1, 2, count // 2, count // 2 + 1, count - 1} - {count}))
        course, saved = self._from_the_start(self.stops)
        if not self.proves_something(saved.states):
            return
        self.results = _results(saved.states)
        self.import_once(saved.imported)
        # If saving changes anything, a resumed run must go on saving as the first one did.
        self.later_saves = () if self._saving_changes_nothing(saved) else self.stops
        lost: dict[int, dict[str, list[str]]] = {}
        parted: dict[int, ResumedRun] = {}
        for stop in self.stops:
            run = self._run(replace(course, saves=self.later_saves, start=stop))
            if run.error:
                self._report_failure(_label(stop), run)
                continue
            lost[stop] = _lost(run.states[stop], saved.after_saving[stop])
            if self._beyond_noise(found := self._gaps(run, saved)):
                parted[stop] = run
            else:
                self.enter(_label(stop), list(run.states)[1:], found, [])
        everything = {owner for owners in lost.values() for owner in owners}
        if parted:
            self._explain(parted, saved, everything)
            return
        if self.stops[1:] and not any(each.kind == "raises" for each in self.ledger.faults):
            self._resume_twice(course, saved)
        if unused := sorted(everything & _still_different(run, saved)):
            self.ledger.not_judged(some(unused, "value"), Reason.STATE, NO_EFFECT, is_value=True)

    def _resume_twice(self, course: Course, saved: ResumedRun) -> None:
        """What a resumed run saves may be wrong, as a count of the steps since its process began."""
        (first, second), folder = self.stops[:2], Path(mkdtemp(dir=self.folder))
        label, saves = f"{_label(first)} and again after step {second}", self.later_saves or (second,)
        run = self._run(replace(course, saves=saves, start=first, into=folder))
        if not run.error:
            run = self._run(Course(folder, self.later_saves, second))
        if run.error:
            self._report_failure(label, run)
            return
        faulty = self._beyond_noise(found := self._gaps(run, saved))
        self.enter(label, list(run.states)[1:], found, faulty)
        if faulty:
            gap, lost = first_of(faulty), list(_lost(run.states[second], saved.after_saving[second]))
            summary = f"One resume works, but a run that is {label} goes another way: after step {gap.step}, {gap}."
            advice = ADVICE["second resume"] + (f" Look first at {some(lost, 'value')}." if lost else "")
            self.fault("wrong", "second resume", summary, advice, stop=second, suspects=lost, **gap.figures())

    def _saving_changes_nothing(self, saved: ResumedRun) -> bool:
        what = "saved, against never saved"
        found = self._gaps(self._from_the_start(())[1], saved)
        faulty = self._beyond_noise(found)
        if faulty and self._beyond_noise(self._gaps(self._from_the_start(self.stops)[1], saved)):
            detail = "two runs of build differ, even from the same seeds."
            self.ledger.not_judged("whether saving changes the run", Reason.RANDOM, detail)
            return False
        self.enter(what, list(saved.states)[1:], found, faulty)
        if faulty:
            gap, before, after = first_of(faulty), saved.states[self.stops[0]], saved.after_saving[self.stops[0]]
            changed = differing(after, before)
            cause = f" After save, {contrast(changed[0], after, before)}." if changed else ""
            only_draws = changed and all(name in after and after[name].kind == "generator" for name in changed)
            self.fault(
                "wrong",
                "save changes the run",
                f"Saving changes the run: after step {gap.step}, {gap}.{cause}",
                "Make save leave the model, its mode and the generators as it found them.",
                When.DOUBTFUL if only_draws else When.AS_GIVEN,
                **gap.figures(),
            )
        return not faulty

    def _report_failure(self, label: str, run: ResumedRun) -> None:
        self.ledger.entries.append(Entry(label, "differed", "raises"))
        summary = f"A run that is {label} fails in {run.doing}: {run.error}."
        self.fault(
            "raises", "fails", summary, "Make load accept what save writes, in a process that has only run build."
        )

    def _explain(self, parted: dict[int, ResumedRun], saved: ResumedRun, owners: set[str]) -> None:
        """What was lost is carried past the checkpoint, and what mends the run that way is the cause."""
        first_entry = len(self.ledger.entries)
        self.ledger.entries += [Entry(_label(stop), "differed", "wrong") for stop in parted]  # in case time runs out
        course, kept = self._from_the_start(self.stops, owners)
        causes: list[str] = []
        for stop, run in parted.items():

            def resumed(carried: Iterable[str], stop: int = stop) -> ResumedRun:
                return self._run(Course(course.folder, self.later_saves, stop, frozenset(carried)))

            def mends(carried: Iterable[str]) -> bool:
                return not ((run := resumed(carried)).error or self._beyond_noise(self._gaps(run, kept)))

            lost, found = _lost(run.states[stop], saved.after_saving[stop]), self._gaps(run, saved)
            new: list[str] | None = []
            repeats = True
            if not (causes and mends(causes)):
                new = [owner for owner in lost if owner not in causes]
                if not mends(causes + new):
                    run_with_all = resumed(causes + new)
                    repeats = self._learn_noise(run_with_all, resumed(causes + new), kept.states[0])
                    new = new if repeats and self.noise and mends(causes + new) else None
            del self.ledger.entries[first_entry]
            if not repeats:
                self.ledger.not_judged(_label(stop), Reason.DOES_NOT_REPEAT, UNREPEATABLE)
                continue
            faulty = self._beyond_noise(found)
            self.enter(_label(stop), list(run.states)[1:], found, faulty)
            if not faulty:
                continue
            gap = first_of([each for each in faulty if saved.states[each.step][each.name].kind == "weight"] or faulty)
            if optimizer := _left_with_old_weights(run.states[stop], saved.after_saving[stop]):
                summary = f"After load, {optimizer} holds weights that are no longer the model's."
                summary += f" After step {gap.step}, {gap}."
                self.fault("wrong", "other weights", summary, ADVICE["other weights"], state=optimizer, **gap.figures())
                continue
            if new is None:
                self._report_unexplained(stop, gap, [*run.iterators, *lost], self._other_data(run_with_all, kept))
            for owner in _needed(new, causes, mends) if new else ():
                causes.append(owner)
                self._report(stop, gap, owner, lost[owner], run.states[stop], saved.after_saving[stop])

    def _report(self, stop: int, gap: Gap, owner: str, names: list[str], loaded: Snapshot, saved: Snapshot) -> None:
        name = next((each for each in names if each in saved and each in loaded), names[0])
        kind = (saved | loaded)[name].kind
        moments = list(dict.fromkeys(each.rpartition("['")[2][:-2] for each in names if "]['" in each))
        detail = f" ({some(moments, 'value')})" if kind == "optimizer" and moments else ""
        advice = ADVICE.get(owner) or BY_KIND.get(kind, "Save `{}`, and restore it in load.").format(owner)
        if name.endswith(".grad"):
            advice = f"Save only straight after an update, or save and restore {owner}."
        elif owner.endswith(".training"):
            advice = "Leave the model in the mode that it trains in: call train() at the end of load."
        what = f"The variable `{owner}`" if owner.isidentifier() and kind == "other" else owner + detail
        how = "" if kind == "generator" else f": {contrast(name, loaded, saved)}"
        summary = f"{what} is lost when the run is {_label(stop)}{how}."
        self.fault(
            "wrong",
            "not restored",
            f"{summary} After step {gap.step}, {gap}.",
            advice,
            state=owner,
            stop=stop,
            **gap.figures(),
        )

    def _other_data(self, run: ResumedRun, expected: ResumedRun) -> str:
        """In words, if the model is given another input while the weights are still the same."""
        last = min((gap.step for gap in self._beyond_noise(self._gaps(run, expected))), default=0)
        for step, given in run.inputs.items():
            if step <= last and given != expected.inputs.get(step, given):
                same = next((at for at, each in expected.inputs.items() if each == given), None)
                return f"in step {step}, the model is given {f'the input of step {same}' if same else 'another input'}"
        return ""

    def _report_unexplained(self, stop: int, gap: Gap, suspects: list[str], other_data: str) -> None:
        why = "other data" if other_data else "hidden state"
        advice = ADVICE[why] + (f" Look first at {some(suspects, 'value')}." if suspects else "")
        cause = f"reads other data: {other_data}. After" if other_data else "goes another way: after"
        summary = f"A run that is {_label(stop)} {cause} step {gap.step}, {gap}."
        self.fault("wrong", why, summary, advice, stop=stop, suspects=suspects, **gap.figures())


def _label(stop: int) -> str:
    return f"resumed after step {stop}"


def _lost(loaded: Snapshot, saved: Snapshot) -> dict[str, list[str]]:
    """The values that differ, by their owner. The likeliest owners come first."""
    lost: dict[str, list[str]] = {}
    either = loaded | saved
    for name in sorted(differing(loaded, saved), key=lambda name: either[name].kind == "other"):
        lost.setdefault(either[name].owner, []).append(name)
    return lost


def _left_with_old_weights(loaded: Snapshot, saved: Snapshot) -> str:
    """An optimizer whose weights have lost their model, from which they had their names."""
    strays = (name for name, value in loaded.items() if value.kind == "weight" and name not in saved)
    return next((name.partition(".param_groups[")[0] for name in strays if ".param_groups[" in name), "")


def _still_different(run: ResumedRun, saved: ResumedRun) -> set[str]:
    """The owners that the steps change, and that differ to the end."""
    start, end = saved.states[0], saved.states[max(saved.states)]
    return _lost(run.states.get(max(saved.states), end), end).keys() & _lost(end, start).keys()


def check_resume(
    build: Callable[[], Any], batches: Iterable[Any], *, max_seconds: float | None = None, name: str | None = None
) -> Result:
    """Whether a run that is saved, rebuilt in a new process and loaded goes on as one that never stopped.

    `build()` makes everything afresh, and returns three functions: `step(batch)`, `save(folder)` and `load(folder)`.
    `folder` is a temporary `Path`. The run makes one step for each of the `batches`, and stops at up to five points.
    One resumed run is saved and resumed again.

    `build` may instead return a transformers `Trainer`, or Lightning's with the arguments of `fit`. These read their
    own data, so `batches` only counts the steps: `range(4)`.

    Weights, buffers, averages of the weights, optimizer state, the loss scale and later learning rates must agree.
    A finding names what was lost in `data["state"]`. Restoring what the findings name has been seen to mend the run.
    """
    return ResumeCheck(Job.of(build, batches, least=2), max_seconds, name).run()
