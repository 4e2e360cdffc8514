"""Figures for the grain studies, of our kernel and of the user's."""

import math

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from kernelscope.grouping import grouped
from kernelscope.report.figures import style
from kernelscope.results.result import Result

CLEAR = ("faster", "slower")
MAX_LABELLED = 20
MAX_REACH = 3  # in doublings

# What stands in place of a time. Older results call an answer that differs wrong or imprecise.
FAULTY = dict.fromkeys(("differs", "wrong", "imprecise"), "differs") | {"overrun": "overrun", "crash": "crash"}
UNTIMED = FAULTY | {"raises": "raises", "hang": "hangs", "untested": "untested", "skipped": "untimed"}


def _tried(result: Result) -> dict[str, list[style.Row]]:
    return grouped((row["name"], row) for row in result.rows if row["verdict"] != "baseline")


def _size(row: style.Row) -> int:
    """Our kernel's rows have a batch, and a case that has no size is drawn at 1."""
    size: int = row.get("batch") or row["size"] or 1
    return size


def _name_the_axes(axes: Axes, result: Result) -> None:
    details = result.details
    size_name = details.get("size_name", "batch (matrices)") or "the case has no size"
    axes.set(xlabel=style.label(size_name), title=f"{style.label(result.subject)}, {details['threads']} threads")


def draw_rules(result: Result, figure: FigureBase) -> None:
    axes = figure.subplots()
    for index, (name, rows) in enumerate(_tried(result).items()):
        title = f"{name} (grain {rows[0]['grain']:,})"
        timed = [row for row in rows if row["verdict"] not in UNTIMED]
        # Nudged apart, since two grains on the same side of a batch run the same code.
        style.draw_series(axes, [_size(row) * 1.06**index for row in timed], timed, "ratio", index, title)
    axes.set_xscale("log")
    _name_the_axes(axes, result)
    style.finish_ratio_axis(axes, [1, *(row["ratio"] for row in result.rows if row["ratio"])])
    style.log_ticks(axes.xaxis, style.format_count)
    axes.legend()


def _draw_cell(axes: Axes, x: int, y: int, row: style.Row, reach: float, *, labelled: bool) -> None:
    verdict = row["verdict"]
    if verdict in FAULTY:
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=style.INK, edgecolor="white"))
    elif verdict == "inconclusive" or verdict in UNTIMED:
        axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, **style.UNDECIDED))
    if labelled and verdict != "inconclusive":
        factor = 2 ** abs(_shade(row))
        text = UNTIMED.get(verdict) or (f"{factor:.{1 if factor < 100 else 0}f}" if verdict in CLEAR else "=")
        colour = "white" if verdict in FAULTY or abs(_shade(row)) > 0.6 * reach else style.INK
        axes.text(x, y, text, ha="center", va="center", fontsize=8, color=colour)


def _shade(row: style.Row) -> float:
    return math.log2(row["ratio"]) if row["verdict"] in CLEAR else 0


def draw_map(result: Result, figure: FigureBase) -> None:
    axes, tried = figure.subplots(), _tried(result)
    sizes = [_size(row) for row in next(iter(tried.values()))]
    cells = [[_shade(row) for row in rows] for rows in tried.values()]
    # One grain that is hundreds of times slower would leave every gain too pale to see.
    reach = max(
        1, *(-cell for line in cells for cell in line), *(min(cell, MAX_REACH) for line in cells for cell in line)
    )
    image = axes.imshow(cells, cmap="RdBu_r", vmin=-reach, vmax=reach, origin="lower", aspect="auto")
    for y, rows in enumerate(tried.values()):
        for x, row in enumerate(rows):
            _draw_cell(axes, x, y, row, reach, labelled=len(sizes) <= MAX_LABELLED)
    step = -(-len(sizes) // 8)
    axes.set_xticks(range(0, len(sizes), step), [f"{size:,}" for size in sizes[::step]], fontsize=9)
    axes.set_yticks(range(len(tried)), list(tried), fontsize=9)
    _name_the_axes(axes, result)
    axes.set_ylabel(style.label(result.details.get("argument", "grain (matrices)")))
    axes.grid(False)
    ticks = FuncFormatter(lambda value, _: style.format_ratio(2.0**value).replace(" ", "\n"))
    figure.colorbar(image, ax=axes, format=ticks, ticks=[-reach, 0, reach])


_MAP = (
    "A number says how many times faster (blue) or slower (red) than one thread. "
    "An equals sign is a tie, and a hatched cell is undecided. A black cell is a fault. Where it says “differs”, "
    "either that cell or the call as given is wrong."
)

DRAWINGS = {
    "grain_rules": style.Drawing(draw_rules, style.INTERVALS, 3.5),
    "grain_map": style.Drawing(draw_map, _MAP, 1.8, 0.2, lambda result: len(_tried(result))),
}
