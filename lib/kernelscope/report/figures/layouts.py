"""The matrix of layouts and what came of each."""

from collections.abc import Sequence

from kernelscope.checks.layouts.catalogue import CONTIGUOUS
from kernelscope.profile.layouts.layout_costs import SLOW
from kernelscope.quantities import format_bytes, format_speed
from kernelscope.report.figures import style
from kernelscope.report.figures.style import BAD, BLANK, COSTLY, FINE, Cell, Matrix
from kernelscope.results.result import Result


def _value_cells(rows: list[style.Row]) -> dict[str, Cell]:
    def worst(*statuses: str, backward: bool | None = None) -> Cell | None:
        found = {row["status"] for row in rows if backward in (None, row["backward"])}
        status = next((status for status in statuses if status in found), None)
        return (status, COSTLY if status in ("imprecise", "refuses") else BAD) if status else None

    statuses = {row["status"] for row in rows}
    unknown: Cell = ("untested", None) if "untested" in statuses else ("–", BLANK)
    ran: Cell = ("ok", FINE) if statuses & {"ok", "wrong", "imprecise", "overrun"} else unknown
    judged: Cell = ("ok", FINE) if "ok" in statuses and "untested" not in statuses else unknown
    if failed := worst("crash", "hang", "raises", "refuses"):
        judged = ("–", BLANK)
    outputs = worst("wrong", "imprecise", backward=False)
    gradients = worst("wrong", "imprecise", backward=True)
    differentiated = any(row["differentiated"] for row in rows)
    return {
        "runs": failed or ran,
        "in bounds": worst("overrun") or (judged if failed else ran),
        "outputs": outputs or (("ok", FINE) if gradients else judged),
        "gradients": gradients or (judged if differentiated and not outputs else ("–", BLANK)),
    }


def _timing_cells(row: style.Row, timed: Sequence[style.Row]) -> dict[str, Cell]:
    extra = row["copied_bytes"] - min(other["copied_bytes"] for other in timed)
    lead = "seems\nfastest" if any(other["verdict"] == "inconclusive" for other in timed) else "fastest"
    times: dict[str, Cell] = {"baseline": (lead, FINE), "same": ("tied", FINE), "inconclusive": ("unclear", None)}
    speed = format_speed(row["ratio"]).replace(" ", "\n"), COSTLY if row["low"] > SLOW else FINE
    return {
        "time": times.get(row["verdict"], speed),
        "copies": (format_bytes(extra), COSTLY) if extra else ("none", FINE),
        "format": ("lost", COSTLY) if row["format_lost"] else ("not lost", FINE),
    }


def _matrix(result: Result) -> Matrix:
    timed = [row for row in result.rows if row["check"] == "timing"]
    cells: dict[str, dict[str, Cell]] = {}
    for layout in dict.fromkeys(row["layout"] for row in result.rows):
        rows: list[style.Row] = [row for row in result.rows if row["layout"] == layout and row["check"] == "values"]
        cells[layout] = _value_cells(rows)
        if layout == CONTIGUOUS and not rows:  # it was timed, and the others' answers were held against it
            cells[layout] |= {"runs": ("ok", FINE), "outputs": ("reference", BLANK)}
    for row in timed:
        cells[row["layout"]] |= _timing_cells(row, timed)
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    return {
        style.tick_label(layout): {column: line.get(column, ("–", BLANK)) for column in columns}
        for layout, line in cells.items()
    }


DRAWINGS = {
    "check_layouts": style.Drawing(
        lambda result, figure: style.draw_matrix(_matrix(result), result.subject, figure),
        "A cell has the worst outcome with any tensor in that layout. “In bounds” means that nothing was written "
        "outside the tensor. Where layouts were timed, time is against the fastest, and copies are beyond the fewest. "
        "A hatched cell is undecided, and a dash was not checked or does not apply.",
        0.7,
        0.33,
        lambda result: len({row["layout"] for row in result.rows}),
        _matrix,
    ),
}
