"""The pytest plugin. Every suite loads it, so it imports the rest of kernelscope only when that is needed.

For the same reason it uses nothing that pytest 6.2, the oldest that runs on Python 3.11, lacks.
"""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kernelscope.errors import KernelscopeError
from kernelscope.systems import require_posix

if TYPE_CHECKING:
    from kernelscope.checks.registry import Names
    from kernelscope.files import PathLike
    from kernelscope.frontends.gate.accept_file import AcceptFile
    from kernelscope.results.result import Result

LEVELS = ("error", "warning")

# The targets and results of a test's checks, as text. They travel on its report, which pytest-xdist sends home.
Checked = list[tuple[str, str]]
ON_THE_REPORT = "kernelscope_checked"

FILE_OPTIONS = ("--ks-accept", "--ks-report", "--ks-markdown")

# pytest looks for these to find the project and its settings.
PROJECT_FILES = (
    "pytest.toml",
    ".pytest.toml",
    "pytest.ini",
    ".pytest.ini",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
    "setup.py",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernelscope").addoption
    add("--ks-accept", type=Path, metavar="FILE", help="The faults that ks_check and ks_same accept, in TOML.")
    add(
        "--ks-update-accepted", action="store_true", help="Add new faults to that file, and remove those that are gone."
    )
    add("--ks-fail-on", choices=LEVELS, help="The mildest finding that fails a test: by default an error.")
    add("--ks-report", type=Path, metavar="FILE", help="Write one HTML page of every check in the run.")
    add("--ks-markdown", type=Path, metavar="FILE", help="Write a summary for a pull request.")
    parser.addini("ks_accept", "The default of --ks-accept, from the folder of this file.")
    parser.addini("ks_fail_on", "The default of --ks-fail-on.", default=LEVELS[0])


def pytest_configure(config: pytest.Config) -> None:
    gate = Gate(config)
    try:
        _refuse_wrong_settings(config)
        gate.refuse_mistakes()
    except KernelscopeError as error:
        raise pytest.UsageError(str(error)) from None
    config.pluginmanager.register(gate, "kernelscope-gate")


def _project_around(paths: Sequence[Path]) -> Path | None:
    """The nearest folder with one of PROJECT_FILES that holds all the paths."""
    common = Path(os.path.commonpath([os.path.abspath(path) for path in paths]))
    for folder in (common, *common.parents):
        if any(os.path.isfile(folder / name) for name in PROJECT_FILES):
            return folder
    return None


def _refuse_wrong_settings(config: pytest.Config) -> None:
    """pytest finds its settings before it loads plugins, so it takes the FILE of `--ks-report FILE` for a test.

    If that file exists, the search starts from it. A run without the project's settings could pass where it must fail.
    """
    here = config.invocation_params.dir
    words = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *map(str, config.invocation_params.args)]
    mistaken = {option: file for option, file in pairwise(words) if option in FILE_OPTIONS and os.path.exists(file)}
    if not mistaken or config.getoption("inifilename"):
        return
    tests = [here / str(test).partition("::")[0] for test in config.getoption("file_or_dir")]
    tests = [test for test in tests if os.path.exists(test)]
    project = _project_around(tests or [here])
    if config.inipath and config.inipath.parent == project:
        return
    if _project_around([*tests, *(here / file for file in mistaken.values())]) != project:
        joined = " ".join(f"{option}={shlex.quote(file)}" for option, file in mistaken.items())
        raise KernelscopeError(
            f"pytest took {' and '.join(mistaken.values())} for a path of tests, and looked there for its settings "
            f"instead of in your project. Write {joined}, with the equals sign."
        )


class Gate:
    """Tests are decided where they run. The whole run is summed up in the process that gets their reports."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.checked, self.messages = config, Checked(), list[str]()
        self.unreported: dict[str, Checked] = {}  # by the id of the test that is running
        self.updates: bool = config.getoption("ks_update_accepted")
        self.fail_on: str = config.getoption("ks_fail_on") or config.getini("ks_fail_on")
        self.report, self.markdown, self.accept = map(self._path, ("ks_report", "ks_markdown", "ks_accept"))
        if not self.accept and config.getini("ks_accept"):
            folder = config.inipath.parent if config.inipath else config.rootpath
            self.accept = folder / Path(config.getini("ks_accept")).expanduser()

    def _path(self, option: str) -> Path | None:
        """A test may change the working folder."""
        path: Path | None = self.config.getoption(option)
        return path and self.config.invocation_params.dir / path.expanduser()

    @cached_property
    def file(self) -> AcceptFile:
        from kernelscope.frontends.gate.accept_file import AcceptFile

        return AcceptFile.read(self.accept, will_update=self.updates)

    @property
    def folder(self) -> Path:
        return self.file.folder if self.accept else self.config.rootpath

    def refuse_mistakes(self) -> None:
        if self.fail_on not in LEVELS:
            raise KernelscopeError(f"ks_fail_on is error or warning, not {self.fail_on!r}.")
        if self.updates and not self.accept:
            raise KernelscopeError("--ks-update-accepted needs the file: add --ks-accept FILE.")
        if self.accept or self.report or self.markdown:
            require_posix("kernelscope's pytest plugin")
        if self.accept:
            _ = self.file
        if self.report or self.markdown:
            from kernelscope.files import PAGE_SIGNATURE, check_markdown, check_own
            from kernelscope.frontends.gate.text import MARKDOWN_SIGNATURE

            if self.report:
                check_own(self.report, PAGE_SIGNATURE)
            if self.markdown:
                check_markdown(self.markdown, MARKDOWN_SIGNATURE)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if checked := self.unreported.pop(item.nodeid, None):
            setattr(report, ON_THE_REPORT, checked)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.checked += getattr(report, ON_THE_REPORT, [])

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self.config, "workerinput"):
            return
        if self.checked:
            try:
                self._sum_up()
            except KernelscopeError as error:
                self.messages.append(f"Error: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif self.report or self.markdown or self.updates:
            self.messages.append("No test finished a ks_check or a ks_same, so nothing was written.")

    def _sum_up(self) -> None:
        from kernelscope.files import write_markdown
        from kernelscope.frontends.gate import text
        from kernelscope.frontends.gate.outcomes import GateRun, decide
        from kernelscope.results import storage
        from kernelscope.results.result import Result

        results = [(target, storage.from_json(Result, saved, target)) for target, saved in sorted(self.checked)]
        run = GateRun([decide(target, result, self.file, self.fail_on) for target, result in results], self.file)
        if self.updates:
            run, changes = run.updated()
            self.messages.append(changes)
        self.messages += [f"{each.target}: {each.summary}." for each in run.outcomes if not each.is_clean]
        self.messages += [*text.about_the_file(run), run.summary]
        if self.markdown:
            write_markdown(self.markdown, text.markdown(run), signature=text.MARKDOWN_SIGNATURE)
        if self.report:
            from kernelscope.report.page import write_page

            write_page(run.as_decided(), self.report, f"Checks: {run.status}")
            self.messages.append(f"Report: {self.report}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.messages:
            terminalreporter.section("kernelscope")
            terminalreporter.write_line("\n".join(self.messages))


class Checker:
    """The methods `check` and `same` are what the fixtures give."""

    def __init__(self, gate: Gate, item: pytest.Item) -> None:
        self.gate, self.item, self.names = gate, item, Counter[str]()

    def _target_of_test(self, name: str | None) -> str:
        """The test's id, with the check's name if it has one. A second check under one name is numbered."""
        path = getattr(self.item, "path", None) or self.item.fspath  # as pytest 6 calls it
        file = os.path.relpath(Path(path).resolve(), self.gate.folder.resolve())
        target = "::".join(filter(None, (file, self.item.nodeid.partition("::")[2], name)))
        self.names[target] += 1
        return target if self.names[target] == 1 else f"{target} #{self.names[target]}"

    def check(
        self,
        fn: Callable[..., Any] | str,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        only: Names = None,
        skip: Names = None,
        max_seconds: float | None = None,
        name: str | None = None,
    ) -> Result:
        from kernelscope.api.verdict import ChosenChecks
        from kernelscope.call.targets import load_targets
        from kernelscope.frontends.gate import targets

        __tracebackhide__ = True
        gate, target = self.gate, None
        if isinstance(fn, str):
            with targets.seeded():
                ((module, attribute),) = load_targets([fn])
            target, case = targets.target_name(module, attribute, gate.folder), getattr(module, attribute)
        else:
            target, case = targets.name_of_case(fn, gate.folder) if args is None else None, fn
        target = "::".join(filter(None, (target, name))) if target else self._target_of_test(name)
        choice = ChosenChecks.of(only, skip)
        result = targets.check_for_gate(
            case, args, kwargs, choice=choice, file=gate.file, max_seconds=max_seconds, name=name
        )
        return self._decided(target, result)

    def same(
        self,
        reference: Callable[..., Any] | PathLike,
        candidate: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        examples: Sequence[Sequence[Any]] | None = None,
        vary: bool = True,
        tolerance: float | None = None,
        max_seconds: float | None = None,
        name: str | None = None,
    ) -> Result:
        from kernelscope.api.same import run_same
        from kernelscope.frontends.gate import targets

        __tracebackhide__ = True
        seconds, every = targets.GATE_SECONDS if max_seconds is None else max_seconds, self.gate.file.path is not None
        with targets.seeded():
            result = run_same(
                reference, candidate, args, kwargs, examples, vary, tolerance, seconds, name, finds_every_cause=every
            )
        return self._decided(self._target_of_test(name), result)

    def _decided(self, target: str, result: Result) -> Result:
        from kernelscope.frontends.gate import text
        from kernelscope.frontends.gate.outcomes import PASSED, decide
        from kernelscope.results import storage

        __tracebackhide__ = True
        gate = self.gate
        gate.unreported.setdefault(self.item.nodeid, []).append((target, storage.to_json(result)))
        outcome = decide(target, result, gate.file, gate.fail_on)
        if gate.updates:
            outcome = outcome.accepting_all()
        if outcome.status != PASSED:
            pytest.fail("\n".join(text.lines(outcome)), pytrace=False)
        return result


@pytest.fixture
def _ks_checker(request: pytest.FixtureRequest) -> Checker:
    """One for both fixtures, so that a test which uses both gives each target its own name."""
    require_posix("ks_same" if "ks_same" in request.fixturenames else "ks_check")
    gate = request.config.pluginmanager.get_plugin("kernelscope-gate")
    assert isinstance(gate, Gate)
    return Checker(gate, request.node)


@pytest.fixture
def ks_check(_ks_checker: Checker) -> Callable[..., Result]:
    """Takes what `kernelscope.check` takes, and fails the test if a fault is not accepted or it is undecided."""
    return _ks_checker.check


@pytest.fixture
def ks_same(_ks_checker: Checker) -> Callable[..., Result]:
    """Takes what `kernelscope.same` takes, and fails the test if a difference is not accepted or it is undecided."""
    return _ks_checker.same
