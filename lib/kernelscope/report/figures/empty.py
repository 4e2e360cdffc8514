"""The matrix of emptied dimensions, forward and backward."""

import textwrap

from kernelscope.grouping import grouped
from kernelscope.report.figures import style
from kernelscope.report.figures.style import BAD, BLANK, COSTLY, FINE, Cell, Matrix
from kernelscope.results.result import Result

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


def _matrix(result: Result) -> Matrix:
    lines = grouped((row["dimension"] + row["shapes"], row) for row in result.rows)
    matrix: Matrix = {}
    for rows in lines.values():
        cells, label = {COLUMNS[row["backward"]]: _cell(row) for row in rows}, _label(rows[0])
        while label in matrix:  # two long labels may have been shortened alike
            label += " "
        matrix[label] = {column: cells.get(column, ("–", BLANK)) for column in COLUMNS}
    return matrix


DRAWINGS = {
    "check_empty": style.Drawing(
        lambda result, figure: style.draw_matrix(_matrix(result), result.subject, figure),
        "Each row is one empty input. A size is fixed if the call accepts no other. A dash was not run: "
        "the forward pass failed, nothing has a gradient, or time ran out.",
        0.9,
        0.33,
        matrix=_matrix,
    ),
}
