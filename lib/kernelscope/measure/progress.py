"""A progress bar for long work: in a terminal or a notebook's cell, and nothing in a log."""

import builtins
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from tqdm import tqdm

# Work that is over sooner shows no bar.
DELAY_SECONDS = 0.5

# Set for processes that nobody watches, such as a report's kernel.
QUIET_VARIABLE = "KERNELSCOPE_NO_PROGRESS"

CELL_COLUMNS = 80

Progress = Callable[[float], None]


def no_progress(share: float) -> None:
    """For work that nobody follows."""


class _CellOutput:
    """A file that shows only its last line. A widget would leave an error behind once the page is reloaded."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        shown = {"text/plain": line} if (line := text.strip()) else {}
        if self._handle:
            self._handle.update(shown, raw=True)
        elif shown:
            self._handle = vars(builtins)["display"](shown, raw=True, display_id=True)

    def flush(self) -> None:
        """Nothing waits."""


def _is_in_a_cell() -> bool:
    return hasattr(vars(builtins).get("get_ipython", lambda: None)(), "kernel")


def _where() -> dict[str, Any]:
    if os.environ.get(QUIET_VARIABLE):
        return {"disable": True}
    return {"file": _CellOutput(), "ncols": CELL_COLUMNS} if _is_in_a_cell() else {"disable": None}


def say(line: str) -> None:
    """Above the bar, and at once even in a pipe. A notebook would show standard error in red."""
    if not os.environ.get(QUIET_VARIABLE):
        stream = sys.stdout if _is_in_a_cell() else sys.stderr
        tqdm.write(line, file=stream)
        stream.flush()


@contextmanager
def progress_bar(title: str) -> Iterator[Progress]:
    """Yields a function that takes the share of the work done so far."""
    form = "{l_bar}{bar}| {elapsed}"
    with tqdm(total=100, desc=title, leave=False, delay=DELAY_SECONDS, miniters=0, bar_format=form, **_where()) as bar:

        def show(share: float) -> None:
            bar.update(max(0, min(100, int(100 * share)) - bar.n))

        try:
            yield show
        except KeyboardInterrupt as interrupt:
            # IPython shows this in place of a traceback through the library.
            vars(interrupt)["_render_traceback_"] = partial(list, [f"KeyboardInterrupt: {title} was stopped."])
            raise
