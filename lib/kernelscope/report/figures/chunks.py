"""Figures of searches over chunk sizes."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import FigureBase
from matplotlib.ticker import NullLocator

from kernelscope.grouping import grouped
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.report.figures import style
from kernelscope.report.figures.style import Drawing, Row
from kernelscope.results.result import Result
from kernelscope.tuner.choices import DEFAULT_ARGUMENT

MAX_SEARCHES = 3
MAX_TICKS = 12
LEGEND: dict[str, Any] = {"loc": "outside lower center", "ncols": 3, "markerscale": 0.75}


def _size_ticks(axis: Axis, sizes: Sequence[int]) -> None:
    """Doublings of the smallest size, and the top size in place of one that it would overlap."""
    least, top = min(sizes), max(sizes)
    ticks = [least * 2**power for power in range(top.bit_length()) if 1.9 * least * 2**power < top]
    ticks = [top, *ticks[::-1]][:: 1 + len(ticks) // MAX_TICKS]
    axis.set_ticks(ticks, [f"{size:,}" for size in ticks], fontsize=9)
    axis.set_minor_locator(NullLocator())


def shared_legend(figure: FigureBase, panels: Sequence[Axes]) -> None:
    entries = {name: mark for axes in panels for mark, name in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries, **LEGEND)


def _mark_probes(axes: Axes, rows: Sequence[Row], x: Sequence[float], y: Sequence[float]) -> None:
    kinds: dict[str, list[tuple[float, float]]] = {"some chunks only": [], "fits": [], "failed": []}
    for row, *point in zip(rows, x, y, strict=True):
        kind = "failed" if row["outcome"] != "fits" else "fits" if row.get("full", True) else "some chunks only"
        kinds[kind].append((point[0], point[1]))
    looks = [("o", style.BLUE, "white"), ("o", style.BLUE, style.BLUE), ("X", style.VERMILION, style.VERMILION)]
    for (name, points), (marker, colour, face) in zip(kinds.items(), looks, strict=True):
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, mfc=face, markersize=7, label=name, zorder=3)


def _draw_trace(axes: Axes, rows: Sequence[Row], pick: int | None, span: Sequence[int]) -> None:
    steps, sizes = range(1, len(rows) + 1), [row["size"] for row in rows]
    floor, ceiling = min(span) / 1.6, max(span) * 1.6
    lows, highs = [row["low"] or floor for row in rows], [row["high"] or ceiling for row in rows]
    axes.fill_between(
        [step + side for step in steps for side in (0, 1)],
        [low for low in lows for _ in "ab"],
        [max(low, high) for low, high in zip(lows, highs, strict=True) for _ in "ab"],
        color=style.PALE,
        linewidth=0,
        label="between the bounds",
    )
    axes.plot(steps, sizes, color=style.GREY, linewidth=0.8)
    _mark_probes(axes, rows, steps, sizes)
    if wasted := [(step, row["size"]) for step, row in zip(steps, rows, strict=True) if row.get("waste")]:
        axes.plot(*zip(*wasted, strict=True), "o", color=style.ORANGE, mfc="none", ms=15, mew=2, label="wasted")
    if pick:
        axes.axhline(pick, color=style.GREEN, linestyle="--", linewidth=1.2, label="pick")
    axes.set(yscale="log", ylim=(floor, ceiling), xlim=(0.5, len(rows) + 1), xlabel="probe")
    axes.set_xticks(steps[:: 1 + len(rows) // MAX_TICKS])
    _size_ticks(axes.yaxis, span)


def _draw_audit(result: Result, figure: FigureBase) -> None:
    searches = grouped((row["search"], row) for row in result.rows)
    shown = sorted(sorted(searches, key=lambda n: not any(row["waste"] for row in searches[n]))[:MAX_SEARCHES])
    picks = [result.details["searches"][number - 1]["chunk_size"] for number in shown]
    span = [row["size"] for number in shown for row in searches[number]] + [pick for pick in picks if pick]
    span += result.details.get("candidates", [])
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, number, pick in zip(panels, shown, picks, strict=True):
        _draw_trace(axes, searches[number], pick, span)
        axes.set_xlim(right=max(len(searches[other]) for other in shown) + 1)
        name = searches[number][0]["name"]
        axes.set_title(style.tick_label(f"{number}. {name}" if len(searches) > MAX_SEARCHES else name), fontsize=9.5)
    panels[0].set_ylabel("chunk size")
    shared_legend(figure, panels)


def size_axis(axes: Axes, sizes: Sequence[int]) -> None:
    axes.set(xscale="log", xlim=(min(sizes) / 1.4, max(sizes) * 1.4), xlabel="chunk size")
    _size_ticks(axes.xaxis, sizes)


def _value_axis(axes: Axes, name: str, values: Sequence[float]) -> None:
    low, high = min(values, default=1), max(values, default=1)
    axes.set(yscale="log", ylim=(low / 1.3, high * 1.3), ylabel=name)
    style.log_ticks(axes.yaxis, format_seconds)


def draw_memory_axis(axes: Axes, peaks: Sequence[int], budget: int | None) -> None:
    # A default budget can be thousands of times any peak, and would flatten them all.
    near = [budget] if budget and budget < 10 * max(peaks, default=0) else []
    for level in near:
        axes.axhline(level, color=style.VERMILION, linestyle=":", label="budget")
    _value_axis(axes, "peak memory", [*peaks, *near])
    low, high = axes.get_ylim()
    steps = (1, 1.25, 1.5, 1.75) if high < 3 * low else (1, 1.5) if high < 8 * low else (1,)
    ticks = [step * 2**power for power in range(50) for step in steps if low <= step * 2**power <= high]
    ticks = ticks[:: 1 + len(ticks) // 7]
    axes.set_yticks(ticks, [format_bytes(tick) for tick in ticks])


def _draw_tuning(result: Result, figure: FigureBase) -> None:
    panels: Any = figure.subplot_mosaic([["trace", "trace"], ["memory", "time"]])
    details, rows, pick = result.details, result.rows, result.chunk_size
    not_run = [details["not_run"]] if pick and details.get("not_run") else []
    sizes = [row["size"] for row in (*rows, *not_run)]
    _draw_trace(panels["trace"], rows, pick, sizes)
    argument = details.get("argument", DEFAULT_ARGUMENT)
    size_name = "chunk size" if argument == DEFAULT_ARGUMENT else style.label(argument)
    panels["trace"].set(ylabel=size_name, title=style.label(result.subject))
    weighed = [row for row in rows if row["peak_bytes"]]
    timed = [row for row in rows if row["full"] and row["seconds"] and row["outcome"] in ("fits", "over_budget")]
    for name, column, own in (("memory", "peak_bytes", weighed), ("time", "seconds", timed)):
        _mark_probes(panels[name], own, [row["size"] for row in own], [row[column] for row in own])
        size_axis(panels[name], sizes)
        panels[name].set_xlabel(size_name)
        panels[name].tick_params("x", rotation=90 if max(sizes) > 64 else 0)
        if pick:
            panels[name].axvline(pick, color=style.GREEN, linestyle="--", linewidth=1.2)
    peaks = [row["peak_bytes"] for row in weighed]
    for row in not_run:
        peaks.append(row["predicted_bytes"])
        panels["memory"].plot(
            row["size"], peaks[-1], "D", color=style.VERMILION, mfc="white", label="predicted, not run"
        )
    if model := details.get("model"):
        predicted = [model["fixed"] + size * model["per_row"] for size in sorted(sizes)]
        panels["memory"].plot(sorted(sizes), predicted, "--", color=style.INK, label="the guess")
        peaks += predicted
    draw_memory_axis(panels["memory"], peaks, details["budget_bytes"])
    raced = {row["size"]: row["raced_seconds"] for row in rows if pick and row.get("raced_seconds")}
    if raced:
        panels["time"].plot(list(raced), list(raced.values()), "*", color=style.GREEN, ms=11, label="timed again")
    times = [*(row["seconds"] for row in timed), *raced.values()]
    if (tied := details.get("tied")) and tied[0] < tied[1]:
        panels["time"].axvspan(tied[0] / 1.2, tied[1] * 1.2, color=style.GREEN, alpha=0.12, lw=0, label="about tied")
    _value_axis(panels["time"], "time of a full call", times)
    if not timed:
        panels["time"].set_yticks([])
        panels["time"].text(0.5, 0.5, "no full call", ha="center", transform=panels["time"].transAxes)
    shared_legend(figure, list(panels.values()))


_BOUNDS = "The grey band has the sizes above the largest shown to fit, and below any shown not to."
_CALLS = (
    "A dot is a size's first call, under the profiler, so its time is rough and often long. If several sizes come "
    "close, they are timed again in turns, and those times settle the pick. Compare them only with each other."
)

DRAWINGS = {
    "audit_search": Drawing(_draw_audit, f"Up to {MAX_SEARCHES} searches, those with waste first. {_BOUNDS}", 3.4),
    "tune_chunks": Drawing(_draw_tuning, f"{_CALLS} {_BOUNDS}", 5.4),
}
