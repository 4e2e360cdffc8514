"""The results that a notebook shows now. A cell takes its own along when it is run again or deleted.

No analysis can tell what an edit changes, so it withdraws every result that was shown while the old code stood.
"""

import ast
import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython

from kernelscope.report.parameters import PARSERS, assigned_names
from kernelscope.results.finding import Untested
from kernelscope.results.opening import topic
from kernelscope.results.result import Result

RAISED = "its cell did not finish when it was last run."
OUT_OF_DATE = "another cell was edited afterwards. Run its own again."

# These parameters say how to measure, and not what.
HARMLESS = set(PARSERS) - {"target"}

DEFINED = re.compile(r"^(?:def|class) (\w+)", re.MULTILINE)
ALIKE = 0.6  # the share of their words that two forms of one cell have in common


@dataclass
class _Cell:
    """Times are counts of the cells that have run."""

    code: list[str]
    first_run: int
    last_edit: int
    last_run: int
    results: list[Result] = field(default_factory=list)


def _is_harmless(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return {name.strip("()") for name in ast.unparse(statement.targets[0]).split(", ")} <= HARMLESS
    return isinstance(statement, ast.Expr) and not any(isinstance(each, ast.Call) for each in ast.walk(statement))


def _code(source: str) -> list[str]:
    return [ast.dump(each) for each in ast.parse(source).body if not _is_harmless(each)]


def _may_be_an_edit(source: str, earlier: str) -> bool:
    """It defines one of that cell's functions or classes again, or sets one of its variables and reads much like it."""
    if set(DEFINED.findall(source)) & set(DEFINED.findall(earlier)):
        return True
    sets_a_variable = set(assigned_names(source)) & set(assigned_names(earlier))
    return bool(sets_a_variable) and SequenceMatcher(None, source.split(), earlier.split()).ratio() >= ALIKE


def _withdrawn(result: Result, reason: str) -> Result:
    return Result(
        investigation=result.investigation,
        subject=result.subject,
        summary=f"NOT CHECKED: {reason}",
        decided=False,
        machine=result.machine,
        untested=[Untested(topic(result.investigation, result.details.get("topic", "")), reason, essential=True)],
        details={name: result.details[name] for name in ("story", "topic") if name in result.details},
    )


class Shown:
    def __init__(self, shell: Any = None) -> None:
        self._shell, self._time = shell, 0
        self._running = self._no_cell = _Cell([], 0, 0, 0)  # for what is shown between cells, as by a button
        self._cells: dict[Hashable, _Cell] = {None: self._no_cell}
        self._shown_before: list[Result] = []  # by the last run of the cell that is running
        if shell:
            self._ran_unseen = list(shell.history_manager.input_hist_parsed)
            shell.events.register("pre_run_cell", self._before_a_cell)
            shell.events.register("post_run_cell", self._after_a_cell)
            if running := shell.displayhook.exec_result:
                self._before_a_cell(running.info)

    @property
    def results(self) -> list[Result]:
        return [result for cell in self._cells.values() for result in cell.results]

    def add(self, result: Result) -> None:
        self._running.results.append(result)
        self._running.last_run = self._time

    def _before_a_cell(self, info: Any) -> None:
        request = self._shell.get_parent() if hasattr(self._shell, "kernel") else {}
        for deleted in request.get("metadata", {}).get("deletedCells", []):
            self._cells.pop(deleted, None)
        try:
            source = self._shell.transform_cell(info.raw_cell)
            code = _code(source)
        except SyntaxError:
            return  # nothing of it will run
        self._time += 1
        key = info.cell_id or object()  # only an editor gives a cell an id, and only there is one run again
        if info.cell_id and key not in self._cells:
            self._recognise(key, source)
        cell = self._running = self._cells.setdefault(key, _Cell(code, self._time, self._time, self._time))
        self._shown_before, cell.results = cell.results, []
        if cell.code != code:
            self._withdraw_after_an_edit_of(cell)
            cell.code, cell.last_edit = code, self._time

    def _recognise(self, key: Hashable, source: str) -> None:
        """A cell that ran before the first session is known only by its text."""
        if forms := [earlier for earlier in self._ran_unseen if _may_be_an_edit(source, earlier)]:
            self._ran_unseen = [each for each in self._ran_unseen if each not in forms]
            cell = self._cells[key] = _Cell([], 0, 0, 0)
            with suppress(SyntaxError):
                cell.code = _code(forms[-1])

    def _withdraw_after_an_edit_of(self, edited: _Cell) -> None:
        for cell in self._cells.values():
            is_an_earlier_step = bool(self._shown_before) and cell.first_run < edited.first_run
            if cell.last_run >= edited.last_edit and not is_an_earlier_step:
                cell.results = [_withdrawn(result, OUT_OF_DATE) for result in cell.results]

    def _after_a_cell(self, outcome: Any) -> None:
        if outcome and not outcome.success:
            lost = self._shown_before[len(self._running.results) :]
            self._running.results += [_withdrawn(result, RAISED) for result in lost]
        self._running, self._shown_before = self._no_cell, []


_of_a_shell = cache(Shown)


def shown_here() -> Shown:
    """A notebook has one, however many sessions it makes."""
    shell = get_ipython()
    return _of_a_shell(shell) if shell else Shown()
