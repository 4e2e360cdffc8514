"""A notebook's side of a run: it checks the parameters, finds the target, and gathers and saves the results."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, cast

from IPython.display import display
from torch import Tensor

from kernelscope.api.check import case_of
from kernelscope.call.call import Call, as_call, name_of
from kernelscope.call.cases import Case, Pair, as_case
from kernelscope.call.targets import split_target
from kernelscope.errors import KernelscopeError, UsageError, shorten, unknown_name
from kernelscope.files import check_own
from kernelscope.measure import machine
from kernelscope.measure.state import preserved_state
from kernelscope.optimize.grains.grain_map import parse_grains
from kernelscope.optimize.grains.kernel import as_kernel
from kernelscope.profile.scans.sweep import DEFAULT_MAX_SECONDS, planned_sizes
from kernelscope.quantities import plural
from kernelscope.report import notebooks, parameters
from kernelscope.report.notebooks import RESULT_VARIABLE
from kernelscope.report.shown import shown_here
from kernelscope.results.finding import Untested
from kernelscope.results.opening import topic
from kernelscope.results.result import Result, combine, subjects_of, tally, without_stories
from kernelscope.results.storage import SIGNATURE

# What --quick allows one sweep of a target, and one of the several sweeps of a built-in subject.
QUICK_SECONDS = 8
QUICK_BUILT_IN_SECONDS = 1.2
BUILT_IN_SECONDS = 8

BUILT_IN_ONLY = ("shape",)

INPUT_FILES = ("run_a", "run_b", "measured", "log")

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
    """The notebook's parameters. In one of the user's own, they are what is set by the first cell to set any."""
    if notebook in notebooks.packaged():
        names = notebooks.find([notebook])[0].declared
    else:
        names = next(filter(None, map(parameters.assigned_names, namespace.get("In", []))), list(namespace))
    return [name for name in parameters.PARSERS if name in names and name in namespace]


def _is_the_users_variable(name: str, declared: Sequence[str], namespace: Mapping[str, Any]) -> bool:
    """Whether a cell of ordinary code was the last to set it, as one does that keeps its input's size in `shape`."""
    last = next((cell for cell in reversed(namespace.get("In", [])) if name in parameters.assigned_names(cell)), "")
    assigned = set(parameters.assigned_names(last))
    is_the_parameters_cell = assigned >= set(declared) or assigned <= set(parameters.PARSERS) or "Session(" in last
    return not is_the_parameters_cell


class _LiveParameters:
    """Each is read from the notebook when it is used, so that a change takes effect in the next cell that is run."""

    def __init__(self, namespace: Mapping[str, Any], declared: Sequence[str], earlier: Mapping[str, Any]) -> None:
        self.namespace, self.declared, self.last = namespace, declared, dict(earlier)
        self.passed_over: dict[str, object] = {}

    def __getattr__(self, name: str) -> Any:
        default = getattr(parameters.Parameters(), name)
        value = self.namespace.get(name)
        if name not in self.declared or isinstance(value, Tensor):  # such as the labels in `target`
            return self.last.get(name, default)
        try:
            self.last[name] = parameters.parse(name, value)
        except UsageError:
            if not _is_the_users_variable(name, self.declared, self.namespace):
                raise
            if self.passed_over.get(name) is not value:
                self.passed_over[name] = value
                print(f"{name} = {shorten(repr(value))} is taken for a variable of yours. The parameter is unchanged.")
        return self.last.get(name, default)

    def __repr__(self) -> str:
        return repr({name: getattr(self, name) for name in self.declared})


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
        earlier = [each for each in namespace.values() if type(each) is Session and each.notebook == notebook]
        self.notebook, self._namespace, self._pair = notebook, namespace, pair
        _reject_unknown(namespace.get("In", []))
        self._names = _declared(notebook, namespace)
        self._live: _LiveParameters = _LiveParameters(namespace, self._names, earlier[0]._live.last if earlier else {})
        self._shown = shown_here()
        self._is_target_used = False
        self._case_of: tuple[object, Case] | None = None
        self._replaced: tuple[Call, Call] | None = earlier[0]._replaced if earlier else None
        given = self.parameters
        if given.save_to:
            check_own(given.save_to, SIGNATURE)
        if isinstance(given.target, str) and not given.target.isidentifier():
            self._case(given.target)  # a wrong target stops the notebook here

    @property
    def parameters(self) -> parameters.Parameters:
        """The notebook's parameters, checked and converted. They follow the notebook's variables."""
        for name in self._names:
            getattr(self._live, name)  # a wrong one stops the cell before it measures anything
        return cast(parameters.Parameters, self._live)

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
        """It is loaded again when its file has changed."""
        place = split_target(target)[0] if isinstance(target, str) else None
        version = target, place.read_bytes() if isinstance(place, Path) else None
        if not self._case_of or self._case_of[0] != version:
            case = case_of(target, None, "ks.check", self.max_seconds or 0)
            case.check(pair=self._pair)
            planned_sizes(case, self.parameters.sizes if "sizes" in self._names else None)
            self._check_grain(case)
            self._case_of = version, case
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
        self._is_target_used = self.has_target
        return self._targets_case()

    def _targets_case(self) -> Case | None:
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
        return case.name if (case := self._targets_case()) else None

    def _say_what_is_used(self) -> None:
        self._is_target_used = self.has_target
        if self.has_target and not self.in_report:
            print(f"target is set, so {self.name} is used in place of the function in the cell above.")

    def call_or(
        self, fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> tuple[Function, tuple[Any, ...], dict[str, Any]]:
        """The target's callable and arguments, or else these."""
        self._say_what_is_used()
        if self._replaced and fn is self._replaced[0].fn and args is self._replaced[0].args:
            own = self._replaced[1]  # the cell has put an earlier target's call in the place of its own
        else:
            own = as_call(fn, args, kwargs)
        call = own
        if function := self._plain_function():
            call = Call(function, own.args, own.kwargs)
        elif self.case:
            with preserved_state():
                call = self.case.build()
        self._replaced = (call, own) if self.has_target else None
        return call.parts()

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

    def _save(self) -> None:
        given = self.parameters
        for name in INPUT_FILES:
            read = getattr(given, name)
            if read and given.save_to and Path(given.save_to).resolve().is_relative_to(Path(read).resolve()):
                raise UsageError(f"save_to would write over {name}, which this notebook reads. Name another file.")
        for path in filter(None, (os.environ.get(RESULT_VARIABLE), given.save_to)):
            self.result.save(Path(path))

    def show(self, result: Result, *, name: str | None = None) -> None:
        """Display a result and save it with the earlier ones, so that a later failure loses nothing."""
        result = replace(result, subject=name) if name else result
        self._shown.add(result)
        self._save()
        # Rendered here, because IPython would show an exception in the drawing and let the notebook pass.
        display({"text/html": result._repr_html_(), "text/plain": repr(result)}, raw=True)

    def show_story(self, result: Result) -> None:
        """The same for a result that is not about the reader's function, and so has no place in the verdict."""
        findings = [replace(finding, data=finding.data | {"story": True}) for finding in result.findings]
        self.show(replace(result, findings=findings, details=result.details | {"story": True}))

    def show_parts(self, result: Result, *investigations: str) -> None:
        """Display and save the parts of a result that these investigations made. `"check_*"` is every check."""
        is_explained = any(item.essential for part in result.parts for item in part.untested)
        of_the_whole = [] if is_explained else [item for item in result.untested if item.essential]
        for part in result.parts:
            if any(fnmatchcase(part.investigation, pattern) for pattern in investigations):
                self.show(part._with_untested(of_the_whole) if part is result.parts[0] else part)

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

    def _combined(self, results: Sequence[Result], details: dict[str, Any]) -> Result:
        if not results:
            raise UsageError("Nothing has been measured yet. Run the cells above first.")
        given = self.parameters
        runs = given.run_a and f"A is {given.run_a}, B is {given.run_b}"
        subject = runs or subjects_of(results)
        is_of_the_target = self.has_target and subject == self.name
        if is_of_the_target and isinstance(given.target, str):
            subject = given.target
        whole = combine(results, investigation=self.notebook, subject=subject, details=details)
        if self.has_target and not (is_of_the_target or self._is_target_used or given.log):
            unused = Untested(f"the target {self.name}", "no cell has used it, as through call_or.", essential=True)
            whole = replace(
                whole, untested=[unused, *whole.untested], summary=tally(whole.findings, decided=False) + "."
            )
        return whole

    @property
    def result(self) -> Result:
        """All findings so far, with their evidence."""
        used = [name for name in self._names if not (self.has_target and name in BUILT_IN_ONLY)]
        values = {name: getattr(self._live, name) for name in used}
        values |= {name: list(value) for name, value in values.items() if isinstance(value, tuple)}
        values |= {"target": self.name} if callable(values.get("target")) else {}
        return self._combined(self._shown.results, {"parameters": values})

    @property
    def verdict(self) -> Result:
        """The findings about the reader's function, without the stories or the evidence that the cells above show."""
        return self._combined(without_stories(self._shown.results), {"is_verdict": True})
