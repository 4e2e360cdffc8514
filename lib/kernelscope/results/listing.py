"""What some investigations conclude is a list. Here it is as text, for a terminal or a `print`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kernelscope.quantities import format_bytes, format_factor, format_speed

if TYPE_CHECKING:
    from kernelscope.results.result import Result

MAX_TENSORS = 5


def time_shares(result: Result) -> str:
    return ", ".join(f"{op} {share:.0%}" for op, share in result.details["shares"].items() if share >= 0.005)


def _change(row: Mapping[str, Any]) -> Iterator[str]:
    figures = []
    if row["ratio"] is not None and row["low"]:
        ends = sorted(1 / row[end] if row["ratio"] < 1 else row[end] for end in ("low", "high"))
        figures.append(
            f"{format_speed(row['ratio'])} ({' to '.join(format_factor(end, like=ends[1]) for end in ends)})"
        )
    elif row["ratio"] is not None:
        figures.append(f"roughly {format_speed(row['ratio'])}")
    if row["difference"] is not None:
        figures.append(f"outputs differ by {row['difference']:.2g}")
    if row["memory_bytes"] is not None:
        figures.append(f"memory {'+' if row['memory_bytes'] >= 0 else ''}{format_bytes(row['memory_bytes'])}")
    yield f"    {row['change']}: {row['outcome']}. {', '.join(figures)}".rstrip()
    if row["recommended"] and row["line"]:
        yield textwrap.indent(row["line"], " " * 8)


def _changes(result: Result) -> Iterator[str]:
    for title, is_lossy in (("changes tried", False), ("changes that alter the answer", True)):
        if rows := [row for row in result.rows if row.get("lossy", False) == is_lossy]:
            yield f"  {title}:"
            yield from (line for row in rows for line in _change(row))
    if not_tried := result.details.get("not_tried"):
        yield "  not tried:"
        yield from (f"    {name}: {reason}" for name, reason in not_tried.items())
    if result.details.get("shares"):
        yield f"  where the time goes: {time_shares(result)}"


def _tensors(result: Result) -> Iterator[str]:
    if result.rows:
        yield "  alive at the peak:"
    for row in result.rows[:MAX_TENSORS]:
        yield f"    {format_bytes(row['bytes']):>9}  {row['tensor']}" + (
            f", {row['count']} of them" if row["count"] > 1 else ""
        )
    if rest := result.rows[MAX_TENSORS:]:
        yield f"    {format_bytes(sum(row['bytes'] for row in rest)):>9}  {len(rest):,} more, in result.table"


def _differences(result: Result) -> Iterator[str]:
    for row in result.rows:
        if row["status"] != "unchanged" or row["what"] == "finding":
            what = f"{row['severity']} [{row['kind']}] {row['summary']}" if row["what"] == "finding" else row["name"]
            yield f"  {row['status']}: {what} ({row['how']})" if row["how"] else f"  {row['status']}: {what}"
    for name, (before, after) in result.details["machines"].items():
        yield f"  {name} differs: {before} in A, {after} in B"
    yield result.details["caution"]


def lines(result: Result) -> Iterator[str]:
    if result.investigation in ("speed_up", "try_changes"):
        yield from _changes(result)
        for part in result._searches():
            yield f"  on {part.details.get('inputs') or 'one example'}:"
            yield from (textwrap.indent(line, "  ") for line in _changes(part))
    elif result.investigation == "trace_memory":
        yield from _tensors(result)
    elif result.investigation == "diff":
        yield from _differences(result)
