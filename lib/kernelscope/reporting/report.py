"""A whole run: each notebook executed and given its page, and the index of their verdicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelscope.errors import UsageError
from kernelscope.files import write_atomically
from kernelscope.reporting import evidence, folders
from kernelscope.reporting.execution import Failure, execute
from kernelscope.reporting.notebooks import Notebook
from kernelscope.reporting.page import page_html
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result, load
from kernelscope.views.html import render


@dataclass(frozen=True)
class NotebookRun:
    name: str
    title: str
    result: Result
    failure: Failure | None


def _saved_result(path: Path, name: str, failure: Failure | None) -> Result:
    """What the notebook saved. One that failed keeps its findings, but is never `ok`."""
    if path.exists():
        result = load(path)
    else:
        nothing = [] if failure else [Untested("everything", "the notebook recorded no result.")]
        result = Result(
            investigation=name,
            subject=name,
            summary="Nothing was recorded.",
            decided=False,
            machine={},
            untested=nothing,
        )
    if failure:
        untested = [*result.untested, Untested("the rest of the notebook", str(failure))]
        result = replace(result, summary="The notebook did not finish.", decided=False, untested=untested)
    result.save(path)
    return result


def _run_one(notebook: Notebook, values: Mapping[str, Any], folder: Path, timeout: float) -> NotebookRun:
    node, failure = execute(notebook, values, folder, timeout)
    result = _saved_result(folder / f"{notebook.name}.json", notebook.name, failure)
    parameters = result.details.get("parameters", values)
    page = page_html(
        result, notebook.title, blocks=evidence.blocks(node), failure=failure, parameters=parameters, in_run=True
    )
    write_atomically(folder / f"{notebook.name}.html", page)
    return NotebookRun(notebook.name, notebook.title, result, failure)


def run_report(
    jobs: Sequence[tuple[Notebook, Mapping[str, Any]]],
    out: Path | None,
    timeout: float,
    on_finish: Callable[[NotebookRun], None],
) -> tuple[Path, list[NotebookRun]]:
    """Returns the run's folder. A wrong call or Ctrl-C leaves nothing behind."""
    folder = folders.RunFolder(out)
    runs: list[NotebookRun] = []
    try:
        for notebook, values in jobs:
            run = _run_one(notebook, values, folder.staging, timeout)
            if run.failure and run.failure.wrong_call and not runs and not run.result.parts:
                raise UsageError(run.failure.cause)
            runs.append(run)
            on_finish(run)
        index = render(
            "index.html",
            title="Verdicts",
            runs=runs,
            started=folder.started.strftime("%Y-%m-%d %H:%M"),
            manifest=folders.manifest([run.name for run in runs]),
        )
        write_atomically(folder.staging / folders.INDEX, index)
        return folder.publish(), runs
    finally:
        folder.discard()
