"""The figure of `ks.same`: every input that was tried, and the elements that are wrong."""

import math

from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import FigureBase

from kernelscope.report.figures import style
from kernelscope.results.result import Result

INCHES_PER_ROW, MAP_ROWS = 0.42, 5

# Of a row's height, so that a failure at 33 does not hide a pass at 32.
BELOW = 0.14

MARKS = {
    "the same": {"marker": "o", "color": style.BLUE},
    "differs": {"marker": "X", "color": style.VERMILION, "markersize": 8},
    "refused": {"marker": "s", "color": style.ORANGE},
    "undecided": {"marker": "o", "color": style.GREY, "markerfacecolor": "white"},
}
OF_STATUS = {"ok": "the same", "refuses": "refused", "untested": "undecided"}
FAMILIES = {
    "example": "your inputs",
    "sizes": "all sizes at once",
    "values": "other values",
    "layout": "other layouts",
    "dtype": "other dtypes",
    "history": "a second call",
}

Lines = dict[str, list[tuple[int, str]]]


def _lines(result: Result) -> tuple[Lines, Lines]:
    """For each dimension its sizes, and for each other kind of input a place in its row, with what came of it."""
    sizes: Lines = {}
    others: Lines = {}
    for row in (row for row in result.rows if row["status"] != "skipped" and not row["is_shrunk"]):
        mark = OF_STATUS.get(row["status"], "differs")
        if row["dimension"]:
            sizes.setdefault(row["dimension"], []).append((row["size"], mark))
        else:
            line = others.setdefault(FAMILIES[row["family"]], [])
            line.append((len(line), mark))
    return sizes, others


def _draw_lines(lines: Lines, axes: Axes) -> None:
    for name, look in MARKS.items():
        if points := [
            (x, y + (BELOW if name != "the same" else -BELOW))
            for y, line in enumerate(lines.values())
            for x, mark in line
            if mark == name
        ]:
            axes.plot(*zip(*points, strict=True), linestyle="", label=name, **look)  # type: ignore[arg-type]
    axes.set_yticks(range(len(lines)), [style.tick_label(name) for name in lines], size=9)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


def _draw_map(elements: style.Row, axes: Axes) -> None:
    *leading, last = elements["shape"] or [1]
    cells = [[cell == "#" for cell in row] for row in elements["rows"]]
    colours, extent = ListedColormap([style.FINE, style.VERMILION]), (-0.5, last - 0.5, math.prod(leading) - 0.5, -0.5)
    axes.imshow(cells, colours, vmin=0, vmax=1, aspect="auto", extent=extent, interpolation="nearest")
    axes.set(xlabel="last dimension", ylabel="the other dimensions")
    axes.set_title(style.drawable(f"Wrong elements of {elements['title']}"), size=9.5, wrap=True)
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.grid(False)


def _heights(result: Result) -> list[int]:
    sizes, others = _lines(result)
    return [len(sizes) and len(sizes) + 1, len(others), MAP_ROWS * ("wrong_elements" in result.details)]


def _draw(result: Result, figure: FigureBase) -> None:
    (sizes, others), heights = _lines(result), list(filter(None, _heights(result)))
    panels = iter(figure.subplots(len(heights), squeeze=False, height_ratios=heights).flat)
    if sizes:
        _draw_lines(sizes, axes := next(panels))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.set_xlabel("size")
    if others:
        _draw_lines(others, axes := next(panels))
        axes.set(xticks=[], xlim=(-0.5, max(12, *map(len, others.values())) - 0.5))
        axes.spines["bottom"].set_visible(False)
    if "wrong_elements" in result.details:
        _draw_map(result.details["wrong_elements"], next(panels))


CAPTION = "Each mark is one input that the reference accepts. In a map of elements, the wrong ones are orange."

DRAWINGS = {"same": style.Drawing(_draw, CAPTION, 0.5, INCHES_PER_ROW, lambda result: sum(_heights(result)))}
