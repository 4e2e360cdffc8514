"""Which figure a result gets."""

import matplotlib
from matplotlib.figure import FigureBase

from kernelscope.checks.registry import function_names
from kernelscope.measure.race import was_busy
from kernelscope.quantities import format_seconds, format_speed
from kernelscope.report.figures import (
    answers,
    chunks,
    empty,
    grains,
    layouts,
    models,
    overlap,
    plans,
    rewrite,
    runs,
    sequence,
    style,
    sweeps,
    training,
)
from kernelscope.report.figures.style import INTERVALS, Drawing
from kernelscope.results import display
from kernelscope.results.result import Result


def _speed(row: style.Row) -> str:
    words = {"baseline": "baseline", "same": "as fast", "inconclusive": "undecided"}
    return words.get(row["verdict"]) or format_speed(row["ratio"])


def _draw_compare(result: Result, figure: FigureBase) -> None:
    axes, rows = figure.subplots(), result.rows
    style.draw_verdicts(axes, rows, [row["verdict"] == "faster" for row in rows])
    names = [style.tick_label(row["name"]) for row in rows]
    style.finish_ratio_rows(axes, [row["ratio"] for row in rows], names, f"against {style.label(rows[0]['name'])}")
    verdicts = axes.secondary_yaxis("right")
    verdicts.set_yticks(range(len(rows)), [f"{_speed(row)}\ntakes {format_seconds(row['seconds'])}" for row in rows])


DRAWINGS = dict.fromkeys(("compare", "try_layouts"), Drawing(_draw_compare, INTERVALS, 1.0, 0.45))
for _figures in (answers, chunks, empty, grains, layouts, models, overlap, plans, rewrite, runs, sweeps, training):
    DRAWINGS |= _figures.DRAWINGS
DRAWINGS |= sequence.DRAWINGS


def drawing_of(result: Result) -> Drawing | None:
    usual = answers.VARIANTS if result.investigation in function_names() else None
    drawing = DRAWINGS.get(result.investigation, usual) or display.get("other_drawings").get(result.investigation)
    return drawing if drawing and result.rows and drawing.count_rows(result) else None


def _panels(result: Result) -> list[tuple[Result, Drawing]]:
    drawing = drawing_of(result)
    return ([(result, drawing)] if drawing else []) + [panel for part in result.parts for panel in _panels(part)]


def _draw(result: Result, drawing: Drawing, figure: FigureBase) -> None:
    drawing.draw(result, figure)
    if was_busy(result):
        figure.suptitle("The cores were busy during some of this timing.", color=style.VERMILION, size=9.5)


def plot(result: Result) -> style.Picture:
    panels = _panels(result)
    heights = [drawing.inches + drawing.inches_per_row * drawing.count_rows(part) for part, drawing in panels]
    with matplotlib.rc_context(style.settings()):
        figure = style.Picture(figsize=(style.WIDTH_INCHES, sum(heights) or 1), layout="constrained")
        if not panels:
            figure.text(0.5, 0.5, f"{style.label(result.subject)}: nothing was measured", ha="center")
        elif len(panels) == 1:
            _draw(*panels[0], figure)
        else:
            places = figure.subfigures(len(panels), squeeze=False, height_ratios=heights).flat
            for (part, drawing), place in zip(panels, places, strict=True):
                _draw(part, drawing, place)
    return figure
