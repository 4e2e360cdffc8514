"""A notebook's cells, and citing a line of the user's code, which may be in one of them or in a file."""

import linecache
import sys
from functools import cache
from pathlib import Path
from typing import Any

MAX_QUOTED_CHARACTERS = 80

# In a process that was sent the call, the numbers of the cells in the user's own.
sent_numbers: dict[str, int] = {}


def _shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


@cache
def texts_of(shell: Any) -> dict[str, str]:
    """By its id, each cell that an editor has run since this was first called. IPython itself keeps no ids."""
    texts = {}

    def note(info: Any) -> None:
        if getattr(info, "cell_id", None):
            texts[info.cell_id] = info.raw_cell

    shell.events.register("pre_run_cell", note)
    if running := shell.displayhook.exec_result:
        note(running.info)
    return texts


def follow_the_cells() -> None:
    """From the import on, so that a session can tell an edit of a cell above it from a new cell."""
    if shell := _shell():
        texts_of(shell)


def cell_numbers() -> dict[str, int]:
    """The number that IPython shows beside each cell, by the name of the file that it makes up for it."""
    return sent_numbers | getattr(getattr(_shell(), "compile", None), "_filename_map", {})


def cell_line(file: str, line: int | None) -> str | None:
    number = cell_numbers().get(file)
    return None if number is None else f"cell {number}, line {line}"


def cite(file: str, line: int) -> str:
    """`net.py:31`. A cell's number changes with each run, so its line is quoted as well."""
    if not (place := cell_line(file, line)):
        return f"{Path(file).name}:{line}"
    text = linecache.getline(file, line).strip()
    return f"{place}: {text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + '…'}"
