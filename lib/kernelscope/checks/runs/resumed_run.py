"""In a worker: one run that is saved along the way, or that starts from a checkpoint."""

import math
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from kernelscope.checks.runs.frame import Job, Run
from kernelscope.checks.runs.state import State
from kernelscope.checks.runs.trainers import paused
from kernelscope.checks.runs.values import Snapshot, Value, folded
from kernelscope.errors import UsageError

# A schedule that was not saved may show only long after the batches end, so it is played on for this many steps.
LATER_STEPS = 2000
LATER_RATE = "the later learning rate of {}"


@dataclass(frozen=True)
class Course:
    """`folder` has a checkpoint for each stop. A run that starts at 0 writes them, and any other reads one.

    The `carried` owners' state goes past the checkpoint: the first run keeps it, and the other is given it.
    A resumed run writes its own checkpoints `into` another folder, if they are wanted.
    """

    folder: Path
    saves: tuple[int, ...] = ()
    start: int = 0
    carried: frozenset[str] = frozenset()
    into: Path | None = None


@dataclass
class ResumedRun(Run):
    after_saving: dict[int, Snapshot] = field(default_factory=dict)
    iterators: list[str] = field(default_factory=list)  # their state cannot be read
    inputs: dict[int, int] = field(default_factory=dict)  # a hash of the first tensor that a module gets in each step

    def note_input(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not (module.training and args and type(args[0]) is Tensor):
            return
        if self.states and (step := max(self.states) + 1) not in self.inputs:
            with suppress(RuntimeError):  # under vmap, a tensor has no values of its own
                self.inputs[step] = hash(tuple(folded(args[0]).nan_to_num().tolist()))


class _Functions(NamedTuple):
    step: Callable[[Any], Any]
    save: Callable[[Path], Any]
    load: Callable[[Path], Any]

    def roots(self) -> dict[str, Any]:
        return self._asdict()


def _functions(built: Any) -> _Functions:
    is_several = isinstance(built, tuple | list)
    if not (is_several and len(built) == 3 and all(map(callable, built))):
        given = f"({', '.join(type(each).__name__ for each in built)})" if is_several else f"a {type(built).__name__}"
        raise UsageError(f"build must return three functions, (step, save, load), or a Trainer. It returned {given}.")
    return _Functions(*built)


def _save(save: Callable[[Path], Any], folder: Path) -> None:
    folder.mkdir()
    save(folder)
    if not any(path.is_file() and path.stat().st_size for path in folder.rglob("*")):
        raise UsageError('save wrote nothing into the folder that it was given. Write to folder / "state.pt", say.')


def _later_rates(state: State) -> Snapshot:
    """This spoils the run, so it comes last. One that watches a metric is shown its best, and then no gain."""
    later = {}
    for name, scheduler in state.named(LRScheduler):
        watches = isinstance(scheduler, ReduceLROnPlateau)
        rates = [scheduler.best] if watches and math.isfinite(scheduler.best) else []
        with suppress(Exception), warnings.catch_warnings(action="ignore"):  # some raise at their end
            for _ in range(LATER_STEPS):
                scheduler.step(*[scheduler.mode_worse] if watches else [])
                rates += [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        later[LATER_RATE.format(name)] = Value(torch.tensor(rates, dtype=torch.float64), (), "schedule", name)
    return later


def run_course(job: Job, course: Course) -> ResumedRun:
    run, start = ResumedRun(), course.start
    with run.recording(seed=start):
        nn.modules.module.register_module_forward_pre_hook(run.note_input)
        training = paused(built := job.build()) or _functions(built)
        if start:
            run.doing = "load"
            training.load(shutil.copytree(course.folder / str(start), Path(mkdtemp()) / "checkpoint"))
            if course.carried:
                run.state(**training.roots()).restore(course.carried, course.folder / f"{start}.carried")
        run.states[start] = run.state(**training.roots()).snapshot()
        for count, batch in enumerate(job.batches[start:], start + 1):
            run.doing = f"step {count}"
            training.step(batch)
            run.states[count] = (state := run.state(**training.roots())).snapshot()
            if count in course.saves:
                run.doing = "save"
                _save(training.save, ((course.into or Path(mkdtemp())) if start else course.folder) / str(count))
                run.after_saving[count] = (state := run.state(**training.roots())).snapshot()
                if course.carried and not start:
                    state.keep(course.carried, course.folder / f"{count}.carried")
        run.iterators = [name for name, each in state.named(Iterator) if not hasattr(each, "fileno")]
        run.states[count] |= _later_rates(state)
    return run
