"""Figures of `tune`, `trace_memory` and `fit`, and of the steps of `speed_up`."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.report.figures import style
from kernelscope.report.figures.style import Drawing, Row
from kernelscope.results.result import Result
from kernelscope.results.values import text_of

MAX_KNOBS_DRAWN = 4
MAX_VALUE_TICKS = 6
MAX_VALUE_CHARACTERS = 9
MAX_STEP_CHARACTERS = 32

LEGEND: dict[str, Any] = {"loc": "outside lower center", "ncols": 3}

# The name in the legend, the marker, its colour, and whether it is hollow.
LOOKS = {
    "slower": ("slower", "o", style.GREY, False),
    "over_budget": ("over the budget", "o", style.ORANGE, True),
    "untested": ("answer not judged", "o", style.GREY, True),
    "wrong": ("wrong answer", "X", style.VERMILION, False),
    "tied": ("tied", "D", style.SKY, False),
    "behind": ("does not take the lead", "o", style.GREY, False),
    "rejected": ("rejected", "X", style.VERMILION, False),
    "leads": ("takes the lead", "D", style.BLUE, False),
    "best": ("the pick", "*", style.GREEN, False),
}


def _mark(axes: Axes, outcomes: Sequence[str], x: Sequence[float], y: Sequence[float]) -> None:
    for outcome, (name, marker, colour, is_hollow) in LOOKS.items():
        points = [(a, b) for own, a, b in zip(outcomes, x, y, strict=True) if own == outcome]
        if points:
            fill, size = "white" if is_hollow else colour, 13 if outcome == "best" else 6
            axes.plot(*zip(*points, strict=True), marker, label=name, color=colour, mfc=fill, ms=size)


def _time_axis(axes: Axes, seconds: Sequence[float]) -> None:
    axes.set(yscale="log", ylim=(min(seconds, default=1e-3) / 1.3, max(seconds, default=1) * 1.3))
    style.log_ticks(axes.yaxis, format_seconds)


def _draw_knob(axes: Axes, name: str, attempts: Sequence[Any]) -> None:
    values = list({text_of(each.setting[name]): each.setting[name] for each in attempts}.values())
    texts = list(map(text_of, sorted(values) if all(type(value) in (int, float) for value in values) else values))
    places = [texts.index(text_of(each.setting[name])) for each in attempts]
    _mark(axes, [each.outcome for each in attempts], places, [each.seconds for each in attempts])
    step = math.ceil(len(texts) / MAX_VALUE_TICKS) or 1
    labels = [style.drawable(text.strip("'"))[-MAX_VALUE_CHARACTERS:] for text in texts[::step]]
    axes.set_xticks(range(0, len(texts), step), labels, fontsize=9, rotation=45, ha="right", rotation_mode="anchor")
    axes.set(xlabel=style.tick_label(name.rpartition(".")[2]), xlim=(-0.6, max(1, len(texts)) - 0.4))


def _draw_tuning(result: Result, figure: FigureBase) -> None:
    knobs, trace = result.details["knobs"][:MAX_KNOBS_DRAWN], result.trace
    panels: Any = figure.subplot_mosaic([["order"] * len(knobs), list(map(str, range(len(knobs))))], sharey=True)
    order, timed = panels["order"], {step: each for step, each in enumerate(trace, 1) if each.seconds}
    seconds = [each.seconds for each in timed.values()]
    _mark(order, [each.outcome for each in timed.values()], list(timed), seconds)
    if failed := [step for step in range(1, len(trace) + 1) if step not in timed]:
        top = order.get_xaxis_transform()
        order.plot(failed, [0.96] * len(failed), "v", color=style.PURPLE, transform=top, label="did not run")
    for number, name in enumerate(knobs):
        _draw_knob(panels[str(number)], name, list(timed.values()))
    _time_axis(order, result.details.get("time_range") or seconds)
    steps = result.details.get("steps", len(trace))
    order.set(xlabel="settings, in the order tried", xlim=(0, steps + 1), title=style.label(result.subject))
    order.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    for axes in (order, panels["0"]):
        axes.set_ylabel("time of a call")
    figure.legend(*order.get_legend_handles_labels(), **LEGEND)


def _step_label(number: int, row: Row) -> str:
    """Of several new changes, the last is the one that the step is for."""
    *others, last = style.drawable(row["tries"]).split(" + ")
    text = f"{number}. {'… + ' if others else '+ ' if row['on_top_of'] else ''}{last}"
    return textwrap.fill(text, MAX_STEP_CHARACTERS, max_lines=2, placeholder="…")


def _draw_steps(result: Result, figure: FigureBase) -> None:
    """A line for each step and one for the last race, on the axes of the whole search."""
    axes, details, lead = figure.subplots(), result.details, [1.0]
    for y, row in enumerate(result.rows):
        lead.append(row["gain"] if row["outcome"] == "leads" else lead[-1])
        if not row["gain"]:
            axes.text(0.02, y, "did not run", color=style.PURPLE, va="center", transform=axes.get_yaxis_transform())
    axes.step(lead, range(-1, len(result.rows)), where="pre", color=style.SKY, label="the leader")
    points = [(row["outcome"], row["gain"], y) for y, row in enumerate(result.rows)]
    points += [("best", details["last_race"], details["steps"])] if details["last_race"] else []
    _mark(axes, *zip(*points, strict=True))
    names = [_step_label(number, row) for number, row in enumerate(result.rows, 1)]
    names += [*[""] * (details["steps"] - len(names)), "the last race"]
    style.finish_ratio_rows(axes, [1, *details["gain_range"]], names, "against the call as given", of_speeds=True)
    figure.legend(**LEGEND)


def _byte_ticks(axis: Any, top: float) -> None:
    step = 2 ** math.ceil(math.log2(max(top, 8) / 6))
    axis.set_ticks(ticks := range(0, int(top) + 1, step), [format_bytes(tick) if tick else "0" for tick in ticks])


def _draw_memory(result: Result, figure: FigureBase) -> None:
    axes, details = figure.subplots(), result.details
    course, peak = details["course"], details["peak_bytes"]
    colours = [*(colour for colour, _ in style.SERIES), "#b8bfcc"]
    series = [[*levels, levels[-1]] for levels in course["bytes"].values()]
    seconds = [*course["seconds"], 1.02 * course["seconds"][-1]]
    names = [f" {style.label(name)}" for name in course["bytes"]]  # a leading underscore would hide a name
    axes.stackplot(seconds, *series, labels=names, colors=colours, step="post", linewidth=0)
    axes.plot(details["peak_seconds"], peak, "v", color=style.INK)
    is_left = details["peak_seconds"] < seconds[-1] / 2
    axes.annotate(
        f"peak: {format_bytes(peak)}",
        (details["peak_seconds"], peak),
        xytext=(6 if is_left else -6, 4),
        textcoords="offset points",
        ha="left" if is_left else "right",
    )
    if backward := details["backward_seconds"]:
        axes.axvspan(*backward, color=style.PALE, zorder=0, label=" backward pass")
    axes.set(xlim=(0, seconds[-1]), ylim=(0, 1.15 * peak), xlabel="time, while traced", ylabel="memory allocated")
    axes.set_title(style.label(result.subject))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_seconds(value) if value else "0"))
    axes.xaxis.set_major_locator(MaxNLocator(6))
    _byte_ticks(axes.yaxis, 1.15 * peak)
    figure.legend(**LEGEND | {"ncols": 2})


def _measured(result: Result) -> list[Row]:
    return [row for row in result.rows if row["peak_bytes"] is not None]


def _draw_trade(result: Result, figure: FigureBase) -> None:
    axes, rows, budget = figure.subplots(), _measured(result), result.details["budget_bytes"]
    looks = [
        ("as given", "s", style.INK, lambda row: row["change"] == "as given"),
        ("the plan", "*", style.GREEN, lambda row: row["outcome"] == "the plan"),
        ("gives another answer", "X", style.VERMILION, lambda row: row["rejected"]),
        ("other plans", "o", style.BLUE, lambda row: True),
    ]
    left = rows
    for name, marker, colour, is_meant in looks:
        own, left = [row for row in left if is_meant(row)], [row for row in left if not is_meant(row)]
        if own:
            points = [row["peak_bytes"] for row in own], [row["seconds"] for row in own]
            axes.plot(*points, marker, color=colour, ms=14 if marker == "*" else 7, label=name)
    top = 1.1 * max(row["peak_bytes"] for row in rows)
    if budget < top:
        axes.axvline(budget, color=style.VERMILION, linestyle=":", label="budget")
    axes.set(xlim=(0, top), ylim=(0, 1.15 * max(row["seconds"] for row in rows)), title=style.label(result.subject))
    axes.set(xlabel="peak memory", ylabel="time of a call")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: format_seconds(value) if value else "0"))
    _byte_ticks(axes.xaxis, top)
    figure.legend(**LEGEND)


DRAWINGS = {
    "tune": Drawing(_draw_tuning, "Each point is one setting. Only those near the pick were timed closely.", 5.2),
    "search_steps": Drawing(
        _draw_steps,
        "A + marks a change on top of others. The steps' times are rough, and only the last race was timed closely.",
        1.5,
        0.38,
        lambda result: result.details["steps"],
    ),
    "trace_memory": Drawing(
        _draw_memory, "Memory stays with the module that allocated it. Weights and inputs are not counted.", 4.2
    ),
    "fit": Drawing(
        _draw_trade,
        "Each point is one plan that was run. Only the chosen one was timed closely, so the other times are rough.",
        3.6,
        count_rows=lambda result: len(_measured(result)),
    ),
}
