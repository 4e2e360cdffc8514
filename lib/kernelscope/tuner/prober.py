"""Making one probe: the call, its measurements, and its entry in the trace."""

import gc
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch

from kernelscope.errors import KernelscopeError
from kernelscope.measure.child import is_out_of_memory
from kernelscope.measure.memory import Usage, peak_memory
from kernelscope.measure.progress import Progress
from kernelscope.measure.timing import Clock
from kernelscope.results.probe import Outcome, Probe, Purpose
from kernelscope.tuner import outputs
from kernelscope.tuner.bisection import Bounds, candidates
from kernelscope.tuner.forecast import Forecast
from kernelscope.tuner.rehearsal import CutShort, Scout, Watcher
from kernelscope.tuner.subject import Subject

# How allocators that have no exception type of their own report a failure.
EXHAUSTED = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "MPS backend out of memory",
    "_STATUS_ALLOC_FAILED",
    "std::bad_alloc",
)

# For the progress bar. Few searches take more.
USUAL_PROBES = 13


def ran_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and any(words in str(error) for words in EXHAUSTED)
    return named or is_out_of_memory(error)


def release_memory() -> None:
    """After a failure, whose frames may hold tensors in a cycle. The youngest generations are quick to collect."""
    gc.collect(2 if torch.cuda.is_initialized() else 1)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _random_state(subject: Subject) -> tuple[Any, ...]:
    states = [generator.get_state() for generator in (torch.default_generator, *subject.generators)]
    if subject.device.type == "cuda":
        states.append(torch.cuda.get_rng_state(subject.device))
    legacy: Any = numpy.random.get_state()
    return [state.numpy().tobytes() for state in states], random.getstate(), legacy[1].tobytes(), legacy[2]


@dataclass
class _Attempt:
    usage: Usage | None = None
    seconds: float = 0
    outcome: Outcome = "fits"
    cut: bool = False
    error: BaseException | None = None
    digest: outputs.Digest | None = None


class Prober:
    """Holds all that the probes have shown. Without a budget it measures no memory and keeps no outputs."""

    def __init__(self, subject: Subject, budget: int | None, maximum: int, clock: Clock) -> None:
        self.subject, self.budget, self.maximum, self._clock = subject, budget, maximum, clock
        self.progress: Progress = lambda share: None
        self.trace: list[Probe] = []
        self.bounds, self.forecast = Bounds(), Forecast()
        self.rows: int | None = None
        self.regular = True  # every use of chunk_layer so far could be rehearsed
        self.times: dict[int, list[float]] = {}  # of full calls
        self.estimates: dict[int, float] = {}  # from single chunks
        self.digests: list[tuple[int, outputs.Digest]] = []
        self.output_bytes: int | None = None
        self.draws_random = self.writes = False

    def now(self) -> float:
        if self.subject.device.type == "cuda":
            torch.cuda.synchronize(self.subject.device)
        return self._clock()

    @property
    def sizes(self) -> list[int]:
        return candidates(self.maximum, self.rows)

    @property
    def full_calls(self) -> int:
        return sum(probe.full for probe in self.trace)

    def allowed(self, size: int) -> bool:
        """Neither known to fail nor predicted over budget."""
        high, predicted = self.bounds.high, self.forecast.at(size)
        over = self.budget is not None and predicted is not None and predicted > self.budget
        return not (over or size in self.bounds.failed or (high is not None and size >= high))

    def safe(self, size: int) -> bool:
        return self.budget is None or self.forecast.at_worst(size) <= self.budget

    def probe(
        self,
        size: int,
        purpose: Purpose,
        reason: str,
        *,
        race: Sequence[int] = (),
        scout: bool = False,
        jitter: bool = False,
    ) -> Probe:
        """Call the function. With `race` or `scout` the call may be partial. A full call at an open size tests fit."""
        watcher, attempt = Watcher(size, race, self.now), _Attempt()
        predicted, is_open = self.forecast.at(size), bool(self.bounds.undecided([size]))
        self._attempt(attempt, watcher, scout=scout, jitter=jitter)
        full = not (watcher.skipped or attempt.cut)
        if attempt.outcome == "out_of_memory":
            release_memory()
        elif attempt.outcome == "fits" and attempt.usage and self.budget and attempt.usage.peak > self.budget:
            attempt.outcome = "over_budget"
        self._learn(size, attempt, watcher, full=full, timed=not scout)
        probe = Probe(size, attempt.outcome, "fit" if full and is_open else purpose, full, attempt.seconds)
        peak = attempt.usage.peak if attempt.usage else None
        low, high = self.bounds.low, self.bounds.high
        self.trace.append(replace(probe, peak_bytes=peak, predicted_bytes=predicted, low=low, high=high, reason=reason))
        self.progress(len(self.trace) / USUAL_PROBES)
        if attempt.error and not (watcher.skipped and isinstance(attempt.error, Exception)):
            attempt.error.add_note(f"Raised while the tuner tried chunk_size={size}.")
            raise attempt.error
        if attempt.error:
            self.regular = False  # the stand-in rows may be the cause. If not, a full call will raise it again
        return self.trace[-1]

    def _attempt(self, attempt: _Attempt, watcher: Watcher, *, scout: bool, jitter: bool) -> None:
        device, output = self.subject.device, None
        try:
            with self.subject.fresh(jitter=jitter) as call:
                state = _random_state(self.subject)
                with peak_memory(device) if self.budget else nullcontext() as attempt.usage, watcher.watching():
                    start = self.now()
                    try:
                        # torch.compile would compile the scout along with the function.
                        with Scout(watcher) if scout and not self.subject.compiled else nullcontext():
                            output = call.fn(*call.args, **call.kwargs, chunk_size=watcher.size)
                    except CutShort:
                        attempt.cut = True
                    except BaseException as error:
                        attempt.outcome = "out_of_memory" if ran_out_of_memory(error) else "error"
                        attempt.error = error if attempt.outcome == "error" else None
                    attempt.seconds = self.now() - start
                if attempt.outcome == "fits" and not attempt.cut:
                    self.draws_random |= _random_state(self.subject) != state
                    self.writes = self.writes or (not self.times and self.subject.differs(call))
                    written = call.tensors() if self.writes else []
                    attempt.digest = outputs.digest(output, written) if self.budget else None
        except Exception as error:
            if not ran_out_of_memory(error):
                raise
            if attempt.seconds == 0:
                raise KernelscopeError(
                    "Each probe runs on a copy of the arguments, and there is no memory for one. Bind those that the "
                    "function only reads with functools.partial."
                ) from error
            attempt.outcome = "out_of_memory"  # a size that leaves no room for a sample of its output is no safe pick

    def _learn(self, size: int, attempt: _Attempt, watcher: Watcher, *, full: bool, timed: bool) -> None:
        finished = attempt.outcome in ("fits", "over_budget")
        self.regular &= watcher.regular
        if not self.regular:
            self.rows = None
        elif watcher.rows is not None and (finished or watcher.inside):
            self.rows = max(self.rows or 0, watcher.rows)
        # Every size from the row count up is the same call.
        size = min(size, self.sizes[-1])
        if attempt.outcome != "error" and (full or attempt.outcome != "fits"):
            self.bounds.add(size, attempt.outcome == "fits")
        if attempt.usage and finished and not attempt.cut and len(watcher.race) < 2:
            self.forecast.add(size, attempt.usage)
        if attempt.digest:
            self.output_bytes = attempt.digest.total_bytes
            self.digests += [(size, attempt.digest)] * full
        if attempt.outcome == "fits" and watcher.skipped:
            self.estimates |= watcher.estimates
        elif attempt.outcome == "fits" and full and timed:
            self.times.setdefault(size, []).append(attempt.seconds)
