"""The check of layouts: the same values with other strides must give the same answer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.checks.layouts import findings, variants
from kernelscope.checks.layouts.catalogue import AS_GIVEN, COMMON, CONTIGUOUS
from kernelscope.checks.layouts.variants import Laid
from kernelscope.engine import cuts
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import cause_sentence, some
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.narrowing import first_nan
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.engine.references import Reference
from kernelscope.engine.search import MAX_HANGS, Search, Tried
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import FAULTS, Verdict
from kernelscope.process.runner import OutOfTime, Runner
from kernelscope.quantities import join_words, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

INVESTIGATION = "check_layouts"

OVERLAP = "refers to a single memory location"

# For the estimate of what is needed, when time ran out before the variants were known.
USUAL_RUNS = 100

# The reference, a variant and two jittered runs, each with its backward pass.
FULL_SIZE_RUNS = 12

UNREPEATABLE = "two runs on the same input differ: it reads a clock, leaves memory unwritten, or keeps hidden state."
NO_VALUES = "it returns no tensor or number, and writes none. If it returns a generator, wrap that in list()."
VACUOUS = "it gives nothing but zeros, so agreement proves little. Use real weights and inputs."


def why_not(subject: Subject) -> str:
    has_elements = any(operand.values.numel() for operand in subject.operands.values())
    return "" if has_elements else "no argument or weight is a dense tensor with elements."


class _Check:
    def __init__(self, examination: Examination) -> None:
        self.examination = examination
        self.judge = Judge[Laid](examination.subject, examination.runner)
        self.search = Search(self.judge, self._verdict)
        self.untested: list[Untested] = []
        self.at_full_size: list[Laid] = []
        self.seconds_needed = 0.0

    @property
    def subject(self) -> Subject:
        return self.judge.subject

    @property
    def runner(self) -> Runner:
        return self.judge.runner

    def _verdict(self, variant: Laid) -> Verdict:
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
        main = self.judge.first_reference(usual)
        if isinstance(main, Verdict):
            self._first_that_runs([usual])
            reason = f"the call does not run on copies of its tensors: {main.detail or main.status}"
            self.untested.append(Untested("every layout", reason, essential=True))
            return None
        self._note_unjudged(main)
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

    def _note_unjudged(self, main: Reference[Laid]) -> None:
        unrepeatable = [ref for ref in main.seen.forms if ref in self.judge.unrepeatable]
        if unrepeatable:
            essential = self.judge.cannot_judge(main)
            what = "values" if essential else some([ref.name(self.subject) for ref in unrepeatable], "value")
            self.untested.append(Untested(what, UNREPEATABLE, essential))
        elif main.expected.with_nan:
            place = first_nan(self.subject, self.runner, main.variant, Options(backward=False))
            what = f"the NaN in {some([ref.name(self.subject) for ref in main.expected.with_nan], 'output')}"
            reason = f"your inputs give NaN, which agrees with NaN and so proves nothing.{cause_sentence(place)}"
            self.untested.append(Untested(what, reason, essential=main.expected.is_vacuous))
        elif main.expected.is_vacuous:
            self.untested.append(Untested("values", VACUOUS if main.seen.forms else NO_VALUES, essential=True))
        held = self.subject.with_role("parameter", "buffer", "captured")
        if unread := [operand.name for operand in held if operand.path in self.subject.habits.unread]:
            self.untested.append(Untested(f"layouts of {some(unread, 'tensor')}", "no op of torch's reads them."))

    def _note_left_over(self) -> None:
        left, tried = self.search.left, self.search.tried
        reasons: dict[str, list[str]] = {}
        for each in tried:
            if each.verdict.status == "untested":
                reasons.setdefault(each.verdict.detail, []).append(each.variant.name)
        for reason, layouts in reasons.items():
            essential = any(layout in COMMON for layout in layouts)
            self.untested.append(Untested(f"values in {join_words(list(dict.fromkeys(layouts)))}", reason, essential))
        if left:
            has_hung = self.runner.hangs >= MAX_HANGS
            self.seconds_needed = 0 if has_hung else self.search.seconds_needed
            reason = "too many had hung." if has_hung else self.runner.allowance.shortfall(self.seconds_needed)
            essential = any(variant.layout in COMMON for variant in left)
            self.untested.append(
                Untested(f"{len(left)} of {len(left) + len(tried)} layout variants", reason, essential)
            )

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
            self.untested.append(Untested("layouts at full size", reason))

    def run(self) -> Result:
        try:
            self.search.run(self._plan())
            self._at_full_size()
        except OutOfTime:
            self.seconds_needed = USUAL_RUNS * (self.runner.run_seconds + 0.01)
            self.untested.append(
                Untested("layouts", self.runner.allowance.shortfall(self.seconds_needed), essential=True)
            )
        self._note_left_over()
        tried = [each for each in self.search.tried if each.verdict.status != "skipped"]
        found = findings.findings(self.search, self.examination)
        passed = sum(each.verdict.status == "ok" for each in tried)
        if not passed and not any(item.essential for item in self.untested):
            self.untested.append(Untested("values", "no other layout could be judged.", essential=True))
        return self.examination.result(
            INVESTIGATION,
            self._summary(tried, passed, found),
            decided=True,
            findings=found,
            untested=self.untested,
            details={"judged": passed, "seconds_needed": self.seconds_needed},
            rows=[{"check": "values", **findings.row(self.search, each)} for each in self.search.tried],
        )

    def _summary(self, tried: list[Tried[Laid]], passed: int, found: list[Finding]) -> str:
        total = plural(len(tried), "layout variant")
        if any(finding.severity == "error" for finding in found):
            faulty = sum(each.verdict.status in FAULTS for each in tried)
            if found[0].data["as_given"]:
                return f"WRONG with your inputs as they are, and in {faulty} of {total}."
            return f"WRONG in {faulty} of {total}."
        if any(item.essential for item in self.untested):
            return f"NOT CHECKED in full: no fault in {plural(passed, 'layout variant')}." if passed else "NOT CHECKED."
        imprecise = sum(each.verdict.status == "imprecise" for each in tried)
        if imprecise:
            return f"Correct in {passed} of {total}, and imprecise in {imprecise}."
        if passed < (planned := len(tried) + len(self.search.left)):
            return f"Correct in {passed} of {plural(planned, 'layout variant')}."
        return f"Correct in {'all' if passed > 1 else 'its'} {total}."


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

    def _summary(self, tried: list[Tried[Laid]], passed: int, found: list[Finding]) -> str:
        if found:
            return "WRONG in these layouts." if found[0].severity == "error" else "No error in these layouts."
        if any(item.essential for item in self.untested):
            return "NOT CHECKED."
        return (
            "It agrees with contiguous tensors." if self.choice.varied else "All are contiguous, as the reference is."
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
