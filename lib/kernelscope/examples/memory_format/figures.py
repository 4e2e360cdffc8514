"""Strides drawn as memory, and the scrambled photograph."""

import base64
from pathlib import Path

import matplotlib
import numpy
import torch
from matplotlib.figure import FigureBase
from matplotlib.image import imread
from matplotlib.patches import Rectangle

from kernelscope.report.figures import style
from kernelscope.results.result import Result

CHANNELS = (("R", style.VERMILION), ("G", style.GREEN), ("B", style.BLUE))


def photograph() -> torch.Tensor:
    """The portrait of Grace Hopper that matplotlib ships, as height, width and channels."""
    return torch.from_numpy(imread(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")).copy())


def draw_strides(result: Result, figure: FigureBase) -> None:
    for axes, row in zip(figure.subplots(len(result.rows), squeeze=False).flat, result.rows, strict=True):
        for address, channel in enumerate(row["memory"]):
            letter, colour = ("", style.PALE) if channel is None else CHANNELS[channel]
            axes.add_patch(Rectangle((address, 0), 0.92, 1, color=colour))
            axes.text(address + 0.46, 0.48, letter, color="white", ha="center", va="center", weight="bold")
        verdict = f"suggests {row['suggested']}" + (": AMBIGUOUS" if row["ambiguous"] else "")
        axes.set_title(
            f"{row['view']}\nshape {tuple(row['shape'])}, strides {tuple(row['strides'])}, {verdict}", size=9.5
        )
        axes.set(xlim=(0, len(row["memory"])), ylim=(0, 1))
        axes.set_axis_off()


def draw_scramble(result: Result, figure: FigureBase) -> None:
    for axes, row, rgb in zip(figure.subplots(1, 2), result.rows, result.details["rgb"], strict=True):
        axes.imshow(numpy.frombuffer(base64.b64decode(rgb), numpy.uint8).reshape(*result.details["size"], 3))
        axes.set_title(row["name"])
        axes.set_axis_off()


DRAWINGS = {
    "strides": style.Drawing(
        draw_strides, "Each strip is memory, in address order. Grey is outside the view.", 0.1, 0.75
    ),
    "scramble": style.Drawing(draw_scramble, "The fault is re-created here. It is not what torch does today.", 3.6),
}
