"""Where threads hurt, where they are not used, and from which size they pay."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from kernelscope.call.cases import Case, as_case
from kernelscope.errors import UsageError
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import BUSY
from kernelscope.measure.statistics import rounds_needed
from kernelscope.profile.scans.sweep import DEFAULT_MAX_SECONDS, Size, Sweep
from kernelscope.profile.scans.thread_readings import MATERIAL, Effect, ThreadReading, readings, time_threads
from kernelscope.quantities import format_seconds, join_words, parse_counts, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

# Work this long is some fifty times what waking the threads costs.
LARGE_SECONDS = 250e-6

MAX_ATTEMPTS = 4
CROSSOVER_STEPS = 3

# A fast call that is still unclear after this long sits on a threshold, and more rounds will not move it off.
SECONDS_PER_READING = 0.3

REPRO = """\
import timeit, torch
before = torch.get_num_threads()
for threads in (1, {threads}):
    torch.set_num_threads(threads)
    times = timeit.repeat(lambda: fn(*args, **kwargs), number={calls}, repeat=9)
    print(threads, "threads:", sorted(times)[4] / {calls}, "s")
torch.set_num_threads(before)"""


def scan_threads(
    case: Case | Callable[..., Any] | str,
    sizes: Iterable[int] | None = None,
    *,
    threads: Iterable[int] | None = None,
    max_seconds: float = DEFAULT_MAX_SECONDS,
    max_memory: int | str | None = None,
) -> Result:
    """Time a case on one thread and on several, at each size.

    `threads` defaults to the powers of two up to the usable cores, and that number itself.

    Findings: `threads_hurt`, `stays_serial`, `crash` and `hang`. `details["crossover"]` has the estimated `size` from
    which threads pay, its bounds `low` and `high`, the `grain` that it implies, and the best count of `threads`. The
    table has a row for each `size`, `threads` and `attempt`, with `serial_seconds`, `effect`, `control_speedup`,
    `wakes_threads` and `confirmed`.

    >>> import torch
    >>> def softmax(rows=16):
    ...     return lambda x: x.softmax(-1), (torch.randn(rows, 16),)
    >>> scan_threads(softmax, [16, 4096], max_seconds=2).subject
    'softmax'
    """
    cores = machine.usable_cores()
    wanted = thread_counts(cores) if threads is None else sorted(set(parse_counts(threads, "threads")) - {1})
    if threads is not None and not wanted:
        raise UsageError("threads needs a count above 1, since each count is compared with one thread.")
    counts = [count for count in wanted if count <= cores]
    sweep = Sweep(as_case(case), sizes, max(counts, default=1), max_seconds, max_memory)
    scan = _Scan(sweep, counts)
    if counts:
        with sweep.runner.processes, progress_bar(f"threads of {sweep.case.name}") as sweep.runner.progress:
            scan.measure()
    refused = join_words([str(count) for count in wanted if count > cores]) or ("" if counts else "2 or more")
    reason = f"this process may use only {plural(cores, 'core')}."
    return scan.result([Untested(f"{refused} threads", reason)] if refused else [])


def thread_counts(cores: int) -> list[int]:
    return sorted({2**power for power in range(1, cores.bit_length())} | {cores} - {1})


class _Scan:
    def __init__(self, sweep: Sweep, counts: Sequence[int]) -> None:
        self.sweep, self.counts = sweep, counts
        self.attempts: dict[Size, list[list[ThreadReading]]] = {}
        self.samples: list[dict[str, Any]] = []

    def measure(self) -> None:
        sweep = self.sweep
        sweep.scout_planned()
        own = sweep.case.default_size
        # The user's own size is settled first. The others take turns, so that a repeat meets different noise.
        while own in sweep.usable and self._needs_another(own) and self._attempt(own):
            pass
        for _ in range(MAX_ATTEMPTS):
            for size in sweep.usable:
                if self._needs_another(size):
                    self._attempt(size)
        for _ in range(CROSSOVER_STEPS):
            self._narrow_crossover()

    def _attempt(self, size: Size) -> bool:
        sweep, scout = self.sweep, self.sweep.scouts[size]
        # The control, and the untimed calls that warm a fast subject, about double a round.
        round_seconds = (1 + len(self.counts)) * (scout.seconds + 2 * min(scout.seconds, 0.01) + 0.002)
        needed = round_seconds * rounds_needed(len(self.counts))
        if needed > sweep.remaining:
            return False
        # Threads that hurt make a round longer than the scout's time suggests.
        seconds = min(max(SECONDS_PER_READING, 3 * needed), sweep.remaining)
        probe = partial(time_threads, sweep.case, size, self.counts, scout, seconds)
        outcome = sweep.run(probe, seconds + 5 * scout.total_seconds, confirm=True)
        if outcome.value is None:
            sweep.failures[size] = outcome
            return False
        attempts = self.attempts.setdefault(size, [])
        attempts.append(readings(size, self.counts, scout, outcome.value))
        self.samples += outcome.value.saved(size=size, attempt=len(attempts))
        return True

    def _history(self, size: Size) -> list[list[ThreadReading]]:
        """For each thread count, its readings at this size."""
        return [list(history) for history in zip(*self.attempts.get(size, []), strict=True)]

    def _needs_another(self, size: Size) -> bool:
        tried = len(self.attempts.get(size, []))
        if size in self.sweep.failures or tried >= MAX_ATTEMPTS:
            return False
        # Unclear twice under a good control is the answer: the size sits on a threshold.
        return not tried or any(
            _conclusion(history) is None and sum(r.valid and r.effect == "unclear" for r in history) < 2
            for history in self._history(size)
        )

    def _concluded(self, size: Size) -> list[ThreadReading]:
        return [reading for history in self._history(size) if (reading := _conclusion(history))]

    def _with_effect(self, effect: Effect) -> list[ThreadReading]:
        return [r for size in self.sweep.usable for r in self._concluded(size) if r.effect == effect]

    def _narrow_crossover(self) -> None:
        paying = [r.size for r in self._with_effect("pays") if r.size]
        below = [size for size in self.attempts if size and paying and size < paying[0]]
        if below and self.sweep.remaining > 0:
            middle = round(math.sqrt(max(below) * paying[0]))
            if max(below) < middle < paying[0] and self.sweep.scout(middle):
                while self._needs_another(middle) and self._attempt(middle):
                    pass

    def _between(self, low: int, high: int, threads: int) -> list[ThreadReading]:
        """The readings that the figure shows there, which may be undecided."""
        histories = (
            history for size in self.sweep.usable if low < (size or 0) < high for history in self._history(size)
        )
        return [_conclusion(history) or history[-1] for history in histories if history[0].threads == threads]

    def _crossover(self) -> dict[str, Any] | None:
        """Between the last size shown to gain nothing and the first shown to gain."""
        paying = [r for r in self._with_effect("pays") if r.size]
        if not paying:
            return None
        high = paying[0].size or 0
        first = min((r for r in paying if r.size == high), key=lambda r: r.ratio.ratio)
        concluded = [r for size in self.sweep.usable if size and size < high for r in self._concluded(size)]
        idle = [r for r in concluded if r.threads == first.threads and r.gains_nothing]
        crossover = {"size": None, "low": None, "high": high, "threads": first.threads, "grain": None}
        if idle:
            low = idle[-1].size or 0
            size = _where_it_crosses([idle[-1], *self._between(low, high, first.threads), first])
            # parallel_for splits only a range that exceeds its grain.
            crossover |= {"size": size, "low": low, "grain": min(size, high - 1)}
        return crossover

    def result(self, untested: list[Untested]) -> Result:
        sweep, crossover = self.sweep, self._crossover()
        hurting = self._with_effect("hurts")
        serial = [
            concluded[-1]
            for concluded in map(self._concluded, sweep.usable)
            if len(concluded) == len(self.counts) and all(_is_large_and_flat(r) for r in concluded)
        ]
        # A call that uses threads, and gains from them at a larger size, is at its crossover and not serial.
        last_paying = max((r.size or 0 for r in self._with_effect("pays")), default=0)
        serial = [r for r in serial if (r.wakes_threads is False and not hurting) or (r.size or 0) >= last_paying]
        findings = [self._hurt(hurting, crossover)] if hurting else []
        findings += [self._serial(serial)] if serial else []
        decided = [size for size in sweep.usable if self._concluded(size)]
        return sweep.result(
            "scan_threads",
            summary=self._summary(decided, crossover),
            decided=bool(decided),
            findings=findings,
            untested=untested + self._undecided(),
            details={"crossover": crossover, "threads": [1, *self.counts]},
            rows=[
                {**reading.row(), "attempt": number, "confirmed": any(reading is r for r in self._concluded(size))}
                for size in sweep.usable
                for number, attempt in enumerate(self.attempts.get(size, []), 1)
                for reading in attempt
            ],
            samples=self.samples,
        )

    def _undecided(self) -> list[Untested]:
        reasons: dict[str, list[Size]] = {}
        for size in self.sweep.usable:
            open_histories = [history for history in self._history(size) if not _conclusion(history)]
            if open_histories and any(
                sum(r.valid for r in history) < min(2, len(history)) for history in open_histories
            ):
                reasons.setdefault(BUSY, []).append(size)
            elif self._needs_another(size):
                reasons.setdefault(self.sweep.out_of_time, []).append(size)
            elif open_histories:
                reasons.setdefault("repeated timings did not settle whether threads help or hurt.", []).append(size)
        return [Untested(self.sweep.describe(sizes), reason) for reason, sizes in reasons.items()]

    def _summary(self, decided: Sequence[Size], crossover: dict[str, Any] | None) -> str:
        name = self.sweep.case.size_name
        if not decided:
            return "Nothing could be decided about threads."
        if crossover and crossover["size"]:
            return (
                f"Threads start to pay at about {name}={crossover['size']:,} (above {crossover['low']:,}, at most "
                f"{crossover['high']:,}), so a good grain is about {crossover['grain']:,}."
            )
        if paying := self._with_effect("pays"):
            return f"Threads pay at {self.sweep.describe({r.size for r in paying})}."
        beyond = " Give larger sizes to look further." if name and decided[-1] == self.sweep.planned[-1] else ""
        return f"Threads were not seen to pay at {self.sweep.describe(decided)}.{beyond}"

    def _finding(self, kind: str, shown: ThreadReading, all_readings: Sequence[ThreadReading], **text: Any) -> Finding:
        calls = max(1, round(0.005 / shown.seconds))
        return Finding(
            kind=kind,
            key=f"{kind}:{self.sweep.case.name}",
            data={"sizes": list(dict.fromkeys(r.size for r in all_readings)), **shown.row()},
            repro=self.sweep.repro_note(shown.size) + REPRO.format(threads=shown.threads, calls=calls),
            **text,
        )

    def _at(self, reading: ThreadReading) -> str:
        return f" at {self.sweep.case.size_name}={reading.size:,}" if reading.size else ""

    def _hurt(self, hurting: Sequence[ThreadReading], crossover: dict[str, Any] | None) -> Finding:
        case = self.sweep.case
        shown = max(hurting, key=lambda r: (r.size == case.default_size, r.ratio.ratio))
        advice = "Run it under torch.set_num_threads(1) at these sizes, if the work around it does not need the threads"
        if crossover and crossover["high"] > max(r.size or 0 for r in hurting):
            advice += f", or batch the work up to {case.size_name}={crossover['high']:,}"
        return self._finding(
            "threads_hurt",
            shown,
            hurting,
            severity="warning",
            summary=f"Threads slow {case.name} down at {self.sweep.describe({r.size for r in hurting})}: "
            f"{shown.threads} threads are {shown.ratio.against('one')}{self._at(shown)}, "
            f"where one takes {format_seconds(shown.serial_seconds)}.",
            advice=advice + ".",
        )

    def _serial(self, serial: Sequence[ThreadReading]) -> Finding:
        case = self.sweep.case
        shown = max(serial, key=lambda r: (r.size == case.default_size, r.serial_seconds))
        cause = {
            False: "At these sizes it uses one thread. Use a parallel op, or split the work across threads yourself.",
            True: "It uses several threads, but gains nothing: most of its time is serial, or bound by memory.",
            None: "Use an op that runs in parallel, or split the work across threads yourself.",
        }
        return self._finding(
            "stays_serial",
            shown,
            serial,
            severity="note",
            summary=f"Threads change the time of {case.name} by less than {MATERIAL - 1:.0%} at "
            f"{self.sweep.describe(r.size for r in serial)}, although it takes "
            f"{format_seconds(shown.serial_seconds)}{self._at(shown)}.",
            advice=cause[shown.wakes_threads],
        )


def _where_it_crosses(curve: Sequence[ThreadReading]) -> int:
    """The size at which the curve falls below 1 for good. Its first reading gains nothing, and its last one gains."""
    last = max((index for index, reading in enumerate(curve) if reading.ratio.ratio >= 1), default=0)
    before, after = curve[last], curve[last + 1]
    low, high = before.size or 0, after.size or 0
    above, under = math.log(before.ratio.ratio), -math.log(after.ratio.ratio)
    # Where threads cost something, the ratio crosses 1 on its way down. Where they were unused, it steps.
    share = above / (above + under) if before.effect != "flat" and above >= 0 else 0.5
    return min(high, max(low + 1, round(float(f"{low * (high / low) ** share:.3g}"))))


def _is_large_and_flat(reading: ThreadReading) -> bool:
    return reading.effect == "flat" and reading.serial_seconds >= LARGE_SECONDS


def _conclusion(history: Sequence[ThreadReading]) -> ThreadReading | None:
    """The last clear reading, once it stands. One that would make a finding must be seen twice, and never denied."""
    clear = [reading for reading in history if reading.effect != "unclear"]
    if not clear:
        return None
    last = clear[-1]
    agreeing = sum(reading.effect == last.effect for reading in clear)
    if last.effect == "hurts" or _is_large_and_flat(last):
        return last if 2 <= agreeing == len(clear) else None
    return last if 2 * agreeing > len(clear) else None
