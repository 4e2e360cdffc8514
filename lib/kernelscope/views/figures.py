"""Which figure a result gets."""

import matplotlib
from matplotlib.figure import FigureBase

from kernelscope.checks.registry import function_names
from kernelscope.measure.race import was_busy
from kernelscope.quantities import format_seconds, format_speed
from kernelscope.results.result import Result
from kernelscope.views import (
    answer_figures,
    atlas_figures,
    benchmark_figures,
    empty_figures,
    grain_figures,
    layout_figures,
    model_figures,
    overlap_figures,
    plan_figures,
    skipping_figures,
    style,
    sweep_figures,
    tuner_figures,
)
from kernelscope.views.style import INTERVALS, Drawing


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


_THREADS = Drawing(sweep_figures.draw_threads, INTERVALS, 4.8)
_MAP = (
    "A number says how many times faster (blue) or slower (red) than one thread. "
    "An equals sign is a tie, a hatched cell is undecided, and a black one is a fault."
)

DRAWINGS = {
    "compare": Drawing(_draw_compare, INTERVALS, 1.0, 0.45),
    "try_layouts": Drawing(_draw_compare, INTERVALS, 1.0, 0.45),
    "scan_threads": _THREADS,
    "scan_sizes": Drawing(sweep_figures.draw_sizes, "Neighbouring sizes were timed in the same rounds.", 3.3),
    "grain_model": _THREADS,
    "grain_rules": Drawing(grain_figures.draw_rules, _THREADS.caption, 3.5),
    "grain_map": Drawing(grain_figures.draw_map, _MAP, 3.5),
    "check_kernel": Drawing(grain_figures.draw_check, "Each input ran on one thread and split among them all.", 2.6),
    **layout_figures.DRAWINGS,
    **model_figures.DRAWINGS,
    **tuner_figures.DRAWINGS,
    **plan_figures.DRAWINGS,
    **empty_figures.DRAWINGS,
    **answer_figures.DRAWINGS,
    **atlas_figures.DRAWINGS,
    **skipping_figures.DRAWINGS,
    **overlap_figures.DRAWINGS,
    **benchmark_figures.DRAWINGS,
}


def drawing_of(result: Result) -> Drawing | None:
    usual = answer_figures.VARIANTS if result.investigation in function_names() else None
    drawing = DRAWINGS.get(result.investigation, usual)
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
