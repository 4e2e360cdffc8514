"""The figure of an overlap: a timeline, and the trade-off between caps."""

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import NullLocator

from kernelscope.report.figures import style
from kernelscope.report.figures.style import INTERVALS, Drawing
from kernelscope.results.result import Result

BAR_HEIGHT = 0.36
MAX_CAP_LABELS = 6

# Each part's place in style.SERIES.
PARTS = ("foreground", "background", "step")


def device_title(result: Result) -> str:
    return f"{result.details['device'].upper()}: {style.label(result.details['device_name'])}"


def _draw_timeline(axes: Axes, result: Result) -> None:
    steps = result.details["timeline"]
    longest = max(step[part][1] for step in steps for part in PARTS[:2])
    unit, scale = ("s", 1) if longest >= 1 else ("ms", 1e3) if longest >= 1e-3 else ("µs", 1e6)
    for index, part in enumerate(PARTS[:2]):
        axes.barh(
            [row + (index - 0.5) * BAR_HEIGHT for row in range(len(steps))],
            [scale * (step[part][1] - step[part][0]) for step in steps],
            BAR_HEIGHT,
            [scale * step[part][0] for step in steps],
            color=style.SERIES[index][0],
            edgecolor="white",
            hatch="///" * index,
            label=part,
        )
    names = [f"{'together' if step['together'] else 'in turn'}, cap {step['cap']}" for step in steps]
    axes.set_yticks(range(len(steps)), names)
    axes.set(xlabel=f"time from the start of a step ({unit})", xlim=(0, 1.02 * scale * longest))
    axes.set_ylim(len(steps) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.set_title(device_title(result))


def _draw_trade_off(axes: Axes, result: Result) -> None:
    names = ("foreground, against alone", "background, against alone", "whole step, against in turn")
    caps = sorted({row["cap"] for row in result.rows})
    # Side by side, so that one part's interval does not hide another's.
    nudge = (4 * caps[-1] / caps[0]) ** 0.012
    for index, (part, name) in enumerate(zip(PARTS, names, strict=True)):
        rows = [row for row in result.rows if row["part"] == part]
        x = [row["cap"] * nudge ** (index - 1) for row in rows]
        style.draw_series(axes, x, rows, "ratio", index, name)
    style.finish_ratio_axis(axes, [row["ratio"] for row in result.rows])
    marked = [upstream] if (upstream := result.details.get("upstream_cap")) else []
    for cap in marked:
        axes.axvline(cap, color=style.INK, linestyle=":", label=f"FBGEMM's cap of {cap}")
    if result.details["outcome"] == "cap":
        axes.axvline(result.details["cap"], color=style.GREEN, linestyle="--", linewidth=1, label="recommended")
    axes.set(xscale="log", xlim=(min(caps + marked) / 1.4, max(caps + marked) * 1.4), ylabel="")
    axes.set_xlabel("cap on the background's workers")
    shown = caps[:: 1 + (len(caps) - 1) // MAX_CAP_LABELS // 2]
    axes.set_xticks(shown, [f"{cap:,}" for cap in shown])
    axes.xaxis.set_minor_locator(NullLocator())


def draw_overlap(result: Result, figure: FigureBase) -> None:
    top, bottom = figure.subplots(2, height_ratios=[0.3 * len(result.details["timeline"]) + 0.2, 2.2])
    _draw_timeline(top, result)
    _draw_trade_off(bottom, result)
    top.legend(loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)
    figure.legend(*bottom.get_legend_handles_labels(), loc="outside lower center", ncols=2)


DRAWINGS = {
    "measure_overlap": Drawing(
        draw_overlap, f"Above, measured steps of median length. Below, all rounds. {INTERVALS}", 4.4, 0.1
    ),
}
