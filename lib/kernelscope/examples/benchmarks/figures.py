"""Our kernels against their rivals, and how they grow."""

from matplotlib.figure import FigureBase

from kernelscope.examples.benchmarks.races import groups, mean_speed
from kernelscope.quantities import format_speed, plural
from kernelscope.report.figures import style
from kernelscope.report.figures.style import Drawing
from kernelscope.results.result import Result


def _draw_races(result: Result, figure: FigureBase) -> None:
    axes, names, grouped = figure.subplots(), [], groups(result.rows)
    for y, ((threads, rival, ours), rows) in enumerate(grouped.items()):
        for row in rows:
            lost = row["verdict"] == "slower"
            colour, marker = (
                (style.GREY, "s") if row["floor"] else (style.VERMILION, "v") if lost else (style.BLUE, "o")
            )
            axes.plot(1 / row["ratio"], y, marker, color=colour, mfc=style.face(row, colour), alpha=0.7)
        axes.plot(mean_speed(rows), y, "|", color=style.INK, markersize=15, markeredgewidth=2)
        condition = ", ".join(filter(None, (plural(threads, "thread"), ours)))
        names.append(f"{rival} (floor)\n{condition}" if rows[0]["floor"] else f"{rival}\n{condition}")
    style.finish_ratio_rows(
        axes, [1 / row["ratio"] for row in result.rows], names, "ours, against the rival", of_speeds=True
    )
    axes.tick_params(axis="y", labelsize=8.5)
    means = [f"ours is\n{format_speed(1 / mean_speed(rows))}" for rows in grouped.values()]
    axes.secondary_yaxis("right").set_yticks(range(len(names)), means, size=8.5)


def _draw_growth(result: Result, figure: FigureBase) -> None:
    axes, rows, places = figure.subplots(), result.rows, range(len(result.rows))
    times = [row["ratio"] for row in rows]
    axes.errorbar(
        times, [y - 0.12 for y in places], xerr=style.error_bars(rows), fmt="o", color=style.BLUE, label="time"
    )
    memory = [row["memory_ratio"] for row in rows]
    axes.plot(memory, [y + 0.12 for y in places], "s", color=style.ORANGE, label="peak memory")
    axes.axvline(result.details["growth"], color=style.INK, linewidth=1, linestyle="--", label="the work")
    axes.set(xlim=(0, None), ylim=(len(rows) - 0.5, -0.5), xlabel="at the larger size ÷ at the usual size")
    axes.set_yticks(places, [row["case"] for row in rows])
    figure.legend(loc="outside upper right", ncols=3)


DRAWINGS = {
    "benchmark": Drawing(
        _draw_races,
        "Each point is one case, and the stroke their geometric mean. Triangles are losses, and hollow points are "
        "undecided. Squares are against a floor, which is no peer.",
        1.0,
        0.36,
        lambda result: len(groups(result.rows)),
    ),
    "growth": Drawing(_draw_growth, "Bars are 99.8% intervals. The larger size may no longer fit a cache.", 1.2, 0.36),
}
