"""Runs the probes of one check, each in a process of its own and all within the allowance."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from kernelscope.measure import child
from kernelscope.measure.isolation import Outcome, isolate
from kernelscope.probes.empty.trial import Axis, Seen, Subject, forms_at
from kernelscope.probes.layouts.search import PATIENCE_SECONDS, RETRY_FACTOR, SLOWDOWN, Isolate

T = TypeVar("T")


class OutOfTime(Exception):
    """The allowance is spent."""


@dataclass
class Runner:
    subject: Subject
    given: Seen
    deadline: float
    first_call_seconds: float
    run_seconds: float
    isolate: Isolate = isolate
    has_hung: bool = False
    _forms: dict[tuple[tuple[Axis, ...], int, bool], Seen] = field(default_factory=dict)

    def once(self, probe: Callable[[], T], runs: int = 1, *, patient: bool = False) -> Outcome[T]:
        """A patient try also allows for a compiler that the new shape sets off."""
        patience = PATIENCE_SECONDS + (SLOWDOWN + 10 * runs) * self.run_seconds
        if patient:
            patience = RETRY_FACTOR * max(patience, self.first_call_seconds)
        if (left := self.deadline - time.perf_counter()) <= 0:
            raise OutOfTime
        child.heartbeat(min(patience, left))
        outcome = self.isolate(probe, timeout=min(patience, left))
        if outcome.status == "timeout" and left < patience:
            raise OutOfTime
        return outcome

    def twice(self, probe: Callable[[], T], runs: int = 1) -> Outcome[T]:
        """A crash or a hang counts only if it happens again."""
        outcome = self.once(probe, runs)
        if outcome.status == "crashed" or (outcome.status == "timeout" and not self.has_hung):
            outcome = self.once(probe, runs, patient=True)
        self.has_hung |= outcome.status == "timeout"
        return outcome

    def at(self, axes: tuple[Axis, ...], size: int, backward: bool = False) -> Seen:
        """The shapes at a size other than 0, where any failure only means that the size does not suit the call."""
        if (key := (axes, size, backward)) not in self._forms:
            outcome = self.twice(partial(forms_at, self.subject, axes, size, backward))
            self._forms[key] = outcome.value or Seen(error=outcome.message)
        return self._forms[key]
