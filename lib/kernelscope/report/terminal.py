"""Results as plain text, for the commands that need no Jupyter."""

from collections.abc import Iterator

from kernelscope.results import listing
from kernelscope.results.result import Result


def lines(result: Result) -> Iterator[str]:
    """The verdict, what was examined, the findings and what was not checked. Then each investigation's outcome."""
    yield f"{result.subject}: {result.headline}"
    if result.investigation == "diff":
        yield f"  examined: {result.examined}"
        yield from listing.lines(result)
        yield from (f"  untested: {item}" for item in result.untested)
        return
    yield from result._opening()
    for part in result.parts:
        yield f"{part.investigation}: {part.summary}"
        yield from listing.lines(part)
