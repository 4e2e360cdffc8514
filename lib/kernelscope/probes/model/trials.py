"""Trying changes to a model, alone and combined: what each does to the result, the memory and the whole call's time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import product
from typing import Any

import torch

from kernelscope.measure import machine
from kernelscope.measure.cases import Call
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.isolation import isolate
from kernelscope.measure.memory import CPU, peak_memory
from kernelscope.measure.progress import Progress
from kernelscope.measure.statistics import NOISE_FLOOR, Ratio, rounds_needed
from kernelscope.measure.threadpool import NO_SCALING, control_speedup, controls, scales
from kernelscope.measure.timing import Alternative, Samples
from kernelscope.probes.model import changes
from kernelscope.probes.model.changes import INPUT, THREADS, WEIGHTS, Change, Workbench
from kernelscope.probes.model.rounds import AS_GIVEN, against_given, cores_are_free, on_one_thread, race
from kernelscope.probes.model.trace import Recording, places
from kernelscope.probes.model.watching import Model
from kernelscope.quantities import format_seconds, join_words
from kernelscope.results.finding import Untested
from kernelscope.tuner.outputs import Digest, digest

# The shares of the time left that go to the first race, and then to the race of thread counts.
SCREEN_SHARE = 0.5
THREADS_SHARE = 0.3

# However fast the call, more rounds than this many seconds hold settle nothing further.
CALLS_PER_TRIAL = 150
MIN_RACE_SECONDS = 1.0

MAX_FINALISTS = 4

# Cores are often taken for a moment only, so a spoiled race is run again while the allowance has room.
ATTEMPTS = 3


@dataclass(frozen=True)
class Seen:
    """One run with some changes made."""

    output: Digest
    drew_random: bool
    held_bytes: int
    peak_bytes: int
    seconds: float


@dataclass
class Trial:
    changes: tuple[Change, ...]
    seen: Seen | None = None
    failure: str = ""
    ratio: Ratio | None = None
    seconds: float | None = None
    confirmed: bool = False  # the ratio is from a second race, which the first did not influence

    @property
    def name(self) -> str:
        return " + ".join(change.name for change in self.changes) or AS_GIVEN

    @property
    def groups(self) -> set[str]:
        return {change.group for change in self.changes}

    @property
    def promising(self) -> bool:
        return self.ratio is not None and self.ratio.ratio < 1 / (1 + NOISE_FLOOR)


def _candidates(call: Call, shares: dict[str, float], origins: str) -> list[Change]:
    model = Model(call)
    inside = [changes.repair_inside(origins)] if origins else []
    found = (
        changes.storage_changes(model, shares),
        changes.weight_changes(model),
        changes.input_changes(model),
        inside,
    )
    return [change for group in found for change in group]


def _threads_of(made: Sequence[Change], usual: int) -> int:
    return next((change.threads for change in made if change.threads), usual)


def _observe(call: Call, made: Sequence[Change], threads: int) -> Seen:
    torch.set_num_threads(_threads_of(made, threads))
    torch.manual_seed(0)
    bench = Workbench(Model(call))
    run, state = bench.prepare(made), torch.get_rng_state()
    tensors = [*bench.last_call.tensors(), *(weight.parameter for weight in bench.model.weights())]
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), CPU)
    cuda_state = torch.cuda.get_rng_state(device) if device != CPU else state
    with peak_memory(device) as usage:
        start = time.perf_counter()
        output = run()
        if device != CPU:
            torch.cuda.synchronize(device)
        seconds = time.perf_counter() - start
    drew = not state.equal(torch.get_rng_state())
    drew |= device != CPU and not cuda_state.equal(torch.cuda.get_rng_state(device))
    return Seen(digest(output, bench.last_call.tensors()), drew, bench.held_bytes(), usage.peak, seconds)


def _race(call: Call, sets: dict[str, Sequence[Change]], threads: int, seconds: float, each: float) -> Samples | None:
    """None if the cores were not free. The first set is the baseline."""
    torch.set_num_threads(threads)
    counts = {_threads_of(made, threads) for made in sets.values()}
    if not cores_are_free(max(counts)):
        return None
    bench = Workbench(Model(call))

    def setup(made: Sequence[Change]) -> tuple[Callable[[], Any]]:
        if len(counts) > 1:  # a new thread count has emptied oneDNN's cache
            bench.prepare(made)()
        return (bench.prepare(made),)

    given, *others = (
        Alternative(name, lambda run: run(), partial(setup, made), _threads_of(made, threads), rewarm=True)
        for name, made in sets.items()
    )
    with settled_heap():
        samples = race(given, others, seconds, controls([max(counts)], each) if len(counts) > 1 else ())
    free = scales(control_speedup(samples, max(counts)), max(counts)) if len(counts) > 1 else cores_are_free(threads)
    return samples if free else None


@dataclass
class Trials:
    call: Call
    recording: Recording
    max_seconds: float
    progress: Progress
    threads: int = field(default_factory=torch.get_num_threads)
    given: Trial = field(default_factory=lambda: Trial(()))
    tried: list[Trial] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    start: float = field(default_factory=time.perf_counter)

    @property
    def left(self) -> float:
        return self.start + self.max_seconds - time.perf_counter()

    def run(self, chunk_size: int | None, is_safe: Callable[[Trial], bool]) -> None:
        self._observe(self.given)
        if self.given.failure:
            self.untested.append(Untested("every change", f"the call as given failed: {self.given.failure}"))
            return
        self._time(self._planned(chunk_size), SCREEN_SHARE)
        cores = machine.usable_cores()
        counts = sorted({1, max(1, cores // 2), cores} - {self.threads})
        if not torch.cuda.is_initialized() and self.threads == torch.get_num_threads():
            self._time([Trial((changes.thread_change(count),)) for count in counts], THREADS_SHARE)
        ranked = sorted(
            (t for t in self.tried if t.promising), key=lambda t: (not is_safe(t), t.ratio and t.ratio.ratio)
        )
        together: list[Change] = []
        for trial in filter(is_safe, ranked):
            if _kinds(trial.groups).isdisjoint(_kinds({change.group for change in together})):
                together += trial.changes
        combined = [Trial(tuple(together))] if ranked and len(together) > len(ranked[0].changes) else []
        self._time([*ranked[:1], *combined, *ranked[1:]][:MAX_FINALISTS], 1, confirming=True)

    def _planned(self, chunk_size: int | None) -> list[Trial]:
        shares: dict[str, float] = {}
        for op in self.recording.ops:
            if op.multiplies:
                shares[op.multiplies] = shares.get(op.multiplies, 0) + op.seconds / self.recording.seconds
        origins = places([op.site for op in self.recording.ops if op.makes_ambiguous])
        outcome = isolate(partial(_candidates, self.call, shares, origins), timeout=self.recording.patience)
        if outcome.value is None:
            self.untested.append(Untested("changes of layout", f"the probe failed: {outcome.message}"))
        found = [changes.chunk_change(chunk_size)] if chunk_size else []
        found += outcome.value or []
        pairs = product(*([change for change in found if change.group == group] for group in (INPUT, WEIGHTS)))
        alike = [pair for pair in pairs if pair[0].layout == pair[1].layout]
        return [Trial(made) for made in (*((change,) for change in found), *alike)]

    def _observe(self, trial: Trial) -> None:
        if not trial.seen:
            outcome = isolate(
                partial(_observe, self.call, trial.changes, self.threads), timeout=self.recording.patience
            )
            trial.seen, trial.failure = outcome.value, outcome.message
            self.progress(1 - self.left / self.max_seconds)

    def _time(self, trials: Sequence[Trial], share: float, *, confirming: bool = False) -> None:
        """As many of the trials as that share of the time has room for, from the first."""
        assert self.given.seen
        each, end = self.given.seen.seconds, time.perf_counter() + share * self.left
        racing: list[Trial] = []
        for trial in trials:
            # A race of thread counts makes an untimed call before each timed one.
            calls = (rounds_needed(len(racing) + 1) + 4) * (1 + any(THREADS in t.groups for t in (*racing, trial)))
            if calls * each * (2 + len(racing)) > end - time.perf_counter():
                break
            self._observe(trial)
            self.tried += [trial] * (trial not in self.tried)
            racing += [trial] * bool(trial.seen)
        if skipped := [trial.name for trial in trials if trial not in self.tried]:
            reason = f"beyond the time allowance of {format_seconds(self.max_seconds)}. Raise max_seconds."
            self.untested.append(Untested(join_words(skipped), reason))
        if racing:
            enough = max(MIN_RACE_SECONDS, CALLS_PER_TRIAL * each * (1 + len(racing)))
            self._race(racing, min(enough, end - time.perf_counter()), each, confirming)

    def _race(self, racing: Sequence[Trial], seconds: float, each: float, confirming: bool) -> None:
        sets: dict[str, Sequence[Change]] = {trial.name: trial.changes for trial in (self.given, *racing)}
        names = [trial.name for trial in racing]
        probe = partial(_race, self.call, sets, self.threads, max(seconds, each), each)
        for _ in range(ATTEMPTS):
            outcome = isolate(probe, timeout=2 * seconds + len(sets) * self.recording.patience)
            self.progress(1 - self.left / self.max_seconds)
            if outcome.value or outcome.status != "done" or self.left < (1 if confirming else 3) * seconds:
                break
        if samples := outcome.value:
            attempt = self.samples[-1]["attempt"] + 1 if self.samples else 1
            self.samples += [{"attempt": attempt, "threads": self.threads, **asdict(s)} for s in samples.values()]
            self.given.seconds = samples[AS_GIVEN].typical_seconds
            for trial, ratio in zip(racing, against_given(samples, names).values(), strict=True):
                trial.ratio, trial.seconds, trial.confirmed = ratio, samples[trial.name].typical_seconds, confirming
        elif outcome.status == "done" and not self.samples and not any(THREADS in trial.groups for trial in racing):
            self.untested.append(on_one_thread(self.threads))
            self.threads = 1
            self._race(racing, min(seconds, SCREEN_SHARE * self.left), each, confirming)
        else:
            reason = NO_SCALING if outcome.status == "done" else f"the probe failed: {outcome.message}"
            self.untested.append(Untested(f"{'a second ' * confirming}timing of {join_words(names)}", reason))


def _kinds(groups: set[str]) -> set[str]:
    """The layouts of input and weights were raced in pairs already, so they combine as one."""
    return {INPUT if group == WEIGHTS else group for group in groups}
