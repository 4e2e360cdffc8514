"""Figures for the checks of batch, compile, precision and repeat."""

import math
import textwrap

import torch
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from kernelscope.engine.verdict import percent
from kernelscope.report.figures import style
from kernelscope.report.figures.style import BAD, BLANK, COSTLY, FINE, Cell, Matrix
from kernelscope.results.result import Result

MAX_LABEL_WIDTH = 54

# More layers than this are told apart by their order, and only the one nearest to each limit is named.
MAX_NAMED_LAYERS = 12
RANGE_INCHES, INCHES_PER_ROW = 3.0, 0.3

FLOAT16 = torch.finfo(torch.float16)

CAPTION = (
    "Each row is one test. Where answers differ, it gives the largest difference, as a share of the largest value."
)


def _cell(row: style.Row) -> Cell:
    status, share = row["status"], row["difference"]
    size = "" if not share or not math.isfinite(share) else percent(share) if share >= 1e-4 else f"{share:.0e}"
    if row.get("is_a_claim") and status != "untested":
        return ("yes", FINE) if status == "ok" else ("no", BAD)
    if status == "ok":
        return (f"rounding: {size}" if size else "the same"), FINE
    if status in ("untested", "skipped"):
        return ("untested", None) if status == "untested" else ("no input for it", BLANK)
    where = f"{textwrap.shorten(style.drawable(row['where']), 24, placeholder='…')} " if row["where"] else ""
    text = f"{status}: {where}by {size}" if size and status in ("wrong", "imprecise") else status
    return text, COSTLY if status == "imprecise" else BAD


def _matrix(result: Result) -> Matrix:
    rows = (row for row in result.rows if row["check"] == "values")
    return {textwrap.fill(style.drawable(row["variant"]), MAX_LABEL_WIDTH): {"answer": _cell(row)} for row in rows}


def _draw_ranges(rows: list[style.Row], axes: Axes) -> None:
    layers = list(dict.fromkeys(row["layer"] for row in sorted(rows, key=lambda row: row["backward"])))
    for backward, name, colour, shift in (
        (False, "values", style.BLUE, -0.15),
        (True, "gradients", style.ORANGE, 0.15),
    ):
        if own := [row for row in rows if row["backward"] == backward]:
            places = [layers.index(row["layer"]) + shift for row in own]
            least, largest = ([row[column] for row in own] for column in ("least", "largest"))
            axes.vlines(places, least, largest, colour, linewidth=1.5, label=name)
            axes.plot(places, largest, "^", color=colour, markersize=4 if len(layers) <= MAX_NAMED_LAYERS else 2)
    for limit, text in ((FLOAT16.max, "float16 overflows"), (FLOAT16.tiny, "float16 loses digits")):
        axes.axhline(limit, color=style.VERMILION, linestyle="--", linewidth=1)
        axes.annotate(
            text,
            (1, limit),
            xycoords=("axes fraction", "data"),
            ha="right",
            va="bottom",
            size=8.5,
            color=style.VERMILION,
        )
    nearest = max(rows, key=lambda row: row["largest"])
    axes.set_title(f"Nearest to overflow: {style.label(nearest['layer'])}, at {nearest['largest']:.3g}")
    axes.set(yscale="log", ylabel="size in float32", xlim=(-0.6, len(layers) - 0.4))
    axes.margins(y=0.12)
    style.log_ticks(axes.yaxis, "{:g}".format)
    if len(layers) <= MAX_NAMED_LAYERS:
        labels = [style.tick_label(layer.partition(" (")[0]) for layer in layers]
        axes.set_xticks(range(len(layers)), labels, rotation=25, ha="right", size=8.5)
    else:
        axes.set(xlabel="layers, in the order in which they run")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _has_ranges(result: Result) -> bool:
    return any(row["check"] == "range" for row in result.rows)


def _count(result: Result) -> int:
    return len(_matrix(result)) + round(RANGE_INCHES / INCHES_PER_ROW) * _has_ranges(result)


def _draw(result: Result, figure: FigureBase) -> None:
    matrix, ranges = _matrix(result), [row for row in result.rows if row["check"] == "range"]
    if ranges and matrix:
        heights = [0.7 + INCHES_PER_ROW * len(matrix), RANGE_INCHES]
        figure, below = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
        _draw_ranges(list(ranges), below.subplots())
    if matrix:
        style.draw_matrix(matrix, result.subject, figure)


_RANGES = (
    " Where layers are shown, each bar runs from a layer's smallest mean size to its largest element. "
    "bfloat16 reaches as far as float32 does."
)
VARIANTS = style.Drawing(_draw, CAPTION, 0.7, INCHES_PER_ROW, _count, matrix=_matrix)  # for any check without its own

DRAWINGS = {
    "check_precision": style.Drawing(_draw, CAPTION + _RANGES, 0.7, INCHES_PER_ROW, _count, _matrix, _has_ranges),
}
