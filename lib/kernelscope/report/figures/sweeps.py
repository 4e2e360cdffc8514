"""Figures for the sweeps over threads and sizes."""

import math
from itertools import pairwise

import numpy
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from kernelscope.quantities import format_speed
from kernelscope.report.figures import style
from kernelscope.results.result import Result

# In the fit of the curve over sizes, a step that was confirmed outweighs a first look, and a time only sets the level.
WEIGHTS = {"confirm": 30.0, "narrow": 1.0, "screen": 1.0, "level": 1e-3}


def _size_axis(axes: Axes, result: Result) -> None:
    if name := result.details["size_name"]:
        style.size_axis(axes, name)
    else:
        axes.set(xticks=[], xlabel="the case's one size")


def draw_threads(result: Result, figure: FigureBase) -> None:
    times, ratios = figure.subplots(2, 1, sharex=True)
    # For each point, the reading that stands, or else the latest.
    points = {(row["threads"], row["size"] or 1): row for row in sorted(result.rows, key=lambda row: row["confirmed"])}
    counts = sorted({threads for threads, _ in points})
    for index, threads in enumerate(counts):
        sizes = sorted(size for count, size in points if count == threads)
        rows = [points[threads, size] for size in sizes]
        if index == 0:
            times.plot(sizes, [row["serial_seconds"] for row in rows], "x-", color=style.GREY, label="1 thread")
        style.draw_series(times, sizes, rows, "seconds", index, f"{threads} threads")
        style.draw_series(ratios, sizes, rows, "ratio", index, f"{threads} threads")
    if model := result.details.get("model"):
        serial = [model["call"] + size * model["item"] for size in sizes]
        split = [model["call"] + model["fork"] + size * model["item"] / model["threads"] for size in sizes]
        ratios.plot(
            sizes, [b / a for a, b in zip(serial, split, strict=True)], "--", color=style.INK, label="predicted"
        )
    crossover = result.details["crossover"]
    if crossover and crossover["low"]:
        ratios.axvspan(crossover["low"], crossover["high"], color=style.ORANGE, alpha=0.2)
        ratios.axvline(crossover["size"], color=style.ORANGE, label=f"threads pay from about {crossover['size']:,}")
    times.set_title(f"{style.label(result.subject)}: one thread against several")
    style.time_axis(times)
    style.finish_ratio_axis(ratios, [row["ratio"] for row in points.values()])
    _size_axis(ratios, result)
    times.legend()
    ratios.legend()


def _steps(result: Result) -> list[tuple[style.Row, style.Row]]:
    return [(small, large) for small, large in pairwise(result.rows) if small["window"] == large["window"]]


def without_drift(result: Result) -> dict[int, float]:
    """One time for each size, fitted to the ratios between sizes that were timed together."""
    sizes = sorted({row["size"] for row in result.rows})
    unit = dict(zip(sizes, numpy.eye(len(sizes)), strict=True))
    equations = [(unit[b["size"]] - unit[a["size"]], b["ratio"], b["purpose"]) for a, b in _steps(result)]
    equations += [(unit[row["size"]], row["seconds"], "level") for row in result.rows]
    left = [WEIGHTS[kind] * terms for terms, _, kind in equations]
    right = [WEIGHTS[kind] * math.log(value) for _, value, kind in equations]
    return dict(zip(sizes, numpy.exp(numpy.linalg.lstsq(left, right, rcond=None)[0]), strict=True))


def draw_sizes(result: Result, figure: FigureBase) -> None:
    axes, seconds = figure.subplots(), without_drift(result)
    axes.plot(list(seconds), list(seconds.values()), "o", color=style.BLUE, markersize=3)
    for small, large in pairwise(seconds):
        if any(a["size"] <= small and large <= b["size"] for a, b in _steps(result)):
            axes.plot([small, large], [seconds[small], seconds[large]], color=style.BLUE)
    for finding in (cliffs := [finding for finding in result.findings if finding.kind == "cliff"]):
        sizes, slow = finding.data["sizes"], finding.data["slow_size"]
        name = f"cliff: {slow:,} is {format_speed(finding.data['ratio'])} than {sum(sizes) - slow:,}"
        axes.plot(sizes, [seconds[size] for size in sizes], "s-", color=style.VERMILION, linewidth=2.5, label=name)
    drift = max(math.exp(abs(math.log(row["seconds"] / seconds[row["size"]]))) for row in result.rows)
    axes.set_title(f"{style.label(result.subject)}: corrected for a drift of up to {drift - 1:.0%}")
    style.time_axis(axes)
    _size_axis(axes, result)
    if cliffs:
        figure.legend(loc="outside lower center", ncols=2)


_THREADS = "Sizes were timed one after another, so the machine's drift shows above. It cancels in the ratios below."
_SIZES = (
    "The machine's speed drifts during a sweep. Neighbouring sizes were timed in the same rounds, and the curve is "
    "put together from their ratios. The measurements have the times before that correction."
)

DRAWINGS = {
    "scan_threads": style.Drawing(draw_threads, f"{_THREADS} {style.INTERVALS}", 4.8),
    "scan_sizes": style.Drawing(draw_sizes, _SIZES, 3.3),
}
