"""Findings that are new, gone or changed between two saved runs, and what differs between their machines."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kernelscope.measure import machine
from kernelscope.measure.statistics import Ratio
from kernelscope.probes.thread_readings import MATERIAL
from kernelscope.quantities import format_bytes, join_words
from kernelscope.results.finding import SEVERITIES, Finding, Untested
from kernelscope.results.result import Result

UNPAIRED = "Times from separate runs are not paired, so only the ratios measured within each run are compared."
NEW, GONE, CHANGED, SAME, UNKNOWN = "new", "gone", "changed", "unchanged", "not retested"

# For the tables whose ratios mean the same in every run: how to name a row, and so to find it in the other run.
ROW_NAMES: dict[str, Callable[[Result, dict[str, Any]], str | None]] = {
    "compare": lambda part, row: f"{row['name']} against {part.rows[0]['name']}" if row is not part.rows[0] else None,
    "scan_threads": lambda part, row: _thread_row(row) if row["confirmed"] else None,
    "try_changes": lambda part, row: row["change"],
    "measure_overlap": lambda part, row: f"{row['part']} at cap {row['cap']}",
}

Row = dict[str, Any]


def _thread_row(row: Row) -> str:
    return f"{row['threads']} threads" + (f" at size {row['size']:,}" if row["size"] else "")


def _leaves(results: Sequence[Result]) -> Iterator[Result]:
    for result in results:
        inherited = {finding.key for part in result.parts for finding in part.findings}
        own = [finding for finding in result.findings if finding.key not in inherited]
        if own or result.rows or not result.parts:
            yield replace(result, findings=own)
        yield from _leaves(result.parts)


def _retests(part: Result, finding: Finding) -> bool:
    """Whether this result would have shown the finding, had its cause still been there."""
    data, rows = finding.data, part.rows
    if part.investigation == "scan_threads" and "threads" in data:
        return any(row["confirmed"] and _thread_row(row) == _thread_row(data) for row in rows)
    if "sizes" in data and not any(data["sizes"][0] >= (row.get("size") or 0) for row in rows):
        return False
    if "sizes" in data and not any(data["sizes"][-1] <= (row.get("size") or math.inf) for row in rows):
        return False
    if part.investigation == "check_layouts" and "status" in data:
        same = ("layout", "tensors", "batch_one")
        alike = [row for row in rows if all(row.get(name) == data[name] for name in same)]
        return any(row["status"] == "ok" and row["differentiated"] >= data["backward"] for row in alike)
    if part.investigation == "try_changes":
        verdicts = [row["verdict"] for row in rows if row["change"] == data["change"]]
        return verdicts[0] not in (None, "inconclusive") if verdicts else not part.untested
    if part.investigation == "check_layouts" and finding.severity != "error":
        timed = any(row["check"] == "timing" for row in rows)
        return timed and not any(item.what.startswith("timing") for item in part.untested)
    return part.decided and not part.untested


def _ratio(figures: Row) -> Ratio | None:
    values = [figures.get(name) for name in ("ratio", "low", "high")]
    return Ratio(*values) if all(isinstance(value, int | float) for value in values) else None  # type: ignore[arg-type]


def _moved(before: Ratio, after: Ratio) -> bool:
    """An interval covers the noise within one run. Between runs there is more, so the two must lie well apart."""
    return after.low > MATERIAL * before.high or before.low > MATERIAL * after.high


def _how_changed(before: Finding, after: Finding) -> str:
    how = [f"{before.severity} became {after.severity}"] * (before.severity != after.severity)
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
        self.findings = {finding.key: (finding, part) for part in self.parts for finding in part.findings}
        self.ratios = {
            (part.investigation, part.subject, name): ratio
            for part in self.parts
            if part.investigation in ROW_NAMES
            for row in part.rows
            if (ratio := _ratio(row)) and (name := ROW_NAMES[part.investigation](part, row))
        }

    def retests(self, finding: Finding, home: Result) -> bool:
        alike = (p for p in self.parts if (p.investigation, p.subject) == (home.investigation, home.subject))
        return any(_retests(part, finding) for part in alike)

    def fact(self, name: str) -> str:
        values = dict.fromkeys(str(part.machine[name] or "none") for part in self.parts if name in part.machine)
        return ", ".join(format_bytes(int(v)) if name.endswith("bytes") else v for v in values) or "unknown"


def _finding_rows(a: _Run, b: _Run) -> Iterator[Row]:
    for key, (finding, home) in (a.findings | b.findings).items():
        if key not in b.findings:
            status, how = GONE if b.retests(finding, home) else UNKNOWN, ""
        elif key not in a.findings:
            status, how = NEW, "" if a.retests(finding, home) else "run A did not test it"
        else:
            how = _how_changed(a.findings[key][0], finding)
            status = CHANGED if how else SAME
        described = {"kind": finding.kind, "severity": finding.severity, "summary": finding.summary}
        yield {"what": "finding", "name": key, "status": status, **described, "how": how}


def _ratio_rows(a: _Run, b: _Run) -> Iterator[Row]:
    for key, before in a.ratios.items():
        if after := b.ratios.get(key):
            status = CHANGED if _moved(before, after) else SAME
            figures = {
                f"{name}_{run}": value for run, r in (("a", before), ("b", after)) for name, value in vars(r).items()
            }
            how = f"{before} became {after}" * (status == CHANGED)
            yield {"what": "ratio", "name": f"{key[1]}: {key[2]}", "status": status, **figures, "how": how}


def diff(run_a: Sequence[Result], run_b: Sequence[Result]) -> Result:
    """Its findings are those of B that A lacks, or that have grown more severe. The rest is in the table."""
    a, b = _Run(run_a), _Run(run_b)
    order = (NEW, CHANGED, GONE, UNKNOWN, SAME)
    findings = sorted(_finding_rows(a, b), key=lambda row: order.index(row["status"]))
    ratios = sorted(_ratio_rows(a, b), key=lambda row: order.index(row["status"]))
    names = dict.fromkeys(name for part in (*a.parts, *b.parts) for name in part.machine if name != "date")
    differing = {
        name.removesuffix("_bytes"): [a.fact(name), b.fact(name)] for name in names if a.fact(name) != b.fact(name)
    }
    counts = Counter(row["status"] for row in findings)
    tally = join_words([f"{counts[status]} {status}" for status in order if counts[status] or status in (NEW, GONE)])
    moved = sum(row["status"] == CHANGED for row in ratios)
    summary = f"Findings in B against A: {tally}."
    summary += f" Of {len(ratios):,} ratios that both measured, {moved or 'none'} clearly changed." * bool(ratios)
    fresh = [
        replace(finding, summary=f"New in B: {finding.summary}")
        for key, (finding, _) in b.findings.items()
        if key not in a.findings or _worse(finding, a.findings[key][0])
    ]
    untested = [
        Untested(row["name"], "run A found it, and run B did not test the same again.")
        for row in findings
        if row["status"] == UNKNOWN
    ]
    decided_in = [{(part.investigation, part.subject) for part in run.parts if part.decided} for run in (a, b)]
    if not (shared := decided_in[0] & decided_in[1]):
        untested.append(Untested("every comparison", "no investigation of one subject was decided in both runs."))
    return Result(
        investigation="diff",
        subject="run B against run A",
        summary=summary,
        decided=bool(shared),
        machine=machine.facts(),
        findings=fresh,
        untested=untested,
        details={"machines": differing, "caution": UNPAIRED},
        rows=findings + ratios,
    )


def _worse(after: Finding, before: Finding) -> bool:
    return SEVERITIES.index(after.severity) < SEVERITIES.index(before.severity)
