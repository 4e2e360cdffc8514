"""Whether a call with some changes made keeps its answer: on the input as given, on a second, and at other sizes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from torch import Tensor

from kernelscope.call.texts import TEXTS, texts_of
from kernelscope.engine.dimensions.finder import Dimension, Dimensions, inputs
from kernelscope.engine.dimensions.resizing import Cut, Resized
from kernelscope.engine.entries import NO_VALUES, UNREPEATABLE, VACUOUS
from kernelscope.engine.examination import Examination
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.references import RUNS, Reference
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES, Verdict, of_lost_probe
from kernelscope.optimize.effects import other_effects, reads_of
from kernelscope.optimize.other_sizes import SizeSeries, free_dimensions
from kernelscope.optimize.proved_plan import Proof, SizeFailure
from kernelscope.optimize.trial_probes import cost_of
from kernelscope.plans.runtimes import OutsideTheProof
from kernelscope.plans.signature import Reads
from kernelscope.profile.changed_call import Change, Changed, OtherInput
from kernelscope.results.finding import Untested
from kernelscope.worker.runner import OutOfTime

# A change that loses precision is dropped if it moves any value by more than this share of its largest.
MAX_LOSS = 0.05

# A slower call is not proved at twice its size. From a tenth of this, its remainders are small ones.
SLOW_SECONDS = 1

# Of the time that is left, the proofs at other sizes may take this share.
SIZES_SHARE = 0.6

# Compiled code that declines a size is no failure. torch then names its stance.
NEEDS_OTHER_CODE = "recompile"

SECOND_INPUT = "on a second input"


@dataclass(frozen=True)
class _Lossy(Changed):
    tolerance: ClassVar[float] = MAX_LOSS
    is_strict: ClassVar[bool] = True

    def reference(self) -> Changed:  # type: ignore[override]
        return Changed(self.baseline, self.baseline, self.other, self.padded)


def _masks_nothing(mask: Tensor) -> bool:
    """As in a warm-up, where it hides every fault in how it is sliced."""
    return mask.shape[-1:] >= (4,) and 0 not in mask.stride() and bool(mask.all() or not mask.any())


class Proofs:
    """Every answer is held against that of the `baseline`, which is the call as given unless that cannot be made."""

    def __init__(self, examination: Examination, baseline: tuple[Change, ...] = ()) -> None:
        self.subject, self.runner, self.baseline = examination.subject, examination.runner, baseline
        self.untested: list[Untested] = []
        self.differences: dict[Changed, float] = {}  # the most that an output moved, as a share of its largest value
        self._judges: dict[bool, Judge[Changed]] = {}
        self.known_obstacle = ""
        self._second: OtherInput | None = None
        self._finder = Dimensions(self.subject, self.runner, Resized())
        self._reads = Reads()
        self._proofs: dict[Changed, Proof] = {}

    def _variant(self, changed: Changed, other: OtherInput = OtherInput()) -> Changed:  # noqa: B008
        padded = next((change.padded for change in changed.changes if change.padded), None)
        kind = _Lossy if any(change.is_lossy for change in changed.changes) else Changed
        return kind(changed.changes, self.baseline, other, padded)

    def _begin(self) -> None:
        given, subject = self._variant(Changed(self.baseline)), self.subject
        if subject.behavior.returns_graph:
            subject, self.known_obstacle = with_gradients(subject, self.runner, given)
        judge = Judge[Changed](subject, self.runner)
        reference = judge.first_reference(given)
        if isinstance(reference, Verdict):
            detail = reference.detail or reference.status
            self.known_obstacle = f"the call does not run on copies of its tensors: {detail}"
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
        if subject.behavior.replays:
            self._judges[True] = Judge(subject.knowing(replays=False), self.runner, unrepeatable=judge.unrepeatable)

    def _second_input(self, judge: Judge[Changed], given: Changed) -> OtherInput | None:
        named_masks = [each for each in inputs(self.subject) if "mask" in each.name.lower()]
        masks = tuple(each.path for each in named_masks if _masks_nothing(each.values))
        values = (each for each in inputs(self.subject) if "mask" not in each.name.lower())
        paths = (TEXTS,) if texts_of(self.subject.call) else tuple(each.path for each in values if each.role != "out")
        others = OtherInput(paths, masks=masks), OtherInput(paths), OtherInput(paths, is_moved=False)
        for other in dict.fromkeys(others) if paths else ():
            reference = judge.reference(replace(given, other=other))
            if isinstance(reference, Reference) and not reference.expected.is_vacuous:
                return other
        unusable = "the call gives no usable result when its input values are shifted or scaled."
        reason = unusable if paths else "the call is given no tensor."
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
        # A graph takes keywords by name, and the call may go by their order.
        second = self._second and replace(self._second, reverses_keywords=changed.is_on_a_runtime)
        for other in filter(None, (OtherInput(), second)):
            verdict = self._verdict(variant := self._variant(changed, other))
            if (moved := self._judges[variant.is_compiled].output_errors.get(variant)) is not None:
                self.differences[changed] = max(moved, self.differences.get(changed, 0))
            if verdict.status != "ok":
                is_second = other.paths and verdict.status in OF_VALUES
                return replace(verdict, detail=SECOND_INPUT) if is_second else verdict
        if not changed.sets_only_keywords:
            self._learn_what_it_reads()
        if any(step.is_edit or not step.suits_any_branch for step in changed.plan):
            outcome = self.runner.run(partial(other_effects, self.subject, self._variant(changed)), runs=RUNS)
            if outcome.value != "":
                return Verdict("refuses", outcome.value) if outcome.value else of_lost_probe(outcome)
        return verdict

    def _learn_what_it_reads(self) -> Reads:
        if self._reads.names is None:
            probe = partial(reads_of, self.subject, Changed(self.baseline))
            self._reads = self.runner.run(probe, runs=RUNS).value or Reads()
        return self._reads

    def free_dimensions(self) -> Iterator[Dimension]:
        return free_dimensions(self._finder)

    def _at_sizes(self, changed: Changed, cuts: tuple[Cut, ...]) -> Verdict:
        variant = self._variant(changed, OtherInput(cut=cuts[-1], smaller=cuts[:-1]))
        reference = self._judges[variant.is_compiled].reference(variant.reference())
        if isinstance(reference, Reference) and reference.expected.is_vacuous:
            return Verdict("untested", VACUOUS)
        verdict = self._verdict(variant)
        # A graph declines such a size in a user's call too, so it may still serve the smaller ones.
        return Verdict("untested", verdict.detail) if OutsideTheProof.__name__ in verdict.detail else verdict

    def proof(self, changed: Changed, *, is_unlimited: bool = False) -> Proof:
        """For changes that were judged right. It is widened to other sizes for as long as there is time."""
        if changed not in self._proofs:
            self._proofs[changed] = proof = self.known_proof(changed)
            with suppress(OutOfTime):
                proof.reads = self._learn_what_it_reads()
                if changed.is_on_a_runtime:  # a later trial that failed has taken the worker, and the graph with it
                    probe = partial(cost_of, self.subject, changed, None, False)
                    self.runner.run(probe, runs=RUNS, seconds=SIZES_SHARE * self.runner.allowance.left, confirm=False)
                self._widen(proof, is_unlimited)
        return self._proofs[changed]

    def known_proof(self, changed: Changed) -> Proof:
        """Without any further run. It may hold for the example alone."""
        seen = self._judges[True].seen if changed.is_compiled else {}
        graphs = {graph for own in seen if own.changes == changed.changes for graph in seen[own].facts}
        return self._proofs.get(changed) or Proof(self.subject, changed, sorted(graphs), self._reads)

    def _widen(self, proof: Proof, is_unlimited: bool) -> None:
        changed, subject, seconds = proof.changed, self.subject, self.runner.run_seconds
        growth = 1 if is_unlimited or seconds > SLOW_SECONDS else 4 if subject.is_small else 2
        pieces = max((step.settings.get("size", 0) for step in changed.plan), default=0)
        end = (1 - SIZES_SHARE) * self.runner.allowance.left

        def verdict(cuts: tuple[Cut, ...]) -> Verdict:
            if self.runner.allowance.left < end:
                raise OutOfTime
            return self._at_sizes(changed, cuts)

        # Whatever takes texts makes its own batches of them, and cuts them to its model's length.
        has_no_limit = is_unlimited or bool(texts_of(subject.call))
        series = SizeSeries(verdict, growth, has_no_limit, pieces, is_slow=seconds > SLOW_SECONDS / 10)
        proof.ranges = series.ranges
        for dimension in self.free_dimensions() if changed.plan else ():
            series.widen(dimension)
            proof.failures = [
                SizeFailure(f"at size {size:,} in {self._words(each)}, {self.objection(verdict)}", verdict)
                for each, size, verdict in series.failures
                if not (changed.is_compiled and NEEDS_OTHER_CODE in verdict.detail)
            ]
        proof.is_cut_short = False

    def _words(self, dimension: Dimension) -> str:
        if texts_of(self.subject.call):
            return "the length of the texts" if dimension.axes[0].dim else "the number of texts"
        return dimension.words(self.subject)

    def objection(self, verdict: Verdict) -> str:
        """In words that follow `faster, but`. Nothing for a pass."""
        if verdict.status in OF_VALUES:
            first, when = verdict.differences[0], f" {verdict.detail}" if verdict.detail else ""
            return f"the result differs{when}: {first.ref.name(self.subject)} {first}"
        if verdict.status == "refuses":
            return verdict.detail
        if verdict.status in ("untested", "skipped"):
            return f"its result could not be judged: {verdict.detail.rstrip('.')}"
        return "" if verdict.status == "ok" else f"it fails: {verdict.detail or 'it writes outside a tensor'}"
