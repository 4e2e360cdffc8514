"""The cost model of a search: what its probes have shown of each size's memory and rough time."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial

from kernelscope.call.call import name_of
from kernelscope.call.subject import Subject
from kernelscope.errors import KernelscopeError
from kernelscope.measure.memory import probe_memory_limit
from kernelscope.measure.progress import Progress, no_progress, progress_bar
from kernelscope.quantities import format_bytes
from kernelscope.results.probe import Probe, Purpose
from kernelscope.tuner.bisection import Bounds
from kernelscope.tuner.choices import Choices
from kernelscope.tuner.curves import CallMemory
from kernelscope.tuner.forecast import Forecast
from kernelscope.tuner.measuring import ChunkReading, read
from kernelscope.tuner.rehearsal import Watcher
from kernelscope.worker.processes import Processes, processes_for
from kernelscope.worker.watching import IN_PROCESS_VARIABLE, Limits

# A search is limited by its number of calls, and not by time.
NO_TIME_LIMIT = 24 * 3600

# For the progress bar. Few searches take more.
USUAL_PROBES = 13

# A call that keeps this share of its peak for later calls was a warm-up. cuBLAS keeps 8 to 32 MiB from its first use.
KEPT_SHARE = 0.05
MIN_KEPT_BYTES = 2**12
MAX_WARM_UPS = 2

# Called after each probe, so that a notebook can draw the search as it runs.
ON_PROBE: ContextVar[Callable[["Survey"], None] | None] = ContextVar("on_probe", default=None)


class Survey:
    """Probes are made inside `with survey.running()`. Without a budget they measure no memory."""

    def __init__(self, subject: Subject, budget: int | None, choices: Choices) -> None:
        self.subject, self.budget, self.choices = subject, budget, choices
        self.trace: list[Probe] = []
        self.bounds, self.forecast = Bounds(), Forecast()
        self.rows: int | None = None
        self.regular = True  # every use of chunk_layer so far could be rehearsed
        self.full: dict[int, ChunkReading] = {}  # the first call at each size that ran to its end
        self.times: dict[int, float] = {}  # of the full calls that fitted
        self.estimates: dict[int, float] = {}  # from single chunks
        self.writes_arguments = False
        self.drawing_seconds = 0.0
        self._processes = Processes()
        self._progress: Progress = no_progress
        self._warm_ups = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """No run has shown yet what the call writes, so it gets copies. A worker's weights need none: it is let go."""
        with processes_for(self.subject.call) as processes, progress_bar("tune_chunks") as self._progress:
            weights = self.subject.with_role("parameter", "captured") if processes.has_worker else []
            self.subject = self.subject.knowing(written=self.subject.paths - {each.path for each in weights})
            self._processes = processes
            with processes.for_timing():
                yield

    @property
    def sizes(self) -> list[int]:
        return self.choices.sizes(self.rows)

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

    def _read(self, size: int, race: Sequence[int], scouts: bool) -> ChunkReading:
        weighs = self.budget is not None
        probe = partial(read, self.subject, self.choices.argument, size, race, scouts=scouts, weighs=weighs)
        outcome = self._processes.run(probe, Limits(NO_TIME_LIMIT, probe_memory_limit(), may_be_stuck=True))
        if outcome.value:
            return outcome.value
        if outcome.status == "memory":
            return ChunkReading(Watcher(size, race), "out_of_memory")
        text = outcome.message if outcome.status == "raised" else f"{name_of(self.subject.call.fn)} {outcome.message}"
        remedy = f" To tune it in your own process, set {IN_PROCESS_VARIABLE}=1." if outcome.status == "stalled" else ""
        return ChunkReading(Watcher(size, race), "error", error=KernelscopeError(f"{text.rstrip('.')}.{remedy}"))

    def probe(self, size: int, purpose: Purpose, why: str, *, race: Sequence[int] = (), scouts: bool = False) -> Probe:
        """With `race` or `scouts` the call may be partial. A full call at an open size tests fit."""
        predicted, is_open = self.forecast.at(size), bool(self.bounds.undecided([size]))
        while self._was_a_warm_up(reading := self._read(size, race, scouts)):
            kept = f"a warm-up: it kept {format_bytes(reading.kept_bytes)} for later calls"
            self._note(Probe(size, "fits", "memory", reading.is_full, reading.seconds, reason=kept))
            self._warm_ups += 1
        if reading.outcome == "fits" and self.budget and (reading.peak_bytes or 0) > self.budget:
            reading.outcome = "over_budget"
        self._learn(reading)
        purpose = "fit" if reading.is_full and is_open else purpose
        measured = reading.seconds, reading.peak_bytes, predicted
        self._note(Probe(size, reading.outcome, purpose, reading.is_full, *measured, reason=why))
        if reading.error and not (reading.watcher.skipped and isinstance(reading.error, Exception)):
            reading.error.add_note(f"Raised while the tuner tried {self.choices.argument}={size}.")
            raise reading.error
        if reading.error:
            self.regular = False  # the stand-in rows may be the cause. If not, a full call will raise it again
        return self.trace[-1]

    def _note(self, probe: Probe) -> None:
        self.trace.append(replace(probe, low=self.bounds.low, high=self.bounds.high))
        self._progress(len(self.trace) / USUAL_PROBES)
        if draw := ON_PROBE.get():
            start = time.perf_counter()
            draw(self)
            self.drawing_seconds += time.perf_counter() - start

    def _was_a_warm_up(self, reading: ChunkReading) -> bool:
        has_kept = reading.kept_bytes >= max(MIN_KEPT_BYTES, KEPT_SHARE * (reading.peak_bytes or 0))
        return has_kept and reading.outcome == "fits" and self._warm_ups < MAX_WARM_UPS

    def _learn(self, reading: ChunkReading) -> None:
        watcher, has_fitted = reading.watcher, reading.outcome == "fits"
        has_finished = has_fitted or reading.outcome == "over_budget"
        self.regular &= watcher.regular
        self.writes_arguments |= reading.writes_arguments
        if not self.regular:
            self.rows = None
        elif watcher.rows is not None and (has_finished or watcher.inside):
            self.rows = max(self.rows or 0, watcher.rows)
        # Every size from the row count up is the same call.
        size = min(watcher.size, self.sizes[-1])
        if reading.outcome != "error" and (reading.is_full or not has_fitted):
            self.bounds.add(size, has_fitted)
        if reading.peak_bytes is not None and has_finished and not reading.was_cut and len(watcher.race) < 2:
            self.forecast.add(size, reading.peak_bytes, CallMemory(reading.blocks, reading.is_full))
        if has_finished and reading.is_full:
            self.full.setdefault(size, reading)
        if has_fitted and watcher.skipped:
            self.estimates |= watcher.estimates
        elif has_fitted and reading.is_full:
            self.times[size] = reading.seconds or 0
