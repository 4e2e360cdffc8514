"""Figures for memory layouts: strides as memory, the scrambled photograph, and the matrix of layouts and checks."""

import base64
from pathlib import Path

import matplotlib
import numpy
import torch
from matplotlib.figure import FigureBase
from matplotlib.image import imread
from matplotlib.patches import Rectangle

from kernelscope.quantities import format_bytes, format_speed
from kernelscope.results.result import Result
from kernelscope.speed.layout_costs import SLOW
from kernelscope.views import style
from kernelscope.views.style import BAD, BLANK, COSTLY, FINE, Cell, Matrix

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


def _value_cells(rows: list[style.Row]) -> dict[str, Cell]:
    def worst(*statuses: str, backward: bool | None = None) -> Cell | None:
        found = {row["status"] for row in rows if backward in (None, row["backward"])}
        status = next((status for status in statuses if status in found), None)
        return (status, COSTLY if status in ("imprecise", "refuses") else BAD) if status else None

    statuses = {row["status"] for row in rows}
    unknown: Cell = ("untested", None) if "untested" in statuses else ("–", BLANK)
    ran: Cell = ("ok", FINE) if statuses & {"ok", "wrong", "imprecise", "overrun"} else unknown
    judged: Cell = ("ok", FINE) if "ok" in statuses and "untested" not in statuses else unknown
    if failed := worst("crash", "hang", "raises", "refuses"):
        judged = ("–", BLANK)
    outputs = worst("wrong", "imprecise", backward=False)
    gradients = worst("wrong", "imprecise", backward=True)
    differentiated = any(row["differentiated"] for row in rows)
    return {
        "runs": failed or ran,
        "in bounds": worst("overrun") or (judged if failed else ran),
        "outputs": outputs or (("ok", FINE) if gradients else judged),
        "gradients": gradients or (judged if differentiated and not outputs else ("–", BLANK)),
    }


def _timing_cells(row: style.Row, least_copied: int) -> dict[str, Cell]:
    extra = row["copied_bytes"] - least_copied
    times: dict[str, Cell] = {"baseline": ("fastest", FINE), "same": ("tied", FINE), "inconclusive": ("unclear", None)}
    speed = format_speed(row["ratio"]).replace(" ", "\n"), COSTLY if row["low"] > SLOW else FINE
    return {
        "time": times.get(row["verdict"], speed),
        "copies": (format_bytes(extra), COSTLY) if extra else ("none", FINE),
        "format": ("lost", COSTLY) if row["format_lost"] else ("–", BLANK),
    }


def _matrix(result: Result) -> Matrix:
    timed = [row for row in result.rows if row["check"] == "timing"]
    cells: dict[str, dict[str, Cell]] = {}
    for layout in dict.fromkeys(row["layout"] for row in result.rows):
        rows: list[style.Row] = [row for row in result.rows if row["layout"] == layout and row["check"] == "values"]
        cells[layout] = _value_cells(rows)
    for row in timed:
        cells[row["layout"]] |= _timing_cells(row, min(other["copied_bytes"] for other in timed))
    columns = list(dict.fromkeys(column for line in cells.values() for column in line))
    return {
        style.tick_label(layout): {column: line.get(column, ("–", BLANK)) for column in columns}
        for layout, line in cells.items()
    }


DRAWINGS = {
    "strides": style.Drawing(
        draw_strides, "Each strip is memory, in address order. Grey is outside the view.", 0.1, 0.75
    ),
    "scramble": style.Drawing(draw_scramble, "The fault is re-created here. It is not what torch does today.", 3.6),
    "check_layouts": style.Drawing(
        lambda result, figure: style.draw_matrix(_matrix(result), result.subject, figure),
        "A cell has the worst outcome with any tensor in that layout. Where layouts were timed, time is against "
        "the fastest, and copies are beyond the fewest. "
        "A hatched cell is undecided, and a dash was not checked or does not apply.",
        0.7,
        0.33,
        lambda result: len({row["layout"] for row in result.rows}),
        _matrix,
    ),
}
