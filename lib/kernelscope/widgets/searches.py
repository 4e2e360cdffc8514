"""Controls that step through a search, or move its budget."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import ipywidgets
from IPython.display import DisplayHandle

from kernelscope.call.call import name_of
from kernelscope.errors import UsageError
from kernelscope.examples.speed_up import search_steps
from kernelscope.examples.tuner_trace.study import with_budget
from kernelscope.measure.progress import QUIET_VARIABLE
from kernelscope.quantities import format_bytes, format_seconds, join_words
from kernelscope.report.controls import Explorer, count, slider
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result
from kernelscope.tuner.bisection import Bounds
from kernelscope.tuner.survey import ON_PROBE, Survey
from kernelscope.tuner.tune import NothingFitsError, tune_chunks

BUDGET_STEPS_PER_DOUBLING = 2

# The slider goes up to this many times the largest peak that has been measured.
BEYOND = 4

SEARCHES = ("tune", "tune_chunks", "audit_search", "speed_up")

OUTCOMES = {
    "fits": "fits",
    "over_budget": "is over the budget",
    "out_of_memory": "runs out of memory",
    "error": "fails",
}


def _outcome(row: Mapping[str, Any]) -> str:
    why = f" Why it was tried: {row['reason']}." if row.get("reason") else ""
    return f"size {row['size']:,} {OUTCOMES[row['outcome']]}.{why}"


def _up_to(result: Result, number: int, step: int) -> Result:
    """One of the result's searches, as it stood after that many probes."""
    rows = [row for row in result.rows if row.get("search", 1) == number]
    shown, searches = rows[:step], result.details.get("searches", [result.details])
    last, pick = shown[-1], searches[number - 1]["chunk_size"] if step >= len(rows) else None
    summary = f"Probe {len(shown)} of {len(rows)}: {_outcome(last)}"
    summary += " It was wasted: its answer was known." if last.get("waste") else ""
    summary += f" The pick is {pick:,}." if pick else ""
    details = {"chunk_size": pick, "tied": None, "candidates": [row["size"] for row in rows]}
    details["searches"] = [each | {"chunk_size": pick} for each in searches]
    return replace(result, summary=summary, rows=shown, details=result.details | details)


def _settings_up_to(result: Result, step: int) -> Result:
    """A result of `tune` with its first settings only, on the axes of the whole search."""
    if step > len(result.rows):
        return result
    rows, last = result.rows[:step], result.rows[step - 1]
    takes = f", at {format_seconds(last['seconds'])} a call" if last["seconds"] else ""
    summary = (
        f"Setting {step} of {len(result.rows)}: {last['setting']}. It is {last['outcome'].replace('_', ' ')}{takes}."
    )
    if last["detail"]:
        summary = f"Setting {step} of {len(result.rows)}: with {last['setting']}, {last['detail'].rstrip('.')}."
    times = [row["seconds"] for row in result.rows if row["seconds"]]
    details = {"trace": result.details["trace"][:step], "steps": len(result.rows), "time_range": times, "code": ""}
    summary += f" Why it was tried: {last['reason']}."
    return replace(result, summary=summary, rows=rows, details=result.details | details)


def search(result: Result) -> Explorer:
    """Step through the probes of a result of `tune`, `tune_chunks`, `audit_search` or `speed_up`."""
    if not isinstance(result, Result) or result.investigation not in SEARCHES or not result.rows:
        raise UsageError(
            "This widget takes a result of ks.tune, ks.tune_chunks, ks.audit_search or ks.speed_up that has probes."
        )
    if result.investigation == "speed_up":  # the last race is one more step
        return Explorer(partial(search_steps, result), step=count(1, 1, len(search_steps(result).rows) + 1, "step"))
    lengths = Counter(row.get("search", 1) for row in result.rows)
    last = max(lengths.values())
    if result.investigation == "tune":  # it opens on the whole result, with its pick and its errors
        return Explorer(partial(_settings_up_to, result), step=count(last + 1, 1, last + 1, "setting"))
    step = count(1, 1, last, "probe")
    controls = {"step": step}
    if len(lengths) > 1:
        names = {f"{number}. {result.details['searches'][number - 1]['name']}": number for number in lengths}
        controls["number"] = ipywidgets.Dropdown(options=names, description="search")
    first = min(lengths)
    return Explorer(lambda step, number=first: _up_to(result, number, step), controls)


@contextmanager
def live() -> Iterator[None]:
    """Inside, a search of `tune_chunks` is drawn after each probe. The drawing goes when the block ends."""
    handle: Any = DisplayHandle()

    def draw(survey: Survey) -> None:
        rows, name = [asdict(probe) for probe in survey.trace], name_of(survey.subject.call.fn)
        details = {"chunk_size": None, "budget_bytes": survey.budget, "argument": survey.choices.argument}
        summary = f"Searching. Probe {len(rows)}: {_outcome(rows[-1])}"
        fields: dict[str, Any] = {"rows": rows, "details": details, "decided": False, "machine": {}}
        handle.update(Result(investigation="tune_chunks", subject=name, summary=summary, **fields))

    token = ON_PROBE.set(None if os.environ.get(QUIET_VARIABLE) else draw)
    handle.display({"text/plain": ""}, raw=True)
    try:
        yield
    finally:
        ON_PROBE.reset(token)
        handle.update({"text/plain": ""}, raw=True)


def _replayed(tuned: Result, budget: int) -> Result:
    """The same probes, each held against another budget."""
    bounds, rows = Bounds(), []
    for row in (row for row in tuned.rows if row["peak_bytes"] and row["outcome"] in ("fits", "over_budget")):
        fits = row["peak_bytes"] <= budget
        if row["full"] or not fits:
            bounds.add(row["size"], fits)
        rows.append(row | {"outcome": "fits" if fits else "over_budget", "low": bounds.low, "high": bounds.high})
    times: dict[Any, Any] = {row["size"]: row["seconds"] for row in rows if row["full"] and row["outcome"] == "fits"}
    # The search raced its own pick against its rivals, which counts for more than these single timings.
    raced = {row["size"]: row["raced_seconds"] for row in rows if row["size"] in times and row.get("raced_seconds")}
    best: dict[Any, Any] = raced or times
    fastest = tuned.chunk_size if tuned.chunk_size in times else min(best, key=best.__getitem__, default=None)
    pick = max(times, default=None) if tuned.details["objective"] == "largest" else fastest
    if any(finding.severity == "error" for finding in tuned.findings):
        pick = tuned.chunk_size if tuned.chunk_size in times else None  # no other is known to be right
    fitting = join_words([f"{size:,}" for size in sorted(times)]) or "none"
    summary = f"Of the sizes that ran in full, these fit in {format_bytes(budget)}: {fitting}."
    summary += f" The pick among them is {pick:,}." if pick else " There is no pick."
    untested = [Untested("other sizes", "this is a replay. Under that budget a new search may take other steps.")]
    details = tuned.details | {"budget_bytes": budget, "chunk_size": pick, "tied": None}
    return replace(tuned, summary=summary, rows=rows, untested=untested, details=details)


def _budgets(least: int, most: int, start: int) -> ipywidgets.SelectionSlider:
    first, last = (BUDGET_STEPS_PER_DOUBLING * math.log2(max(peak, 1)) for peak in (least, most))
    steps = [round(2 ** (step / BUDGET_STEPS_PER_DOUBLING)) for step in range(int(first) - 1, int(last) + 2)]
    return slider({format_bytes(value): value for value in [*sorted([*steps, start]), start]}, start, "budget")


def budget(
    fn: Callable[..., Any] | Result, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Explorer:
    """Slide the memory budget. A call is tuned again, with `options` for `tune_chunks`.

    Gradients are off unless it runs a backward pass. Given the result of a search or of a sweep over every size, which
    may be a loaded one, it replays that and measures nothing.
    """
    if isinstance(fn, Result):
        return _replay(fn)

    def measure(budget: int | None) -> Result:
        chosen: dict[str, Any] = {"grad": "auto", **options, "budget": budget}
        try:
            return tune_chunks(fn, args, kwargs, **chosen)
        except NothingFitsError as error:
            return error.result

    first = measure(options.get("budget"))
    peaks = [row["peak_bytes"] for row in first.rows if row["peak_bytes"]] or [first.details["budget_bytes"]]
    start = first.details["budget_bytes"] if options.get("budget") else max(peaks)
    return Explorer(measure, budget=_budgets(min(peaks), BEYOND * max(*peaks, start), start))


def _replay(result: Result) -> Explorer:
    replay = {"chunk_sizes": with_budget, "tune_chunks": _replayed}.get(result.investigation)
    if not replay or not (peaks := [row["peak_bytes"] for row in result.rows if row["peak_bytes"]]):
        raise UsageError(
            "This widget takes a function and its arguments, or a result of ks.tune_chunks that has peaks."
        )
    start = min(result.details["budget_bytes"], BEYOND * max(peaks))
    return Explorer(partial(replay, result), budget=_budgets(min(peaks), max(peaks), start))
