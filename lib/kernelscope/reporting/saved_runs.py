"""The results of a saved run, from its folder or from one file."""

from kernelscope.errors import UsageError
from kernelscope.measure.targets import user_path
from kernelscope.reporting.folders import run_files
from kernelscope.results.result import Result, load


def load_runs(run_a: str | None, run_b: str | None) -> tuple[list[Result], list[Result]]:
    if not (run_a and run_b):
        raise UsageError(f"{'run_b' if run_a else 'run_a'} is empty. A comparison needs both run_a and run_b.")
    return _load_run(run_a), _load_run(run_b)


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
