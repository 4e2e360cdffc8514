"""Figures for the executor's decisions and for what skipping saves and costs."""

from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import FigureBase
from matplotlib.patches import FancyArrowPatch, Rectangle

from kernelscope.grouping import grouped
from kernelscope.quantities import format_bytes
from kernelscope.report.figures import style
from kernelscope.report.figures.style import Drawing
from kernelscope.results.result import Result

# Each cell names its action too.
FILLS = {
    "run": style.PALE,
    "empty": to_rgba(style.ORANGE, 0.45),
    "skip reorder": to_rgba(style.SKY, 0.55),
    "skip gather": to_rgba(style.SKY, 0.55),
    "in-place concat": to_rgba(style.GREEN, 0.35),
    "cache append": to_rgba(style.GREEN, 0.35),
    "fails": style.VERMILION,
}
SHORT = {"in-place concat": "in place", "cache append": "append"}
ARC: dict[str, Any] = {"connectionstyle": "arc3,rad=0.55", "arrowstyle": "-|>", "mutation_scale": 7, "linewidth": 0.8}


def _draw_graph(axes: Axes, graph: dict[str, list[str]]) -> None:
    """Nodes in the order in which they run, with an arc from each to its readers."""
    place = {name: y for y, name in enumerate(graph)}
    for name, operands in graph.items():
        axes.plot(0, place[name], "o", color=style.INK, markerfacecolor=style.INK if operands else "white", zorder=3)
        axes.text(0.12, place[name], style.label(name), va="center", fontsize=9)
        for operand in operands:
            axes.add_patch(FancyArrowPatch((0, place[operand]), (0, place[name]), color=style.GREY, shrinkB=3, **ARC))
    axes.set(xlim=(-0.55, 1.2))
    axes.axis("off")


def draw_decisions(result: Result, figure: FigureBase) -> None:
    graph, steps = result.details["graph"], result.details["steps"]
    left, axes = figure.subplots(1, 2, sharey=True, width_ratios=(1, 3.9))
    _draw_graph(left, graph)
    for row in result.rows:
        x, y, failed = row["step"], list(graph).index(row["node"]), row["action"] == "fails"
        axes.add_patch(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, facecolor=FILLS[row["action"]]))
        words = SHORT.get(row["action"], row["action"])
        words += f"\n{format_bytes(row['saved_bytes'])}" if row["saved_bytes"] else ""
        colour, weight = ("white", "bold") if failed else (style.INK, "normal")
        axes.text(x, y, words, ha="center", va="center", fontsize=7.5, color=colour, weight=weight)
    axes.set(xlim=(-0.5, len(steps) - 0.5), ylim=(len(graph) - 0.5, -0.5), yticks=[], frame_on=False)
    labels = [f"step {n}\n{step['index']}\n{step['past']} + {step['new']}" for n, step in enumerate(steps)]
    axes.set_xticks(range(len(steps)), labels, fontsize=9)
    axes.tick_params(top=False, bottom=False, labeltop=True, labelbottom=False)
    axes.grid(False)


def draw_costs(size_name: str, result: Result, figure: FigureBase) -> None:
    axes = figure.subplots()
    for index, (name, rows) in enumerate(grouped((row["name"], row) for row in result.rows).items()):
        style.draw_series(axes, [row["size"] for row in rows], rows, "seconds", index, name)
    style.size_axis(axes, size_name)
    style.time_axis(axes)
    figure.legend(loc="outside upper left", ncols=2)


_TURNS = "At each size the lines were timed in turns. A hollow point could not be told from the blue line."

DRAWINGS = {
    "skipping_decisions": Drawing(
        draw_decisions,
        "The graph is on the left. Each step is headed by its order of beams and its past + new tokens. A cell gives "
        "the decision and the bytes that were not copied. The measurements give the reasons.",
        4.4,
    ),
    "cache_upkeep": Drawing(partial(draw_costs, "tokens of context"), _TURNS, 3.6),
    "identity_test": Drawing(partial(draw_costs, "entries in the index"), _TURNS, 3.4),
}
