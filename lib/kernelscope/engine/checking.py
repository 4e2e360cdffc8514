"""The frame of a check: it runs the search, and enters every variant, value and fault in the ledger."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Generic

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.engine import as_given, failures, findings, repro
from kernelscope.engine.cause import MAX_CAUSES, Cause, causes_of
from kernelscope.engine.conclusion import left_out, result_of
from kernelscope.engine.dimensions.finder import Dimensions
from kernelscope.engine.dimensions.resizing import Resized
from kernelscope.engine.entries import enter_values, enter_variants
from kernelscope.engine.examination import Examination
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge
from kernelscope.engine.observe import is_heavy
from kernelscope.engine.references import Reference
from kernelscope.engine.scripts.program import recorded_program
from kernelscope.engine.scripts.shrinking import NEVER_ENDS, NOT_TRACED, Script, script_for
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.search import Group, Search, Tried, is_like
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.variant import Ref, V, Variant
from kernelscope.engine.verdict import CONCLUSIVE, FAULTS, OF_VALUES, Verdict
from kernelscope.results import ledger
from kernelscope.results.finding import Finding
from kernelscope.results.ledger import Entry, Fault, Ledger, Reason, When
from kernelscope.results.result import Result
from kernelscope.worker.runner import OutOfTime, Runner

DAMAGED = "a process crashed after several runs, and none of them does that alone. The call may corrupt memory."
FOR_INFERENCE = " For inference, check it under torch.no_grad()."
IN_EVAL = "the model is large and in eval mode. If you train it, call train(), or name the check."
NO_REMEDY = "Until that is fixed, do not run it {}."


class Checking(Generic[V]):
    """A check hands its variants to the search in `explore`. Each fault then gets a cause, a script and a remedy.

    A subclass's docstring is that of its public function.
    """

    name: ClassVar[str]  # as `only` and `skip` take it
    title: ClassVar[str]  # what it varies
    noun: ClassVar[str]  # for one variant

    # Whether it runs the call in a way that the user has shown no interest in, so that a pass does not wait for it.
    is_optional: ClassVar[bool] = False

    weight: ClassVar[float] = 1  # its claim on the time for what no pass waits for
    goes_first: ClassVar[bool] = False
    is_silent_if_unused: ClassVar[bool] = False  # it is for few calls, and others do not hear of it unless they ask
    needs_values: ClassVar[bool] = True  # so that a call that gives only zeros cannot pass

    # For the estimate of what is needed, when time ran out before the variants were known.
    usual_runs: ClassVar[int] = 400

    def __init__(self, examination: Examination) -> None:
        self.examination, self.finds_every_cause = examination, examination.finds_every_cause
        self.judge = Judge[V](examination.subject, replace(examination.runner), may_drop_gradients=True)
        self.judge.unrepeatable = examination.known.unrepeatable
        self.search = Search(self)
        self.ledger = Ledger(self.noun, examination.by_name)
        self.dimensions = Dimensions(self.subject, self.runner, Resized(), examination.known.forms)
        self.details: dict[str, Any] = {}
        self.main: Reference[V] | None = None

    @staticmethod
    def with_options(call: Call) -> tuple[Call, dict[str, Any]]:
        """Its keywords are those of the check's public function. It gives the call, and keywords for the class."""
        return call, {}

    @staticmethod
    def why_not(subject: Subject) -> str:
        """Why it does not apply to a call, or nothing if it does."""
        return "" if subject.operands or subject.behavior.ops else "it uses no tensors."

    @staticmethod
    def is_in_use(subject: Subject) -> bool | None:
        """For a check too slow to run unasked, whether the call already runs that way. If so, it is not silent."""
        return None

    @staticmethod
    def retests(result: Result, finding: Finding) -> bool:
        """Whether this result would have shown the finding, had its cause still been there, given the same inputs."""
        judged = {row.get("variant") for row in result.rows if row.get("status") in CONCLUSIVE}
        if "variant" in finding.data:
            return not judged.isdisjoint([finding.data["variant"], finding.data.get("first_variant", "")])
        return result.decided and bool(judged)

    def explore(self) -> None:
        raise NotImplementedError

    def remedies(self, group: Group[V]) -> Iterator[tuple[str, V]]:
        """Advice, the best first, each with the variant that follows it. Only one whose variant passes is given."""
        return iter(())

    def remedy(self, group: Group[V]) -> str | None:
        return next((advice for advice, remedied in self.remedies(group) if self.passes(remedied)), None)

    def faults(self) -> list[Fault]:
        return [self.fault(group, When.OTHER_MODE) for group in self.search.groups]

    def fault(
        self,
        group: Group[V],
        when: When,
        *,
        summary: str = "",
        advice: str = "",
        script: Script | None = None,
        **data: Any,
    ) -> Fault:
        """What a check does not give is made in the usual way."""
        tried, examination = group.smallest, self.examination
        return findings.fault_of(
            self.name,
            examination,
            group,
            when,
            summary=summary or findings.what_happens(self.subject, examination.name, tried.verdict, tried.variant.name),
            advice=advice or self.remedy(group) or NO_REMEDY.format(tried.variant.name),
            script=script or self.script(tried, group.place),
            repro=self.repro(tried.variant),
            **data,
        )

    def note(self, kind: str, summary: str, advice: str, when: When = When.REMARK, **data: Any) -> Fault:
        """A fault of the call as a whole, with no op for a cause."""
        return findings.fault_at(self.name, self.examination.name, kind, when, None, summary, advice, **data)

    def harness(self, tried: Tried[V], gradients: bool) -> Harness | None:
        """How a script runs the ops at fault in this variant and in its reference."""
        ours, theirs = tried.variant.plain(), tried.variant.reference().plain()
        return Harness.of(tried.verdict, ours, theirs, gradients=gradients) if ours and theirs else None

    def script(self, tried: Tried[V], place: Place | None) -> Script:
        if tried.verdict.status == "hang":
            return Script(why_not=NEVER_ENDS)
        if not (place and place.site.op):
            return Script(why_not=NOT_TRACED)
        if not (harness := self.harness(tried, place.backward)):
            return Script(why_not="such a run cannot be written in plain torch")
        record = partial(recorded_program, self.subject, tried.variant, place, harness.crashes)
        return script_for(record, harness, self.runner)

    def repro(self, variant: V) -> str | None:
        check = next(each for each in type(self).__mro__ if "name" in vars(each))
        return repro.of_variant(check, self.subject, variant)

    def replayed(self, variant: V, gradients: bool) -> Verdict:
        """The verdict on one variant, with no search before it."""
        reference = variant.reference()
        if gradients:
            self.learn_gradients(reference)
        main = self.judge.reference(reference) if variant.repeats else self.judge.first_reference(reference)
        return main if isinstance(main, Verdict) and variant == reference else self.verdict(variant)

    @property
    def subject(self) -> Subject:
        return self.judge.subject

    @property
    def runner(self) -> Runner:
        return self.judge.runner

    @property
    def is_large_inference(self) -> bool:
        """Then backward passes would take more time and memory than all else, and the user may never need them."""
        subject = self.subject
        is_inference = subject.reached.is_in_eval_mode and not self.examination.by_name
        return (subject.is_large or is_heavy(subject)) and is_inference

    def is_common(self, variant: V) -> bool:
        """Whether people meet it without meaning to."""
        return True

    def is_essential(self, reason: str) -> bool:
        """Whether a common variant that is not judged, for this reason, denies the pass."""
        is_our_failure = reason in (Reason.OUT_OF_TIME, Reason.RUN_FAILED, Reason.REFERENCE_FAILS)
        return self.examination.by_name or (is_our_failure and (self.examination.insists or not self.is_optional))

    def has_time_for(self, variant: V) -> bool:
        """What a pass waits for may take the whole allowance, and the rest this check's share of it."""
        spare = self.examination.spare
        return spare is None or spare.left > 0 or (self.is_common(variant) and self.is_essential(Reason.OUT_OF_TIME))

    def verdict(self, variant: V) -> Verdict:
        return self.judge.verdict(variant)

    def is_reported(self, tried: Tried[V]) -> bool:
        return tried.verdict.status in FAULTS

    def causes(self, tried: Tried[V]) -> list[Cause]:
        if tried.verdict.status in OF_VALUES:
            return causes_of(self.subject, self.runner, tried.variant, tried.verdict, every=self.finds_every_cause)
        place = failures.place_of(self.subject, self.runner, tried.variant, tried.verdict)
        return [Cause(place)] if place else []

    def may_share_a_cause(self, group: Group[V], tried: Tried[V]) -> bool:
        """For a variant that fails as this group's do. If it may, it is filed with them and is not narrowed."""
        has_the_tensors = set(group.smallest.variant.varied) <= set(tried.variant.varied)
        has_the_name = any(other.variant.name == tried.variant.name for other in group.showing)
        is_alike = (self.subject.is_large or is_like(group, tried)) and (has_the_name or not self.subject.is_small)
        return has_the_tensors and is_alike

    def kind_of(self, tried: Tried[V]) -> object:
        """Faults of different kinds stay apart, even at one op."""
        return tried.verdict.status

    def passes(self, remedied: V) -> bool:
        """Whether a remedy works. One that there is no time to judge does not."""
        with suppress(OutOfTime):
            return self.verdict(remedied).status == "ok"
        return False

    def is_an_alarm(self, kind: str, when: When) -> bool:
        """Whether such a fault is worth the seconds that a script takes."""
        severity = ledger.severity(kind, when, self.examination.by_name)
        return severity == "error" or (severity == "warning" and not self.subject.is_large)

    def label(self, variant: V) -> str:
        """What the ledger calls it."""
        return variant.name

    def row(self, tried: Tried[V]) -> dict[str, Any]:
        verdict, first = tried.verdict, tried.verdict.first
        return {
            "variant": tried.variant.name,
            "status": verdict.status,
            "where": first and first.ref.name(self.subject),
            "difference": first.share if first else self.judge.output_errors.get(tried.variant),
            "detail": verdict.detail or None,
        }

    def rows(self) -> list[dict[str, Any]]:
        return [{"check": "values", **self.row(tried)} for tried in self.search.tried]

    def leave_out(self, what: str, reason: Reason, detail: str, *, is_common: bool = True, seconds: float = 0) -> None:
        essential = is_common and self.is_essential(reason)
        self.ledger.not_judged(what, reason, detail, essential=essential, seconds=seconds)

    def learn_gradients(self, variant: Variant) -> None:
        known, failure = self.examination.known, ""
        of_weights = not (self.is_large_inference and is_heavy(self.subject))
        if self.subject.behavior.returns_graph and not of_weights:
            self.ledger.not_judged("the gradients of the weights", Reason.NOT_ASKED_FOR, IN_EVAL)
        if known.differentiated:
            self.judge.subject = self.subject.knowing(differentiated=known.differentiated)
        else:
            self.judge.subject, failure = with_gradients(self.subject, self.runner, variant, of_weights=of_weights)
            known.differentiated = self.subject.behavior.differentiated
        self.dimensions.subject = self.subject
        if failure:
            essential = self.subject.behavior.returns_graph
            detail = f"{findings.briefly(failure)}.{FOR_INFERENCE if essential else ''}"
            self.ledger.not_judged("gradients", Reason.REFERENCE_FAILS, detail, essential=essential)

    def main_reference(self, variant: V) -> Reference[V] | None:
        """The run whose values the ledger accounts for. If it crashes, that is a fault like any other."""
        known, runner = self.examination.known, self.runner
        is_known = known.repeats and self.subject.is_large
        main = self.judge.reference(variant) if is_known else self.judge.first_reference(variant)
        known.repeats = isinstance(main, Reference) and self.runner is runner
        if isinstance(main, Reference):
            self.main = main
        elif main.status in ("crash", "hang", "overrun"):
            self.search.add(Tried(variant, main))
        else:
            detail = f"the run that the others are compared with fails: {main.detail}"
            self.leave_out(self.title, Reason.REFERENCE_FAILS, detail)
        return self.main

    def _look_at_it_as_given(self) -> None:
        known, subject = self.examination.known, self.subject
        if not known.was_looked_at:
            weights = tuple(path for path, each in subject.operands.items() if each.requires_grad)
            with_gradients = subject.behavior.returns_graph and not (subject.is_large or subject.behavior.accumulates)
            probe = partial(as_given.not_a_number, subject.knowing(differentiated=weights), with_gradients)
            outcome = self.runner.run(probe, runs=WATCHED_RUNS)
            known.was_looked_at = True
            if outcome.value:
                self.ledger.faults.append(findings.of_nan(self.examination, outcome.value))

    def why_not_observed(self, ref: Ref, main: Reference[V]) -> tuple[Reason, str] | None:
        return None

    def is_a_clock(self, ref: Ref, main: Reference[V]) -> bool:
        """For a value that does not repeat: whether it only stands beside the answer, and may be a time."""
        known = self.examination.known
        if not (main.seen.is_plain(ref) or ref.kind == "stored") or main.seen.forms.keys() <= self.judge.unrepeatable:
            return False
        with suppress(OutOfTime):
            if known.reads_a_clock is None:
                known.reads_a_clock = self.runner.run(partial(as_given.reads_a_clock, self.subject), runs=20).value
        return bool(known.reads_a_clock)

    def seconds_for_everything(self) -> float:
        return self.usual_runs * (self.runner.run_seconds + 0.01)

    def _search(self) -> None:
        try:
            self._look_at_it_as_given()
            self.explore()
        except OutOfTime:
            self.leave_out(self.title, Reason.OUT_OF_TIME, "", seconds=self.seconds_for_everything())
        try:
            if self.finds_every_cause and self.search.groups:
                self.search.find_the_other_causes()
                if self.runner.allowance.left <= 0:
                    raise OutOfTime
        except OutOfTime:
            seconds = self.seconds_for_everything()
            self.ledger.not_judged("further causes", Reason.OUT_OF_TIME, "", essential=True, seconds=seconds)
        if len(self.search.groups) >= MAX_CAUSES:
            self.ledger.not_judged("further causes", Reason.UNEXPLAINED, f"the search ends at {MAX_CAUSES} of them.")

    def when_intermittent(self) -> When:
        return When.ORDINARY

    def run(self) -> Result:
        self._search()
        self.ledger.faults += self.faults()
        while crashes := self.runner.crashed_once:
            self.search.intermittent.append(Tried(Variant(), Verdict("crash", crashes.pop(), is_intermittent=True)))  # type: ignore[arg-type]
            self.ledger.entries.append(Entry("one run", "differed", "crash", intermittent=True))
        for tried in {each.verdict.status: each for each in reversed(self.search.intermittent)}.values():
            self.ledger.faults.append(findings.of_intermittent(self.examination, tried, self.when_intermittent()))
        enter_variants(self)
        if self.main:
            enter_values(self, self.main)
        return result_of(type(self), self.examination, self.ledger, details=self.details, rows=self.rows())


def run(check: type[Checking[Any]], examination: Examination, **options: Any) -> Result:
    """If one run has damaged its worker and a later one crashed, each is made twice, so that the culprit crashes."""
    if reason := check.why_not(examination.subject):
        return left_out(check, examination, Reason.DOES_NOT_APPLY, reason, essential=False)
    processes = examination.runner.processes
    processes.was_damaged = False
    result = (first := check(examination, **options)).run()
    if not processes.was_damaged:
        return result
    processes.renew()
    processes.runs_twice = True
    try:
        second = check(examination, **options).run()
    finally:
        processes.runs_twice = False
    if any(finding.kind == "crash" for finding in second.findings):
        missing = (each for each in result.findings if each.cause not in [other.cause for other in second.findings])
        return replace(second, findings=[*second.findings, *missing])
    first.ledger.not_judged(check.title, Reason.UNEXPLAINED, DAMAGED)
    return result_of(check, examination, first.ledger, details=first.details, rows=result.rows)
