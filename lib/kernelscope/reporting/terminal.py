"""Results as plain text, for the commands that need no Jupyter."""

import textwrap
from collections.abc import Iterator

from kernelscope.measure.statistics import Ratio
from kernelscope.quantities import format_bytes
from kernelscope.results.result import Result


def _changes(result: Result) -> Iterator[str]:
    for row in result.rows:
        figures = []
        if row["ratio"] is not None:
            figures.append(Ratio.of(row).against())
        if row["difference"] is not None:
            figures.append(f"outputs differ by {row['difference']:.2g}")
        if row["memory_bytes"] is not None:
            figures.append(f"memory {'+' if row['memory_bytes'] >= 0 else ''}{format_bytes(row['memory_bytes'])}")
        yield f"  {row['change']}: {row['outcome']}. {', '.join(figures)}"
        if row["recommended"]:
            yield textwrap.indent(row["line"], " " * 6)


def _differences(result: Result) -> Iterator[str]:
    for row in result.rows:
        if row["status"] != "unchanged":
            what = f"{row['severity']} [{row['kind']}] {row['summary']}" if row["what"] == "finding" else row["name"]
            yield f"  {row['status']}: {what} ({row['how']})" if row["how"] else f"  {row['status']}: {what}"
    for name, (before, after) in result.details["machines"].items():
        yield f"  {name} differs: {before} in A, {after} in B"
    yield result.details["caution"]


def lines(result: Result) -> Iterator[str]:
    """The verdict, what was examined, the findings and what was not checked. Then each investigation's outcome."""
    yield f"{result.subject}: {result.headline}"
    if result.investigation == "diff":
        yield f"  examined: {result.examined}"
        yield from _differences(result)
        yield from (f"  untested: {item}" for item in result.untested)
        return
    yield from result._opening()
    for part in result.parts:
        yield f"{part.investigation}: {part.summary}"
        yield from _changes(part) if part.investigation == "try_changes" else ()
