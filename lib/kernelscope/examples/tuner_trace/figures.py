"""What each search costs at every limit, and every size beside the picks."""

from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from kernelscope.report.figures import style
from kernelscope.report.figures.chunks import MAX_TICKS, draw_memory_axis, shared_legend, size_axis
from kernelscope.report.figures.style import Drawing
from kernelscope.results.result import Result


def _draw_costs(result: Result, figure: FigureBase) -> None:
    axes, names = figure.subplots(), list(dict.fromkeys(row["name"] for row in result.rows))
    width = 0.8 / len(names)
    for index, (name, colour) in enumerate(zip(names, (style.GREY, style.SKY, style.BLUE), strict=False)):
        rows = [row for row in result.rows if row["name"] == name]
        places = [place + (index - 1) * width for place in range(len(rows))]
        useful = [row["probes"] - row["wasted"] for row in rows]
        axes.bar(places, useful, width, color=colour, label=name)
        axes.bar(places, [row["wasted"] for row in rows], width, useful, color=style.ORANGE, label="wasted")
        wrong = [(place, row["probes"] + 0.3) for place, row in zip(places, rows, strict=True) if not row["right"]]
        if wrong:
            axes.plot(*zip(*wrong, strict=True), "X", color=style.VERMILION, markersize=7, label="wrong pick")
    step = 1 + (len(rows) - 1) // MAX_TICKS
    limits = [f"{row['limit']:,}" if row["limit"] else "none" for row in rows]
    axes.set_xticks(range(0, len(rows), step), limits[::step], fontsize=9)
    axes.set(xlabel="largest size that fits", ylabel="probes")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(False, axis="x")
    shared_legend(figure, [axes])


def _draw_sizes(result: Result, figure: FigureBase) -> None:
    times, memory = figure.subplots(2, sharex=True)
    rows, budget = {row["size"]: row for row in result.rows}, result.details["budget_bytes"]
    over = [size for size, row in rows.items() if row["peak_bytes"] > budget]
    for axes, column in ((times, "ratio"), (memory, "peak_bytes")):
        axes.plot(list(rows), [row[column] for row in rows.values()], "o-", color=style.INK)
        if over:
            axes.axvspan(min(over) / 1.3, max(over) * 1.4, color=style.PALE, zorder=0, label="over budget")
        looks = zip((style.VERMILION, style.BLUE, style.GREEN), "sDo", (17, 14, 11), strict=True)
        for (method, size), (colour, marker, points) in zip(result.details["picks"].items(), looks, strict=True):
            if size:
                axes.plot(size, rows[size][column], marker, color=colour, mfc="none", mew=2, ms=points, label=method)
    size_axis(memory, list(rows))
    times.errorbar(
        list(rows), [row["ratio"] for row in rows.values()], style.error_bars(result.rows), fmt="none", color=style.INK
    )
    looks_of = {"inconclusive": ("white", "undecided"), "same": (style.SKY, "tied with the fastest")}
    for verdict, (face, name) in looks_of.items():
        if sizes := [size for size, row in rows.items() if row["verdict"] == verdict]:
            times.plot(sizes, [rows[size]["ratio"] for size in sizes], "o", color=style.INK, mfc=face, label=name)
    style.finish_ratio_axis(times, [row["ratio"] for row in rows.values()])
    times.set_ylabel("against the fastest size")
    draw_memory_axis(memory, [row["peak_bytes"] for row in rows.values()], budget)
    times.set_title(style.label(result.subject))
    shared_legend(figure, [times, memory])


DRAWINGS = {
    "search_costs": Drawing(_draw_costs, "Naming any size when none fits is a wrong pick.", 3.4),
    "chunk_sizes": Drawing(_draw_sizes, "Bars are 99.8% intervals. Peaks include the output.", 5.2),
}
