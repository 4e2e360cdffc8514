"""Figures for a whole model: where its time goes, its ops in other layouts, the changes tried, and two runs' ratios."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import PercentFormatter

from kernelscope.measure.statistics import Ratio
from kernelscope.report.figures import style
from kernelscope.report.figures.style import INTERVALS, Drawing, Row
from kernelscope.results.result import Result

MAX_ROWS = 10

# The height of the plot of speed against error, in lines of text.
LOSS_LINES = 14


def _draw_trace(result: Result, figure: FigureBase) -> None:
    axes, shares = figure.subplots(), dict(list(result.details["shares"].items())[:MAX_ROWS])
    copying = [
        sum(row["share"] or 0 for row in result.rows if (row["event"], row["op"]) == ("hidden_copy", op))
        for op in shares
    ]
    losing = {row["op"] for row in result.rows if row["event"] == "format_lost"}
    bars = axes.barh(range(len(shares)), list(shares.values()), color=style.SKY, label="the op")
    axes.barh(range(len(shares)), copying, color=style.VERMILION, hatch="//", label="copies inside it")
    axes.bar_label(
        bars, [f" {share:.0%}{', loses the format' if op in losing else ''}" for op, share in shares.items()]
    )
    axes.set_yticks(range(len(shares)), [style.tick_label(op) for op in shares])
    axes.set(xlabel="share of the time", xlim=(0, 1.45 * max(shares.values())), ylim=(len(shares) - 0.4, -0.6))
    axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(1, axes.get_xlim()[1])])
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    figure.legend(loc="outside lower center", ncols=2)


def _draw_gains(axes: Axes, rows: Sequence[Row], names: Sequence[str], good: Sequence[bool]) -> None:
    gains = [{**row, **asdict(Ratio.of(row).inverse())} for row in rows]
    style.draw_verdicts(axes, gains, good)
    style.finish_ratio_rows(axes, [row["ratio"] for row in gains], names, "against the call as given", of_speeds=True)


def _draw_ops(result: Result, figure: FigureBase) -> None:
    """The ops whose layout matters most to the model's time, in either direction."""
    rows = sorted(result.rows, key=lambda row: -row["share"] * (1 - min(row["ratio"], 1 / row["ratio"])))[:MAX_ROWS]
    names = [f"{style.label(row['op'])}, {row['share']:.0%} of the time\nin {row['layout']}" for row in rows]
    _draw_gains(figure.subplots(), rows, names, [row["verdict"] == "faster" for row in rows])


def _timed_changes(result: Result) -> Sequence[Row]:
    return [row for row in result.rows if row["ratio"] is not None][:MAX_ROWS]


def _change_labels(result: Result) -> list[str]:
    """Each part of a plan starts a line, and a long one takes two."""
    fill = textwrap.TextWrapper(style.MAX_LABEL_CHARACTERS, max_lines=2, placeholder="…").fill
    parts = (style.drawable(row["change"]).split(" + ") for row in _timed_changes(result))
    return ["\n+ ".join(map(fill, each)) for each in parts]


def _change_lines(result: Result) -> int:
    """Every row is as tall as the tallest label, and a line more."""
    labels = _change_labels(result)
    lines = len(labels) * max([3, *(label.count("\n") + 2 for label in labels)])
    return lines + LOSS_LINES * bool(_with_a_loss(result))


def _with_a_loss(result: Result) -> Sequence[Row]:
    """The changes that lose precision, if there are several to choose from."""
    rows = [row for row in result.rows if row.get("lossy") and row.get("gain") and row.get("difference")]
    return rows if len(rows) > 1 else []


def _draw_losses(axes: Axes, rows: Sequence[Row], all_rows: Sequence[Row]) -> None:
    """Each point has the number of its row above."""
    for row in rows:
        point, colour = (100 * row["difference"], row["gain"]), style.SERIES[not row["recommended"]][0]
        axes.plot(*point, "o", color=colour)
        if row in all_rows:
            axes.annotate(f"{all_rows.index(row) + 1}", point, xytext=(5, 3), textcoords="offset points")
    axes.set_title("Blue is recommended, and orange is not", fontsize="small")
    axes.set(xlabel="error, as a share of the largest output", ylabel="times as fast", xscale="log")
    axes.xaxis.set(major_formatter="{x:g}%", minor_formatter="")
    axes.margins(0.15)


def _draw_changes(result: Result, figure: FigureBase) -> None:
    rows = _timed_changes(result)
    labels = _change_labels(result)
    if losses := _with_a_loss(result):
        axes, below = figure.subplots(2, height_ratios=[_change_lines(result) - LOSS_LINES, LOSS_LINES])
        _draw_losses(below, losses, rows)
        labels = [f"({number}) {label}" for number, label in enumerate(labels, 1)]
    else:
        axes = figure.subplots()
    _draw_gains(axes, rows, labels, [row["recommended"] for row in rows])


def _compared(result: Result) -> Sequence[Row]:
    return [row for row in result.rows if row["what"] == "ratio"][:MAX_ROWS]


def _draw_diff(result: Result, figure: FigureBase) -> None:
    axes, rows = figure.subplots(), _compared(result)
    for (run, shift), (colour, marker) in zip((("a", -0.15), ("b", 0.15)), style.SERIES, strict=False):
        points = [{name: row[f"{name}_{run}"] for name in ("ratio", "low", "high")} for row in rows]
        x, y = [point["ratio"] for point in points], [index + shift for index in range(len(rows))]
        axes.errorbar(x, y, xerr=style.error_bars(points), fmt=marker, color=colour, label=f"run {run.upper()}")
        faces = [style.face({"verdict": Ratio.of(point).verdict}, colour) for point in points]
        axes.scatter(x, y, 20, faces, marker=marker, edgecolors=colour, zorder=3)
    ratios = [row[f"ratio_{run}"] for row in rows for run in "ab"]
    style.finish_ratio_rows(
        axes, ratios, [style.tick_label(row["name"]) for row in rows], "against that run's baseline"
    )
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)


_CHANGES = Drawing(
    _draw_changes,
    f"Blue changes are faster and keep the answer. The first of them is the plan. {INTERVALS}",
    1.0,
    0.16,
    _change_lines,
)

DRAWINGS = {
    "trace_model": Drawing(
        _draw_trace,
        "The costliest kinds of op in one watched run.",
        1.2,
        0.28,
        lambda result: min(MAX_ROWS, len(result.details["shares"])),
    ),
    "time_ops": Drawing(
        _draw_ops,
        f"The ops whose layout matters most, each timed alone. {INTERVALS}",
        1.0,
        0.42,
        lambda result: min(MAX_ROWS, len(result.rows)),
    ),
    "try_changes": _CHANGES,
    "speed_up": _CHANGES,
    "diff": Drawing(
        _draw_diff,
        f"Ratios that both runs measured, changed ones first. {INTERVALS}",
        1.1,
        0.45,
        lambda result: len(_compared(result)),
    ),
}
