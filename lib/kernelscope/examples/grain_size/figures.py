"""The cost model of threads, and our kernel's error against float64."""

from matplotlib.figure import FigureBase

from kernelscope.report.figures import style, sweeps
from kernelscope.results.result import Result


def draw_check(result: Result, figure: FigureBase) -> None:
    axes = figure.subplots()
    shares = [min(row["error_share"], 2) for row in result.rows]
    colours = [style.VERMILION if share > 1 else style.BLUE for share in shares]
    axes.barh([row["name"] for row in result.rows], shares, color=colours, height=0.6)
    axes.axvline(1, color=style.VERMILION, linestyle="--")
    axes.set(xlabel="worst error ÷ most that rounding can cause (dashed)", title=result.subject)
    axes.invert_yaxis()


DRAWINGS = {
    "grain_model": sweeps.DRAWINGS["scan_threads"],
    "check_kernel": style.Drawing(draw_check, "Each input ran on one thread and split among them all.", 2.6),
}
