"""Every correctness check. `check`, `investigate`, the atlas and `diff` know them only from here."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from kernelscope.calls.subject import Subject
from kernelscope.checks.batch import check as batch
from kernelscope.checks.compile import check as compiled
from kernelscope.checks.empty import check as empty
from kernelscope.checks.layouts import check as layouts
from kernelscope.checks.precision import check as precision
from kernelscope.checks.repeat import check as repeat
from kernelscope.engine.checking import retests
from kernelscope.engine.examination import Examination
from kernelscope.errors import unknown_name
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
    is_basic: bool = False  # no pass is earned without it, so it is served before the others

    def skipped(self, examination: Examination, summary: str, reason: str) -> Result:
        untested = [Untested(self.title, reason, essential=examination.by_name)]
        return examination.result(self.investigation, summary, decided=False, untested=untested)

    def result(self, examination: Examination) -> Result:
        if reason := self.why_not(examination.subject):
            return self.skipped(examination, "It does not apply.", reason)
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


LAYOUTS = Check(
    "layouts", "other layouts", layouts.INVESTIGATION, layouts.why_not, layouts.run, layouts.retests, 3, True
)
EMPTY = Check("empty", "empty inputs", empty.INVESTIGATION, empty.why_not, empty.run, empty.retests, 1, True)
BATCH = Check("batch", "other batches", batch.INVESTIGATION, batch.why_not, batch.run, retests, 2)
COMPILE = Check("compile", "compiled code", compiled.INVESTIGATION, compiled.why_not, compiled.run, retests, 4)
PRECISION = Check("precision", "half precision", precision.INVESTIGATION, precision.why_not, precision.run, retests, 3)
REPEAT = Check("repeat", "repeated runs", repeat.INVESTIGATION, repeat.why_not, repeat.run, retests, 1.5)

# In the order in which their results are shown.
CHECKS = {check.name: check for check in (LAYOUTS, EMPTY, BATCH, COMPILE, PRECISION, REPEAT)}

Names = str | Iterable[str] | None


def named(names: Names, also: Sequence[str] = ()) -> list[str]:
    """As people type them, in a list or in one string."""
    words = re.findall(r"[^\s,;]+", names) if isinstance(names, str) else list(map(str, names or ()))
    words = [word.strip().lower().removeprefix("check_") for word in words]
    for word in words:
        if word not in (*CHECKS, *also):
            raise unknown_name("check", word, (*CHECKS, *also))
    return words
