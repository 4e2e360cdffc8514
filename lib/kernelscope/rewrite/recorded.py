"""Recording one side, and holding a candidate against that recording."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from kernelscope.call.call import Call, Sides
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.call.walk import walk
from kernelscope.engine.examination import Examination
from kernelscope.engine.judge import FEW_JITTER_RUNS, JITTER_RUNS
from kernelscope.engine.observation import Form, Observation
from kernelscope.engine.observe import Options, observe
from kernelscope.engine.references import Reference
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Verdict
from kernelscope.errors import KernelscopeError
from kernelscope.quantities import some
from kernelscope.rewrite import modules
from kernelscope.rewrite.check import Same
from kernelscope.rewrite.matching import Match, inner_name
from kernelscope.rewrite.saved import Saved, SavedPassage, SavedTensor, SavedValue, decoded
from kernelscope.rewrite.side import Side, loosened

T = TypeVar("T")


def _key(operand: Operand) -> str:
    """What a tensor is called in any process."""
    return operand.path if operand.is_argument else inner_name(operand.name)


def _digest(values: Tensor) -> str:
    return hashlib.sha256(repr(SavedTensor.of(values)).encode()).hexdigest()[:16]


class Recorder(Same):
    """Both sides of its call are the function that is recorded."""

    def _run(self, probe: Callable[[], T]) -> T:
        outcome = self.runner.run(probe, runs=WATCHED_RUNS)
        if outcome.value is None:
            raise KernelscopeError(f"Nothing was recorded: {self.examination.name} {outcome.message}.")
        return outcome.value

    def _reference(self) -> Reference[Side]:
        main, name = self.judge.first_reference(self.example.reference()), self.examination.name
        if isinstance(main, Verdict):
            raise KernelscopeError(f"Nothing was recorded: {name} fails. {main.detail}")
        if unsteady := [ref.name(self.subject) for ref in self.judge.unrepeatable if ref.kind != "stored"]:
            raise KernelscopeError(f"Nothing was recorded: two runs of {name} differ in {some(unsteady, 'value')}.")
        for path, kind in main.seen.unknown.items():
            raise KernelscopeError(f"Nothing was recorded: {path} is a {kind}, which cannot be compared.")
        return main

    def added_to(self, saved: Saved) -> Saved:
        self.agree_on(is_recorded=True)
        self.prepare()
        main, subject = self._reference(), self.subject
        while main.jitter_runs < (FEW_JITTER_RUNS if subject.is_large else JITTER_RUNS):
            self.judge.jitter(main)
        options = Options(backward=main.variant not in self.judge.without_gradients)
        seen = self._run(partial(observe, subject, main.variant, options))
        wide = partial(observe, subject, main.variant, replace(options, in_float64=True, eager=True))
        exact = self.runner.run(wide, runs=WATCHED_RUNS, confirm=False).value
        in_float64 = exact.values if exact and not exact.error else {}
        values = [
            SavedValue(
                kind=ref.kind,
                path=ref.path if ref.kind == "output" else _key(subject.operands[ref.path]),
                came_as=seen.kinds.get(ref, "tensor"),
                shape=list(seen.forms[ref].shape),
                values=SavedTensor.of(value),
                in_float64=SavedTensor.of(in_float64[ref]) if ref in in_float64 else None,
                jitter=main.moved.get(ref, 0),
                eps=self.judge.eps_of(ref, main),
                step=-1 if (step := seen.steps.get(ref)) == math.inf else step,
            )
            for ref, value in seen.values.items()
            if ref.kind != "stored"
        ]
        passages = self._run(partial(modules.passages, subject, main.variant))
        return replace(
            saved,
            values=values,
            attention_masks=list(self.example.terms.padding),
            shared=sorted(seen.shared),
            weights={_key(each): _digest(each.values) for each in subject.with_role("parameter", "buffer")},
            modules={key: SavedPassage(SavedTensor.of(sums), share) for key, (sums, share) in passages.items()},
        )


def recorded_call(saved: Saved, candidate: Callable[..., Any]) -> Call:
    device = next(iter(walk(Call(candidate, (), {})).devices), None)
    tensors = [each.tensor(device) for each in saved.inputs]
    return Call(
        Sides(None, candidate), *(decoded(each, tensors) for each in ({"tuple": saved.args}, {"dict": saved.kwargs}))
    )


def _observed(seen: Observation, exact: Observation, subject: Subject, side: Side, options: Options) -> Observation:
    """In the place of `observe`. Where ops must be watched, those of the candidate stand in for the recorded side's."""
    if side.is_candidate or options.around is not nullcontext:
        return observe(subject, side, options)
    own, differentiated = exact if options.in_float64 else seen, subject.behavior.differentiated
    refs = [ref for ref in own.values if ref.kind != "gradient" or (options.backward and ref.path in differentiated)]
    values = {ref: loosened(own.values[ref]) if side.terms.tolerance else own.values[ref] for ref in refs}
    shared = own.shared if side.is_example else frozenset()
    return replace(own, values=values, forms={ref: own.forms[ref] for ref in refs}, shared=shared)


class AgainstRecording(Same):
    """Only the recorded inputs can be judged, since the reference is not here to run."""

    def __init__(self, examination: Examination, *, saved: Saved, tolerance: float = 0) -> None:
        self.saved = saved
        super().__init__(examination, vary=False, tolerance=tolerance)
        self.agree_on(is_recorded=True)
        matched = self.example.terms.match.of_reference
        paths = {_key(each): path for path, each in self.subject.operands.items() if path in matched}
        self.recorded = {
            Ref(each.kind, each.path if each.kind == "output" else paths[each.path]): each
            for each in saved.values
            if each.kind == "output" or each.path in paths
        }
        self.seen, exact = self._observation(in_float64=False), self._observation(in_float64=True)
        self.judge.observe = partial(_observed, self.seen, exact)
        self.passages = {key: (each.sums.tensor(), each.rounding) for key, each in saved.modules.items()}
        self.details["recorded_on"] = saved.machine

    def _observation(self, in_float64: bool) -> Observation:
        seen = Observation(shared=frozenset(self.saved.shared))
        for ref, each in self.recorded.items():
            if not (values := each.in_float64 if in_float64 else each.values):
                return Observation(error="it was not recorded in float64")
            seen.values[ref], seen.rounding[ref] = values.tensor(), each.eps
            seen.forms[ref] = Form(tuple(each.shape), seen.values[ref].dtype)
            seen.kinds |= {} if each.came_as == "tensor" else {ref: each.came_as}
            seen.steps |= {} if each.step is None else {ref: math.inf if each.step < 0 else each.step}
        return seen

    def matched(self) -> Match:
        weights, digests = self.subject.with_role("parameter", "buffer"), self.saved.weights
        others = [each for each in weights if digests.get(_key(each)) != _digest(each.values)]
        kept = [each for each in (*self.subject.arguments, *weights) if each not in others]
        written = [each.path for each in self.saved.values if each.kind == "tensor"]
        return Match(
            operands=tuple((each.path, each.path) for each in kept),
            unmatched_state=tuple(key for key in written if key not in map(_key, kept)),
            unmatched=tuple(each.path for each in others if each.role == "parameter"),
            differing=tuple(each.path for each in others if _key(each) in digests),
            is_for_inference=self.subject.reached.is_in_eval_mode,
        )

    def attention_masks(self) -> list[str]:
        return [each.path for each in self.subject.arguments if each.path in self.saved.attention_masks]

    def forms_of(self, side: Side, backward: bool = False) -> Observation:
        return super().forms_of(side, backward) if side.is_candidate else self.seen

    def differentiable(self) -> Sequence[str]:
        return [ref.path for ref in self.recorded if ref.kind == "gradient"]

    def verdict(self, variant: Side) -> Verdict:
        if isinstance(reference := self.judge.reference(variant.reference()), Reference):
            reference.moved = {ref: each.jitter for ref, each in self.recorded.items()}
            reference.jitter_runs = JITTER_RUNS
        return super().verdict(variant)
