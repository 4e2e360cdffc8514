"""The one look that every figure shares."""

import io
import math
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from PIL import Image

from kernelscope.measure.statistics import NOISE_FLOOR
from kernelscope.quantities import format_factor, format_seconds
from kernelscope.results.result import Result

# Okabe and Ito's colours, which stay distinct under colour blindness. Markers differ too.
BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY = "#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9"
INK, GREY, PALE = "#1d2330", "#667085", "#e4e7ec"
FINE, BAD, COSTLY, BLANK = "#d6e9f5", "#f4b89a", "#fbe3ac", "#f2f4f7"
SERIES = tuple(zip((BLUE, VERMILION, GREEN, ORANGE, PURPLE, SKY), "os^Dv<", strict=True))

WIDTH_INCHES = 6.6
DPI = 130
MAX_LABEL_CHARACTERS = 44
MAX_RATIO_TICKS = 7

WIDE_FONTS = re.compile(r"Sans CJK|WenQuanYi|Droid Sans Fallback|PingFang|Arial Unicode")

# Whatever is undecided or untested is hollow, or hatched like this.
UNDECIDED: dict[str, Any] = {"facecolor": "white", "edgecolor": "#c3c9d4", "hatch": "////", "linewidth": 0}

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

INTERVALS = (
    "Bars, and ranges in brackets, are 99.8% intervals. A difference inside the grey band is too small to count. "
    "Hollow points are undecided."
)

Row = Mapping[str, Any]

Cell = tuple[str, str | None]  # text and colour, which is None for what is undecided
Matrix = dict[str, dict[str, Cell]]  # by the label of a row, and then of a column


@dataclass(frozen=True)
class Drawing:
    """How an investigation's result is drawn, and how tall."""

    draw: Callable[[Result, FigureBase], None]
    caption: str
    inches: float
    inches_per_row: float = 0
    count_rows: Callable[[Result], int] = lambda result: len(result.rows)
    matrix: Callable[[Result], Matrix] | None = None  # a narrow page shows it as a table
    has_more: Callable[[Result], bool] = lambda result: False  # than its matrix, so a narrow page shows it too


class Picture(Figure):
    """A Figure that a notebook can show although pyplot does not know it."""

    def draw(self, renderer: Any) -> None:
        with matplotlib.rc_context(settings()):  # ticks are made as late as this
            super().draw(renderer)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=DPI)
        # With a palette a report is a third of the size.
        small = io.BytesIO()
        Image.open(buffer).convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
        return small.getvalue()


@cache
def _families() -> list[str]:
    """matplotlib's own font, and an installed one for the scripts of East Asia."""
    return [
        "DejaVu Sans",
        *sorted(font.name for font in font_manager.fontManager.ttflist if WIDE_FONTS.search(font.name))[:1],
    ]


def settings() -> dict[Any, Any]:
    return RC | {"font.family": _families()}


@cache
def _drawable(character: str) -> str:
    """What no font has would be an empty box, so it is written as its escape."""
    fonts = (font_manager.get_font(font_manager.findfont(family)) for family in _families())
    has_glyph = character.isascii() or any(font.get_char_index(ord(character)) for font in fonts)
    return character if has_glyph else character.encode("unicode_escape").decode()


def drawable(text: object) -> str:
    return "".join(map(_drawable, " ".join(str(text).split())))


def label(text: object) -> str:
    line = drawable(text)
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


def time_axis(axes: Axes) -> None:
    axes.set(yscale="log", ylabel="time per call")
    log_ticks(axes.yaxis, format_seconds)


def size_axis(axes: Axes, name: str) -> None:
    axes.set(xscale="log", xlabel=label(name))
    log_ticks(axes.xaxis, format_count)


def format_ratio(ratio: float) -> str:
    """Of a time, in the words of the sentences beside the figure."""
    if math.isclose(ratio, 1):
        return "same"
    factor = format_factor(max(ratio, 1 / ratio))
    return f"{factor.rstrip('0').rstrip('.') if '.' in factor else factor}× {'faster' if ratio < 1 else 'slower'}"


def ratio_ticks(axis: Axis, *, of_speeds: bool = False) -> None:
    """Round factors on both sides of 1. The axis is of times, or else `of_speeds`."""
    low, high = sorted(axis.get_view_interval())
    ladders = (
        (1.2, 1.5, 2, 3, 5),
        (1.5, 2, 3, 5, 10),
        (2, 4, 8, 16, 32),
        (3, 10, 30, 100, 300),
        [10**n for n in range(1, 9)],
    )
    for factors in ladders:
        ticks = [tick for tick in sorted([1, *factors, *(1 / factor for factor in factors)]) if low <= tick <= high]
        gap = math.log(min(factors[0], factors[1] / factors[0]))
        has_room = gap > math.log(high / low) / MAX_RATIO_TICKS / (1 if isinstance(axis, XAxis) else 1.5)
        if has_room and len(ticks) <= MAX_RATIO_TICKS and max(high, 1 / low) < 2.5 * factors[-1]:
            break
    names = [format_ratio(1 / tick if of_speeds else tick) for tick in ticks]
    axis.set_ticks(ticks, [name.replace(" ", "\n") for name in names] if isinstance(axis, XAxis) else names, fontsize=9)
    axis.set_minor_locator(NullLocator())


def error_bars(rows: Sequence[Row]) -> list[list[float]]:
    """An unbounded interval is drawn as no bar, on a point that is hollow for being undecided."""
    bounded = [math.isfinite(row["high"]) for row in rows]
    return [
        [abs(row[end] - row["ratio"]) if finite else 0 for row, finite in zip(rows, bounded, strict=True)]
        for end in ("low", "high")
    ]


def face(row: Row, colour: str) -> str:
    """A point is hollow if its timing is undecided, or needed a second look that it did not get."""
    return "white" if row["verdict"] == "inconclusive" or not row.get("confirmed", True) else colour


def draw_series(axes: Axes, x: Sequence[float], rows: Sequence[Row], column: str, index: int, name: str) -> None:
    """A line through that column of the rows. Ratios get their intervals."""
    (colour, marker), y = SERIES[index % len(SERIES)], [row[column] for row in rows]
    bars = error_bars(rows) if column == "ratio" else None
    axes.errorbar(x, y, bars, color=colour, marker=marker, elinewidth=0.8, label=label(name))
    axes.scatter(x, y, 20, [face(row, colour) for row in rows], marker=marker, edgecolors=colour, zorder=3)


def _draw_cell(axes: Axes, x: int, y: int, text: str, colour: str | None) -> None:
    """One cell of a matrix. Without a colour it is undecided."""
    look = UNDECIDED if colour is None else {"color": colour, "linewidth": 0}
    axes.add_patch(Rectangle((x - 0.48, y - 0.45), 0.96, 0.9, **look))
    ground = None if colour else {"facecolor": "white", "linewidth": 0, "pad": 1}
    axes.text(x, y, text, ha="center", va="center", size=8.5, bbox=ground)


def draw_matrix(matrix: Matrix, title: str, figure: FigureBase) -> None:
    axes, columns = figure.subplots(), list(next(iter(matrix.values())))
    for y, cells in enumerate(matrix.values()):
        for x, cell in enumerate(cells.values()):
            _draw_cell(axes, x, y, *cell)
    axes.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(matrix) - 0.5, -0.5), title=label(title))
    axes.set_xticks(range(len(columns)), columns, size=8.5)
    axes.set_yticks(range(len(matrix)), list(matrix), size=8.5)
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    axes.grid(False)


def draw_verdicts(axes: Axes, rows: Sequence[Row], good: Sequence[bool]) -> None:
    """A point on each line, which is blue if it is `good`."""
    for y, (row, is_good) in enumerate(zip(rows, good, strict=True)):
        colour = BLUE if is_good else VERMILION if row["verdict"] == "slower" else GREY
        axes.errorbar([row["ratio"]], [y], xerr=error_bars([row]), fmt="o", color=colour, mfc=face(row, colour), ms=7)


def finish_ratio_rows(
    axes: Axes, ratios: Sequence[float], names: Sequence[str], xlabel: str, *, of_speeds: bool = False
) -> None:
    """For ratios that run across, one name to a row."""
    axes.axvspan(1 / (1 + NOISE_FLOOR), 1 + NOISE_FLOOR, color=PALE, zorder=0)
    axes.set(xscale="log", xlim=(min(1, *ratios) / 1.3, max(1, *ratios) * 1.3), ylim=(len(names) - 0.5, -0.5))
    axes.set_xlabel(xlabel)
    axes.set_yticks(range(len(names)), names)
    ratio_ticks(axes.xaxis, of_speeds=of_speeds)


def finish_ratio_axis(axes: Axes, ratios: Sequence[float]) -> None:
    """Scaled to the ratios and not to their intervals, one of which may be very wide."""
    axes.axhspan(1 / (1 + NOISE_FLOOR), 1 + NOISE_FLOOR, color=PALE, zorder=0)
    axes.axhline(1, color=GREY, linewidth=0.8)
    axes.set(yscale="log", ylim=(min(1, *ratios) / 1.3, max(1, *ratios) * 1.3), ylabel="against one thread")
    ratio_ticks(axes.yaxis)
