"""A whole run: each notebook executed and given its page, and the index of their verdicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelscope.errors import UsageError
from kernelscope.files import write_atomically
from kernelscope.report import evidence, folders
from kernelscope.report.execution import NotebookFailure, execute
from kernelscope.report.html import anchor, render
from kernelscope.report.notebooks import Notebook
from kernelscope.report.page import page_html
from kernelscope.report.prose import without_repeated_terms
from kernelscope.results.finding import Untested
from kernelscope.results.ledger import EXIT_STATUS, WRONG
from kernelscope.results.opening import on_what
from kernelscope.results.result import Result, load, tally, worst_first

# The parameters that bring in code or measurements of the user's.
USERS_OWN = ("target", "log", "measured", "run_a")

WRONG_CARD = '" data-wrong>'


@dataclass(frozen=True)
class NotebookRun:
    name: str
    title: str
    result: Result
    failure: NotebookFailure | None
    is_built_in: bool = False  # all that it examined is our own examples


def _saved_result(path: Path, name: str, subject: str, failure: NotebookFailure | None) -> Result:
    """What the notebook saved. One that failed keeps its findings, but is never `ok`."""
    if path.exists():
        result = load(path)
    else:
        nothing = [] if failure else [Untested("everything", "the notebook recorded no result.")]
        result = Result(
            investigation=name,
            subject=subject,
            summary="Nothing was recorded.",
            decided=False,
            machine={},
            untested=nothing,
        )
    if failure:
        untested = [*result.untested, Untested("the rest of the notebook", str(failure))]
        result = replace(result, summary="The notebook did not finish.", decided=False, untested=untested)
    return result


def _beside_uncounted_errors(result: Result, blocks: Sequence[evidence.PagePart]) -> Result:
    """A cell may show a result that the session never got, as `%ks` does. No page passes above such an error."""
    counted = list(map(anchor, result.parts))
    shown = (block.content for block in blocks if block.kind == "html" and WRONG_CARD in block.content)
    if result.exit_status == EXIT_STATUS[WRONG] or all(any(card in html for card in counted) for html in shown):
        return result
    reason = "the verdict has only what is shown through a Session. Pass that result to run.show."
    untested = [Untested("an error that a cell shows below", reason, essential=True), *result.untested]
    return replace(result, untested=untested, summary=tally(result.findings, decided=False) + ".")


def _run_one(notebook: Notebook, values: Mapping[str, Any], folder: Path, timeout: float) -> NotebookRun:
    node, failure = execute(notebook, values, folder, timeout)
    subject = str(values.get("target") or notebook.name)
    result = _saved_result(saved := folder / f"{notebook.name}.json", notebook.name, subject, failure)
    parameters = result.details.get("parameters", values)
    blocks = evidence.blocks(node, has_target=bool(parameters.get("target")))
    result = _beside_uncounted_errors(result, blocks)
    result.save(saved)
    is_built_in = notebook.is_packaged and not any(parameters.get(name) for name in USERS_OWN)
    facts = {"blocks": blocks, "failure": failure, "parameters": parameters, "is_built_in": is_built_in}
    write_atomically(folder / f"{notebook.name}.html", page_html(result, notebook.title, in_run=True, **facts))
    return NotebookRun(notebook.name, notebook.title, result, failure, is_built_in)


def _index(runs: Sequence[NotebookRun], started: str) -> str:
    found = [(run, finding) for run in runs for finding in run.result.findings]
    findings = worst_first(finding for _, finding in found)
    found.sort(key=lambda pair: findings.index(pair[1]))
    page = render(
        "index.html",
        title="Verdicts",
        runs=runs,
        heading=tally(findings, decided=any(run.result.decided for run in runs)),
        machines=on_what(leaf.machine for run in runs for leaf in run.result._leaves()),
        worst=[pair for pair in found if not pair[1].is_story],
        stories=[pair for pair in found if pair[1].is_story],
        started=started,
        manifest=folders.manifest([run.name for run in runs]),
    )
    return without_repeated_terms(page)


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
        write_atomically(folder.staging / folders.INDEX, _index(runs, folder.started.strftime("%Y-%m-%d %H:%M")))
        return folder.publish(), runs
    finally:
        folder.discard()
