"""Every correctness check. `check`, `investigate`, the atlas and `diff` know them only from here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelscope.calls.subject import Subject
from kernelscope.checks.empty import check as empty
from kernelscope.checks.layouts import check as layouts
from kernelscope.engine.examination import Examination
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

DAMAGED = "a process crashed after several runs, and none of them does that alone. The call may corrupt memory."


@dataclass(frozen=True)
class Check:
    """Its result has `judged`, the variants that it judged, and `seconds_needed` for those left, in `details`."""

    name: str  # as `only` and `skip` take it
    title: str
    investigation: str
    why_not: Callable[[Subject], str]  # why it does not apply to a call, or nothing if it does
    run: Callable[[Examination], Result]
    retests: Callable[[Result, Finding], bool]  # whether a result of it would have shown a finding of it
    weight: float  # its claim on the allowance

    def result(self, examination: Examination) -> Result:
        if reason := self.why_not(examination.subject):
            untested = [Untested(self.title, reason, essential=examination.by_name)]
            return examination.result(self.investigation, "It does not apply.", decided=False, untested=untested)
        processes = examination.runner.processes
        processes.was_damaged = False
        result = self.run(examination)
        return self._again(examination, result) if processes.was_damaged else result

    def _again(self, examination: Examination, first: Result) -> Result:
        """Some run has damaged its worker, and a later one crashed. Made twice over, the culprit crashes itself."""
        processes = examination.runner.processes
        processes.renew()
        processes.runs_twice = True
        try:
            second = self.run(examination)
        finally:
            processes.runs_twice = False
        if any(finding.kind == "crash" for finding in second.findings):
            return second
        summary = first.summary if first.decided and not first.ok else "NOT CHECKED in full."
        return replace(first, summary=summary, untested=[Untested(self.title, DAMAGED, True), *first.untested])


LAYOUTS = Check("layouts", "other layouts", layouts.INVESTIGATION, layouts.why_not, layouts.run, layouts.retests, 3)
EMPTY = Check("empty", "empty inputs", empty.INVESTIGATION, empty.why_not, empty.run, empty.retests, 1)

# In the order in which their results are shown.
CHECKS = {check.name: check for check in (LAYOUTS, EMPTY)}
