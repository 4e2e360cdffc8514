"""The figure for the check of a sequence model: what agreed, what depends on what, and where the error lies."""

import math
import textwrap

from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from kernelscope.report.figures import answers, style
from kernelscope.results.result import Result

ROWS_FOR_A_PLOT, ROWS_FOR_AN_AXIS = 13, 3
MAX_TICKS = 8
LEGEND_WIDTH = 40

# The map's colours run from this share of the output's largest value up to all of it.
FAINTEST = 1e-4

CAPTION = (
    "Differences are shares of the output's largest value. In the map a column is one token that was changed, and a "
    "dark cell an output that moved with it. A causal model has none above the diagonal."
)


def _draw_dependence(cells: list[list[float]], axes: Axes) -> None:
    tokens = sorted({int(token) for token, _, _ in cells})
    for colours, is_ahead in (("Blues", False), ("Oranges", True)):
        shares = {(token, at): share for token, at, share in cells if share and (token > at) == is_ahead}
        grid = [[min(shares.get((token, at), math.nan), 1) for token in tokens] for at in tokens]
        axes.imshow(grid, cmap=colours, norm=LogNorm(FAINTEST / 10, 1, clip=False), interpolation="nearest")
    ticks = range(0, len(tokens), math.ceil(len(tokens) / MAX_TICKS))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_ticks(ticks, [str(tokens[tick]) for tick in ticks])
    axes.set(title="What each output depends on", xlabel="token that was changed", ylabel="position of the output")
    axes.grid(False)


def _draw_errors(errors: dict[str, list[list[float]]], axes: Axes) -> None:
    for (name, points), (colour, marker) in zip(errors.items(), style.SERIES[1:], strict=False):
        positions, shares = [at for at, _ in points], [min(share, 10) for _, share in points]
        axes.plot(positions, shares, color=colour, marker=marker, label=textwrap.fill(name, LEGEND_WIDTH))
    axes.set(title="The error along the sequence", xlabel="position")
    axes.xaxis.set_major_locator(MaxNLocator(MAX_TICKS, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _heights(result: Result) -> list[int]:
    """Of the table and of the plots, in rows. One that is left out has 0."""
    has_plots = bool(result.details.get("dependence") or result.details.get("errors"))
    return [len(result.rows) + ROWS_FOR_AN_AXIS, ROWS_FOR_A_PLOT * has_plots]


def _draw(result: Result, figure: FigureBase) -> None:
    heights = list(filter(None, _heights(result)))
    table, *below = figure.subfigures(len(heights), squeeze=False, height_ratios=heights).flat
    answers.VARIANTS.draw(result, table)
    drawn = ((result.details.get("dependence"), _draw_dependence), (result.details.get("errors"), _draw_errors))
    if plots := [(data, draw) for data, draw in drawn if data]:
        for (data, draw), axes in zip(plots, below[0].subplots(1, len(plots), squeeze=False).flat, strict=True):
            draw(data, axes)


DRAWINGS = {"check_sequence": style.Drawing(_draw, CAPTION, 0, 0.25, lambda result: sum(_heights(result)))}
