"""A notebook's side of a run: it checks the parameters again, and gathers and saves the results."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from IPython.display import display

from kernelscope.calls.cases import as_case
from kernelscope.errors import UsageError, unknown_name
from kernelscope.files import check_own
from kernelscope.measure import machine
from kernelscope.quantities import plural
from kernelscope.reporting import parameters
from kernelscope.reporting.notebooks import RESULT_VARIABLE
from kernelscope.results.result import Result, combine
from kernelscope.results.storage import SIGNATURE
from kernelscope.speed.sweep import DEFAULT_MAX_SECONDS, planned_sizes

# What --quick allows one sweep of a target, and one of the several sweeps of a built-in subject.
QUICK_SECONDS = 8
QUICK_BUILT_IN_SECONDS = 1.2
BUILT_IN_SECONDS = 8

BUILT_IN_ONLY = ("shape",)

INJECTED_MARK = "# Parameters\n"


def _reject_unknown(history: list[str]) -> None:
    """papermill only warns of a name that the notebook lacks. The cell that it injects follows the notebook's own."""
    for index, source in enumerate(history):
        if source.startswith(INJECTED_MARK) and (known := parameters.assigned_names("\n".join(history[:index]))):
            for name in parameters.assigned_names(source):
                if name not in known:
                    raise unknown_name("parameter", name, known)


class Session:
    """Made from the notebook's `globals()`. `case` is the target's, or None for the built-in subject.

    With `pair`, that case must return a foreground and a background in place of a callable and its arguments.
    With None it may return either.
    """

    def __init__(self, notebook: str, namespace: Mapping[str, Any], *, pair: bool | None = False) -> None:
        _reject_unknown(namespace.get("In", []))
        self.notebook = notebook
        self.parameters = parameters.parse_all(namespace)
        unused = BUILT_IN_ONLY if self.parameters.target else ()
        self._names = [name for name in parameters.PARSERS if name in namespace and name not in unused]
        if self.parameters.save_to:
            check_own(self.parameters.save_to, SIGNATURE)
        self._results: dict[tuple[str, str], Result] = {}
        self.case = as_case(self.parameters.target) if self.parameters.target else None
        if self.case:
            self.case.check(pair=pair)
            planned_sizes(self.case, self.parameters.sizes)

    @property
    def allowance(self) -> dict[str, Any]:
        """The `max_seconds` and `max_memory` of one sweep."""
        usual, quick = (DEFAULT_MAX_SECONDS, QUICK_SECONDS) if self.case else (BUILT_IN_SECONDS, QUICK_BUILT_IN_SECONDS)
        seconds = self.parameters.max_seconds or (quick if self.parameters.quick else usual)
        return {"max_seconds": seconds, "max_memory": self.parameters.max_memory}

    @property
    def max_seconds(self) -> float | None:
        """The allowance of a check that has its own default."""
        return self.parameters.max_seconds or (QUICK_SECONDS if self.parameters.quick else None)

    @property
    def most_threads(self) -> int:
        """The largest of the wanted thread counts that has the cores to run on."""
        cores = machine.usable_cores()
        usable = [count for count in self.parameters.threads or [cores] if count <= cores]
        if not usable:
            raise UsageError(f"threads is {self.parameters.threads}, but this process may use {plural(cores, 'core')}.")
        return max(usable)

    def show(self, result: Result) -> None:
        """Display a result and save it with the earlier ones, so that a later failure loses nothing."""
        self._results[result.investigation, result.subject] = result  # a cell that is run again replaces its result
        for path in filter(None, (os.environ.get(RESULT_VARIABLE), self.parameters.save_to)):
            self.result.save(Path(path))
        # Rendered here, because IPython would show an exception in the drawing and let the notebook pass.
        display({"text/html": result._repr_html_(), "text/plain": repr(result)}, raw=True)

    def show_parts(self, result: Result, *investigations: str) -> None:
        for part in result.parts:
            if part.investigation in investigations:
                self.show(part)

    @property
    def result(self) -> Result:
        if not self._results:
            raise UsageError("Nothing has been measured yet. Run the cells above first.")
        values = {name: getattr(self.parameters, name) for name in self._names} | {"shape": [*self.parameters.shape]}
        given = self.parameters
        runs = given.run_a and f"A is {given.run_a}, B is {given.run_b}"
        return combine(
            list(self._results.values()),
            investigation=self.notebook,
            subject=given.target or runs or "the built-in subject",
            details={"parameters": {name: values[name] for name in self._names}},
        )

    @property
    def verdict(self) -> Result:
        """All findings, without the evidence that the cells above have shown."""
        return replace(self.result, parts=[])
