"""The one look that every figure shares."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import FixedLocator, FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from kernelscope.measure.statistics import NOISE_FLOOR
from kernelscope.results.result import Result

# Okabe and Ito's colours, which stay distinct under colour blindness. Markers differ too.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
INK, GREY, PALE = "#1d2330", "#667085", "#e4e7ec"
SERIES = tuple(zip((BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY), "os^Dv<", strict=True))

WIDTH_INCHES = 6.6
DPI = 130
MAX_LABEL_CHARACTERS = 44

RC: dict[Any, Any] = {
    "text.parse_math": False,  # a user's "$x_1$" is a name, not a formula
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.facecolor": "white",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": PALE,
    "grid.linewidth": 0.6,
    "figure.facecolor": "white",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 4.5,
    "lines.linewidth": 1.5,
}

INTERVALS = "Bars are 99.8% intervals, the grey band is the noise floor, and hollow points are undecided."

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Drawing:
    """How an investigation's result is drawn, and how tall."""

    draw: Callable[[Result, FigureBase], None]
    caption: str
    inches: float
    inches_per_row: float = 0
    count_rows: Callable[[Result], int] = lambda result: len(result.rows)


class Picture(Figure):
    """A Figure that a notebook can show although pyplot does not know it."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the page beside the figure has the name in full
            self.savefig(buffer, format="png", dpi=DPI)
        # With a palette a report is a third of the size.
        small = io.BytesIO()
        Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
        return small.getvalue()


def label(text: object) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= MAX_LABEL_CHARACTERS else line[: MAX_LABEL_CHARACTERS - 1] + "…"


def tick_label(text: object) -> str:
    return textwrap.fill(label(text), MAX_LABEL_CHARACTERS // 2)


def format_count(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:.4g}"


def log_ticks(axis: Axis, format_value: Callable[[float], str]) -> None:
    """Plain labels for a logarithmic axis whose data is drawn, at a density that suits its span."""
    low, high = sorted(axis.get_view_interval())
    decades = math.log10(high / low)
    if decades < 0.8:
        axis.set_major_locator(MaxNLocator(5))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.6 else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: format_value(value)))
    axis.set_minor_locator(NullLocator())


def format_ratio(value: float) -> str:
    return f"{value:.3g}×"


def ratio_ticks(axis: Axis) -> None:
    """As `log_ticks`, and always with a tick at 1."""
    low, high = sorted(axis.get_view_interval())
    log_ticks(axis, format_ratio)
    if high / low < 10:
        axis.set_major_locator(FixedLocator([0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 5, 7, 10]))


def error_bars(rows: Sequence[Row]) -> list[list[float]]:
    """An unbounded interval is drawn as no bar, on a point that is hollow for being undecided."""
    bounded = [math.isfinite(row["high"]) for row in rows]
    return [
        [abs(row[end] - row["ratio"]) if finite else 0 for row, finite in zip(rows, bounded, strict=True)]
        for end in ("low", "high")
    ]


def draw_ratios(
    axes: Axes, x: Sequence[float], rows: Sequence[Row], hollow: Sequence[bool], index: int, name: str
) -> None:
    colour, marker = SERIES[index % len(SERIES)]
    ratios = [row["ratio"] for row in rows]
    axes.errorbar(x, ratios, error_bars(rows), color=colour, marker=marker, elinewidth=0.8, label=label(name))
    open_points = [(a, b) for a, b, undecided in zip(x, ratios, hollow, strict=True) if undecided]
    if open_points:
        axes.plot(*zip(*open_points, strict=True), marker, color=colour, markerfacecolor="white", zorder=3)


def draw_verdict(axes: Axes, row: Row, y: float, colour: str, *, hollow: bool) -> None:
    face = "white" if hollow else colour
    axes.errorbar([row["ratio"]], [y], xerr=error_bars([row]), fmt="o", color=colour, mfc=face, markersize=7)


def finish_ratio_rows(axes: Axes, ratios: Sequence[float], names: Sequence[str], xlabel: str) -> None:
    """For ratios that run across, one name to a row."""
    axes.axvspan(1 / (1 + NOISE_FLOOR), 1 + NOISE_FLOOR, color=PALE, zorder=0)
    axes.set(xscale="log", xlim=(min(1, *ratios) / 1.3, max(1, *ratios) * 1.3), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel(xlabel)
    axes.set_yticks(range(len(names)), names)
    ratio_ticks(axes.xaxis)


def finish_ratio_axis(axes: Axes, ratios: Sequence[float]) -> None:
    """Scaled to the ratios and not to their intervals, one of which may be very wide."""
    axes.axhspan(1 / (1 + NOISE_FLOOR), 1 + NOISE_FLOOR, color=PALE, zorder=0)
    axes.axhline(1, color=GREY, linewidth=0.8)
    axes.set(yscale="log", ylim=(min(1, *ratios) / 1.3, max(1, *ratios) * 1.3), ylabel="time ÷ time on one thread")
    ratio_ticks(axes.yaxis)
