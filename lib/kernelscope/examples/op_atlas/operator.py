"""The checks of one operator.

A worker for each sample would take long. So all of an operator's probes first share one process, and only a sample
that shows something there is checked again with the usual isolation. No finding is reported from the shared process.
"""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from kernelscope.call.subject import FailsAsGiven, Subject
from kernelscope.checks.batch.findings import SQUEEZED
from kernelscope.checks.registry import CHECKS
from kernelscope.engine import checking
from kernelscope.engine.examination import Examination, begin
from kernelscope.errors import shorten
from kernelscope.examples.op_atlas import samples
from kernelscope.examples.op_atlas.entries import UNTESTED, AtlasEntry, untested_in
from kernelscope.examples.op_atlas.samples import Sample
from kernelscope.results.finding import SEVERITIES, Finding, Untested
from kernelscope.worker.processes import Isolated, Processes
from kernelscope.worker.runner import Allowance, Runner
from kernelscope.worker.watching import Limits, Outcome

CHECK_SECONDS = 180
SILENCE = Limits(timeout=10)

# The operators that a check leaves out. Some are documented to act on strides and storage, so another layout is
# rightly another answer or an exception. Some are documented to leave new memory unwritten.
EXEMPT = {
    "layouts": re.compile(r"as_strided.*|resize_(as_)?|view(_as(_complex)?)?"),
    "empty": re.compile(r"resize_(as_)?"),
}
EXEMPT_FROM_OTHERS = re.compile(r"as_strided.*|resize_(as_)?|(new_)?empty.*")

# These checks get all of an operator's samples. The others get the first few, and none with `out=`.
USUAL_CHECKS = ("layouts", "empty")
FIRST_SAMPLES = 2
FEWER_SAMPLES = {"compile": 1}  # each takes a quarter of a minute

# An operator that refuses an input, or gives NaN for an undefined answer, does so on purpose.
# Nor is rounding a fault of an operator, or a graph break.
DELIBERATE = ("refuses", "undefined", "nan", "rounding", "graph_break")

NO_BATCH = "it works along its first dimension, which is then no batch."

Job = tuple[str, int]  # a check, and a position among the chosen samples


@dataclass(frozen=True)
class _Checked:
    """One check of one sample. `judged` counts the inputs that got a verdict, values included."""

    judged: int = 0
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)


def _standalone(finding: Finding, name: str, check: str, sample: Sample) -> Finding:
    data = {"operator": name, "check": check, "sample": sample.index, "call": shorten(str(sample))}
    return replace(finding, data=data | finding.data, repro=finding.repro and f"{sample.setup}\n{finding.repro}")


def _has_no_batch(finding: Finding) -> bool:
    """An operator that keeps its rows apart at one size, and gives them other values at another, does have a fault."""
    is_by_size_alone = set(finding.data.get("varied", ())) <= {"size"}
    return finding.kind == "raises" or finding.data.get("why") == SQUEEZED or not is_by_size_alone


def _check(name: str, check: str, sample: Sample, *, isolated: bool) -> _Checked:
    call = sample.call
    try:
        with Isolated(call) if isolated else Processes() as processes:
            begun = begin(Subject.walked(call), name, Runner(Allowance(CHECK_SECONDS), processes), by_name=True)
            if not isinstance(begun, Examination):
                return _Checked(untested=[Untested("a sample", f"as given, it {begun.message}.")])
            result = checking.run(CHECKS[check], begun)
    except FailsAsGiven as failure:
        return _Checked(untested=[Untested(f"sample {sample.index}", f"it fails as given. {failure}")])
    if check == "batch" and any(map(_has_no_batch, result.findings)):
        return _Checked(untested=[Untested(f"sample {sample.index}", NO_BATCH)])
    faults = (finding for finding in result.findings if finding.kind not in DELIBERATE)
    findings = [_standalone(finding, name, check, sample) for finding in faults]
    judged = sum(row.get("status") not in (None, "untested", "skipped") for row in result.rows) if result.decided else 0
    return _Checked(judged, findings, result.untested)


def _is_exempt(name: str, check: str) -> bool:
    return bool(EXEMPT.get(check, EXEMPT_FROM_OTHERS).fullmatch(name))


def _takes(check: str, position: int, sample: Sample) -> bool:
    if check not in USUAL_CHECKS:
        return position < FEWER_SAMPLES.get(check, FIRST_SAMPLES) and not sample.has_out
    return check != "empty" or sample.has_dimensions  # an `out=` is no input to empty


def _jobs(name: str, checks: Sequence[str], chosen: Sequence[Sample]) -> list[Job]:
    usable = (check for check in checks if not _is_exempt(name, check))
    return [(check, at) for check in usable for at, sample in enumerate(chosen) if _takes(check, at, sample)]


def _outline(name: str, checks: Sequence[str]) -> tuple[list[Job], list[bool]]:
    chosen = samples.choose(name)
    return _jobs(name, checks, chosen), [sample.has_out for sample in chosen]


def _screen(name: str, checks: Sequence[str]) -> tuple[dict[Job, _Checked], list[bool]]:
    chosen = samples.choose(name)
    jobs = _jobs(name, checks, chosen)
    results = {(check, at): _check(name, check, chosen[at], isolated=False) for check, at in jobs}
    return results, [sample.has_out for sample in chosen]


def _one(name: str, job: Job, processes: Processes, *, isolated: bool) -> Outcome[_Checked]:
    return processes.run_apart(lambda: _check(name, job[0], samples.choose(name)[job[1]], isolated=isolated), SILENCE)


def _screened(
    name: str, checks: Sequence[str], processes: Processes
) -> tuple[dict[Job, _Checked | None], list[bool], str]:
    """Each job's outcome, or None if it ended its process; which samples have `out=`; and why there are none."""
    if whole := processes.run_apart(partial(_screen, name, checks), SILENCE).value:
        return dict(whole[0]), whole[1], ""
    outline = processes.run_apart(partial(_outline, name, checks), SILENCE)
    jobs, outs = outline.value or ([], [])
    return {job: _one(name, job, processes, isolated=False).value for job in jobs}, outs, outline.message


def _why_not_run(name: str, check: str, failure: str) -> str:
    if failure:
        return f"making its samples failed: {failure}"
    if _is_exempt(name, check):
        return "it is documented to depend on the strides or the storage, or to leave memory unwritten."
    return "torch has no CPU sample for it with an input tensor to vary."


def examine(name: str, checks: Sequence[str], processes: Processes) -> AtlasEntry:
    start, (screened, outs, failure) = time.perf_counter(), _screened(name, checks, processes)
    findings, judged, untested = dict[str, Finding](), dict.fromkeys(checks, 0), dict[tuple[str, str], Untested]()
    for job, checked in screened.items():
        if checked is None or any(finding.key not in findings for finding in checked.findings):
            outcome = _one(name, job, processes, isolated=True)
            checked = outcome.value or _Checked(untested=[Untested("a sample", f"as given, it {outcome.message}.")])
            findings = {finding.key: finding for finding in checked.findings} | findings
        judged[job[0]] += checked.judged
        for item in checked.untested:
            untested.setdefault((job[0], item.reason), untested_in(name, job[0], item))
    row: dict[str, Any] = {"operator": name, "samples": outs.count(False), "out_forms": outs.count(True)}
    for check in checks:
        if all(job[0] != check for job in screened):
            untested[check, ""] = untested_in(name, check, Untested("", _why_not_run(name, check, failure)))
        found = {finding.severity for finding in findings.values() if finding.data["check"] == check}
        row[check] = min(found, key=SEVERITIES.index, default="ok" if judged[check] else UNTESTED)
    row |= {"inputs": sum(judged.values()), "seconds": time.perf_counter() - start}
    return AtlasEntry(row, sorted(findings.values(), key=lambda finding: finding.key), [*untested.values()])
