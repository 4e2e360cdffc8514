"""Results as plain text, for the commands that need no Jupyter."""

from collections.abc import Iterator

from kernelscope.results import listing
from kernelscope.results.result import Result


def _differences(result: Result) -> Iterator[str]:
    for row in result.rows:
        if row["status"] != "unchanged" or row["what"] == "finding":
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
        yield from listing.lines(part)
