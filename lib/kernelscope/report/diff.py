"""Findings that are new, gone or changed between two saved runs, and what differs between their machines."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelscope.checks.batch.findings import TRAINING
from kernelscope.checks.registry import CHECKS
from kernelscope.engine.checking import Checking
from kernelscope.engine.verdict import OF_VALUES
from kernelscope.grouping import grouped
from kernelscope.measure import machine
from kernelscope.measure.statistics import Ratio
from kernelscope.profile.layouts.layout_costs import SLOW
from kernelscope.profile.scans.thread_readings import MATERIAL
from kernelscope.quantities import format_bytes, join_words, plural, some
from kernelscope.results.finding import SEVERITIES, Finding, Untested
from kernelscope.results.opening import topic
from kernelscope.results.result import Result

UNPAIRED = "Times from separate runs are not paired, so only the ratios measured within each run are compared."
SAME_INPUTS = (
    "Inputs count as the same if their shapes, dtypes, rough scale and constants agree, as far as both runs record "
    "them."
)
UNFINISHED = "the rest of the notebook"  # what the saved result of a failed notebook lists as untested
NEW, GONE, CHANGED, SAME, UNKNOWN = "new", "gone", "changed", "unchanged", "not retested"
ORDER = (NEW, CHANGED, GONE, UNKNOWN, SAME)

Row = dict[str, Any]


def _thread_row(row: Row) -> str:
    return f"{row.get('threads')} threads" + (f" at size {row['size']:,}" if row.get("size") else "")


# For the tables whose ratios mean the same in every run: how to name a row, and so to find it in the other run.
ROW_NAMES: dict[str, Callable[[Row, Row], str | None]] = {
    "compare": lambda row, first: None if row is first else f"{row.get('name')} against {first.get('name')}",
    "scan_threads": lambda row, first: _thread_row(row) if row.get("confirmed") else None,
    "try_changes": lambda row, first: row.get("change"),
    "speed_up": lambda row, first: row.get("change"),
    "measure_overlap": lambda row, first: f"{row.get('part')} at cap {row.get('cap')}",
}


def _covers_the_sizes(part: Result, finding: Finding) -> bool:
    """A case without a size has None for it."""
    sizes = [size for size in finding.data.get("sizes", ()) if size]
    measured = [row["size"] for row in part.rows if row.get("size")]
    is_covered = not sizes or (min(measured, default=math.inf) <= sizes[0] and sizes[-1] <= max(measured, default=0))
    return is_covered and part.decided and not part.untested


def _retests_threads(part: Result, finding: Finding) -> bool:
    if "threads" not in finding.data:
        return _covers_the_sizes(part, finding)
    return any(row.get("confirmed") and _thread_row(row) == _thread_row(finding.data) for row in part.rows)


def _retests_change(part: Result, finding: Finding) -> bool:
    """A run in which the change was faster too has not shown the gain to be absent."""
    verdicts = [row.get("verdict") for row in part.rows if row.get("change") == finding.data.get("change")]
    return verdicts[0] in ("same", "slower") if verdicts else part.decided and not part.untested


def _retests_trace(part: Result, finding: Finding) -> bool:
    """A run that saw the same event, below the share that makes it a finding, has not shown it to be absent."""
    events = ((row.get("event"), row.get("op")) for row in part.rows if row.get("avoidable") is not False)
    return part.decided and (finding.kind, finding.data.get("op")) not in events


def _retests_cost(part: Result, finding: Finding) -> bool:
    timed = [row for row in part.rows if row.get("check") == "timing"]
    least = min((row.get("copied_bytes") or 0 for row in timed), default=0)
    shows: dict[str, Callable[[Row], bool]] = {
        "slow_layout": lambda row: (row.get("high") or math.inf) > SLOW,
        "hidden_copy": lambda row: (row.get("copied_bytes") or 0) > least,
        "format_lost": lambda row: bool(row.get("format_lost")),
    }
    alike = [row for row in timed if row.get("layout") == finding.data.get("layout")]
    if finding.severity == "warning":  # it is about the layout that was passed, whichever that is in this run
        alike = [row for row in timed if row.get("given")]
    return bool(alike) and not any(map(shows[finding.kind], alike))


def _retests_rewrite(part: Result, finding: Finding) -> bool:
    """The notes have no variant. They come from inputs that `vary=False` leaves out."""
    was_varied = any(row.get("family") != "example" for row in part.rows)
    return Checking.retests(part, finding) and ("variant" in finding.data or was_varied)


def _retests(part: Result, finding: Finding) -> bool:
    """Whether this result would have shown the finding, had its cause been there."""
    for check in CHECKS.values():
        if part.investigation == f"check_{check.name}":
            is_cost = finding.kind in ("slow_layout", "hidden_copy", "format_lost")
            return _retests_cost(part, finding) if is_cost else check.retests(part, finding)
    rules = {"scan_threads": _retests_threads, "trace_model": _retests_trace, "same": _retests_rewrite}
    rules |= dict.fromkeys(("try_changes", "speed_up"), _retests_change)
    return rules.get(part.investigation, _covers_the_sizes)(part, finding)


def _is_alike(one: Row, other: Row) -> bool:
    """Two arguments. New draws of the same random input must pass, and the fewer they are, the more they vary."""
    least, most = sorted((one["scale"], other["scale"]))
    factor = 2 + 24 / (math.prod(one["shape"]) or 1)
    return (one["shape"], one["dtype"]) == (other["shape"], other["dtype"]) and most <= factor * least


def _has_the_inputs(part: Result, home: Result) -> bool:
    """Only checks record their arguments' scale and constants. The first release recorded nothing of them."""
    if len({each.details["constants"] for each in (part, home) if "constants" in each.details}) > 1:
        return False
    ours, theirs = (each.details.get("arguments") for each in (part, home))
    if ours is not None and theirs is not None:
        return len(ours) == len(theirs) and all(map(_is_alike, ours, theirs))
    without_names = r"\([\d, ]*\) \w+|\d+ more|\d+ step"
    ours, theirs = (re.findall(without_names, each.details.get("inputs", "")) for each in (part, home))
    return ours == theirs or not all("inputs" in each.details for each in (part, home))


def _compares_the_values(part: Result, home: Result, finding: Finding) -> bool:
    """An edit may rename a gradient, so any will do but those that were right in the finding's own run."""
    is_gradient = bool(finding.data.get("backward")) or str(finding.data.get("where")).endswith(".grad")
    before, after = (
        {
            each.what: each.state
            for each in result.ledger
            if each.is_value and each.what.endswith(".grad") == is_gradient
        }
        for result in (home, part)
    )
    if not (before and part.ledger and (is_gradient or finding.kind in OF_VALUES)):
        return True
    compared = [name for name, state in after.items() if state != "not judged"]
    if is_gradient and "differed" in before.values():
        return any(before.get(name) != "agreed" for name in compared)
    return bool(compared)


def _leaves(results: Sequence[Result]) -> Iterator[Result]:
    for result in results:
        inherited = {finding.key for part in result.parts for finding in part.findings}
        own = [finding for finding in result.findings if finding.key not in inherited]
        if own or result.rows or not result.parts:
            yield replace(result, findings=own)
        yield from _leaves(result.parts)


def _ratio(figures: Row) -> Ratio | None:
    values = [value for name in ("ratio", "low", "high") if isinstance(value := figures.get(name), int | float)]
    return Ratio(*values) if len(values) == 3 else None


def _moved(before: Ratio, after: Ratio) -> bool:
    """An interval covers the noise within one run. Between runs there is more, so the two must lie well apart."""
    return after.low > MATERIAL * before.high or before.low > MATERIAL * after.high


@dataclass(frozen=True)
class _Found:
    finding: Finding
    home: Result

    @property
    def names_its_op(self) -> bool:
        """A finding of the first release has no cause, and one may have run out of time before its op was found."""
        op = self.finding.data.get("op")
        return bool(op) and self.finding.cause != self.finding.key and f":{op}" in self.finding.cause

    def matches(self, other: "_Found") -> bool:
        own, others = ({found.finding.key, *found.finding.data.get("keys", ())} for found in (self, other))
        if not (self.names_its_op and other.names_its_op):
            return not own.isdisjoint(others)
        # One op can raise for several reasons, and the key has the exception's words.
        # Two ops of one name in one module may do different harm, as to the padding and to other samples.
        whys = {found.finding.data.get("why") for found in (self, other)} - {None}
        is_told_by_key = self.finding.kind in ("raises", "refuses") or len(whys) > 1
        is_same_symptom = not is_told_by_key or not own.isdisjoint(others)
        return is_same_symptom and (self.home.subject, self.finding.cause) == (other.home.subject, other.finding.cause)

    def is_graded_like(self, other: "_Found") -> bool:
        """The first release gave some findings another severity for the same behaviour."""
        both = (self.finding, other.finding)
        if self.finding.kind in ("hidden_copy", "format_lost"):
            return False  # their severity follows a timing, which the next run may not repeat
        return self.names_its_op == other.names_its_op and len({each.cause == each.key for each in both}) == 1

    def is_worse_than(self, other: "_Found") -> bool:
        rank, others_rank = (SEVERITIES.index(found.finding.severity) for found in (self, other))
        return (self.is_graded_like(other) and rank < others_rank) or self.has_surfaced_since(other)

    def has_surfaced_since(self, other: "_Found") -> bool:
        """It took another input to show it then, and now the call's own do."""
        return other.finding.data.get("as_given") is False and bool(self.finding.data.get("as_given"))


def _how_changed(earlier: _Found, later: _Found) -> str:
    before, after, how = earlier.finding, later.finding, []
    if before.severity != after.severity and later.is_graded_like(earlier):
        how.append(f"{before.severity} became {after.severity}")
    if later.has_surfaced_since(earlier):
        how.append("your own inputs now show it")
    old, new = _ratio(before.data), _ratio(after.data)
    comparable = all(before.data.get(name) == after.data.get(name) for name in ("size", "layout", "change", "cap"))
    if old and new and comparable and _moved(old, new):
        how.append(f"{old} became {new}")
    if before.data.get("bytes") != after.data.get("bytes"):
        how.append(" became ".join(format_bytes(finding.data.get("bytes") or 0) for finding in (before, after)))
    return join_words(how)


class _Run:
    def __init__(self, results: Sequence[Result]) -> None:
        self.parts = list(_leaves(results))
        self.subjects = some(list(dict.fromkeys(part.subject for part in self.parts)), "subject")
        self.failures = [item for result in results for item in result.untested if item.what == UNFINISHED]
        found = (_Found(finding, part) for part in self.parts for finding in part.findings)
        alike = grouped(((each.home.subject, each.finding.key, each.finding.cause), each) for each in found)
        self.found = [max(same, key=lambda each: bool(each.finding.data.get("as_given"))) for same in alike.values()]
        self.ratios = {
            (part.investigation, part.subject, name): ratio
            for part in self.parts
            if part.investigation in ROW_NAMES
            for row in part.rows
            if (ratio := _ratio(row)) and (name := ROW_NAMES[part.investigation](row, part.rows[0]))
        }

    def like(self, other: Result) -> list[Result]:
        return [
            part for part in self.parts if (part.investigation, part.subject) == (other.investigation, other.subject)
        ]

    def each_time(self, found: _Found) -> Iterator[_Found]:
        """Results of one name may have met one fault on different inputs."""
        for part in self.like(found.home):
            for finding in part.findings:
                if (finding.key, finding.cause) == (found.finding.key, found.finding.cause):
                    yield _Found(finding, part)

    def match(self, other: _Found) -> _Found | None:
        return next((found for found in self.found if found.matches(other)), None)

    def why_not_retested(self, found: _Found, its_run: "_Run") -> str:
        """Words that follow this run's name, or none if it would have shown the finding."""
        home, finding = found.home, found.finding
        parts, peers = ([each for each in run.like(home) if _has_the_inputs(each, home)] for run in (self, its_run))
        if not parts:
            return "had other inputs" if self.like(home) else "did not make that test"
        if len(parts) < len(peers):
            return f"has fewer results named {home.subject}, and may lack this one. Give each a name of its own"
        is_of_the_mode = finding.data.get("why") == TRAINING  # then eval mode is the mend
        for term in ("reference", "tolerance") if is_of_the_mode else ("reference", "tolerance", "mode"):
            if len({each.details[term] for each in (home, *parts) if term in each.details}) > 1:
                return f"had another {term}"
        if not all(_retests(part, finding) for part in parts):
            return "did not make that test, or did not complete it"
        if not all(_compares_the_values(part, home, finding) for part in parts):
            return "did not compare those values or gradients"
        return ""

    def fact(self, name: str) -> str:
        values = dict.fromkeys(str(part.machine[name] or "none") for part in self.parts if name in part.machine)
        return ", ".join(format_bytes(int(v)) if name.endswith("bytes") else v for v in values) or "unknown"


class _Diff:
    def __init__(self, a: _Run, b: _Run) -> None:
        self.a, self.b = a, b
        self.rows: list[Row] = []
        self.findings: list[Finding] = []
        self.untested: list[Untested] = []

    def _add_row(self, found: _Found, status: str, how: str = "") -> None:
        finding = found.finding
        are_several = len({part.subject for part in (*self.a.parts, *self.b.parts)}) > 1
        named = f"{found.home.subject}: "
        summary = named + finding.summary.removeprefix(named) if are_several else finding.summary
        described = {"kind": finding.kind, "severity": finding.severity, "summary": summary}
        self.rows.append(
            {"what": "finding", "name": finding.key, "cause": finding.cause, "status": status, **described, "how": how}
        )

    def of_run_b(self, found: _Found) -> None:
        finding = replace(found.finding, summary=f"New in B: {found.finding.summary}")
        if earlier := self.a.match(found):
            how = _how_changed(earlier, found)
            self._add_row(found, CHANGED if how else SAME, how)
            if found.is_worse_than(earlier):
                self.findings.append(finding)
        elif why_not := self.a.why_not_retested(found, self.b):
            self._add_row(found, NEW, f"run A {why_not}")
            # Advice that A never tested may well have held for it too. An error, or a check that has worsened, counts.
            has_worsened = "when" in finding.data and any(part.decided for part in self.a.like(found.home))
            counts = finding.severity == "error" or has_worsened
            self.findings.append(finding if counts else replace(finding, severity="note"))
        else:
            self._add_row(found, NEW)
            self.findings.append(finding)

    def only_in_run_a(self, found: _Found) -> None:
        reasons = (self.b.why_not_retested(each, self.a) for each in self.a.each_time(found))
        if why_not := next(filter(None, reasons), ""):
            self._add_row(found, UNKNOWN, f"run B {why_not}")
            finding, home = found.finding, found.home
            about = topic(home.investigation, home.details.get("topic", ""))
            what = f"run A's {finding.label} on {home.subject} ({about})"
            self.untested.append(Untested(what, f"run B {why_not}.", finding.label == "error" and not finding.is_story))
        else:
            self._add_row(found, GONE)

    def ratio_rows(self) -> Iterator[Row]:
        for key, before in self.a.ratios.items():
            if after := self.b.ratios.get(key):
                figures = {f"{name}_a": value for name, value in vars(before).items()}
                figures |= {f"{name}_b": value for name, value in vars(after).items()}
                how = f"{before.against()} became {after.against()}" if _moved(before, after) else ""
                status = CHANGED if how else SAME
                yield {"what": "ratio", "name": f"{key[1]}: {key[2]}", "status": status, **figures, "how": how}

    def note_undecided(self) -> None:
        a, b = self.a, self.b
        for failure in b.failures:
            self.untested.insert(0, Untested("the rest of run B", f"it did not finish. {failure.reason}", True))
        if not any(part.decided and any(other.decided for other in a.like(part)) for part in b.parts):
            reason = "no investigation reached a verdict on the same function or model in both runs."
            self.untested.insert(0, Untested("every comparison", reason, essential=True))
        for part in b.parts:
            if any(item.essential for item in part.untested) and not part.decided and a.like(part):
                reason = "run B reached no verdict on it, so a new fault may have gone unseen."
                self.untested.append(Untested(f"{part.investigation} of {part.subject}", reason, essential=True))


def diff(run_a: Sequence[Result], run_b: Sequence[Result]) -> Result:
    """Its findings are those of B that A lacks, or that have grown more severe. The rest is in the table."""
    a, b = _Run(run_a), _Run(run_b)
    compared = _Diff(a, b)
    for found in b.found:
        compared.of_run_b(found)
    for found in a.found:
        if not b.match(found):
            compared.only_in_run_a(found)
    compared.note_undecided()
    findings, ratios = (
        sorted(rows, key=lambda r: ORDER.index(r["status"])) for rows in (compared.rows, compared.ratio_rows())
    )
    counts = Counter(row["status"] for row in findings)
    tally = join_words([f"{counts[status]} {status}" for status in ORDER if counts[status] or status in (NEW, GONE)])
    summary = f"Findings: {tally}."
    if errors := sum(found.finding.label == "error" for found in b.found if a.match(found)):
        summary += f" Run B still has {plural(errors, 'error')}."
    if ratios:
        moved = sum(row["status"] == CHANGED for row in ratios)
        summary += f" Of {plural(len(ratios), 'ratio')} that both measured, {moved or 'none'} clearly changed."
    if not (are_related := any(map(a.like, b.parts))):
        summary = "NOT COMPARED: the runs have no test in common."
        if a.subjects != b.subjects:
            summary += f" A has {a.subjects}, and B {b.subjects}."
            summary += " If they are versions of one function, give them one name."
    names = dict.fromkeys(name for part in (*a.parts, *b.parts) for name in part.machine if name != "date")
    differing = {
        name.removesuffix("_bytes"): [a.fact(name), b.fact(name)] for name in names if a.fact(name) != b.fact(name)
    }
    return Result(
        investigation="diff",
        subject="run B against run A",
        summary=summary,
        decided=are_related,
        machine=machine.facts(),
        findings=compared.findings if are_related else [],
        untested=list(dict.fromkeys(compared.untested)),
        details={"machines": differing, "caution": f"{SAME_INPUTS} {UNPAIRED}"},
        rows=findings + ratios,
    )
