"""Controls that measure again. They use `observe`, because `interact` and `Output` swallow exceptions."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets

from kernelscope.errors import KernelscopeError
from kernelscope.kernels.grain import Shape
from kernelscope.measure import machine
from kernelscope.results.result import Result
from kernelscope.speed.threads import thread_counts
from kernelscope.subjects.grain_rules import GrainStudy
from kernelscope.views.html import result_html

MAX_SIDE = 16


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """Calls `measure` with the controls' values whenever one changes, and shows the result as a cell would."""

    def __init__(self, measure: Callable[..., Result], **controls: Any) -> None:
        self.measure, self.controls = measure, controls
        self.view = ipywidgets.HTML()
        super().__init__([ipywidgets.Box(list(controls.values()), layout={"flex_flow": "row wrap"}), self.view])
        for control in controls.values():
            control.observe(self._refresh, names="value")
        self._refresh()

    def _refresh(self, change: object = None) -> None:
        self.view.value = "Measuring…"
        try:
            self.result = self.measure(**{name: control.value for name, control in self.controls.items()})
        except Exception as error:
            # JupyterLab sends a callback's exception to a log that nobody has open.
            self.view.value = html.escape(str(error) if isinstance(error, KernelscopeError) else repr(error))
            raise
        self.view.value = result_html(self.result)


def grain_explorer(shape: Shape, threads: int) -> Explorer:
    def measure(m: int, k: int, n: int, grain: int, threads: int) -> Result:
        return GrainStudy((m, k, n), threads, quick=True).try_grain(grain)

    sides = {
        name: ipywidgets.IntSlider(
            side, min=1, max=max(MAX_SIDE, side), description=name.upper(), continuous_update=False
        )
        for name, side in zip("mkn", shape, strict=True)
    }
    grains = [2**power for power in range(16)]
    counts = sorted({1, threads, *thread_counts(machine.usable_cores())})
    return Explorer(
        measure,
        **sides,
        grain=ipywidgets.SelectionSlider(options=grains, value=64, description="grain", continuous_update=False),
        threads=ipywidgets.Dropdown(options=counts, value=threads, description="threads"),
    )
