"""The atlas of models as a table: each architecture with an error, or every one when there are few."""

import textwrap

from matplotlib.figure import FigureBase

from kernelscope.examples.model_atlas.models import INVESTIGATION, NOUN, WAYS
from kernelscope.report.figures import style
from kernelscope.results.result import Result

MAX_NAMED = 12
CELLS: dict[str, style.Cell] = {"ok": ("ok", style.FINE), "error": ("error", style.BAD)}


def _matrix(result: Result) -> style.Matrix:
    rows = [row for row in result.rows if len(result.rows) <= MAX_NAMED or "error" in row.values()]
    columns = {textwrap.fill(way, 8): way for way in (*WAYS, "batch")}
    return {row[NOUN]: {label: CELLS.get(row[way], ("", None)) for label, way in columns.items()} for row in rows}


def _draw(result: Result, figure: FigureBase) -> None:
    style.draw_matrix(_matrix(result), "", figure)


CAPTION = f"Of more than {MAX_NAMED} architectures, only those with an error are drawn. A hatched way was not judged."
DRAWINGS = {INVESTIGATION: style.Drawing(_draw, CAPTION, 0.7, 0.22, lambda result: len(_matrix(result)), _matrix)}
