"""What every sweep over sizes shares: which sizes, within what allowance, and what a size's failure means."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from kernelscope.call.call import Call
from kernelscope.call.cases import Case
from kernelscope.call.walk import walk
from kernelscope.errors import KernelscopeError, UsageError
from kernelscope.grouping import grouped
from kernelscope.measure import machine
from kernelscope.measure.devices import why_unsupported
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.threadpool import wakes_workers
from kernelscope.measure.timing import sample
from kernelscope.quantities import format_bytes, format_sizes, parse_bytes, parse_counts, parse_seconds
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.worker.processes import processes_for
from kernelscope.worker.runner import Allowance, Runner
from kernelscope.worker.watching import Outcome

DEFAULT_OCTAVES = range(-6, 4)  # from 1/64 to 8 times the case's own size
DEFAULT_MAX_SECONDS = 40
DEFAULT_MAX_MEMORY = 4 * 2**30  # or half of what is free

# A verdict takes some forty calls at a size, and one size may use a third of the allowance.
CALLS_IN_ALLOWANCE = 120

# A size hangs when it twice outlasts the patience, and the patience is this many times what its neighbour predicts.
HANG_FACTOR = 100
MIN_PATIENCE_SECONDS = 3
MAX_TIMEOUTS = 2

# The first calls at a size are mostly page faults, unless they take longer than this.
RETIME_BELOW_SECONDS = 0.1

T = TypeVar("T")
Size = int | None  # None for a case that has no size


@dataclass(frozen=True)
class FirstLook:
    """A first, rough look at one size."""

    seconds: float
    total_seconds: float  # building the case and warming it up as well
    wakes_threads: bool | None


def _scout(case: Case, size: Size, threads: int) -> FirstLook:
    torch.set_num_threads(threads)
    began = time.perf_counter()
    alternative, _ = case.alternative(size, "scout")
    timings = []
    # Copying an argument for the call may itself be a parallel op.
    args = alternative.setup() if alternative.setup else ()
    wakes = wakes_workers(lambda: timings.append(sample(replace(alternative, setup=lambda: args), 1)[0]))
    if min(timings, default=0) < RETIME_BELOW_SECONDS:
        timings += [sample(alternative, 1)[0] for _ in range(2)]
    return FirstLook(min(timings), time.perf_counter() - began, wakes)


def _on_settled_heap(probe: Callable[[], T]) -> T:
    with settled_heap():
        return probe()


def planned_sizes(case: Case, sizes: Iterable[int] | None) -> list[int]:
    if case.default_size is None:
        if sizes is not None:
            raise UsageError(f"Sizes were given, but {case.name} has no size: a first parameter with an int default.")
        return []
    if sizes is not None:
        return sorted(set(parse_counts(sizes, "sizes")))
    return sorted({max(1, round(case.default_size * 2.0**octave)) for octave in DEFAULT_OCTAVES})


class Sweep:
    """Runs a case's probes in isolation, keeps the accounts of time, and remembers the sizes that failed."""

    def __init__(
        self, case: Case, sizes: Iterable[int] | None, threads: int, max_seconds: float, max_memory: int | str | None
    ) -> None:
        self.case, self.threads = case, threads
        self.planned = planned_sizes(case, sizes)
        self.max_seconds = parse_seconds(max_seconds, "max_seconds")
        if max_memory is None:
            self.max_memory = min(DEFAULT_MAX_MEMORY, machine.free_memory() // 2)
        else:
            self.max_memory = parse_bytes(max_memory, "max_memory")
        self.scouts: dict[Size, FirstLook] = {}
        self.failures: dict[Size, Outcome[Any]] = {}
        self.skipped: dict[Size, str] = {}
        self.patience = max(MIN_PATIENCE_SECONDS, self.max_seconds / 2)
        call = case.check()
        assert isinstance(call, Call)
        self.unsupported = why_unsupported(walk(call).devices)
        allowance, processes = Allowance(self.max_seconds), processes_for(case)
        self.runner = Runner(allowance, processes, is_apart=True, patience=self.patience, max_memory=self.max_memory)

    @property
    def remaining(self) -> float:
        return self.runner.allowance.left

    @property
    def out_of_time(self) -> str:
        return self.runner.allowance.shortfall()

    @property
    def usable(self) -> list[Size]:
        return sorted((size for size in self.scouts if size not in self.failures), key=lambda size: size or 0)

    def run(self, probe: Callable[[], T], expected_seconds: float = 0, *, confirm: bool = False) -> Outcome[T]:
        """Inside `with sweep.runner.processes`."""
        return self.runner.run(partial(_on_settled_heap, probe), seconds=3 * expected_seconds, confirm=confirm)

    def scout(self, size: Size) -> bool:
        """Whether the case works at this size. A crash or hang is tried twice before it is believed."""
        if size not in self.scouts and size not in self.failures:
            outcome = self.run(partial(_scout, self.case, size, self.threads), confirm=True)
            if outcome.value:
                self.scouts[size] = outcome.value
            else:
                self.failures[size] = outcome
        return size not in self.failures

    def scout_planned(self) -> None:
        """Go up through the sizes until an allowance ends the growth. The case's own size always gets its turn."""
        stop = self.unsupported
        sizes: list[Size] = [*self.planned] or [None]
        for size in sizes:
            own = size == self.case.default_size
            if size and self.scouts and not stop and self._too_slow(size):
                stop = self.out_of_time
            if stop and (self.unsupported or not own):
                self.skipped[size] = stop
            elif not self.scout(size):
                failure = self.failures[size]
                if failure.status == "raised" and own:
                    raise KernelscopeError(f"The case {self.case.name} fails on its own arguments. {failure.message}")
                if failure.status == "memory":
                    stop = f"beyond the memory limit of {format_bytes(self.max_memory)}. Raise max_memory."
                if sum(other.status == "timeout" for other in self.failures.values()) >= MAX_TIMEOUTS:
                    stop = "smaller sizes did not finish."

    def _too_slow(self, size: int) -> bool:
        known = [(other, self.scouts[other].seconds) for other in self.usable if other]
        last, seconds = known[-1]
        exponent = math.log(seconds / known[-2][1]) / math.log(last / known[-2][0]) if len(known) > 1 else 1
        # A rough time is mostly overhead for a fast call, so a far size is tried rather than judged from it.
        predicted = seconds * min(size / last, 4) ** min(max(exponent, 1), 3)
        return bool(predicted > self.max_seconds / CALLS_IN_ALLOWANCE or self.remaining < self.max_seconds / 2)

    def _hangs(self, size: Size) -> bool:
        """Whether a size that timed out is more than slow, going by a size that finished and by quartic growth."""
        return any(
            size and other and scout.total_seconds * max(1, size / other) ** 4 * HANG_FACTOR < self.patience
            for other, scout in self.scouts.items()
        )

    def _kind_of_fault(self, size: Size) -> str:
        status = self.failures[size].status
        return "crash" if status == "crashed" else "hang" if status == "timeout" and self._hangs(size) else ""

    def describe(self, sizes: Iterable[Size]) -> str:
        known = sorted(size for size in {*self.planned, *self.scouts, *self.failures} if size)
        return format_sizes(filter(None, sizes), known) if known else "its one size"

    def result(
        self, investigation: str, *, decided: bool, findings: list[Finding], untested: list[Untested], **fields: Any
    ) -> Result:
        """The investigation's result, with the failed and skipped sizes added."""
        kinds = {size: kind for size in self.failures if (kind := self._kind_of_fault(size))}
        faults = grouped((kind, size) for size, kind in kinds.items())
        # A case need not accept a size that we invented, so its exception is no finding.
        others = grouped((failure.status, size) for size, failure in self.failures.items() if size not in kinds)
        reasons = [(_reason(self.failures[sizes[0]]), sizes) for sizes in others.values()]
        reasons += grouped((reason, size) for size, reason in self.skipped.items()).items()
        untested = untested + [Untested(self.describe(sizes), reason) for reason, sizes in reasons]
        fields["details"] |= {"size_name": self.case.size_name, "default_size": self.case.default_size}
        return Result(
            investigation=investigation,
            subject=self.case.name,
            decided=decided or bool(faults),
            machine=machine.facts(),
            findings=findings + [self._fault(kind, sizes) for kind, sizes in faults.items()],
            untested=untested,
            **fields,
        )

    def _fault(self, kind: str, sizes: list[Size]) -> Finding:
        message = self.failures[sizes[0]].message
        return Finding(
            kind=kind,
            severity="error",
            key=f"{kind}:{self.case.name}",
            summary=f"At {self.describe(sizes)}, {self.case.name} {message}, in two tries out of two.",
            advice="Run that size alone, in a separate process, and guard your code against it.",
            data={"sizes": sizes, "cause": message},
            repro=f"{self.repro_note(sizes[0])}fn(*args, **kwargs)",
        )

    def repro_note(self, size: Size) -> str:
        return f"# with fn, args and kwargs from the case at {self.case.size_name}={size}\n" if size else ""


def _reason(failure: Outcome[Any]) -> str:
    if failure.status == "raised":
        return f"the case raised {failure.message}"
    remedy = "Raise max_seconds." if failure.status == "timeout" else "See max_memory."
    return f"the run failed: {failure.message}. {remedy}"
