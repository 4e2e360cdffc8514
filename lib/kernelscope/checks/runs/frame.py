"""What the checks of whole runs share: their input, their workers, and the way from a ledger to a result."""

import random
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from kernelscope.call.call import name_of
from kernelscope.call.walk import is_the_users
from kernelscope.checks.runs.state import State
from kernelscope.checks.runs.values import Gap, Snapshot, update_of
from kernelscope.engine.conclusion import with_advice
from kernelscope.engine.examination import allowance_of
from kernelscope.errors import KernelscopeError, UsageError, describe_exception
from kernelscope.measure import devices, machine
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.state import preserved_state
from kernelscope.quantities import plural
from kernelscope.results import ledger, opening
from kernelscope.results.ledger import Entry, Fault, Ledger, Reason, When
from kernelscope.results.result import Result
from kernelscope.versions import require_torch
from kernelscope.worker.containment.entering import what_is_unguarded
from kernelscope.worker.folders import own_folder
from kernelscope.worker.processes import REFUSED_IN_A_FORK, Isolated
from kernelscope.worker.runner import OutOfTime, Runner
from kernelscope.worker.team import line_of
from kernelscope.worker.watching import Limits

# More is a data set that was passed by mistake. Every step of every run is kept.
MAX_BATCHES = 200

NOTHING_MOVES = "no weight that `step` leads to has changed, so agreement proves nothing. Give batches that train."
NOT_FINITE = "the weights become NaN or infinite, so agreement proves nothing. ks.check(step, (batch,)) finds the op."


@dataclass(frozen=True)
class Job:
    build: Callable[[], Any]
    batches: list[Any]

    @staticmethod
    def of(build: Callable[[], Any], batches: Iterable[Any], least: int) -> "Job":
        if not callable(build) or isinstance(build, torch.nn.Module):
            raise UsageError(f"build must be a function that makes the run afresh, not a {type(build).__name__}.")
        if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
            raise UsageError(f"batches must be a list with one batch for each step, not a {type(batches).__name__}.")
        with preserved_state():  # a DataLoader draws numbers
            batches = list(islice(batches, MAX_BATCHES + 1))
        if not least <= len(batches) <= MAX_BATCHES:
            given = len(batches) if len(batches) < least else "more"
            raise UsageError(
                f"batches must hold from {least} to {MAX_BATCHES} batches, and holds {given}. Six will do."
            )
        return Job(build, batches)


@dataclass
class Run:
    """What one process saw. `states` has the state after each count of steps, and `doing` names its last act."""

    states: dict[int, Snapshot] = field(default_factory=dict)
    doing: str = "build"
    error: str = ""
    line: str = ""  # at which that error was raised
    is_misuse: bool = False
    imported: list[str] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)  # those that have stepped, while the run goes on

    @contextmanager
    def recording(self, seed: int) -> Iterator[None]:
        """A fork has its parent's generators, where a fresh process would have its own."""
        known = set(sys.modules)
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(SEEDS_FROM + seed)
        register_optimizer_step_pre_hook(self._note)
        try:
            with torch.inference_mode(False), torch.enable_grad():
                yield
        except Exception as error:
            if is_out_of_memory(error) or devices.is_device_fault(error) or REFUSED_IN_A_FORK.search(str(error)):
                raise
            self.line = line_of([traceback.format_tb(error.__traceback__)[::-1]])
            self.is_misuse = isinstance(error, UsageError)
            self.error = str(error) if self.is_misuse else describe_exception(error)
        new = [(name, module) for name, module in list(sys.modules.items()) if name not in known]
        self.imported = [name for name, module in new if isinstance(module, ModuleType) and not is_the_users(module)]
        self.optimizers = []

    def _note(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)

    def state(self, **functions: Any) -> State:
        """An optimizer that no name leads to, as one inside a thread, is found by its step."""
        state = State(functions)
        hidden = [each for each in self.optimizers if id(each) not in state.reached.nodes]
        return State(functions | {"optimizers": hidden}) if hidden and not state.weights else state


# No user is likely to pick these seeds, with which a build that is seeded and one that is not would look alike.
SEEDS_FROM = 1_800_000_011


class NotRun(Exception):
    """A run failed for a reason that is no fault of the user's code."""


def _import(names: Sequence[str]) -> None:
    for name in names:
        with suppress(Exception):
            import_module(name)


class RunsCheck:
    """A subclass makes its runs in `explore`, and enters what came of them in the ledger."""

    name: ClassVar[str]
    basis: ClassVar[str]  # what a pass rests on
    has_peers: ClassVar[bool] = False

    def __init__(self, job: Job, max_seconds: float | None, name: str | None) -> None:
        require_torch(f"check_{self.name}")
        self.job, self.subject = job, name or name_of(job.build)
        self.allowance = allowance_of(max_seconds)
        self.processes = Isolated(job, has_peers=self.has_peers)
        self.runner = Runner(self.allowance, self.processes)
        self.ledger = Ledger("run", is_named=True)
        self.rows: list[dict[str, Any]] = []
        self.folder = Path()

    def explore(self) -> None:
        raise NotImplementedError

    def import_once(self, names: Sequence[str]) -> None:
        """Later workers are forked with these installed modules, and with nothing that the user's code has done."""
        if names and (self.processes.can_fork or not self.processes.was_sent):
            self.processes.renew()
            self.processes.warm_up(partial(_import, names), Limits(max(self.allowance.left, 1)))

    def require_success(self, run: Run) -> None:
        if run.is_misuse:
            raise UsageError(run.error)
        if run.error:
            raise KernelscopeError(f"{self.subject} fails by itself, in {run.doing}. {run.error}")

    def proves_something(self, states: dict[int, Snapshot]) -> bool:
        start, end = states[0], states[len(self.job.batches)]
        weights = [name for name, value in end.items() if value.kind == "weight"]
        if not all(end[name].content.isfinite().all() for name in weights):
            self.ledger.not_judged("the weights", Reason.NAN, NOT_FINITE, essential=True, is_value=True)
        elif any(update_of(name, end, start) or name not in start for name in weights):
            return True
        else:
            self.ledger.not_judged("the weights", Reason.NO_VALUES, NOTHING_MOVES, is_value=True)
        return False

    def enter(self, run: str, steps: Iterable[int], found: Sequence[Gap], faulty: Sequence[Gap]) -> None:
        """One comparison. Of all that was `found` to differ, the `faulty` is more than rounding."""
        self.ledger.entries.append(Entry(run, "differed", "wrong") if faulty else Entry(run, "agreed"))
        for step in steps:
            wrong = [gap for gap in faulty if gap.step == step]
            widest = max(wrong or (gap for gap in found if gap.step == step), key=lambda gap: gap.share, default=None)
            where, difference = (widest.name, widest.share) if widest else (None, 0)
            row = {"variant": run, "step": step, "status": "wrong" if wrong else "ok"}
            self.rows.append(row | {"where": where, "difference": difference})

    def fault(self, kind: str, why: str, summary: str, advice: str, when: When = When.AS_GIVEN, **data: Any) -> None:
        cause = ":".join(filter(None, (self.name, kind, why, data.get("state"))))
        if all(each.cause != cause for each in self.ledger.faults):
            key, data = f"{kind}:{self.subject}:{self.name}:{why}", data | {"why": why}
            fault = Fault(kind=kind, when=when, key=key, cause=cause, summary=summary, advice=advice, data=data)
            self.ledger.faults.append(fault)

    def run(self) -> Result:
        investigation = f"check_{self.name}"
        topic = opening.topic(investigation)
        with progress_bar(f"{investigation} of {self.subject}") as bar, own_folder() as self.folder, self.processes:
            self.runner.progress = bar
            try:
                self.import_once(["torch._dynamo"])  # every optimizer does, which takes seconds
                self.explore()
            except OutOfTime:
                what = f"further {topic}" if self.ledger.entries else topic
                self.ledger.not_judged(what, Reason.OUT_OF_TIME, "", essential=True, seconds=self.allowance.seconds)
            except NotRun as failure:
                self.ledger.not_judged(topic, Reason.RUN_FAILED, f"the run {failure}.", essential=True)
        if reason := what_is_unguarded(self.processes.guards):
            self.ledger.not_judged("writes from compiled code and other programs", Reason.UNSUPPORTED, reason)
        found, judged = self.ledger.findings(), ledger.agreed(self.ledger.entries)
        untested, enough = with_advice(self.ledger.untested(), self.allowance)
        word = ledger.verdict(found, untested)
        details = {"verdict": word, "judged": judged, "enough_seconds": enough, "topic": topic}
        return Result(
            investigation=investigation,
            subject=self.subject,
            summary=ledger.first_line(word, found, judged, [topic], self.basis),
            decided=word != ledger.NOT_CHECKED,
            machine=machine.facts(),
            findings=found,
            untested=untested,
            details=details | {"inputs": plural(len(self.job.batches), "step")},
            rows=self.rows,
            ledger=self.ledger.entries,
        )
