"""The results that a notebook shows now. A cell takes its own along when it is run again or deleted.

No analysis can tell what an edit changes, so it withdraws every result that was shown while the old code stood.
"""

import ast
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython

from kernelscope.cells import texts_of
from kernelscope.results.finding import Untested
from kernelscope.results.opening import topic
from kernelscope.results.result import Result

RAISED = "its cell did not finish when it was last run."
OUT_OF_DATE = "another cell was edited afterwards. Run its own again."

# These parameters say how to measure, and nobody names an input after them.
HARMLESS = {"max_seconds", "max_memory", "quick", "timing", "save_to", "progress_file"}


@dataclass(eq=False)
class _Cell:
    """Times are counts of the cells that have run."""

    code: list[ast.stmt]
    first_run: int = 0
    last_edit: int = 0
    last_run: int = 0
    results: list[Result] = field(default_factory=list)

    def names(self, use: type[ast.expr_context]) -> set[str]:
        """Those that it reads or sets, as `ast.Load` or `ast.Store`."""
        nodes = [node for statement in self.code for node in ast.walk(statement)]
        found = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
        return found | _defined(self.code) if use is ast.Store else found


def _defined(code: list[ast.stmt]) -> set[str]:
    return {each.name for each in code if isinstance(each, ast.FunctionDef | ast.ClassDef)}


def _is_harmless(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return {name.strip("()") for name in ast.unparse(statement.targets[0]).split(", ")} <= HARMLESS
    return isinstance(statement, ast.Expr) and not any(isinstance(each, ast.Call) for each in ast.walk(statement))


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
        self._running = self._no_cell = _Cell([])  # for what is shown between cells, as by a button
        self._cells: dict[Hashable, _Cell] = {None: self._no_cell}
        self._shown_before: list[Result] = []  # by the last run of the cell that is running
        if shell:
            for cell_id, text in texts_of(shell).items():
                self._cells[cell_id] = _Cell([])
                with suppress(SyntaxError):
                    self._cells[cell_id].code = self._code(text)
            # The cells above the import ran unseen, so to define one of their functions again is an edit.
            seen = {name for cell in self._cells.values() for name in _defined(cell.code)}
            self._defined_unseen = {name for name, value in shell.user_ns.items() if callable(value)} - seen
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

    def _code(self, text: str) -> list[ast.stmt]:
        return [each for each in ast.parse(self._shell.transform_cell(text)).body if not _is_harmless(each)]

    def _before_a_cell(self, info: Any) -> None:
        request = self._shell.get_parent() if hasattr(self._shell, "kernel") else {}
        for deleted in request.get("metadata", {}).get("deletedCells", []):
            if gone := self._cells.pop(deleted, None):
                self._withdraw(each for each in self._since_the_edit_of(gone) if _feeds(gone, each))
        try:
            code = self._code(info.raw_cell)
        except SyntaxError:
            return  # nothing of it will run
        self._time += 1
        key = info.cell_id or object()  # only an editor gives a cell an id, and only there is one run again
        if info.cell_id and key not in self._cells and _defined(code) & self._defined_unseen:
            self._cells[key] = _Cell([])
        cell = self._running = self._cells.setdefault(key, _Cell(code, self._time, self._time))
        self._shown_before, cell.results = cell.results, []
        if list(map(ast.dump, cell.code)) != list(map(ast.dump, code)):
            self._withdraw(each for each in self._since_the_edit_of(cell) if not self._is_above(each, cell))
            cell.code, cell.last_edit = code, self._time
        cell.last_run = self._time

    def _since_the_edit_of(self, edited: _Cell) -> Iterator[_Cell]:
        return (cell for cell in self._cells.values() if cell.last_run >= edited.last_edit)

    def _is_above(self, cell: _Cell, edited: _Cell) -> bool:
        """The editor does not say. A cell that first ran earlier may still lie below one that was inserted."""
        earlier = [each for each in self._cells.values() if each.first_run < edited.first_run]
        steps = [each for each in earlier if each is not self._no_cell]
        runs = [each.last_run for each in (edited, *steps)]
        is_run_from_the_top = runs == sorted(runs) and not any(_feeds(edited, each) for each in steps)
        is_another_step = bool(self._shown_before) and not _feeds(edited, cell)
        return (cell in earlier and is_another_step) or (cell in steps and is_run_from_the_top)

    def _withdraw(self, cells: Iterator[_Cell]) -> None:
        for cell in cells:
            cell.results = [_withdrawn(result, OUT_OF_DATE) for result in cell.results]

    def _after_a_cell(self, outcome: Any) -> None:
        if outcome and not outcome.success:
            lost = self._shown_before[len(self._running.results) :]
            self._running.results += [_withdrawn(result, RAISED) for result in lost]
        self._running, self._shown_before = self._no_cell, []


def _feeds(source: _Cell, cell: _Cell) -> bool:
    """Whether it sets a name that the cell reads and does not set itself."""
    return bool(source.names(ast.Store) & (cell.names(ast.Load) - cell.names(ast.Store)))


_of_a_shell = cache(Shown)


def shown_here() -> Shown:
    """A notebook has one, however many sessions it makes."""
    shell = get_ipython()
    return _of_a_shell(shell) if shell else Shown()
