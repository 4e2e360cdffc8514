"""What every check that holds variants against a reference does, whichever variants those are."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, Generic

from kernelscope.calls.subject import Subject
from kernelscope.engine import narrowing
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import cause_sentence
from kernelscope.engine.judge import Judge
from kernelscope.engine.narrowing import Origins
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Reference
from kernelscope.engine.search import MAX_HANGS, Search, Tried
from kernelscope.engine.variant import V
from kernelscope.engine.verdict import FAULTS, Verdict
from kernelscope.process.runner import OutOfTime, Runner
from kernelscope.quantities import join_words, plural, some
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

UNREPEATABLE = "two runs on the same input differ: it reads a clock, leaves memory unwritten, or keeps hidden state."
NO_VALUES = "it returns no tensor or number, and writes none. If it returns a generator, wrap that in list()."
VACUOUS = "it gives nothing but zeros, so agreement proves little. Use real weights and inputs."


class Checking(Generic[V]):
    """A check gives its variants in `explore`, and its `findings` for the faults that the search has gathered."""

    investigation: ClassVar[str]
    title: ClassVar[str]  # what it varies
    noun: ClassVar[str]  # for one variant

    # For the estimate of what is needed, when time ran out before the variants were known.
    usual_runs: ClassVar[int] = 100

    def __init__(self, examination: Examination, judge: Judge[V]) -> None:
        self.examination, self.judge = examination, judge
        self.search = Search(judge, self.verdict, self.origins)
        self.untested: list[Untested] = []
        self.details: dict[str, Any] = {}
        self.seconds_needed = 0.0

    @property
    def subject(self) -> Subject:
        return self.judge.subject

    @property
    def runner(self) -> Runner:
        return self.judge.runner

    @property
    def is_required(self) -> bool:
        """Whether what it leaves unchecked denies a pass. It is not, for a way of running that nobody asked about."""
        return self.examination.by_name or self.examination.insists

    def explore(self) -> None:
        raise NotImplementedError

    def findings(self) -> list[Finding]:
        raise NotImplementedError

    def is_common(self, variant: V) -> bool:
        """Whether no pass is earned without it."""
        return True

    def verdict(self, variant: V) -> Verdict:
        return self.judge.verdict(variant)

    def origins(self, tried: Tried[V]) -> Origins:
        return narrowing.origins_of(self.subject, self.runner, tried.variant, tried.verdict)

    def passes(self, remedied: V) -> bool:
        """Whether a remedy works. One that there is no time to judge does not."""
        with suppress(OutOfTime):
            return self.verdict(remedied).status == "ok"
        return False

    def row(self, tried: Tried[V]) -> dict[str, Any]:
        verdict = tried.verdict
        first = verdict.differences[0] if verdict.differences else None
        return {
            "variant": tried.variant.name,
            "status": verdict.status,
            "where": first and first.ref.name(self.subject),
            "difference": first.share if first else self.judge.output_errors.get(tried.variant),
            "detail": verdict.detail or None,
        }

    def rows(self) -> list[dict[str, Any]]:
        return [{"check": "values", **self.row(tried)} for tried in self.search.tried]

    def give_up(self, what: str, reason: str) -> None:
        self.untested.append(Untested(what, reason, essential=True))

    def main_reference(self, variant: V) -> Reference[V] | None:
        main = self.judge.first_reference(variant)
        if isinstance(main, Verdict):
            self.give_up(self.title, f"the call does not run on copies of its tensors: {main.detail or main.status}")
            return None
        self.note_unjudged(main)
        return main

    def note_unjudged(self, main: Reference[V]) -> None:
        unrepeatable = [ref for ref in main.seen.forms if ref in self.judge.unrepeatable]
        if unrepeatable:
            essential = self.judge.cannot_judge(main)
            what = "values" if essential else some([ref.name(self.subject) for ref in unrepeatable], "value")
            self.untested.append(Untested(what, UNREPEATABLE, essential))
        elif main.expected.with_nan:
            place = narrowing.first_nan(self.subject, self.runner, main.variant, Options(backward=False))
            what = f"the NaN in {some([ref.name(self.subject) for ref in main.expected.with_nan], 'output')}"
            reason = f"your inputs give NaN, which agrees with NaN and so proves nothing.{cause_sentence(place)}"
            self.untested.append(Untested(what, reason, essential=main.expected.is_vacuous))
        elif main.expected.is_vacuous:
            self.give_up("values", VACUOUS if main.seen.forms else NO_VALUES)

    def undecided(self, names: str) -> str:
        """What to call the variants of these names when they got no verdict."""
        return names

    def _note_left_over(self) -> None:
        left, tried = self.search.left, self.search.tried
        reasons: dict[str, list[V]] = {}
        for each in tried:
            if each.verdict.status == "untested":
                reasons.setdefault(each.verdict.detail, []).append(each.variant)
        for reason, variants in reasons.items():
            names = join_words(list(dict.fromkeys(variant.name for variant in variants)))
            self.untested.append(Untested(self.undecided(names), reason, any(map(self.is_common, variants))))
        if left:
            has_hung = self.runner.hangs >= MAX_HANGS
            self.seconds_needed = 0 if has_hung else self.search.seconds_needed
            reason = (
                "too many earlier runs had hung." if has_hung else self.runner.allowance.shortfall(self.seconds_needed)
            )
            what = f"{len(left)} of {plural(len(left) + len(tried), self.noun)}"
            self.untested.append(Untested(what, reason, any(map(self.is_common, left))))

    def seconds_for_everything(self) -> float:
        return self.usual_runs * (self.runner.run_seconds + 0.01)

    def run(self) -> Result:
        try:
            self.explore()
        except OutOfTime:
            self.seconds_needed = self.seconds_for_everything()
            self.give_up(self.title, self.runner.allowance.shortfall(self.seconds_needed))
        self._note_left_over()
        tried = [each for each in self.search.tried if each.verdict.status != "skipped"]
        found = self.findings()
        passed = sum(each.verdict.status == "ok" for each in tried)
        if not (passed or self.search.faults or any(item.essential for item in self.untested)):
            self.give_up(self.title, f"no {self.noun} could be judged.")
        is_whole = not any(item.essential for item in self.untested)
        return self.examination.result(
            self.investigation,
            self.summary(tried, passed, found),
            decided=is_whole or bool(self.search.faults),
            findings=found,
            untested=[replace(item, essential=item.essential and self.is_required) for item in self.untested],
            details={"judged": passed, "seconds_needed": self.seconds_needed, **self.details},
            rows=self.rows(),
        )

    def summary(self, tried: list[Tried[V]], passed: int, found: list[Finding]) -> str:
        total = plural(len(tried), self.noun)
        faulty = sum(each.verdict.status in FAULTS for each in tried)
        imprecise = sum(each.verdict.status == "imprecise" for each in tried)
        if any(finding.severity == "error" for finding in found):
            if found[0].data.get("as_given"):
                return f"WRONG with your inputs as they are, and in {faulty} of {total}."
            return f"WRONG in {faulty} of {total}."
        if faulty > imprecise and any(finding.severity == "warning" for finding in found):
            return f"Another answer in {faulty} of {total}."
        if any(item.essential for item in self.untested):
            return f"NOT CHECKED in full: no fault in {plural(passed, self.noun)}." if passed else "NOT CHECKED."
        if imprecise:
            return f"Correct in {passed} of {total}, and imprecise in {imprecise}."
        if passed < (planned := len(tried) + len(self.search.left)):
            return f"Correct in {passed} of {plural(planned, self.noun)}."
        return f"Correct in {'all' if passed > 1 else 'its'} {total}."


def retests(result: Result, finding: Finding) -> bool:
    """Whether this result would have shown the finding, had its cause still been there."""
    judged = [row for row in result.rows if row.get("status") not in (None, "untested", "skipped")]
    return any(row.get("variant") == finding.data.get("variant", row.get("variant")) for row in judged)
