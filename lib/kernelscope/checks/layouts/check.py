"""The check of layouts: the same values with other strides must give the same answer."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact
from kernelscope.checks.layouts import findings, variants
from kernelscope.checks.layouts.catalogue import AS_GIVEN, COMMON, CONTIGUOUS
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine.checking import Checking
from kernelscope.engine.dimensions.finder import to_batch_one
from kernelscope.engine.examination import Examination
from kernelscope.engine.placement import GUARD_VALUE
from kernelscope.engine.references import Reference
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.search import Tried
from kernelscope.engine.verdict import CONCLUSIVE, OF_VALUES, Verdict, not_judged
from kernelscope.quantities import some
from kernelscope.results.finding import Finding
from kernelscope.results.ledger import Fault, Reason
from kernelscope.results.result import Result

OVERLAP = "refers to a single memory location"

# The reference, a variant and two jittered runs, each with its backward pass.
FULL_SIZE_RUNS = 12

OVERRUN = f"""\
args = [lay(t, t.stride(), t.storage_offset() + 64) for t in inputs()]
run(f, args)
for t in args:
    memory = t.new_empty(0).set_(t.detach().fill_({GUARD_VALUE}).untyped_storage())
    assert (memory == memory.new_full((), {GUARD_VALUE})).all(), 'memory outside the tensor was written'"""


class LayoutsCheck(Checking[Laid]):
    """Nothing ordinary gives a weight gaps or an offset, so `weights_with_gaps` are tried only on request."""

    name, title, noun = "layouts", "other layouts", "layout variant"
    weight = 4

    def __init__(self, examination: Examination, weights_with_gaps: bool = False) -> None:
        super().__init__(examination)
        self.weights_with_gaps = weights_with_gaps

    @staticmethod
    def why_not(subject: Subject) -> str:
        has_elements = any(operand.values.numel() for operand in subject.operands.values())
        return "" if has_elements else "no argument or weight is a dense tensor with elements."

    def is_common(self, variant: Laid) -> bool:
        return variant.layout in COMMON and not variant.is_at_full_size

    def is_essential(self, reason: str) -> bool:
        return True

    def label(self, variant: Laid) -> str:
        return f"{variant.layout} at full size" if variant.is_at_full_size else variant.layout

    def has_time_for(self, variant: Laid) -> bool:
        left = (self.examination.spare or self.runner.allowance).left
        is_too_slow = variant.is_at_full_size and FULL_SIZE_RUNS * self.runner.run_seconds > left
        return not is_too_slow and super().has_time_for(variant)

    def is_reported(self, tried: Tried[Laid]) -> bool:
        return super().is_reported(tried) and tried.verdict.status != "refuses"

    def verdict(self, variant: Laid) -> Verdict:
        writes_to_overlap = any(ref.path in self.subject.behavior.written for ref, _ in variant.repeated)
        if writes_to_overlap and variant.layout != AS_GIVEN:
            screened = self.judge.screen(variant)
            has_failed = isinstance(screened, Verdict) and screened.status != "ok"
            no_answer = not_judged(Reason.NOT_AN_INPUT, "a write to overlapping memory has no right answer.")
            verdict = screened if isinstance(screened, Verdict) and has_failed else no_answer
        else:
            verdict = self.judge.verdict(variant)
        if variant.repeated and verdict.status == "raises" and OVERLAP in verdict.detail:
            return replace(verdict, status="refuses")
        if variant.repeated and verdict.why == Reason.REFERENCE_FAILS:  # it has other values, such as a singular matrix
            return not_judged(Reason.NOT_AN_INPUT, verdict.detail)
        return verdict

    def _usual(self) -> Laid:
        """What the others are held against: all contiguous, unless the call needs the layout that it was given."""
        usual, given = variants.all_contiguous(self.subject), variants.as_given(self.subject)
        smaller = replace(usual, cut=self.dimensions.less_work())
        if not given.geometries:
            return smaller
        seen = self.dimensions.run(smaller)
        return replace(usual, base=given.geometries) if seen.error or seen.stray_writes else smaller

    def _first_that_runs(self, guesses: Iterable[Laid]) -> Reference[Laid] | None:
        for guess in guesses:
            reference = self.judge.reference(guess)
            if isinstance(reference, Reference):
                return reference
            # Indices or lengths may point past the rows that are left, which is no input for this call.
            may_index = not all(is_inexact(each.values) for each in self.subject.arguments)
            if reference.status in ("crash", "hang", "overrun") and not may_index:
                self.search.add(Tried(guess, reference))
        return None

    def _main_reference(self, usual: Laid) -> Reference[Laid] | None:
        self.learn_gradients(usual)
        held = self.subject.with_role("parameter", "buffer", "captured")
        unread = [operand.name for operand in held if operand.path in self.subject.behavior.unread]
        if unread := [*unread, *self.subject.behavior.merely_held]:
            what = f"layouts of {some(unread, 'tensor')}"
            self.ledger.not_judged(what, Reason.UNSUPPORTED, "no torch op reads them.")
        if arrays := [node.name for node in self.subject.reached.of_type(numpy.ndarray) if node.role == "argument"]:
            what = f"layouts of {some(arrays, 'array')}"
            self.ledger.not_judged(what, Reason.UNSUPPORTED, "only tensors are varied.")
        return self.main_reference(usual)

    def _plan(self) -> list[Laid]:
        usual = self._usual()
        if not (main := self._main_reference(usual)):
            return []
        at_batch_one = (replace(usual, cut=cut) for cut in to_batch_one(self.subject) if not usual.base)
        planned = [
            variant
            for reference in filter(None, (main, self._first_that_runs(at_batch_one)))
            for variant in variants.plan(
                self.subject, reference.variant, reference.seen.incoming, self.weights_with_gaps
            )
        ]
        given = variants.as_given(self.subject)
        first = [given] if given.geometries and not usual.base else []
        last = variants.at_full_size(self.subject, self.is_large_inference) if usual.cut.axes and not first else []
        rest = (variant for variant in planned if replace(variant, layout=AS_GIVEN) != given)
        return [*first, *variants.likeliest_first(rest), *last]

    def explore(self) -> None:
        self.search.run(self._plan())

    def faults(self) -> list[Fault]:
        return findings.faults(self)

    def harness(self, tried: Tried[Laid], gradients: bool) -> Harness:
        verdict = tried.verdict
        if not (usual := super().harness(tried, gradients)):
            control = tried.variant.reference().plain().around("expected = RUN")
            return Harness(control, OVERRUN, gradients=gradients, keeps_sizes=True)
        blames_contiguous = any(each.blames_the_reference for each in verdict.differences[:1])
        return replace(usual, keeps_scale=verdict.status in OF_VALUES, keeps_sizes=blames_contiguous)

    def row(self, tried: Tried[Laid]) -> dict[str, Any]:
        return findings.row(self.subject, tried)

    @staticmethod
    def retests(result: Result, finding: Finding) -> bool:
        layout, tensors = finding.data.get("layout", AS_GIVEN), finding.data.get("tensors", "")
        rows = [
            row for row in result.rows if row.get("layout") == layout and row.get("status") not in (None, "skipped")
        ]
        if layout in (AS_GIVEN, CONTIGUOUS):
            return result.decided and bool(result.rows) and all(row["status"] in CONCLUSIVE for row in rows)
        rows = [row for row in rows if row["batch_one"] == finding.data["batch_one"]]
        rows = [row for row in rows if row["differentiated"] or not finding.data["backward"]]
        if own := [row for row in rows if row["tensors"] == tensors]:
            return all(row["status"] in CONCLUSIVE for row in own)
        # The search had narrowed a group down to those tensors, or an edit has renamed a weight.
        for argument in re.findall(r"\w*args\[.*?\]", tensors):
            rows = [row for row in rows if argument in row["tensors"] or row["tensors"].endswith(" tensors")]
        is_cut_short = any(entry.what == layout and entry.code == Reason.OUT_OF_TIME for entry in result.ledger)
        return bool(rows) and not is_cut_short and all(row["status"] in CONCLUSIVE for row in rows)
