"""The hit rates of an embedding cache."""

from matplotlib.figure import FigureBase
from matplotlib.ticker import PercentFormatter

from kernelscope.report.figures import style
from kernelscope.report.figures.overlap import device_title
from kernelscope.report.figures.style import Drawing
from kernelscope.results.result import Result


def draw_hit_rates(result: Result, figure: FigureBase) -> None:
    axes, sizes = figure.subplots(), [row["cached_rows"] for row in result.rows]
    names = {"hit_rate": "hits", "conflict_rate": "conflict misses, served from the table"}
    for (key, name), (colour, marker) in zip(names.items(), style.SERIES, strict=False):
        axes.plot(sizes, [row[key] for row in result.rows], color=colour, marker=marker, label=name, clip_on=False)
    axes.set(ylim=(0, 1), ylabel="share of a batch's distinct rows")
    axes.set_title(device_title(result))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    style.size_axis(axes, "size of the cache (rows)")
    figure.legend(loc="outside lower center", ncols=2)


DRAWINGS = {
    "cache_hit_rates": Drawing(draw_hit_rates, "Counted by real caches, with two batches in flight.", 3.2),
}
