"""Controls that measure again. They use `observe`, because `interact` and `Output` swallow exceptions."""

import asyncio
import html
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from unittest import mock

import ipywidgets
from IPython.core.getipython import get_ipython

from kernelscope.errors import KernelscopeError
from kernelscope.measure import machine
from kernelscope.measure.progress import QUIET_VARIABLE
from kernelscope.profile.scans.threads import thread_counts
from kernelscope.report.html import result_html
from kernelscope.results.result import Result

MEASURING, INTERRUPTED = "Measuring…", "Interrupted. Move a control to measure again."
STALE = '<div style="opacity: 0.4">{}</div>'

OVERLAP_SECONDS = 1.5

# Moves that were made during a measurement reach the kernel within this long of each other once it has ended.
QUEUE_SECONDS = 0.2


def slider(options: Mapping[str, Any] | list[int], value: Any, description: str) -> ipywidgets.SelectionSlider:
    return ipywidgets.SelectionSlider(options=options, value=value, description=description, continuous_update=False)


def count(value: int, least: int, most: int, description: str) -> ipywidgets.IntSlider:
    return ipywidgets.IntSlider(value, min=least, max=most, description=description, continuous_update=False)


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
        self._waiting: asyncio.TimerHandle | None = None
        self._ignores_until = 0.0
        self.status = ipywidgets.HTML(layout={"min_height": "2.2em"})
        self.view, self._shown = ipywidgets.HTML(layout={"min_height": "14em"}), ""
        for control in self.controls.values():
            control.style.description_width = "initial"
            control.layout.margin = "2px 16px 2px 0"
            control.observe(self._moved, names="value")
        row = ipywidgets.Box(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        super().__init__([row, self.status, self.view])
        if not os.environ.get(QUIET_VARIABLE):  # a report has no use for it
            self._refresh()

    def _moved(self, change: object) -> None:
        """A move in the browser waits for those queued behind it, and only the last is measured. Stop drops all."""
        shell: Any = get_ipython()
        is_from_the_browser = hasattr(shell, "kernel") and shell.kernel.get_parent().get("msg_type") == "comm_msg"
        if not is_from_the_browser or threading.current_thread() is not threading.main_thread():
            with suppress(KeyboardInterrupt):
                self._refresh()
        elif time.monotonic() > self._ignores_until:
            if self._waiting:
                self._waiting.cancel()
            self._waiting = asyncio.get_running_loop().call_later(QUEUE_SECONDS, self._refresh_between_messages)

    def _refresh_between_messages(self) -> None:
        """There a kernel is deaf to Stop, and an exception has no cell to go to."""
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(Exception, KeyboardInterrupt):
            self._refresh()
        signal.signal(signal.SIGINT, before)

    def _refresh(self) -> None:
        self.status.value, self.view.value = MEASURING, STALE.format(self._shown)
        try:
            with mock.patch.dict(os.environ, {QUIET_VARIABLE: "1"}):  # a callback's output goes to no cell
                self.result = self.measure(**{name: control.value for name, control in self.controls.items()})
            self._shown = result_html(self.result)
        except KeyboardInterrupt:
            self.status.value, self._ignores_until = INTERRUPTED, time.monotonic() + QUEUE_SECONDS
            raise
        except Exception as error:
            # JupyterLab sends a callback's exception to a log that nobody has open.
            self.status.value = html.escape(str(error) if isinstance(error, KernelscopeError) else repr(error))
            raise
        else:
            self.status.value, self.view.value = "", self._shown
