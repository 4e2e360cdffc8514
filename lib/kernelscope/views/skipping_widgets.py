"""Controls for the executor's shapes, index and order."""

import ipywidgets

from kernelscope.results.result import Result
from kernelscope.runtime.step import ORDERS
from kernelscope.subjects import skipped_steps
from kernelscope.views.widgets import Explorer


def step_explorer() -> Explorer:
    def measure(beams: int, past: int, new: int, index: str, order: str) -> Result:
        script = [("identity", 1), (index, new), ("identity", 1)]
        return skipped_steps.decisions(order, script, beams=beams, past=past)

    def slider(value: int, most: int, description: str) -> ipywidgets.IntSlider:
        return ipywidgets.IntSlider(value, min=0, max=most, description=description, continuous_update=False)

    return Explorer(
        measure,
        beams=slider(4, 8, "beams"),
        past=slider(8, 64, "past tokens"),
        new=slider(1, 64, "new tokens"),
        index=ipywidgets.Dropdown(options=list(skipped_steps.INDICES), description="index"),
        order=ipywidgets.Dropdown(options=list(ORDERS), description="order"),
    )
