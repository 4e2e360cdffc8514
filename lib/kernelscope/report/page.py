"""One self-contained HTML page: the verdict, the evidence, what was not tested, the parameters and the machine."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from kernelscope.errors import UsageError, shorten
from kernelscope.files import PAGE_SIGNATURE, PathLike, write_own
from kernelscope.report.html import anchor, render
from kernelscope.report.prose import without_repeated_terms
from kernelscope.results.result import Result, combine, subjects_of


def _machines(result: Result) -> list[dict[str, Any]]:
    """One entry for each machine and build, with every thread count that was used there."""
    runs: dict[str, list[dict[str, Any]]] = {}
    for part in result.parts or [result]:
        if part.machine:
            runs.setdefault(repr({**part.machine, "date": None, "threads": None}), []).append(part.machine)
    return [
        {**facts[0], "threads": list(dict.fromkeys(each.get("threads") for each in facts))} for facts in runs.values()
    ]


def page_html(result: Result, title: str, **notebook_run: Any) -> str:
    """`notebook_run` may give a notebook's `blocks`, `failure` and `parameters`, and `in_run` and `is_built_in`."""
    values: dict[str, Any] = {"blocks": [], "failure": None, "parameters": {}, "in_run": False, "is_built_in": False}
    values |= notebook_run
    shown = "".join(block.content for block in notebook_run.get("blocks", []))
    cards = [part for part in result.parts if anchor(part) not in shown]
    page = render("page.html", result=result, title=title, machines=_machines(result), cards=cards, **values)
    return without_repeated_terms(page)


def write_page(result: Result, path: PathLike, title: str, *, overwrite: bool = False) -> None:
    write_own(path, page_html(result, title), signature=PAGE_SIGNATURE, overwrite=overwrite)


def write_report(
    results: Result | Iterable[Result] | Mapping[str, Result],
    path: PathLike,
    *,
    title: str = "Results",
    overwrite: bool = False,
) -> None:
    """Write one result, a list of them, or a dict that names them, as a page to share.

    It replaces an earlier page of kernelscope's, and any other file only with `overwrite`.

    >>> import kernelscope as ks
    >>> ks.write_report(ks.compare({"min": lambda: min(range(99)), "sum": lambda: sum(range(99))}), "page.html")
    """
    items = (
        results.values() if isinstance(results, Mapping) else results if isinstance(results, Iterable) else [results]
    )
    parts = list(items)
    if not parts or not all(isinstance(part, Result) for part in parts):
        raise UsageError(f"write_report takes a Result, or a list or dict of them, not {shorten(repr(results))}.")
    if isinstance(results, Mapping):
        parts = [replace(part, subject=str(name)) for name, part in results.items()]
    elif len({(part.investigation, part.subject) for part in parts}) < len(parts):
        parts = [replace(part, subject=f"{part.subject} ({number})") for number, part in enumerate(parts, 1)]
    whole = combine(parts, investigation="report", subject=subjects_of(parts), details={})
    write_page(whole, path, title, overwrite=overwrite)
