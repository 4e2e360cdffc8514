"""One allowance of time, and the runner that spends it on probes."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from kernelscope.measure.progress import Progress, no_progress
from kernelscope.quantities import format_seconds
from kernelscope.worker import child
from kernelscope.worker.processes import Processes
from kernelscope.worker.watching import PREPARE_SECONDS, Limits, Outcome

# A probe is stopped after this long, plus this many times what it should take. A second try gets several times more.
PATIENCE_SECONDS = 2
SLOWDOWN = 50
RETRY_FACTOR = 4

# What is left out is said to need this much more than its estimate, so that one more run is enough.
MARGIN = 1.5

T = TypeVar("T")


class OutOfTime(Exception):
    """The allowance is spent."""


@dataclass
class Allowance:
    """`seconds` is what the user allowed for everything. A share of it ends sooner, and speaks of the same whole."""

    seconds: float
    start: float = field(default_factory=time.perf_counter)
    end: float = math.inf
    portion: float = 1  # of each further second that the user allows, this share gets so much

    def __post_init__(self) -> None:
        self.end = min(self.end, self.start + self.seconds)

    @property
    def left(self) -> float:
        return self.end - time.perf_counter()

    @property
    def spent(self) -> float:
        return time.perf_counter() - self.start

    def share(self, fraction: float) -> "Allowance":
        """That fraction of what is left."""
        return replace(self, end=self.end - (1 - fraction) * max(self.left, 0), portion=self.portion * fraction)

    def refund(self, seconds: float) -> None:
        """For time that bought nothing, as a hang's, and that must not be taken from the other probes."""
        self.start += seconds
        self.end += seconds

    def shortfall(self, needed: float | None = None) -> str:
        """The reason for leaving something out, with the seconds that it would take if they are known."""
        reason = f"beyond the time limit of {format_seconds(self.seconds)}"
        if needed is None:
            return f"{reason}. Raise max_seconds."
        enough = math.ceil(max(self.seconds, self.spent) + MARGIN * needed / self.portion)
        more = format_seconds(float(f"{needed:.2g}"))
        shared = ", since other work shares that time" if self.portion < 1 else ""
        return f"{reason}, and needs about {more} more. Raise max_seconds to {enough}{shared}."


@dataclass
class Runner:
    """Runs probes within an allowance. `run_seconds` is how long one run of the user's call takes.

    With a `patience` of its own, each probe gets that long whatever is left. The caller then decides when to stop.
    """

    allowance: Allowance
    processes: Processes
    run_seconds: float = 0
    is_apart: bool = False
    patience: float | None = None
    max_memory: int | None = None
    progress: Progress = no_progress
    hangs: int = 0
    crashed_once: list[str] = field(default_factory=list)  # how each probe ended that did not crash a second time

    def share(self, fraction: float) -> "Runner":
        return replace(self, allowance=self.allowance.share(fraction))

    @property
    def has_worker(self) -> bool:
        return self.processes.has_worker and not self.is_apart

    def renew(self) -> None:
        self.processes.renew()

    def apart(self) -> "Runner":
        """One that gives each probe a process of its own, as timing needs."""
        return replace(self, is_apart=True)

    def run(self, probe: Callable[[], T], *, runs: float = 1, seconds: float = 0, confirm: bool = True) -> Outcome[T]:
        """A probe that makes the call `runs` times, and may take `seconds` more. Raises OutOfTime rather than overrun.

        With `confirm`, a crash or a hang is the outcome only if it happens again.
        """
        patience = seconds + (self.patience or PATIENCE_SECONDS + (SLOWDOWN + 10 * runs) * self.run_seconds)
        outcome = self._once(probe, patience)
        if not confirm:
            return outcome
        if self.patience and outcome.status in ("crashed", "timeout"):
            return self._once(probe, patience)
        if outcome.status == "crashed" or (outcome.status == "timeout" and not self.hangs):
            if has_crashed := outcome.status == "crashed":
                self.crashed_once.append(outcome.message)
            outcome = self._once(probe, RETRY_FACTOR * patience)
            if has_crashed and outcome.status == "crashed":
                self.crashed_once.pop()
        self.hangs += outcome.status == "timeout"
        return outcome

    def _once(self, probe: Callable[[], T], patience: float) -> Outcome[T]:
        left, start = PREPARE_SECONDS + patience if self.patience else self.allowance.left, time.perf_counter()
        if left <= 0:
            raise OutOfTime
        self.progress(self.allowance.spent / self.allowance.seconds)
        child.heartbeat(left + patience)
        run = self.processes.run_apart if self.is_apart else self.processes.run
        outcome = run(probe, Limits(min(patience, left), self.max_memory, prepare_seconds=left))
        if self.patience:
            # Neither a hang nor the start of a process may use up the time of the sizes that work.
            useful = 0 if outcome.status == "timeout" else outcome.seconds
            self.allowance.refund(time.perf_counter() - start - useful)
        elif outcome.status in ("timeout", "stalled") and self.allowance.left <= 0:
            raise OutOfTime
        return outcome
