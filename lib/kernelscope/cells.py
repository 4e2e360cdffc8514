"""Citing a line of the user's code, which may be in a file or in a notebook's cell."""

import linecache
import sys
from pathlib import Path

MAX_QUOTED_CHARACTERS = 80

# In a process that was sent the call, the numbers of the cells in the user's own.
sent_numbers: dict[str, int] = {}


def cell_numbers() -> dict[str, int]:
    """The number that IPython shows beside each cell, by the name of the file that it makes up for it."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return sent_numbers | getattr(getattr(shell, "compile", None), "_filename_map", {})


def cell_line(file: str, line: int | None) -> str | None:
    number = cell_numbers().get(file)
    return None if number is None else f"cell {number}, line {line}"


def cite(file: str, line: int) -> str:
    """`net.py:31`. A cell's number changes with each run, so its line is quoted as well."""
    if not (place := cell_line(file, line)):
        return f"{Path(file).name}:{line}"
    text = linecache.getline(file, line).strip()
    return f"{place}: {text if len(text) <= MAX_QUOTED_CHARACTERS else text[:MAX_QUOTED_CHARACTERS] + '…'}"
