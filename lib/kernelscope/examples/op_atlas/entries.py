"""What an atlas holds of each operator or model, and the way between those entries and a `Result`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelscope.checks.registry import CHECKS
from kernelscope.quantities import plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.worker.processes import Processes

INVESTIGATION = "atlas"
UNTESTED = "untested"


@dataclass(frozen=True)
class AtlasEntry:
    """One row of the table. Each untested item's `what` begins with the entry's name and a comma."""

    row: dict[str, Any]
    findings: list[Finding] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)


@dataclass(frozen=True)
class Catalogue:
    """What an atlas goes through. Each row and finding has its entry's name under the key `noun`."""

    investigation: str
    subject: str
    noun: str
    select: Callable[[Sequence[str]], list[str]]  # the names that match these patterns
    prepare: Callable[[Sequence[str]], None]  # loads what these checks need, or each fork would
    examine: Callable[[str, Sequence[str], Processes], AtlasEntry]


def untested_in(name: str, check: str, item: Untested) -> Untested:
    """Such as `allclose, with other layouts (the answer)`."""
    title = CHECKS[check].title
    part = "" if item.what in ("", title) else f" ({item.what})"
    return Untested(f"{name}, with {title}{part}", item.reason)


def entries_of(result: Result, noun: str) -> dict[str, AtlasEntry]:
    entries = {row[noun]: AtlasEntry(row) for row in result.rows}
    for finding in result.findings:
        entries[finding.data[noun]].findings.append(finding)
    for item in result.untested:
        if entry := entries.get(item.what.partition(",")[0]):
            entry.untested.append(item)
    return entries


def checks_in(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each check that was run has a column."""
    return [check for check in CHECKS if rows and all(check in row for row in rows)]


def is_decided(row: Mapping[str, Any]) -> bool:
    return any(row[check] != UNTESTED for check in checks_in([row]))


def _summary(noun: str, rows: Sequence[Mapping[str, Any]], left: int, earlier: int) -> str:
    checks = checks_in(rows)
    faulty = sum("error" in (row[check] for check in checks) for row in rows)
    text = f"Decided: {sum(map(is_decided, rows))} of {plural(len(rows) + left, noun)}"
    if len(checks) != 1:
        by_all = sum(all(row[check] != UNTESTED for check in checks) for row in rows)
        text += f", {by_all} of them by {'all' if len(checks) > 2 else 'both'} checks"
    text += f". With an error: {faulty or 'none'}."
    text += f" {left} not reached." if left else ""
    return text + (f" {earlier} taken from an earlier run." if earlier else "")


def result_of(
    catalogue: Catalogue,
    entries: Mapping[str, AtlasEntry],
    names: Sequence[str],
    machine: dict[str, Any],
    *,
    earlier: int = 0,
    stop: str = "",
) -> Result:
    """The result for these names. `stop` says why those without an entry were not reached."""
    done = [entries[name] for name in names if name in entries]
    left, rows = [name for name in names if name not in entries], [entry.row for entry in done]
    rest = [Untested(f"{plural(len(left), catalogue.noun)} from {left[0]} on", stop)] if left else []
    return Result(
        investigation=catalogue.investigation,
        subject=catalogue.subject,
        summary=_summary(catalogue.noun, rows, len(left), earlier),
        decided=any(map(is_decided, rows)),
        machine=machine,
        findings=[finding for entry in done for finding in entry.findings],
        untested=rest + [item for entry in done for item in entry.untested],
        rows=rows,
    )
