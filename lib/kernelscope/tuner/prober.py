"""Making one probe: the call, its measurements, and its entry in the trace."""

import gc
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from kernelscope.calls.dispatch import random_state
from kernelscope.calls.subject import Fresh, Subject
from kernelscope.calls.tensors import same, twin
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import Options, jittered
from kernelscope.errors import KernelscopeError
from kernelscope.measure.devices import gpu, gpu_in_use, is_gpu, synchronize
from kernelscope.measure.memory import Usage, is_out_of_memory, peak_memory
from kernelscope.measure.progress import Progress
from kernelscope.measure.timing import Clock
from kernelscope.quantities import format_bytes
from kernelscope.results.probe import Outcome, Probe, Purpose
from kernelscope.tuner.answers import sample_of
from kernelscope.tuner.bisection import Bounds
from kernelscope.tuner.choices import Choices
from kernelscope.tuner.forecast import Forecast
from kernelscope.tuner.rehearsal import CutShort, Scout, Watcher

# For the progress bar. Few searches take more.
USUAL_PROBES = 13

# A call that keeps this share of its peak for later calls was a warm-up. cuBLAS keeps 8 to 32 MiB from its first use.
KEPT_SHARE = 0.05
MIN_KEPT_BYTES = 2**12
MAX_WARM_UPS = 2


def release_memory() -> None:
    """After a failure, whose frames may hold tensors in a cycle. The youngest generations are quick to collect."""
    gc.collect(2 if gpu_in_use() else 1)
    if gpu_in_use():
        gpu().empty_cache()


@dataclass
class _Attempt:
    usage: Usage | None = None
    seconds: float = 0
    outcome: Outcome = "fits"
    cut: bool = False
    error: BaseException | None = None
    seen: Observation | None = None


class Prober:
    """Holds all that the probes have shown. Without a budget it measures no memory and keeps no outputs."""

    def __init__(self, subject: Subject, budget: int | None, choices: Choices, clock: Clock) -> None:
        self.subject, self.budget, self.choices, self._clock = subject, budget, choices, clock
        self.progress: Progress = lambda share: None
        self.trace: list[Probe] = []
        self.bounds, self.forecast = Bounds(), Forecast()
        self.rows: int | None = None
        self.regular = True  # every use of chunk_layer so far could be rehearsed
        self.times: dict[int, list[float]] = {}  # of full calls
        self.estimates: dict[int, float] = {}  # from single chunks
        self.seen: dict[int, Observation] = {}  # a sample of the answer at each size that ran in full
        self.allocations: dict[int, list[int]] = {}  # the sizes of those that each such call made
        self.last_seen = Observation()
        self.device = subject.device
        self.output_bytes: int | None = None
        self.draws_random = self.writes = False
        self._warm_ups = 0

    def now(self) -> float:
        if is_gpu(self.device):
            synchronize()
        return self._clock()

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

    def probe(
        self,
        size: int,
        purpose: Purpose,
        reason: str,
        *,
        race: Sequence[int] = (),
        scout: bool = False,
        options: Options = Options(),
    ) -> Probe:
        """Call the function. With `race` or `scout` the call may be partial. A full call at an open size tests fit."""
        watcher, attempt = Watcher(size, race, self.now), _Attempt()
        predicted, is_open = self.forecast.at(size), bool(self.bounds.undecided([size]))
        self._attempt(attempt, watcher, scout=scout, options=options)
        full = not (watcher.skipped or attempt.cut)
        if self._was_a_warm_up(attempt, size, full):
            return self.probe(size, purpose, reason, race=race, scout=scout, options=options)
        if attempt.outcome == "out_of_memory":
            release_memory()
        elif attempt.outcome == "fits" and attempt.usage and self.budget and attempt.usage.peak > self.budget:
            attempt.outcome = "over_budget"
        self._learn(size, attempt, watcher, full=full, timed=not scout and options == Options())
        probe = Probe(size, attempt.outcome, "fit" if full and is_open else purpose, full, attempt.seconds)
        peak = attempt.usage.peak if attempt.usage else None
        low, high = self.bounds.low, self.bounds.high
        self.trace.append(replace(probe, peak_bytes=peak, predicted_bytes=predicted, low=low, high=high, reason=reason))
        self.progress(len(self.trace) / USUAL_PROBES)
        if attempt.error and not (watcher.skipped and isinstance(attempt.error, Exception)):
            attempt.error.add_note(f"Raised while the tuner tried {self.choices.argument}={size}.")
            raise attempt.error
        if attempt.error:
            self.regular = False  # the stand-in rows may be the cause. If not, a full call will raise it again
        return self.trace[-1]

    def _was_a_warm_up(self, attempt: _Attempt, size: int, full: bool) -> bool:
        """If so it goes into the trace, and nothing is learnt from it."""
        usage = attempt.usage
        if not usage or attempt.outcome != "fits" or self._warm_ups == MAX_WARM_UPS:
            return False
        if usage.kept < max(MIN_KEPT_BYTES, KEPT_SHARE * usage.peak):
            return False
        self._warm_ups += 1
        reason = f"a warm-up: it kept {format_bytes(usage.kept)} for later calls"
        probe = Probe(size, "fits", "memory", full, attempt.seconds, low=self.bounds.low, high=self.bounds.high)
        self.trace.append(replace(probe, reason=reason))
        return True

    def call_again(self, size: int, options: Options) -> Observation:
        """For the judge, which wants to know what a difference between two sizes means."""
        what = (
            "watched, to look for ties"
            if options.jitter is None
            else "on jittered arguments, to see how far they move it"
        )
        self.last_seen = Observation(error="it did not run again")
        self.probe(size, "time", f"again, {what}", options=options)
        return self.last_seen

    def _jittered(self, seed: int | None) -> dict[str, torch.Tensor]:
        """Only what is copied anyway, which takes no more memory."""
        copied = [] if seed is None else [self.subject.operands[path] for path in self.subject.habits.written]
        moved = {each.path: jittered(each.values, seed or 0) for each in copied if 0 not in each.values.stride()}
        return {path: twin(self.subject.operands[path].values).copy_(values) for path, values in moved.items()}

    def _wrote(self, fresh: Fresh) -> bool:
        return any(not same(fresh.tensors[each.path].detach(), each.values) for each in self.subject.arguments)

    def _measured_call(self, attempt: _Attempt, watcher: Watcher, fresh: Fresh, around: Any) -> None:
        state, output = random_state(self.subject.state.generators), None
        mark = attempt.usage.mark if attempt.usage else lambda: None
        mark()
        with watcher.watching():
            start = self.now()
            try:
                with around:
                    output = fresh.call.with_keywords(**{self.choices.argument: watcher.size})()
            except CutShort:
                attempt.cut = True
            except BaseException as error:
                attempt.outcome = "out_of_memory" if is_out_of_memory(error) else "error"
                attempt.error = error if attempt.outcome == "error" else None
            attempt.seconds = self.now() - start
        mark()
        if attempt.outcome == "fits" and not attempt.cut:
            self.draws_random |= random_state(self.subject.state.generators) != state
            self.writes = self.writes or (not self.times and self._wrote(fresh))
            attempt.seen = sample_of(self.subject, fresh, output) if self.budget else None

    def _attempt(self, attempt: _Attempt, watcher: Watcher, *, scout: bool, options: Options) -> None:
        # torch.compile would compile the scout along with the function.
        around = Scout(watcher) if scout and not self.subject.is_compiled else options.around()
        try:
            # Memory is followed until all is put back, so that what the call still holds then can be seen.
            with peak_memory(self.device) if self.budget else nullcontext() as attempt.usage:
                with self.subject.fresh(self._jittered(options.jitter)) as fresh:
                    self._measured_call(attempt, watcher, fresh, around)
                del fresh
        except Exception as error:
            if not is_out_of_memory(error):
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
            self.forecast.add(size, attempt.usage, full=full)
        if attempt.seen:
            outputs = (form for ref, form in attempt.seen.forms.items() if ref.kind == "output")
            self.output_bytes = sum(math.prod(form.shape) * form.dtype.itemsize for form in outputs)
        if attempt.seen and attempt.usage and full:
            self.last_seen = attempt.seen
            self.seen.setdefault(size, attempt.seen)
            self.allocations.setdefault(size, [allocation.size for allocation in attempt.usage.allocations])
        if attempt.outcome == "fits" and watcher.skipped:
            self.estimates |= watcher.estimates
        elif attempt.outcome == "fits" and full and timed:
            self.times.setdefault(size, []).append(attempt.seconds)
