"""Figures for the sweeps over threads and sizes."""

from itertools import groupby

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from kernelscope.quantities import format_speed
from kernelscope.report.figures import style
from kernelscope.results.result import Result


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
        colour, marker = style.SERIES[index % len(style.SERIES)]
        times.plot(sizes, [row["seconds"] for row in rows], marker=marker, color=colour, label=f"{threads} threads")
        style.draw_ratios(ratios, sizes, rows, [not row["confirmed"] for row in rows], index, f"{threads} threads")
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


def draw_sizes(result: Result, figure: FigureBase) -> None:
    """Each line joins sizes that were timed together. A cliff is drawn from the timings that its finding quotes."""
    axes = figure.subplots()
    screens = (row for row in result.rows if row["purpose"] == "screen")
    for index, (_, together) in enumerate(groupby(screens, lambda row: row["window"])):
        sizes, seconds = zip(*((row["size"], row["seconds"]) for row in together), strict=True)
        axes.plot(sizes, seconds, "o-", color=style.BLUE, markersize=3, label=None if index else "first look")
    for finding in result.findings:
        if finding.kind == "cliff":
            sizes, slow = finding.data["sizes"], finding.data["slow_size"]
            fast = sizes[0] if slow == sizes[1] else sizes[1]
            name = f"cliff: {slow:,} is {format_speed(finding.data['ratio'])} than {fast:,}"
            axes.plot(sizes, finding.data["seconds"], "s-", color=style.VERMILION, linewidth=2.5, label=name)
    axes.set_title(f"{style.label(result.subject)}: time against size")
    style.time_axis(axes)
    _size_axis(axes, result)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)


DRAWINGS = {
    "scan_threads": style.Drawing(draw_threads, style.INTERVALS, 4.8),
    "scan_sizes": style.Drawing(draw_sizes, "Neighbouring sizes were timed in the same rounds.", 3.3),
}
