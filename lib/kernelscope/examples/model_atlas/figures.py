"""The atlas of models as a table. A page has every architecture, and a picture of many those with an error."""

import textwrap
from itertools import islice

from matplotlib.figure import FigureBase

from kernelscope.examples.model_atlas.models import INVESTIGATION, NOUN, WAYS
from kernelscope.examples.op_atlas.entries import is_decided
from kernelscope.report.figures import style
from kernelscope.results.result import Result

MAX_NAMED = 12
CELLS: dict[str, style.Cell] = {"ok": ("ok", style.FINE), "error": ("error", style.BAD)}


def _matrix(result: Result) -> style.Matrix:
    rows = sorted(result.rows, key=lambda row: ("error" not in row.values(), not is_decided(row)))
    columns = {textwrap.fill(way, 8): way for way in (*WAYS, "batch")}
    return {row[NOUN]: {label: CELLS.get(row[way], ("", None)) for label, way in columns.items()} for row in rows}


def _count_drawn(result: Result) -> int:
    faulty = sum("error" in row.values() for row in result.rows)
    return min(len(result.rows), max(MAX_NAMED, faulty))


def _draw(result: Result, figure: FigureBase) -> None:
    style.draw_matrix(dict(islice(_matrix(result).items(), _count_drawn(result))), "", figure)


CAPTION = "Architectures with an error come first. A hatched way was not judged, as when the model refuses it."
DRAWINGS = {INVESTIGATION: style.Drawing(_draw, CAPTION, 0.7, 0.22, _count_drawn, _matrix)}
