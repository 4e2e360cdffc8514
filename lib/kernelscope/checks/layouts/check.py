"""The check of layouts: the same values with other strides must give the same answer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.checks.layouts import findings, variants
from kernelscope.checks.layouts.catalogue import AS_GIVEN, COMMON, CONTIGUOUS
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine import cuts
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.engine.references import Reference
from kernelscope.engine.search import Tried
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Verdict
from kernelscope.quantities import some
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

INVESTIGATION = "check_layouts"

OVERLAP = "refers to a single memory location"

# The reference, a variant and two jittered runs, each with its backward pass.
FULL_SIZE_RUNS = 12


def why_not(subject: Subject) -> str:
    has_elements = any(operand.values.numel() for operand in subject.operands.values())
    return "" if has_elements else "no argument or weight is a dense tensor with elements."


class _Check(Checking[Laid]):
    investigation, title, noun = INVESTIGATION, "layouts", "layout variant"
    is_required = True

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination, Judge(examination.subject, examination.runner))
        self.at_full_size: list[Laid] = []

    def is_common(self, variant: Laid) -> bool:
        return variant.layout in COMMON

    def undecided(self, names: str) -> str:
        return f"values in {names}"

    def verdict(self, variant: Laid) -> Verdict:
        writes_to_overlap = any(ref.path in self.subject.habits.written for ref, _ in variant.repeated)
        if writes_to_overlap and variant.layout != AS_GIVEN:
            screened = self.judge.screen(variant)
            # Such a write has no right answer, so only a failure says anything.
            verdict = screened if isinstance(screened, Verdict) and screened.status != "ok" else Verdict("skipped")
        else:
            verdict = self.judge.verdict(variant)
        if variant.repeated and verdict.status == "raises" and OVERLAP in verdict.detail:
            return replace(verdict, status="refuses")
        return verdict

    def _runs(self, variant: Laid) -> bool:
        seen = self.runner.run(partial(forms, self.subject, variant, Options(backward=False))).value
        return seen is not None and not seen.error and not seen.stray_writes

    def _usual(self) -> Laid:
        """What the others are held against: all contiguous, unless the call needs the layout that it was given."""
        usual, given = variants.all_contiguous(self.subject), variants.as_given(self.subject)
        smaller = (replace(usual, cut=cut) for cut in cuts.to_less_work(self.subject))
        usual = next(filter(self._runs, smaller), usual)
        if given.geometries and not usual.cut.paths and not self._runs(usual):
            return replace(usual, base=given.geometries)
        return usual

    def _first_that_runs(self, guesses: Iterable[Laid]) -> Reference[Laid] | None:
        for guess in guesses:
            reference = self.judge.reference(guess)
            if isinstance(reference, Reference):
                return reference
            # Indices or lengths may point past the rows that are left, which is no input for this call.
            may_index = guess.cut.paths and not all(is_inexact(each.values) for each in self.subject.arguments)
            if reference.status in ("crash", "hang", "overrun") and not may_index:
                self.search.add(Tried(guess, reference))
        return None

    def _main_reference(self, usual: Laid) -> Reference[Laid] | None:
        self.judge.subject, self.untested = with_gradients(self.subject, self.runner, usual)
        if not (main := self.main_reference(usual)):
            self._first_that_runs([usual])
            return None
        held = self.subject.with_role("parameter", "buffer", "captured")
        if unread := [operand.name for operand in held if operand.path in self.subject.habits.unread]:
            self.untested.append(Untested(f"layouts of {some(unread, 'tensor')}", "no torch op reads them."))
        return main

    def _plan(self) -> list[Laid]:
        usual = self._usual()
        if not (main := self._main_reference(usual)):
            return []
        planned = variants.plan(self.subject, usual, main.seen.incoming)
        if not usual.base:
            single = self._first_that_runs(replace(usual, cut=cut) for cut in cuts.to_batch_one(self.subject))
            planned += variants.plan(self.subject, single.variant, single.seen.incoming) if single else []
        given = variants.as_given(self.subject)
        first = [given] if given.geometries and not usual.base else []
        self.at_full_size = variants.at_full_size(self.subject) if usual.cut.paths and not first else []
        rest = (variant for variant in planned if replace(variant, layout=AS_GIVEN) != given)
        return [*first, *variants.likeliest_first(rest)]

    def _at_full_size(self) -> None:
        """No pass waits for this, so it is begun only if it will end within the first third of the allowance."""
        allowance, needed = self.runner.allowance, FULL_SIZE_RUNS * self.runner.run_seconds
        if not self.at_full_size or self.search.left:
            return
        if allowance.spent + needed < allowance.seconds / 3:
            self.search.run(self.at_full_size)
        else:
            enough = math.ceil(4 * (allowance.spent + needed))
            reason = (
                f"the inputs were cut down to save time. For one layout at full size, raise max_seconds to {enough}."
            )
            self.untested.append(Untested("layouts at full size", reason, essential=self.examination.is_gate))

    def explore(self) -> None:
        self.search.run(self._plan())
        self._at_full_size()

    def findings(self) -> list[Finding]:
        return findings.findings(self.search, self.examination)

    def row(self, tried: Tried[Laid]) -> dict[str, Any]:
        return findings.row(self.search, tried)


def run(examination: Examination) -> Result:
    return _Check(examination).run()


class _OneChoice(_Check):
    def __init__(self, examination: Examination, layout: str, geometries: Mapping[str, Geometry]) -> None:
        super().__init__(examination)
        chosen = dict(variants.as_given(self.subject).geometries)
        chosen |= {Ref("tensor", path): geometry for path, geometry in geometries.items()}
        unusual = [
            (ref, g) for ref, g in chosen.items() if g != contiguous(self.subject.operands[ref.path].values.shape)
        ]
        self.choice = variants.all_contiguous(self.subject).with_geometries(layout, unusual)

    def _plan(self) -> list[Laid]:
        return [self.choice] if self._main_reference(variants.all_contiguous(self.subject)) else []

    def summary(self, tried: list[Tried[Laid]], passed: int, found: list[Finding]) -> str:
        if found:
            return "WRONG in these layouts." if found[0].severity == "error" else "No error in these layouts."
        if any(item.essential for item in self.untested):
            return "NOT CHECKED."
        return (
            "It agrees with contiguous tensors."
            if self.choice.varied
            else "All tensors are contiguous: nothing to compare."
        )


def run_one(examination: Examination, layout: str, geometries: Mapping[str, Geometry]) -> Result:
    """With the operands at these paths laid out so, and the others as they were given."""
    return _OneChoice(examination, layout, geometries).run()


def retests(result: Result, finding: Finding) -> bool:
    """Whether this result would have shown the finding, had its cause still been there."""
    if finding.data.get("layout", AS_GIVEN) in (AS_GIVEN, CONTIGUOUS):
        return result.decided and bool(result.rows)
    return any(
        row.get("status") not in (None, "untested", "skipped")
        and all(row.get(column) == finding.data.get(column) for column in ("layout", "batch_one"))
        and (row.get("differentiated") or not finding.data.get("backward"))
        for row in result.rows
    )
