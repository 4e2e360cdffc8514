"""`fit`: a plan that keeps a call within a memory budget, and keeps its answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor

from kernelscope.call.call import Call, as_call, name_of
from kernelscope.call.subject import FailsAsGiven, Subject
from kernelscope.engine.dimensions.resizing import resized
from kernelscope.engine.examination import Examination, allowance_of, examine, not_checked
from kernelscope.engine.findings import sentence
from kernelscope.errors import KernelscopeError
from kernelscope.measure.memory import probe_memory_limit
from kernelscope.optimize.fit.fitter import Fitter
from kernelscope.optimize.trials import Trial
from kernelscope.profile.memory.trace_memory import alive_rows, peak_sentence
from kernelscope.quantities import format_bytes, format_seconds, parse_bytes
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.worker.runner import Allowance, Runner

DEFAULT_MAX_SECONDS = 300

# Each smaller input is about this many times smaller, which leaves the judge room for its copies.
SHRINK = 4

# Pieces of 1 and of 2 can be proved on this batch. A model may not take a shorter side than this.
LEAST_BATCH, LEAST_SIDE = 3, 32

MAX_TENSORS_LISTED = 10


def fit(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | float | str,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Find the fastest plan under which a call allocates at most `budget`, its output included and its weights not.

    The batch is split, or modules along their tokens or pixels, and a training step gets checkpoints. `ks.apply`
    follows the plan. The call keeps your grad mode, so wrap inference in `torch.no_grad()`.

    Its finding is `does_not_fit`. `details` has `change`, `peak_bytes`, `seconds` and `given_peak_bytes`.

    >>> import torch
    >>> fit(lambda x: (x @ x.mT).softmax(-1).sum(1), (torch.randn(16, 256, 8),), budget="600KiB").details["change"]
    'batches of 1'
    """
    call, name, limit = as_call(fn, args, kwargs), name or name_of(fn), parse_bytes(budget, "budget")
    allowance = allowance_of(max_seconds, DEFAULT_MAX_SECONDS)
    result = on_an_input_that_runs(call, name, allowance, partial(_fit, budget=limit))
    return replace(result, details={"plan": None} | result.details)


def on_an_input_that_runs(
    call: Call, name: str, allowance: Allowance, work: Callable[[Examination, Examination], Result]
) -> Result:
    """`work` gets the call, and the call on a smaller input if it runs out of memory, or else the call again."""
    examined = partial(examine, name=name, allowance=allowance, investigation="fit", max_memory=probe_memory_limit())

    def from_smaller_inputs(walked: Subject, runner: Runner) -> list[Result]:
        def work_on(small: Examination) -> list[Result]:
            behavior = asdict(small.subject.behavior)
            seconds = small.runner.run_seconds * call.elements() / small.subject.call.elements()
            return [work(Examination(walked.knowing(**behavior), replace(runner, run_seconds=seconds), name), small)]

        for smaller in _smaller(call):
            with suppress(KernelscopeError):  # the model does not take that shape
                if results := examined(smaller, work=work_on, if_too_large=lambda walked, runner: []):
                    return results
        reason = (
            "the call runs out of memory as given, and no smaller input was found that the call accepts and that fits."
        )
        return [replace(not_checked(reason, name, "fit"), summary="No plan.")]

    return examined(call, work=lambda full: [work(full, full)], if_too_large=from_smaller_inputs)[0]


def _cut(lengths: Mapping[tuple[bool, int], int], tensor: Tensor) -> Tensor:
    cut = tensor.detach()
    for dim, length in enumerate(tensor.shape):
        if (size := lengths.get((dim == 0, length), length)) < length:
            cut = resized(cut, dim, size)
    return tensor if cut.shape == tensor.shape else cut.requires_grad_(tensor.requires_grad)


def _smaller(call: Call) -> Iterator[Call]:
    """Ever smaller: the batch first, then each other length of the first tensor, wherever an argument has it."""
    shape = next((tensor.shape for tensor in call.tensors() if tensor.ndim), None)
    batch = {(True, shape[0]): shape[0]} if shape else {}
    for key in batch:
        while batch[key] > LEAST_BATCH:
            batch[key] = max(LEAST_BATCH, batch[key] // SHRINK + 1)
            yield call.map_tensors(partial(_cut, dict(batch)))
    sides = [side for side in dict.fromkeys(shape[1:] if shape else ()) if side > LEAST_SIDE]
    for chosen in dict.fromkeys([tuple(sides), *((side,) for side in sides)]) if sides else ():
        factor = 2
        while max(chosen) // factor >= LEAST_SIDE:
            shorter = {(False, side): max(LEAST_SIDE, side // factor) for side in chosen}
            factor *= 2
            if factor > SHRINK or len(shape or ()) > 3:  # halving both sides of an image is enough for one step
                yield call.map_tensors(partial(_cut, batch | shorter))


def _fit(full: Examination, small: Examination, budget: int) -> Result:
    if error := small.subject.behavior.error:
        raise FailsAsGiven(error)
    fitter = Fitter(full, small, budget)
    with fitter.trials.running(lambda: _Report(fitter).result()), small.runner.processes.for_timing():
        fitter.run()
    return _Report(fitter).result()


class _Report:
    def __init__(self, fitter: Fitter) -> None:
        self.fitter, self.trials, self.full = fitter, fitter.trials, fitter.full
        self.best = self.trials.pick
        self.is_cut_off = self.trials.was_cut_short or self.trials.was_interrupted

    def _row(self, trial: Trial) -> dict[str, Any]:
        fits = "fits" if self.trials.fits(trial) else "over the budget"
        return {
            "change": trial.name,
            "outcome": "the plan" if trial is self.best else trial.objection or fits,
            **trial.figures(),
            "judged": trial.is_judged_right,
            "rejected": bool(trial.objection),
            **(asdict(trial.ratio) if trial.ratio else {}),
            "verdict": trial.ratio.verdict if trial.ratio and trial is not self.trials.given else None,
        }

    def _fitted(self, best: Trial) -> str:
        given, budget = self.trials.given, format_bytes(self.fitter.budget)
        peak = format_bytes(best.peak_bytes)
        if best is given:
            return f"The call fits in {budget} as it is, at a peak of {peak}."
        text = f"With {' and '.join(change.name for change in best.changed.changes)}, the call fits in {budget}"
        if not given.cost:
            takes = format_seconds(best.seconds)
            return f"{text}, at a peak of {peak}, and takes {takes}. As given it runs out of memory."
        saved = 1 - best.peak_bytes / given.cost.peak_bytes
        text += f": its peak falls from {format_bytes(given.cost.peak_bytes)} to {peak}, which is {saved:.0%} less."
        return f"{text} It is {best.ratio.against('the call as given')}." if best.ratio else text

    def _does_not_fit(self) -> Finding | None:
        least = next((trial for trial in self.fitter.by_peak() if trial.is_judged_right), None)
        if self.is_cut_off or self.trials.proofs.known_obstacle:
            return None
        summary, data = f"No plan fits in {format_bytes(self.fitter.budget)}.", dict[str, Any]()
        advice = "Use a smaller input."
        if least:
            enough = format_bytes(1.005 * least.peak_bytes)  # still enough when it is rounded
            way = "as given" if least is self.trials.given else f"with {least.name}"
            summary += f" The least peak found is {format_bytes(least.peak_bytes)}, {way}."
            advice = f"Raise the budget to {enough}, or shrink the tensors that are alive at the peak."
            data["least_bytes"] = least.peak_bytes
            if peak := self.fitter.peaks.get(least.changed):
                summary += f" {peak_sentence(peak)}"
                data["tensors"] = alive_rows(peak)[:MAX_TENSORS_LISTED]
        for way, reason in self.fitter.obstacles.items():
            summary += sentence(f" Not used: {way}, since {reason}")
        if self.fitter.small.subject.behavior.returns_graph:
            advice = "The output carries a graph. For inference, call ks.fit under torch.no_grad(). " + advice
        key = f"does_not_fit:{self.full.name}:fit"
        return Finding(kind="does_not_fit", severity="error", key=key, summary=summary, advice=advice, data=data)

    def _untested(self) -> list[Untested]:
        untested, small = list[Untested](), self.fitter.small
        if obstacle := self.trials.proofs.known_obstacle:
            untested.append(Untested("whether a plan keeps the answer", obstacle, essential=True))
        if self.best and small is not self.full:
            inputs = small.result("fit", "", decided=True).details["inputs"]
            reason = f"the call as given does not fit, so the plan was proved on {inputs}."
            untested.append(Untested("the answer at full size", reason))
        untested += self.trials.proofs.known_proof(self.best.changed).untested if self.best else []
        return untested

    def result(self) -> Result:
        best, given = self.best, self.trials.given
        budget = self.fitter.budget
        details: dict[str, Any] = {"budget_bytes": budget, "given_peak_bytes": given.cost and given.peak_bytes}
        failure = None if best else self._does_not_fit()
        findings = [failure] if failure else []
        summary = f"No plan fits in {format_bytes(budget)}." if failure else "No plan was found."
        if best:
            details |= {"change": best.name, **best.figures()}
            proof = self.trials.proofs.known_proof(best.changed)
            details |= proof.details(self.full.subject.call, budget=budget)
            findings += proof.findings(self.full.name)
            summary = f"{self._fitted(best)} {details['conditions']}".strip()
        if self.full.subject.behavior.differentiated:
            summary += " The output carries a graph, so each peak and time includes a backward pass."
        return self.trials.result(
            "fit",
            summary,
            "the rest of the search",
            self._untested(),
            decided=bool(best or failure),
            findings=findings,
            details=details,
            rows=[self._row(trial) for trial in ([given] if given.cost else []) + list(self.trials.tried.values())],
        )
