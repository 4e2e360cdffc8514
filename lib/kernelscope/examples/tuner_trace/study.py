"""What the tuner's notebook measures: a search on a case, and every size beside the picks."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from kernelscope.call.call import Call
from kernelscope.call.cases import as_case
from kernelscope.call.targets import user_path
from kernelscope.examples.tuner_trace.searches import fixed_search
from kernelscope.examples.tuner_trace.workloads import triangle_attention
from kernelscope.measure import machine
from kernelscope.measure.memory import peak_memory
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import beside_busy_cores, between_controls, race
from kernelscope.measure.state import preserved_state
from kernelscope.measure.statistics import Ratio, rounds_needed
from kernelscope.measure.timing import Alternative, Effort
from kernelscope.quantities import format_bytes, format_seconds, parse_bytes
from kernelscope.results.result import Result
from kernelscope.tuner.audit import audit_search
from kernelscope.tuner.bisection import candidates
from kernelscope.tuner.tune import NothingFitsError, tune_chunks

RESIDUES, QUICK_RESIDUES = 160, 64
SWEEP_SECONDS, QUICK_SWEEP_SECONDS = 30, 1.5  # at most: it ends once there are rounds enough for an interval

# The built-in budget, in multiples of the input. It leaves room for some chunk sizes and not for others.
BUDGET_IN_INPUTS = 4

OPENFOLD, LARGEST, FASTEST = "OpenFold's search", "the pick for size", "the pick for speed"


def _tuned(call: Call, name: str, **options: Any) -> Result:
    """A search that finds nothing is still shown, with its trace."""
    kwargs = {key: value for key, value in call.kwargs.items() if key != "chunk_size"}
    try:
        return replace(tune_chunks(call.fn, call.args, kwargs, grad="auto", **options), subject=name)
    except NothingFitsError as error:
        return replace(error.result, subject=name)


def audit_log(path: str) -> Result:
    """The audit of the searches in a log file."""
    return audit_search(user_path(path))


def predict_peaks(tuned: Result, fixed: int | str, per_row: int | str) -> Result:
    """A result of `tune_chunks`, with the line that follows if a call peaks at `fixed + size * per_row` bytes.

    `details["measured_model"]` is the line through the two neighbouring sizes between which the peak rises the most
    for each row. Elsewhere a chunk may not be what sets the peak, or may already hold every row.
    """
    guess = {"fixed": parse_bytes(fixed, "fixed"), "per_row": parse_bytes(per_row, "per_row")}
    peaks = {row["size"]: row["peak_bytes"] for row in tuned.rows if row["full"] and row["peak_bytes"]}
    if not (slopes := {(a, b): (peaks[b] - peaks[a]) / (b - a) for a, b in pairwise(sorted(peaks))}):
        return tuned
    (small, large), slope = max(slopes.items(), key=lambda item: item[1])
    measured = {"fixed": peaks[small] - small * slope, "per_row": slope}
    both = [f"{name} is {format_bytes(measured[name])} (guessed: {format_bytes(guess[name])})" for name in guess]
    said = " and ".join(both) if measured["fixed"] >= 0 else "the peak rises faster than the size, unlike the model"
    summary = f"{tuned.summary} Between sizes {small:,} and {large:,}, {said}."
    return replace(tuned, summary=summary, details=tuned.details | {"model": guess, "measured_model": measured})


class AttentionStudy:
    """Triangle attention, tuned and then measured at every size."""

    def __init__(self, budget: int | None, maximum: int, quick: bool) -> None:
        residues = QUICK_RESIDUES if quick else RESIDUES
        with preserved_state():
            torch.manual_seed(0)
            self.call = as_case(triangle_attention).build(residues)
        self.name = f"triangle attention, {residues} residues"
        self.budget = budget or BUDGET_IN_INPUTS * self.call.args[0].nbytes
        self.maximum, self.sizes = maximum, candidates(maximum, residues)
        self._seconds = QUICK_SWEEP_SECONDS if quick else SWEEP_SECONDS
        self._searches: dict[str, Result] = {}

    def tune(self, objective: str) -> Result:
        if objective not in self._searches:
            options = {"budget": self.budget, "objective": objective, "max_chunk_size": self.maximum}
            self._searches[objective] = _tuned(self.call, self.name, **options)
        return self._searches[objective]

    def sweep(self) -> Result:
        """Every size runs, those over the budget too."""
        picks = {LARGEST: self.tune("largest").chunk_size, FASTEST: self.tune("fastest").chunk_size}
        calls = {size: partial(self.call.fn, *self.call.args, chunk_size=size) for size in self.sizes}
        peaks = {}
        for size, call in calls.items():
            with peak_memory() as usage:
                call()
            peaks[size] = usage.peak
        # It has no budget, and every size has just run without failing.
        picks = {OPENFOLD: min(fixed_search(lambda size: True, self.maximum), self.sizes[-1]), **picks}
        comparisons = max(1, len(calls) - 1)
        effort = Effort(self._seconds, 0, rounds_needed(comparisons))
        with progress_bar("chunk sizes") as progress:
            alternatives = [Alternative(str(size), call) for size, call in calls.items()]
            timed, were_free = between_controls(partial(race, alternatives, effort, progress=progress))
        best = min(timed.samples, key=lambda name: timed.samples[name].typical_seconds)
        rows = [{"size": n, "peak_bytes": peaks[n], **timed.figures(str(n), best, comparisons)} for n in self.sizes]
        result = Result(
            investigation="chunk_sizes",
            subject=self.name,
            summary=_describe_picks(rows, picks),
            decided=True,
            machine=machine.facts(),
            details={"budget_bytes": self.budget, "picks": picks},
            rows=rows,
            samples=timed.saved(),
        )
        return result if were_free else beside_busy_cores(result)


def _describe_picks(rows: list[dict[str, Any]], picks: dict[str, int | None]) -> str:
    fastest = next(row for row in rows if row["verdict"] == "baseline")

    def cost(row: dict[str, Any]) -> str:
        speed = "the fastest" if row is fastest else Ratio.of(row).against(f"size {fastest['size']:,}")
        return f"size {row['size']:,} peaks at {format_bytes(row['peak_bytes'])}, and is {speed}"

    costs = {row["size"]: cost(row) for row in rows}
    said = (f"{name[0].upper()}{name[1:]}: {costs.get(size, 'nothing fits')}." for name, size in picks.items())
    return f"{' '.join(said)} Size {fastest['size']:,} has the least median time, {format_seconds(fastest['seconds'])}."


def with_budget(sweep: Result, budget: int) -> Result:
    """The picks that a finished sweep gives for another budget. Nothing is measured again."""
    seconds = {row["size"]: row["seconds"] for row in sweep.rows if row["peak_bytes"] <= budget}
    picks = sweep.details["picks"] | {
        LARGEST: max(seconds, default=None),
        FASTEST: min(seconds, key=seconds.__getitem__, default=None),
    }
    return replace(sweep, summary=_describe_picks(sweep.rows, picks), details={"budget_bytes": budget, "picks": picks})
