"""A notebook's side of a run: it checks the parameters, finds the target, and gathers and saves the results."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from kernelscope.call.call import as_call, name_of
from kernelscope.call.cases import Case, Pair, as_case
from kernelscope.errors import KernelscopeError, UsageError, unknown_name
from kernelscope.files import check_own
from kernelscope.measure import machine
from kernelscope.measure.state import preserved_state
from kernelscope.optimize.grains.grain_map import parse_grains
from kernelscope.optimize.grains.kernel import as_kernel
from kernelscope.profile.scans.sweep import DEFAULT_MAX_SECONDS, planned_sizes
from kernelscope.quantities import plural, some
from kernelscope.report import notebooks, parameters
from kernelscope.report.notebooks import RESULT_VARIABLE
from kernelscope.results.finding import Untested
from kernelscope.results.opening import topic
from kernelscope.results.result import Result, combine
from kernelscope.results.storage import SIGNATURE

# What --quick allows one sweep of a target, and one of the several sweeps of a built-in subject.
QUICK_SECONDS = 8
QUICK_BUILT_IN_SECONDS = 1.2
BUILT_IN_SECONDS = 8

BUILT_IN_ONLY = ("shape",)

INJECTED_MARK = "# Parameters\n"

Function = Callable[..., Any]


def _reject_unknown(history: list[str]) -> None:
    """papermill only warns of a name that the notebook lacks. The cell that it injects follows the notebook's own."""
    for index, source in enumerate(history):
        if source.startswith(INJECTED_MARK) and (known := parameters.assigned_names("\n".join(history[:index]))):
            for name in parameters.assigned_names(source):
                if name not in known:
                    raise unknown_name("parameter", name, known)


def _declared(notebook: str, namespace: Mapping[str, Any]) -> list[str]:
    """The notebook's parameters. In one of the user's own, they are what its first cell sets."""
    if notebook in notebooks.packaged():
        names = notebooks.find([notebook])[0].declared
    else:
        first_cell = next(filter(None, namespace.get("In", [])), None)
        names = parameters.assigned_names(first_cell) if first_cell else list(namespace)
    return [name for name in parameters.PARSERS if name in names and name in namespace]


def _parsed(namespace: Mapping[str, Any], declared: Sequence[str]) -> parameters.Parameters:
    """Any other variable with a parameter's name may be the user's own, such as a `log` or a `device`."""
    values = {name: parameters.parse(name, namespace[name]) for name in declared}
    for name in (parameters.PARSERS.keys() & namespace.keys()).difference(declared):
        with suppress(UsageError):
            values[name] = parameters.parse(name, namespace[name])
    return parameters.Parameters(**values)


def _with_function(fn: Function, case: Case, *size: int) -> tuple[Any, ...]:
    call = case.build(*size)
    return fn, call.args, call.kwargs


class Session:
    """Made from the notebook's `globals()`, below the cell that sets its parameters.

    With `pair`, a target must return a foreground and a background in place of a callable and its arguments.
    With None it may return either.
    """

    notebook: str

    def __init__(self, notebook: str, namespace: Mapping[str, Any], *, pair: bool | None = False) -> None:
        for earlier in namespace.values():
            if type(earlier) is Session and earlier.notebook == notebook:
                earlier._parameters = None  # so that after an error here, no cell goes on with the last run
        self.notebook, self._namespace, self._pair = notebook, namespace, pair
        _reject_unknown(namespace.get("In", []))
        self._names = _declared(notebook, namespace)
        self._parameters: parameters.Parameters | None = _parsed(namespace, self._names)
        if self.parameters.save_to:
            check_own(self.parameters.save_to, SIGNATURE)
        self._results: dict[tuple[str, str], Result] = {}
        self._shown_by: dict[tuple[str, str], tuple[object, object]] = {}
        self._case_of: tuple[object, Case] | None = None
        if isinstance(self.parameters.target, str) and not self.parameters.target.isidentifier():
            self._case(self.parameters.target)  # a wrong target stops the notebook here

    @property
    def parameters(self) -> parameters.Parameters:
        """The notebook's parameters, checked and converted."""
        if self._parameters is None:
            raise UsageError("This run is out of date. Fix the parameters, and run the cell with ks.Session again.")
        return self._parameters

    @property
    def in_report(self) -> bool:
        """Whether `kernelscope report` is running the notebook."""
        return RESULT_VARIABLE in os.environ

    def _target(self) -> Any:
        """A name is looked up when it is needed, since the cell that defines it may come later."""
        target = self.parameters.target
        if not (isinstance(target, str) and target.isidentifier()):
            return target
        functions = [name for name, value in self._namespace.items() if callable(value) and not name.startswith("_")]
        if target not in functions:
            raise unknown_name("function in this notebook:", target, functions)
        return self._namespace[target]

    def _case(self, target: Any) -> Case:
        if not self._case_of or self._case_of[0] is not target:
            case = as_case(target)
            case.check(pair=self._pair)
            planned_sizes(case, self.parameters.sizes if "sizes" in self._names else None)
            self._check_grain(case)
            self._case_of = target, case
        return self._case_of[1]

    def _check_grain(self, case: Case) -> None:
        """Now, and not after the sweeps that come before the map."""
        given = self.parameters
        if "grains" in self._names and given.grains:
            parse_grains(given.grains)
            if not given.grain:
                raise UsageError(
                    f"grains needs grain as well: the name of the argument of {case.name} that takes the grain."
                )
        if "grain" in self._names and given.grain:
            as_kernel(case, given.grain)

    def _plain_function(self) -> Function | None:
        """A target in the notebook that needs arguments is no case, and is given the notebook's own."""
        if callable(target := self._target()):
            try:
                as_case(target)
            except UsageError:
                return target  # type: ignore[no-any-return]
        return None

    @property
    def case(self) -> Case | None:
        """The target's, or None without one."""
        return self._case(self._target()) if self.parameters.target else None

    @property
    def has_target(self) -> bool:
        """Whether the parameter `target` is set."""
        return self.parameters.target is not None

    @property
    def name(self) -> str | None:
        """The target's, or None without one."""
        if fn := self._plain_function():
            return name_of(fn)
        return self.case.name if self.case else None

    def _say_what_is_used(self) -> None:
        if self.has_target and not self.in_report:
            print(f"target is set, so {self.name} is used in place of the function in the cell above.")

    def call_or(
        self, fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> tuple[Function, tuple[Any, ...], dict[str, Any]]:
        """The target's callable and arguments, or else these."""
        self._say_what_is_used()
        call = as_call(self._plain_function() or fn, args, kwargs)
        if not self._plain_function() and self.case:
            with preserved_state():
                call = self.case.build()
        return call.fn, call.args, call.kwargs

    def case_or(self, case: Function | Case) -> Case:
        """The target's case, or else this one."""
        self._say_what_is_used()
        own = as_case(case)
        if fn := self._plain_function():
            return replace(own, name=name_of(fn), function=partial(_with_function, fn, own))
        return self.case or own

    def pair_or(self, foreground: Callable[[], Any], background: Callable[[int], Any]) -> Pair:
        """The target's foreground and background, or else these."""
        self._say_what_is_used()
        with preserved_state():
            return self.case.build_pair() if self.case else (foreground, background)

    @property
    def allowance(self) -> dict[str, Any]:
        """The `max_seconds` and `max_memory` of one sweep."""
        usual = DEFAULT_MAX_SECONDS if self.has_target else BUILT_IN_SECONDS
        quick = QUICK_SECONDS if self.has_target else QUICK_BUILT_IN_SECONDS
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

    def _forget_the_cells_last_run(self) -> tuple[object, object]:
        """A function that was replaced must not stay in the verdict. Returns this cell and this run of it."""
        shell: Any = get_ipython()
        request = shell.get_parent() if hasattr(shell, "kernel") else {}
        cell, run = request.get("metadata", {}).get("cellId"), request.get("header", {}).get("msg_id")
        for key, (other_cell, other_run) in list(self._shown_by.items()):
            if cell and other_cell == cell and other_run != run:
                del self._results[key], self._shown_by[key]
        return cell, run

    def show(self, result: Result, *, name: str | None = None) -> None:
        """Display a result and save it with the earlier ones, so that a later failure loses nothing."""
        paths = filter(None, (os.environ.get(RESULT_VARIABLE), self.parameters.save_to))
        result = replace(result, subject=name) if name else result
        key = result.investigation, result.subject
        self._shown_by[key], self._results[key] = self._forget_the_cells_last_run(), result
        for path in paths:
            self.result.save(Path(path))
        # Rendered here, because IPython would show an exception in the drawing and let the notebook pass.
        display({"text/html": result._repr_html_(), "text/plain": repr(result)}, raw=True)

    def show_parts(self, result: Result, *investigations: str) -> None:
        """Display and save the parts of a result that these investigations made."""
        for part in result.parts:
            if part.investigation in investigations:
                self.show(part)

    def undecided(self, investigation: str, error: KernelscopeError) -> Result:
        """A result for an investigation that had to refuse, so that the notebook can go on."""
        return getattr(error, "result", None) or Result(
            investigation=investigation,
            subject=self.name or "the function",
            summary="Nothing was measured.",
            decided=False,
            machine=machine.facts(),
            untested=[Untested(topic(investigation), str(error))],
            details={"chunk_size": None, "trace": []} if investigation == "tune_chunks" else {},
        )

    @property
    def result(self) -> Result:
        """All findings so far, with their evidence."""
        given = self.parameters
        if not self._results:
            raise UsageError("Nothing has been measured yet. Run the cells above first.")
        target = given.target if isinstance(given.target, str | None) else self.name
        values = vars(given) | {"shape": list(given.shape), "target": target}
        used = [name for name in self._names if not (self.has_target and name in BUILT_IN_ONLY)]
        runs = given.run_a and f"A is {given.run_a}, B is {given.run_b}"
        subjects = list(dict.fromkeys(result.subject for result in self._results.values()))
        return combine(
            list(self._results.values()),
            investigation=self.notebook,
            subject=target or runs or ("the built-in examples" if self.in_report else some(subjects, "subject")),
            details={"parameters": {name: values[name] for name in used}},
        )

    @property
    def verdict(self) -> Result:
        """All findings, without the evidence that the cells above have shown."""
        result = self.result
        return replace(result, parts=[replace(part, rows=[]) for part in result.parts], details={"is_verdict": True})
