"""Whether a call with some changes made keeps its answer: on the input as given, on a second, and at other sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from kernelscope.calls.call import Call
from kernelscope.engine.checking import NO_VALUES, UNREPEATABLE, VACUOUS
from kernelscope.engine.dimensions.finder import guesses, inputs
from kernelscope.engine.dimensions.resizing import Axis, Cut
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import sentence
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.observe import FORWARD, forms
from kernelscope.engine.references import Reference
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Verdict
from kernelscope.plans.plan import Step
from kernelscope.plans.steps import only_at_shapes
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.values import Named
from kernelscope.speed.changed import Change, Changed, OtherInput

# A change that loses precision is dropped if it moves any value by more than this share of its largest.
MAX_LOSS = 0.05

MAX_RESIZED_ARGUMENTS = 4

SECOND_INPUT = "on a second input"


@dataclass(frozen=True)
class _Lossy(Changed):
    tolerance: ClassVar[float] = MAX_LOSS
    is_strict: ClassVar[bool] = True

    def reference(self) -> Changed:  # type: ignore[override]
        return Changed(self.baseline, self.baseline, self.other, self.padded)


@dataclass(frozen=True)
class Limit:
    """A plan fails at another size, so `step` keeps it to the shapes that it was proved on."""

    step: Step
    failure: str
    only_raises: bool

    @property
    def sentence(self) -> str:
        otherwise = "refuses other shapes" if self.step.settings["otherwise"] is None else "runs other shapes unchanged"
        return f"The plan holds for these shapes only, and {otherwise}."

    def findings(self, name: str) -> list[Finding]:
        finding = Finding(
            kind="only_at_this_size",
            severity="note" if self.only_raises else "warning",
            key=f"only_at_this_size:{name}",
            summary=sentence(self.failure),
            advice="Do not use this setting for every size. ks.apply and result.code use it only for these shapes.",
        )
        return [finding]


class Proofs:
    """Every answer is held against that of the `baseline`, which is the call as given unless that cannot be made."""

    def __init__(self, examination: Examination, baseline: tuple[Change, ...] = ()) -> None:
        self.subject, self.runner, self.baseline = examination.subject, examination.runner, baseline
        self.untested: list[Untested] = []
        self.differences: dict[Changed, float] = {}  # the most that an output moved, as a share of its largest value
        self._judges: dict[bool, Judge[Changed]] = {}
        self.known_obstacle = ""
        self._second: OtherInput | None = None

    def _variant(self, changed: Changed, other: OtherInput = OtherInput()) -> Changed:  # noqa: B008
        padded = next((change.padded for change in changed.changes if change.padded), None)
        return (_Lossy if changed.is_lossy else Changed)(changed.changes, self.baseline, other, padded)

    def _begin(self) -> None:
        given, subject = self._variant(Changed(self.baseline)), self.subject
        if subject.habits.returns_graph:
            subject, self.known_obstacle = with_gradients(subject, self.runner, given)
        judge = Judge[Changed](subject, self.runner)
        reference = judge.first_reference(given)
        if isinstance(reference, Verdict):
            self.known_obstacle = (
                f"the call does not run on copies of its tensors: {reference.detail or reference.status}"
            )
        elif judge.cannot_judge(reference):
            self.known_obstacle = UNREPEATABLE
        elif unknown := [
            path for path in reference.seen.unknown if not reference.seen.is_in_a_cache(Ref("output", path))
        ]:
            self.known_obstacle = f"{unknown[0]} is a {reference.seen.unknown[unknown[0]]}, which cannot be compared."
        elif reference.expected.is_vacuous:
            self.known_obstacle = VACUOUS if reference.seen.forms else NO_VALUES
        else:
            self._second = self._second_input(judge, given)
        # A dispatch mode that replays random numbers would make torch give up compiling.
        self._judges = {False: judge, True: judge}
        if subject.habits.replays:
            self._judges[True] = Judge(subject.knowing(replays=False), self.runner, unrepeatable=judge.unrepeatable)

    def _second_input(self, judge: Judge[Changed], given: Changed) -> OtherInput | None:
        paths = tuple(
            each.path for each in inputs(self.subject) if each.role != "out" and "mask" not in each.name.lower()
        )
        for other in (OtherInput(paths), OtherInput(paths, is_moved=False)) if paths else ():
            reference = judge.reference(replace(given, other=other))
            if isinstance(reference, Reference) and not reference.expected.is_vacuous:
                return other
        reason = (
            "the call gives no usable result when its input values are shifted or scaled."
            if paths
            else "the call is given no tensor."
        )
        self.untested.append(Untested(f"the answer {SECOND_INPUT}", reason))
        return None

    @property
    def obstacle(self) -> str:
        """Why no answer of this call can be judged, if that is so."""
        if not self._judges:
            self._begin()
        return self.known_obstacle

    def _verdict(self, variant: Changed) -> Verdict:
        return self._judges[variant.is_compiled].verdict(variant)

    def verdict(self, changed: Changed) -> Verdict:
        """Of the whole observation: outputs, gradients and all that is written."""
        if self.obstacle:
            return Verdict("untested", self.obstacle)
        for other in filter(None, (OtherInput(), self._second)):
            verdict = self._verdict(variant := self._variant(changed, other))
            if (moved := self._judges[variant.is_compiled].output_errors.get(variant)) is not None:
                self.differences[changed] = max(moved, self.differences.get(changed, 0))
            if verdict.status != "ok":
                is_second = other.paths and verdict.status in OF_VALUES
                return replace(verdict, detail=SECOND_INPUT) if is_second else verdict
        return verdict

    def _runs(self, cut: Cut) -> bool:
        variant = self._variant(Changed(self.baseline), OtherInput(cut=cut))
        seen = self.runner.run(partial(forms, self.subject, variant, FORWARD), confirm=False).value
        return seen is not None and not seen.error

    def _smaller_inputs(self) -> Iterator[tuple[str, Cut]]:
        """One item fewer along each dimension of each argument, as far as the call takes that."""
        subject, seen = self.subject, set[tuple[str, int]]()
        for operand in subject.arguments[:MAX_RESIZED_ARGUMENTS]:
            for dim, size in enumerate(operand.values.shape):
                cuts = (Cut(axes, size - 1) for axes in guesses(subject, Axis(operand.path, dim)) if size > 2)
                if (operand.path, dim) not in seen and (cut := next(filter(self._runs, cuts), None)):
                    seen.update(cut.axes)
                    yield f"At size {size - 1:,} in dimension {dim} of {operand.name}", cut

    def limit_of(self, changed: Changed, *, has_default: bool = True, call: Call | None = None) -> Limit | None:
        """None if it passes on smaller inputs too. The limit is to the shapes of `call`, by default the subject's."""
        call = call or self.subject.call
        for where, cut in self._smaller_inputs():
            verdict = self._verdict(self._variant(changed, OtherInput(cut=cut)))
            if verdict.status in FAULTS:
                passed = Call(call.fn, call.args, dict(sorted(call.kwargs.items())))
                shapes = [tuple(tensor.shape) for tensor in passed.tensors()]
                step = Step(only_at_shapes, shapes=shapes, otherwise=Named("") if has_default else None)
                return Limit(step, f"{where}, {self.objection(verdict)}", verdict.status == "raises")
        return None

    def objection(self, verdict: Verdict) -> str:
        """In words that follow `faster, but`. Nothing for a pass."""
        if verdict.status in OF_VALUES:
            first, when = verdict.differences[0], f" {verdict.detail}" if verdict.detail else ""
            return f"the result differs{when}: {first.ref.name(self.subject)} {first}"
        if verdict.status in ("untested", "skipped"):
            return f"its result could not be judged: {verdict.detail.rstrip('.')}"
        return "" if verdict.status == "ok" else f"it fails: {verdict.detail or 'it writes outside a tensor'}"
