"""Both checks on one operator.

A process for each probe would take hours. So all of an operator's probes first share one process, and only a sample
that shows something there is checked again with the usual isolation. No finding is reported from the shared process.
"""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from kernelscope.errors import describe_exception, shorten
from kernelscope.measure.isolation import Outcome, isolate
from kernelscope.probes.atlas import samples
from kernelscope.probes.atlas.entries import CHECKS, UNTESTED, Entry
from kernelscope.probes.atlas.samples import Sample
from kernelscope.probes.empty import check as empty
from kernelscope.probes.layouts import check as layouts
from kernelscope.probes.layouts.search import Isolate
from kernelscope.results.finding import SEVERITIES, Finding, Untested
from kernelscope.results.result import Result

CHECK_SECONDS = 60
SILENCE_SECONDS = 10

# These are documented to act on strides and storage, so another layout is rightly another answer or an exception.
ABOUT_STORAGE = re.compile(r"as_strided.*|resize_(as_)?|view(_as(_complex)?)?")

# These are documented to leave new memory unwritten.
RESIZING = re.compile(r"resize_(as_)?")

T = TypeVar("T")
Job = tuple[str, int]  # a check, and a position among the chosen samples


@dataclass(frozen=True)
class _Checked:
    """One check of one sample. `judged` counts the inputs that got a verdict, values included."""

    judged: int = 0
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)


def _in_this_process(probe: Callable[[], T], *, timeout: float) -> Outcome[T]:
    try:
        return Outcome("done", 0, probe())
    except Exception as error:
        return Outcome("raised", 0, message=describe_exception(error))


def _standalone(finding: Finding, name: str, check: str, sample: Sample) -> Finding:
    data = {"operator": name, "check": check, "sample": sample.index, "call": shorten(str(sample))}
    return replace(finding, data=data | finding.data, repro=f"{sample.setup}\n{finding.repro}")


def _judged(result: Result) -> int:
    if result.ok and any(item.what == "values" for item in result.untested):
        return 0
    return sum(row["status"] not in ("untested", "skipped") for row in result.rows)


def _check(name: str, check: str, sample: Sample, run_probe: Isolate) -> _Checked:
    if check == "layouts":
        result = layouts.host(sample.call, name, False, CHECK_SECONDS, run_probe)
    else:
        result = empty.host(sample.call, name, CHECK_SECONDS, run_probe)
    if isinstance(result, str):
        return _Checked(untested=[Untested(f"sample {sample.index}", f"it fails as given. {result}")])
    findings = [_standalone(finding, name, check, sample) for finding in result.findings if finding.severity != "note"]
    return _Checked(_judged(result), findings, result.untested)


def _jobs(name: str, chosen: Sequence[Sample]) -> list[Job]:
    jobs = [] if ABOUT_STORAGE.fullmatch(name) else [("layouts", at) for at in range(len(chosen))]
    emptied = () if RESIZING.fullmatch(name) else chosen
    return jobs + [("empty", at) for at, sample in enumerate(emptied) if sample.has_dimensions]


def _outline(name: str) -> tuple[list[Job], list[bool]]:
    chosen = samples.choose(name)
    return _jobs(name, chosen), [sample.has_out for sample in chosen]


def _screen(name: str) -> tuple[dict[Job, _Checked], list[bool]]:
    chosen = samples.choose(name)
    results = {(check, at): _check(name, check, chosen[at], _in_this_process) for check, at in _jobs(name, chosen)}
    return results, [sample.has_out for sample in chosen]


def _one(name: str, job: Job, run_probe: Isolate) -> Outcome[_Checked]:
    return isolate(lambda: _check(name, job[0], samples.choose(name)[job[1]], run_probe), timeout=SILENCE_SECONDS)


def _screened(name: str) -> tuple[dict[Job, _Checked | None], list[bool], str]:
    """Each job's outcome, or None if it ended its process; which samples have `out=`; and why there are none."""
    if whole := isolate(partial(_screen, name), timeout=SILENCE_SECONDS).value:
        return dict(whole[0]), whole[1], ""
    outline = isolate(partial(_outline, name), timeout=SILENCE_SECONDS)
    jobs, outs = outline.value or ([], [])
    return {job: _one(name, job, _in_this_process).value for job in jobs}, outs, outline.message


def _why_not_run(name: str, check: str, failure: str) -> str:
    if failure:
        return f"making its samples failed: {failure}"
    if (ABOUT_STORAGE if check == "layouts" else RESIZING).fullmatch(name):
        return "it is documented to depend on the strides or the storage."
    return "torch has no CPU sample for it with an input tensor to vary."


def examine(name: str) -> Entry:
    start, (screened, outs, failure) = time.perf_counter(), _screened(name)
    findings, judged, untested = dict[str, Finding](), dict.fromkeys(CHECKS, 0), dict[tuple[str, str], Untested]()
    for job, checked in screened.items():
        if checked is None or any(finding.key not in findings for finding in checked.findings):
            outcome = _one(name, job, isolate)
            checked = outcome.value or _Checked(untested=[Untested("a sample", f"as given, it {outcome.message}.")])
            findings = {finding.key: finding for finding in checked.findings} | findings
        judged[job[0]] += checked.judged
        for item in checked.untested:
            untested.setdefault((job[0], item.reason), Untested(f"{name}, {job[0]}, {item.what}", item.reason))
    row: dict[str, Any] = {"operator": name, "samples": outs.count(False), "out_forms": outs.count(True)}
    for check in CHECKS:
        if all(job[0] != check for job in screened):
            untested[check, ""] = Untested(f"{name}, {check}", _why_not_run(name, check, failure))
        found = {finding.severity for finding in findings.values() if finding.data["check"] == check}
        row[check] = min(found, key=SEVERITIES.index, default="ok" if judged[check] else UNTESTED)
    row |= {"inputs": sum(judged.values()), "seconds": time.perf_counter() - start}
    return Entry(row, sorted(findings.values(), key=lambda finding: finding.key), [*untested.values()])
