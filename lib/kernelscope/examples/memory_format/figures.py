"""Strides drawn as memory, and the scrambled photograph."""

import base64
from collections.abc import Sequence
from pathlib import Path

import matplotlib
import numpy
import torch
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.image import imread
from matplotlib.patches import Rectangle

from kernelscope.report.figures import style
from kernelscope.results.result import Result

CHANNELS = (("R", style.VERMILION), ("G", style.GREEN), ("B", style.BLUE))


def photograph() -> torch.Tensor:
    """The portrait of Grace Hopper that matplotlib ships, as height, width and channels."""
    return torch.from_numpy(imread(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")).copy())


def _draw_memory(axes: Axes, cells: Sequence[tuple[int, str] | None], title: str, length: int) -> None:
    """A cell has its channel and what follows that channel's letter."""
    for address, cell in enumerate(cells):
        letter, colour = CHANNELS[cell[0]] if cell else ("", style.PALE)
        axes.add_patch(Rectangle((address, 0), 0.92, 1, color=colour))
        text = letter + (cell[1] if cell else "")
        axes.text(address + 0.46, 0.48, text, color="white", ha="center", va="center", weight="bold", size=8.5)
    axes.set_title(title, size=9.5)
    axes.set(xlim=(0, length), ylim=(-0.7, 1))
    axes.set_axis_off()


def draw_addresses(result: Result, figure: FigureBase) -> None:
    length = max(len(row["memory"]) for row in result.rows)
    for axes, row in zip(figure.subplots(len(result.rows)), result.rows, strict=True):
        cells = [None if value is None else (value // 4, str(value % 4)) for value in row["memory"]]
        guess = "some" if row["guessed"] else "none"
        counts = f"Misread: guess {guess}, formula {row['predicted']}, measured {row['measured']}"
        _draw_memory(axes, cells, f"{row['layout']}, strides {tuple(row['strides'])}. {counts}", length)
        for index in range(sum(map(bool, cells))):
            is_right = row["memory"][row["start"] + index] == index
            mark, colour = ("^", style.GREY) if is_right else ("X", style.INK)
            axes.plot(row["start"] + index + 0.46, -0.35, mark, color=colour, markersize=6)


def draw_strides(result: Result, figure: FigureBase) -> None:
    for axes, row in zip(figure.subplots(len(result.rows), squeeze=False).flat, result.rows, strict=True):
        passes = " and ".join(name for name in ("contiguous", "channels_last") if row[name]) or "neither format"
        answers = f"is_contiguous says {passes}. Ops treat it as {row['suggested'].removesuffix('_format')}."
        answers += " They DISAGREE." if row["ambiguous"] else ""
        title = f"{row['view']}\nshape {tuple(row['shape'])}, strides {tuple(row['strides'])}\n{answers}"
        cells = [None if channel is None else (channel, "") for channel in row["memory"]]
        _draw_memory(axes, cells, title, len(cells))


def draw_scramble(result: Result, figure: FigureBase) -> None:
    for axes, row, rgb in zip(figure.subplots(1, 2), result.rows, result.details["rgb"], strict=True):
        axes.imshow(numpy.frombuffer(base64.b64decode(rgb), numpy.uint8).reshape(*result.details["size"], 3))
        axes.set_title(row["name"])
        axes.set_axis_off()


_STRIPS = "Each strip is memory, in address order. A cell with a letter belongs to the view, and holds that colour."
_READ = (
    "G2 is the green of pixel 2. The kernel reads the marked cells, and takes them for R0 to B3 in that order. "
    "A triangle is right, and a cross is misread."
)

DRAWINGS = {
    "addresses": style.Drawing(draw_addresses, f"{_STRIPS} {_READ}", 0.1, 0.72),
    "strides": style.Drawing(draw_strides, _STRIPS, 0.1, 1.05),
    "scramble": style.Drawing(draw_scramble, "The fault is re-created here. It is not what torch does today.", 3.6),
}
