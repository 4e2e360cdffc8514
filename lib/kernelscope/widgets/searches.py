"""Controls for the tuner's notebook."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets

from kernelscope.errors import UsageError
from kernelscope.examples.tuner_trace.study import with_budget
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.report.controls import Explorer, slider
from kernelscope.results.result import Result
from kernelscope.tuner.tune import NothingFitsError, tune_chunks

BUDGET_STEPS_PER_DOUBLING = 2

# The slider goes up to this many times the largest peak that has been measured.
BEYOND = 4

SEARCHES = ("tune", "tune_chunks", "audit_search")

OUTCOMES = {
    "fits": "fits",
    "over_budget": "is over the budget",
    "out_of_memory": "runs out of memory",
    "error": "fails",
}


def _up_to(result: Result, number: int, step: int) -> Result:
    """One of the result's searches, as it stood after that many probes."""
    rows = [row for row in result.rows if row.get("search", 1) == number]
    shown, searches = rows[:step], result.details.get("searches", [result.details])
    last, pick = shown[-1], searches[number - 1]["chunk_size"] if step >= len(rows) else None
    summary = f"Probe {len(shown)} of {len(rows)}: size {last['size']:,} {OUTCOMES[last['outcome']]}."
    summary += f" Why it was tried: {last['reason']}." if last.get("reason") else ""
    summary += " It was wasted: its answer was known." if last.get("waste") else ""
    summary += f" The pick is {pick:,}." if pick else ""
    details = {"chunk_size": pick, "tied": None, "candidates": [row["size"] for row in rows]}
    details["searches"] = [each | {"chunk_size": pick} for each in searches]
    return replace(result, summary=summary, rows=shown, findings=[], untested=[], details=result.details | details)


def _settings_up_to(result: Result, step: int) -> Result:
    """A result of `tune` with its first settings only, on the axes of the whole search."""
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
    return replace(result, summary=summary, rows=rows, findings=[], untested=[], details=result.details | details)


def search(result: Result) -> Explorer:
    """Step through the probes of a result of `tune`, `tune_chunks` or `audit_search`."""
    if not isinstance(result, Result) or result.investigation not in SEARCHES or not result.rows:
        raise UsageError("This widget takes a result of ks.tune, ks.tune_chunks or ks.audit_search that has probes.")
    lengths = Counter(row.get("search", 1) for row in result.rows)
    step = ipywidgets.IntSlider(1, min=1, max=max(lengths.values()), description="probe", continuous_update=False)
    if result.investigation == "tune":
        return Explorer(partial(_settings_up_to, result), step=step)
    controls = {"step": step}
    if len(lengths) > 1:
        names = {f"{number}. {result.details['searches'][number - 1]['name']}": number for number in lengths}
        controls["number"] = ipywidgets.Dropdown(options=names, description="search")
    first = min(lengths)
    return Explorer(lambda step, number=first: _up_to(result, number, step), controls)


def _budgets(least: int, most: int, start: int) -> ipywidgets.SelectionSlider:
    first, last = (BUDGET_STEPS_PER_DOUBLING * math.log2(max(peak, 1)) for peak in (least, most))
    steps = [round(2 ** (step / BUDGET_STEPS_PER_DOUBLING)) for step in range(int(first) - 1, int(last) + 2)]
    return slider({format_bytes(value): value for value in [*sorted([*steps, start]), start]}, start, "budget")


def budget(
    fn: Callable[..., Any] | Result, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Explorer:
    """Slide the memory budget. A call is tuned again, with `options` for `tune_chunks`.

    Gradients are off unless it runs a backward pass. Given the result of a sweep over every size, the picks are read
    off that.
    """
    if isinstance(fn, Result):
        return budget_explorer(fn)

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


def budget_explorer(sweep: Result) -> Explorer:
    if sweep.investigation != "chunk_sizes":
        raise UsageError("This widget takes the function and its arguments, or the result of a sweep over every size.")
    peaks = [row["peak_bytes"] for row in sweep.rows]
    control = _budgets(min(peaks), max(peaks), sweep.details["budget_bytes"])
    return Explorer(lambda budget: with_budget(sweep, budget), budget=control)
