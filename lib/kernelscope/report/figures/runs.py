"""The figure of check_resume and check_ranks: where two runs part."""

import math

from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from kernelscope.engine.verdict import percent
from kernelscope.report.figures import style
from kernelscope.results.result import Result

# The axis is linear below this share, so that runs with equal bits have a place on it.
LINEAR_BELOW = 1e-6

CAPTION = (
    "Each line compares two runs. It shows the value that differs most after each step, as a share of its update or of "
    "itself. A filled mark is a fault, and a hollow one is rounding."
)


def _draw(result: Result, figure: FigureBase) -> None:
    axes = figure.subplots()
    shares = [row["difference"] for row in result.rows]
    top = max([1, *(share for share in shares if share is not None and math.isfinite(share))])
    names = dict.fromkeys(row["variant"] for row in result.rows)
    for number, (name, (colour, marker)) in enumerate(zip(names, style.SERIES, strict=False)):
        rows = [row for row in result.rows if row["variant"] == name]
        steps = [row["step"] + 0.05 * (number - (len(names) - 1) / 2) for row in rows]
        heights = [top if row["difference"] is None else min(row["difference"], top) for row in rows]
        axes.plot(steps, heights, color=colour, marker=marker, markerfacecolor="white", linewidth=1.2, label=name)
        wrong = [(x, y) for x, y, row in zip(steps, heights, rows, strict=True) if row["status"] == "wrong"]
        axes.plot([x for x, _ in wrong], [y for _, y in wrong], marker, color=colour)
    first = min((row for row in result.rows if row["status"] == "wrong"), key=lambda row: row["step"], default=None)
    parting = first and f"The runs part at step {first['step']}, in {style.label(first['where'])}"
    axes.set_title(parting or "The runs stay together")
    axes.set_yscale("symlog", linthresh=LINEAR_BELOW)
    ticks = [LINEAR_BELOW * 100**power for power in range(4)]
    axes.set_yticks([0, *ticks], ["equal", *map(percent, ticks)])
    axes.set(xlabel="steps made", ylabel="difference", ylim=(-0.4 * LINEAR_BELOW, 4 * top))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=2)


DRAWINGS = dict.fromkeys(("check_resume", "check_ranks"), style.Drawing(_draw, CAPTION, 3.6))
