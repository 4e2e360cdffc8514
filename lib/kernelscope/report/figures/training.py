"""The figure for the check of a training step: what held, each sample's weight, and where two runs part."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kernelscope.report.figures import answers, style
from kernelscope.results.result import Result

MAX_TENSORS = 8
ROWS_FOR_WEIGHTS, ROWS_FOR_AN_AXIS = 9, 3
MAX_NAME_CHARACTERS = 36

CAPTION = (
    "A sample's weight is its share of the gradient, which must be the same wherever in the batch it stands. "
    "A difference is a share of that tensor's largest value, or of a weight's update."
)


def _rows(result: Result, check: str) -> list[style.Row]:
    return [row for row in result.rows if row["check"] == check]


def _parted(result: Result) -> list[style.Row]:
    """The tensors that are furthest off."""
    rows = (row for row in _rows(result, "parts") if math.isfinite(row["difference"]))
    return sorted(rows, key=lambda row: -row["difference"])[:MAX_TENSORS]


def _draw_weights(rows: list[style.Row], axes: Axes) -> None:
    series = (("weight", "as given", style.BLUE, -0.2), ("weight_elsewhere", "in another order", style.ORANGE, 0.2))
    for column, name, colour, shift in series:
        axes.bar([row["sample"] + shift for row in rows], [row[column] for row in rows], 0.4, color=colour, label=name)
    axes.set(xlabel="sample", ylabel="weight in the update")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _draw_parted(rows: list[style.Row], axes: Axes) -> None:
    names = [style.drawable(row["where"]) for row in rows]
    names = [name if len(name) <= MAX_NAME_CHARACTERS else f"…{name[-MAX_NAME_CHARACTERS:]}" for name in names]
    axes.barh(range(len(rows)), [row["difference"] for row in rows], color=style.VERMILION)
    axes.set_yticks(range(len(rows)), names, size=8.5)
    axes.set(xlabel=f"difference {rows[0]['variant']}", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _heights(result: Result) -> list[int]:
    """Of the three panels, in rows. One that is left out has 0."""
    counts = len(_rows(result, "values")), ROWS_FOR_WEIGHTS * bool(_rows(result, "weight")), len(_parted(result))
    return [count and count + ROWS_FOR_AN_AXIS for count in counts]


def _draw(result: Result, figure: FigureBase) -> None:
    heights = list(filter(None, _heights(result)))
    panels = iter(figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat)
    answers.VARIANTS.draw(result, next(panels))
    for rows, draw in ((_rows(result, "weight"), _draw_weights), (_parted(result), _draw_parted)):
        if rows:
            draw(rows, next(panels).subplots())


DRAWINGS = {"check_training": style.Drawing(_draw, CAPTION, 0, 0.25, lambda result: sum(_heights(result)))}
