"""Figures for the grain study on the real kernel."""

import math

from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter

from kernelscope.results.result import Result
from kernelscope.views import style

CLEAR = ("faster", "slower")
MAX_LABELLED = 20


def _tried(result: Result) -> dict[str, list[style.Row]]:
    tried: dict[str, list[style.Row]] = {}
    for row in result.rows:
        if row["verdict"] != "baseline":
            tried.setdefault(row["name"], []).append(row)
    return tried


def draw_rules(result: Result, figure: FigureBase) -> None:
    axes = figure.subplots()
    for index, (name, rows) in enumerate(_tried(result).items()):
        title = name if name.startswith("grain") else f"{name} (grain {rows[0]['grain']:,})"
        hollow = [row["verdict"] == "inconclusive" for row in rows]
        # Nudged apart, since two grains on the same side of a batch run the same code.
        style.draw_ratios(axes, [row["batch"] * 1.06**index for row in rows], rows, hollow, index, title)
    axes.set(xscale="log", xlabel="batch (matrices)", title=f"{result.subject}, {result.details['threads']} threads")
    style.finish_ratio_axis(axes, [row["ratio"] for row in result.rows])
    style.log_ticks(axes.xaxis, style.format_count)
    axes.legend()


def draw_map(result: Result, figure: FigureBase) -> None:
    axes, tried = figure.subplots(), _tried(result)
    batches = [row["batch"] for row in next(iter(tried.values()))]
    cells = [[math.log2(row["ratio"]) if row["verdict"] in CLEAR else 0 for row in rows] for rows in tried.values()]
    reach = max(1, *(abs(cell) for line in cells for cell in line))
    image = axes.imshow(cells, cmap="RdBu_r", vmin=-reach, vmax=reach, origin="lower", aspect="auto")
    for y, rows in enumerate(tried.values()):
        for x, row in enumerate(rows):
            if row["verdict"] == "inconclusive":
                axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, **style.UNDECIDED))
            elif len(batches) <= MAX_LABELLED:
                text = f"{2 ** abs(cells[y][x]):.1f}" if row["verdict"] in CLEAR else "="
                colour = "white" if abs(cells[y][x]) > 0.6 * reach else style.INK
                axes.text(x, y, text, ha="center", va="center", fontsize=8, color=colour)
    step = -(-len(batches) // 8)
    axes.set_xticks(range(0, len(batches), step), [f"{batch:,}" for batch in batches[::step]], fontsize=9)
    axes.set_yticks(range(len(tried)), list(tried), fontsize=9)
    axes.set(xlabel="batch (matrices)", ylabel="grain (matrices)")
    axes.set_title(f"{result.subject}, {result.details['threads']} threads")
    axes.grid(False)
    ticks = FuncFormatter(lambda value, _: style.format_ratio(2.0**value).replace(" ", "\n"))
    figure.colorbar(image, ax=axes, format=ticks, ticks=[-reach, 0, reach])


def draw_check(result: Result, figure: FigureBase) -> None:
    axes = figure.subplots()
    shares = [min(row["error_share"], 2) for row in result.rows]
    colours = [style.VERMILION if share > 1 else style.BLUE for share in shares]
    axes.barh([row["name"] for row in result.rows], shares, color=colours, height=0.6)
    axes.axvline(1, color=style.VERMILION, linestyle="--")
    axes.set(xlabel="worst error ÷ most that rounding can cause (dashed)", title=result.subject)
    axes.invert_yaxis()
