"""Controls for the tuner's notebook."""

import math
from dataclasses import replace

import ipywidgets

from kernelscope.quantities import format_bytes
from kernelscope.results.result import Result
from kernelscope.subjects.chunk_searches import METHODS, REPORTED_LIMIT, run_search
from kernelscope.subjects.chunk_study import with_budget
from kernelscope.tuner.audit import audit
from kernelscope.tuner.bisection import candidates
from kernelscope.views.widgets import Explorer

BUDGET_STEPS_PER_DOUBLING = 4


def search_stepper(maximum: int) -> Explorer:
    sizes = candidates(maximum)
    longest = max(len(run_search(method, limit, maximum).probes) for method in METHODS for limit in [0, *sizes])

    def measure(method: str, limit: int, step: int) -> Result:
        search = run_search(method, limit, maximum)
        done = step >= len(search.probes)
        shown = replace(search, probes=search.probes[:step], pick=search.pick if done else None)
        result = audit([shown], f"{method}, probe {len(shown.probes)} of {len(search.probes)}")
        return replace(result, untested=[], details=result.details | {"candidates": sizes})

    start = max(size for size in sizes if size <= REPORTED_LIMIT)
    return Explorer(
        measure,
        method=ipywidgets.Dropdown(options=list(METHODS), description="search"),
        limit=ipywidgets.SelectionSlider(options=[0, *sizes], value=start, description="fits up to"),
        step=ipywidgets.IntSlider(1, min=1, max=max(1, longest), description="probe", continuous_update=False),
    )


def budget_explorer(sweep: Result) -> Explorer:
    budget, peaks = sweep.details["budget_bytes"], [row["peak_bytes"] for row in sweep.rows]
    first, last = (BUDGET_STEPS_PER_DOUBLING * math.log2(peak) for peak in (min(peaks), max(peaks)))
    steps = [round(2 ** (step / BUDGET_STEPS_PER_DOUBLING)) for step in range(int(first) - 1, int(last) + 2)]
    options = {format_bytes(value): value for value in [*sorted([*steps, budget]), budget]}
    slider = ipywidgets.SelectionSlider(options=options, value=budget, description="budget", continuous_update=False)
    return Explorer(lambda budget: with_budget(sweep, budget), budget=slider)
