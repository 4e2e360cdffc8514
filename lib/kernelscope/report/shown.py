"""The results that a notebook shows now. A cell that is run again, deleted or out of date takes its own along."""

import ast
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython

from kernelscope.results.finding import Untested
from kernelscope.results.opening import topic
from kernelscope.results.result import Result

RAISED = "its cell did not finish when it was last run."
OUT_OF_DATE = "a cell that it depends on was edited afterwards. Run its cell again."


@dataclass(eq=False)
class _CellRun:
    source: str = ""
    results: list[Result] = field(default_factory=list)
    depends_on: set["_CellRun"] = field(default_factory=set)


def _read_and_assigned(source: str) -> tuple[set[str], set[str]]:
    """The variables that a cell takes from others, and those that it sets."""
    read, assigned = set[str](), set[str]()
    with suppress(SyntaxError):
        for statement in ast.parse(source).body:
            names = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
            read |= {each.id for each in names if isinstance(each.ctx, ast.Load)} - assigned
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                assigned.add(statement.name)
            else:
                assigned |= {each.id for each in names if isinstance(each.ctx, ast.Store)}
    return read, assigned


def _withdrawn(result: Result, reason: str) -> Result:
    return Result(
        investigation=result.investigation,
        subject=result.subject,
        summary=f"NOT CHECKED: {reason}",
        decided=False,
        machine=result.machine,
        untested=[Untested(topic(result.investigation, result.details.get("topic", "")), reason, essential=True)],
        details={"story": True} if "story" in result.details else {},
    )


class Shown:
    def __init__(self, shell: Any = None) -> None:
        self._shell = shell
        self._on_loss: Callable[[], None] = lambda: None
        self._running = _CellRun()
        self._earlier: _CellRun | None = None  # the run before, of the cell that is running
        self._cells: dict[Hashable, _CellRun] = {None: self._running}
        self._assigned_by: dict[str, _CellRun] = {}
        if shell:
            shell.events.register("pre_run_cell", self._before_a_cell)
            shell.events.register("post_run_cell", self._after_a_cell)
            if running := shell.displayhook.exec_result:
                self._before_a_cell(running.info)

    @property
    def results(self) -> list[Result]:
        return [result for cell in self._cells.values() for result in cell.results]

    def add(self, result: Result) -> None:
        self._running.results.append(result)

    def _before_a_cell(self, info: Any) -> None:
        key = info.cell_id or object()  # only an editor gives a cell an id, and only there is one run again
        count, self._earlier = len(self.results), self._cells.get(key)
        self._cells[key] = self._running = _CellRun(info.raw_cell)
        read, assigned = _read_and_assigned(self._shell.transform_cell(info.raw_cell))
        for maker in filter(None, map(self._assigned_by.get, read)):
            self._running.depends_on |= {maker, *maker.depends_on}
        self._assigned_by |= dict.fromkeys(assigned, self._running)
        request = self._shell.get_parent() if hasattr(self._shell, "kernel") else {}
        for deleted in request.get("metadata", {}).get("deletedCells", []):
            self._cells.pop(deleted, None)
        if self._withdraw_what_is_out_of_date() or len(self.results) < count:
            self._on_loss()

    def _withdraw_what_is_out_of_date(self) -> bool:
        if not self._earlier:
            return False
        dependents = [cell for cell in self._cells.values() if self._earlier in cell.depends_on]
        is_edited = self._earlier.source != self._running.source
        for cell in dependents:
            cell.depends_on.add(self._running)  # a later edit concerns them too
            if is_edited:
                cell.results = [_withdrawn(result, OUT_OF_DATE) for result in cell.results]
        return is_edited and any(cell.results for cell in dependents)

    def _after_a_cell(self, outcome: Any) -> None:
        lost = self._earlier.results[len(self._running.results) :] if self._earlier else []
        if lost and outcome and not outcome.success:
            self._running.results += [_withdrawn(result, RAISED) for result in lost]
            self._on_loss()

    def begin(self, on_loss: Callable[[], None]) -> None:
        """For a new session. To run its cell again starts afresh. `on_loss` is called when a result is taken away."""
        self._on_loss = on_loss
        for cell in self._cells.values() if self._earlier else ():
            cell.results = []


_of_a_shell = cache(Shown)


def shown_here() -> Shown:
    """A notebook has one, however many sessions it makes."""
    shell = get_ipython()
    return _of_a_shell(shell) if shell else Shown()
