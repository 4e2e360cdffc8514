"""Controls that measure again. They use `observe`, because `interact` and `Output` swallow exceptions."""

import html
import os
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import ipywidgets

from kernelscope.errors import KernelscopeError
from kernelscope.measure import machine
from kernelscope.measure.progress import QUIET_VARIABLE
from kernelscope.profile.scans.threads import thread_counts
from kernelscope.report.html import result_html
from kernelscope.results.result import Result

MEASURING, INTERRUPTED = "Measuring…", "Interrupted. Move a control to measure again."
STALE = '<div style="opacity: 0.4">{}</div>'

OVERLAP_SECONDS = 1.5


def slider(options: Mapping[str, Any] | list[int], value: Any, description: str) -> ipywidgets.SelectionSlider:
    return ipywidgets.SelectionSlider(options=options, value=value, description=description, continuous_update=False)


def threads_control(threads: int) -> ipywidgets.Dropdown:
    counts = sorted({1, threads, *thread_counts(machine.usable_cores())})
    return ipywidgets.Dropdown(options=counts, value=threads, description="threads")


class Explorer(ipywidgets.VBox):  # type: ignore[misc]
    """Calls `measure` with the controls' values whenever one changes, and shows the result as a cell would.

    The last result stays in place meanwhile, greyed, so that nothing on the page moves.
    """

    result: Result

    def __init__(self, measure: Callable[..., Result], named: Mapping[str, Any] = {}, /, **controls: Any) -> None:
        self.measure, self.controls = measure, {**named, **controls}
        self.status = ipywidgets.HTML(layout={"min_height": "2.2em"})
        self.view, self._shown = ipywidgets.HTML(layout={"min_height": "14em"}), ""
        for control in self.controls.values():
            control.style.description_width = "initial"
            control.layout.margin = "2px 16px 2px 0"
            control.observe(self._refresh, names="value")
        row = ipywidgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([row, self.status, self.view])
        if not os.environ.get(QUIET_VARIABLE):  # a report has no use for it
            self._refresh()

    def _refresh(self, change: object = None) -> None:
        self.status.value, self.view.value = MEASURING, STALE.format(self._shown)
        try:
            with mock.patch.dict(os.environ, {QUIET_VARIABLE: "1"}):  # a callback's output goes to no cell
                self.result = self.measure(**{name: control.value for name, control in self.controls.items()})
            self._shown = result_html(self.result)
        except KeyboardInterrupt:
            self.status.value = INTERRUPTED
            if not change:  # it was the cell that was interrupted, and Run All must stop
                raise
        except Exception as error:
            # JupyterLab sends a callback's exception to a log that nobody has open.
            self.status.value = html.escape(str(error) if isinstance(error, KernelscopeError) else repr(error))
            raise
        else:
            self.status.value, self.view.value = "", self._shown
