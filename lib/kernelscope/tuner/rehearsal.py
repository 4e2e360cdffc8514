"""Looking inside one call: counting the rows that `chunk_layer` is given, and running only a few chunks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelscope.measure.timing import Clock
from kernelscope.tuner.chunking import RUNNER, Job
from kernelscope.versions import is_compiling

# With its row count, this labels what a `chunk_layer` call allocates.
ROWS_SCOPE = "kernelscope.rows="

# Small chunks are run one after another for this long, but over no more than this share of the rows.
SAMPLE_SECONDS = 0.01
SAMPLE_SHARE = 1 / 16

# A race has as many rounds as take the rows of about one call, within these limits.
MIN_ROUNDS, MAX_ROUNDS = 2, 7

# Enough for the first few chunks of most loops.
SCOUT_OPERATIONS = 500


def rows_of_scope(scope: str) -> float:
    return int(scope.removeprefix(ROWS_SCOPE)) if scope.startswith(ROWS_SCOPE) else math.inf


class Watcher:
    """Runs the `chunk_layer` calls of one probe. With `race`, it only times a few chunks of each of those sizes."""

    def __init__(self, size: int, race: Sequence[int]) -> None:
        self.size, self.race = size, race
        self.rows: int | None = None
        self.regular = True  # each call got the probe's own size, and none was inside another
        self.inside = False  # stays set when a chunk raises
        self.skipped = False
        self.estimates = dict.fromkeys(race, 0.0)  # the seconds that all chunks would take

    @contextmanager
    def watching(self, clock: Clock) -> Iterator[None]:
        token = RUNNER.set(partial(self._run, clock))
        try:
            yield
        finally:
            RUNNER.reset(token)

    def _run(self, clock: Clock, job: Job, size: int) -> None:
        if self.inside or size != self.size:
            self.regular = False
            job.run_all(size)
            return
        self.rows, self.inside = max(self.rows or 0, job.rows), True
        with torch.autograd.profiler.record_function(f"{ROWS_SCOPE}{job.rows}"):
            if self.race and 2 * min(self.race) <= job.rows:
                self._rehearse(job, clock)
            else:
                start = clock()
                job.run_all(size)
                seconds = clock() - start
                self.estimates = {raced: total + seconds for raced, total in self.estimates.items()}
        self.inside = False

    def _rehearse(self, job: Job, clock: Clock) -> None:
        self.skipped = True
        job.run(0, 1)  # allocates the output, which a real run holds during every chunk but the first
        job.repeat_first_row()
        samples: dict[int, list[float]] = {size: [] for size in self.race}
        rounds = max(MIN_ROUNDS, min(job.rows // sum(self.race), MAX_ROUNDS)) if len(self.race) > 1 else 1
        position = 0
        # A race may run more rows than a real call does, and their graph would hold more memory.
        grad = torch.is_grad_enabled() and len(self.race) == 1
        with torch.set_grad_enabled(grad):
            for index in range(rounds):
                for size in self.race[:: -1 if index % 2 else 1]:
                    seconds_per_row, position = self._sample(job, min(size, job.rows), position, clock)
                    samples[size].append(seconds_per_row)
        for size, seconds in samples.items():
            self.estimates[size] += median(sorted(seconds)[: (rounds + 1) // 2]) * job.rows  # noise only ever adds

    def _sample(self, job: Job, size: int, position: int, clock: Clock) -> tuple[float, int]:
        """Chunks move along the rows, so that their inputs are as cold as in a real run."""
        times: list[float] = []
        while not times or (sum(times) < SAMPLE_SECONDS and len(times) * size < job.rows * SAMPLE_SHARE):
            position = position if position + size <= job.rows else 0
            start = clock()
            job.run(position, size)
            times.append(clock() - start)
            position += size
        warm = times[1:] or times
        return sum(warm) / len(warm) / size, position


class CutShort(BaseException):
    """Ends a scouting call. It is no Exception, so that the caller's handlers let it through."""


class EarlyStop(TorchFunctionMode):
    """Stops a function that has its own loop after its first chunks, which show what a row costs.

    It stops at a torch operation, where running out of memory could have stopped it too.
    """

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher, self.operations = watcher, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Functions without a tensor include those that restore grad mode, which must never be the one to fail.
        if not is_compiling() and self.watcher.rows is None and args and torch.is_tensor(args[0]):
            self.operations += 1
            if self.operations == SCOUT_OPERATIONS:
                raise CutShort
        return func(*args, **(kwargs or {}))
