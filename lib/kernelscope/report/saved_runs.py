"""The results of a saved run, from its folder or from one file, and the diff of two runs."""

import os
from collections.abc import Sequence

from kernelscope.call.targets import user_path
from kernelscope.errors import UsageError, shorten
from kernelscope.files import PathLike
from kernelscope.report import diff as compared
from kernelscope.report.folders import run_files
from kernelscope.results.result import Result, load

Run = Result | Sequence[Result] | PathLike


def diff(run_a: Run, run_b: Run) -> Result:
    """What is new, gone or changed from one run to another. Each is a result, a list of them, a file or a folder.

    >>> import torch, kernelscope as ks
    >>> faulty = ks.check(lambda x: x.view(-1), (torch.randn(3, 4),), only="layouts", name="flat")
    >>> mended = ks.check(lambda x: x.reshape(-1), (torch.randn(3, 4),), only="layouts", name="flat")
    >>> diff(faulty, mended).summary
    'Findings: 0 new and 1 gone.'
    """
    return compared.diff(_results(run_a, "run_a"), _results(run_b, "run_b"))


def _results(run: Run | None, name: str) -> list[Result]:
    if run is None or run == "":
        raise UsageError(f"{name} is empty. A comparison needs both run_a and run_b.")
    if isinstance(run, str | os.PathLike):
        return _load_run(os.fspath(run))
    results = list(run) if isinstance(run, list | tuple) else [run]
    if not results or not all(isinstance(result, Result) for result in results):
        raise UsageError(f"{name} takes a Result, a list of them, or a saved run's path, not {shorten(repr(run))}.")
    return [result for result in results if isinstance(result, Result)]


def _load_run(place: str) -> list[Result]:
    """A page or notebook of a run stands for the JSON beside it, and its index for the whole run."""
    path = user_path(place)
    if path.name == "index.html":
        path = path.parent
    if not path.is_dir():
        return [load(path.with_suffix(".json") if path.suffix in (".html", ".ipynb") else path)]
    if not (names := sorted(name for name in run_files(path) if name.endswith(".json"))):
        raise UsageError(
            f"{place} is not a run's folder: it has no index.html of kernelscope's. Give one, or a JSON file."
        )
    return [load(path / name) for name in names]
