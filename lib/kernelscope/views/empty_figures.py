"""The matrix of emptied dimensions, forward and backward."""

import textwrap

from matplotlib.figure import FigureBase

from kernelscope.results.result import Result
from kernelscope.views import style
from kernelscope.views.layout_figures import BAD, BLANK, COSTLY, FINE, Cell

COLUMNS = ("forward", "backward")
MAX_LABEL_WIDTH = 46

CELLS: dict[str, Cell] = {
    "ok": ("right", FINE),
    "undefined": ("NaN or ∞: no fault", FINE),
    "refuses": ("refuses", COSTLY),
    "fixed": ("size is fixed", BLANK),
    "untested": ("untested", None),
}
FAULTS = {"missing": "output missing", "unwritten": "unwritten", "nan": "NaN or ∞"}


def _cell(row: style.Row) -> Cell:
    if fault := row["fault"]:
        return FAULTS.get(fault, f"wrong {fault}"), BAD
    return CELLS.get(row["status"], (row["status"], BAD))


def _label(row: style.Row) -> str:
    lines = (row["shapes"], row.get("names", row["dimension"]))
    return "\n".join(textwrap.shorten(style.drawable(line), MAX_LABEL_WIDTH, placeholder=" …") for line in lines)


def draw_matrix(result: Result, figure: FigureBase) -> None:
    lines: dict[str, list[style.Row]] = {}
    for row in result.rows:
        lines.setdefault(row["dimension"] + row["shapes"], []).append(row)
    axes = figure.subplots()
    for y, rows in enumerate(lines.values()):
        cells = {int(row["backward"]): _cell(row) for row in rows}
        for x in range(len(COLUMNS)):
            style.draw_cell(axes, x, y, *cells.get(x, ("–", BLANK)))
    axes.set(xlim=(-0.5, len(COLUMNS) - 0.5), ylim=(len(lines) - 0.5, -0.5), title=style.label(result.subject))
    axes.set_xticks(range(len(COLUMNS)), COLUMNS, size=9)
    axes.set_yticks(range(len(lines)), [_label(rows[0]) for rows in lines.values()], size=8.5)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)


DRAWINGS = {
    "check_empty": style.Drawing(
        draw_matrix,
        "Each row is one empty input. A fixed size is one that a parameter or a constant dictates. A dash was not run: "
        "the forward pass failed, or nothing has a gradient.",
        0.9,
        0.33,
    ),
}
