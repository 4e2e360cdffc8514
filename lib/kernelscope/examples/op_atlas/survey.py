"""`survey`: every chosen operator or model in turn, in a host process that saves its progress as it goes."""

import importlib.util
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kernelscope.checks.compile import toolchain
from kernelscope.checks.empty import fakes
from kernelscope.checks.registry import CHECKS, Names, named
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.examples.op_atlas import progress_file, samples
from kernelscope.examples.op_atlas.entries import INVESTIGATION, Catalogue, result_of
from kernelscope.examples.op_atlas.operator import USUAL_CHECKS, examine
from kernelscope.files import PathLike
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.quantities import format_seconds, parse_seconds
from kernelscope.results.result import Result, load
from kernelscope.versions import require_torch
from kernelscope.worker import child
from kernelscope.worker.processes import Isolated, isolate

# What a quick run looks at when no operator is named.
QUICK_OPERATORS = ("add", "kron", "F.pdist", "F.pixel_unshuffle", "F.softplus")

# The host is silent while it imports the database, and while one operator is checked.
SILENCE_SECONDS = 1800

# A save of the whole atlas costs a fifth of an operator, so one without findings may wait this long.
SAVE_SECONDS = 3

GO_ON = "Run the atlas again to go on from there."
INTERRUPTED = f"the run was interrupted. {GO_ON}"


@dataclass(frozen=True)
class _Host:
    catalogue: Catalogue
    patterns: Sequence[str]
    checks: Sequence[str]
    path: PathLike
    max_seconds: float
    facts: dict[str, Any]

    def __call__(self) -> list[str] | UsageError:
        torch.set_num_threads(1)  # the samples are too small to share out, and each fork would start a new pool
        try:
            with Isolated(None) as processes:
                return self._run(processes)
        except UsageError as error:
            return error

    def _run(self, processes: Isolated) -> list[str]:
        names, entries = (
            self.catalogue.select(self.patterns),
            progress_file.read(self.catalogue, self.path, self.checks, self.facts),
        )
        list(CHECKS.values())  # or each fork would import them
        self.catalogue.prepare(self.checks)

        def save() -> float:
            kept = list(dict.fromkeys([*names, *entries]))
            result = result_of(self.catalogue, entries, kept, self.facts, stop=INTERRUPTED)
            replace(result, details={"chosen": names}).save(self.path)
            return time.perf_counter()

        start = saved = save()
        for done, name in enumerate(names):
            child.report_progress(done / len(names))
            if name in entries:
                continue
            entries[name] = self.catalogue.examine(name, self.checks, processes)
            if entries[name].findings or time.perf_counter() - saved > SAVE_SECONDS:
                saved = save()
            if time.perf_counter() - start > self.max_seconds:
                break
        save()
        return names


def survey(
    catalogue: Catalogue,
    only: Sequence[str] | None,
    chosen: Sequence[str],
    path: PathLike | None,
    max_seconds: float | None,
    facts: dict[str, Any],
) -> Result:
    """Run the `chosen` checks on what matches `only`, going on from the file at `path`."""
    seconds = math.inf if max_seconds is None else parse_seconds(max_seconds, "max_seconds")
    patterns = [only] if isinstance(only, str) else list(only or ())
    file = path or progress_file.default_path(patterns, chosen, facts)
    earlier = progress_file.read(catalogue, file, chosen, facts)
    try:
        with progress_bar("atlas") as progress:
            outcome = isolate(
                _Host(catalogue, patterns, chosen, file, seconds, facts), timeout=SILENCE_SECONDS, progress=progress
            )
    except KeyboardInterrupt:
        if (entries := progress_file.read(catalogue, file, chosen, facts)).keys() == earlier.keys():
            raise
        return result_of(catalogue, entries, load(file).details["chosen"], facts, stop=INTERRUPTED)
    if isinstance(names := outcome.value, UsageError):
        raise names
    if names is None:
        raise KernelscopeError(f"The atlas stopped: {outcome.message}. {GO_ON}")
    entries = progress_file.read(catalogue, file, chosen, facts)
    if not path and entries.keys() >= set(names):
        Path(file).unlink()
    stop = f"beyond max_seconds, {format_seconds(seconds)}. {GO_ON}"
    return result_of(catalogue, entries, names, facts, earlier=len(earlier.keys() & names), stop=stop)


def _prepare(checks: Sequence[str]) -> None:
    fakes.load()
    if "compile" in checks:
        toolchain.prepare()


OPERATORS = Catalogue(INVESTIGATION, "torch's operators", "operator", samples.select, _prepare, examine)


def atlas(
    only: Sequence[str] | None = None,
    path: PathLike | None = None,
    max_seconds: float | None = None,
    checks: Names = None,
) -> Result:
    """Check the operators that match `only`, or them all. The `checks` are by default layouts and empty.

    Operators that the file at `path` holds are not checked again. Without a path, progress is kept in the cache until
    a run gets to its end. No operator is begun after `max_seconds`. Ctrl-C returns what was found so far.
    """
    require_torch("The atlas")
    if not importlib.util.find_spec("expecttest"):
        raise KernelscopeError(
            "The atlas reads torch's OpInfo database, which needs expecttest: pip install expecttest"
        )
    chosen = [name for name in CHECKS if name in named(checks or USUAL_CHECKS)]
    return survey(OPERATORS, only, chosen, path, max_seconds, machine.facts())
