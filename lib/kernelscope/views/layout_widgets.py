"""A chain of view operations, with the strides and verdicts that it leads to."""

import ipywidgets

from kernelscope.results.result import Result
from kernelscope.subjects import memory_formats
from kernelscope.views.widgets import Explorer

START = (".permute(2, 0, 1)", "[None]", "", "")


def view_explorer() -> Explorer:
    def measure(**steps: str) -> Result:
        return memory_formats.views([[step for step in steps.values() if step]])

    options = ["", *memory_formats.VIEWS]
    controls = {
        f"step_{number}": ipywidgets.Dropdown(options=options, value=value, description=f"step {number}")
        for number, value in enumerate(START, 1)
    }
    return Explorer(measure, **controls)
