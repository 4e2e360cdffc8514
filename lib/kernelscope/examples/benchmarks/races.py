"""Our code against its rivals in the same rounds, case by case, and what those cases add up to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import product
from statistics import geometric_mean
from typing import Any, TypeVar

import torch

from kernelscope.grouping import grouped
from kernelscope.measure import machine
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import BUSY, Control, race
from kernelscope.measure.state import thread_count
from kernelscope.measure.statistics import count_verdicts, rounds_needed
from kernelscope.measure.threadpool import release_workers
from kernelscope.measure.timing import Alternative, Effort
from kernelscope.quantities import format_speed, join_words, plural
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result

SECONDS, QUICK_SECONDS = 0.5, 0.05
ATTEMPTS = 4

# Slow rivals may stretch a race this far to get their rounds.
STRETCH_SECONDS = 30

Case = TypeVar("Case")
Calls = Mapping[str, Callable[[], object]]


@dataclass(frozen=True)
class Rival:
    """A floor does less than the job, and shows how fast it could be. `own_pool` marks threads that are not torch's."""

    name: str
    call: Callable[[], object]
    floor: bool = False
    own_pool: bool = False

    def alternative(self) -> Alternative:
        return Alternative(self.name, self.call, _free_the_cores if self.own_pool else None, rewarm=True)


def _free_the_cores() -> tuple[()]:
    release_workers()  # or torch's idle workers would spin on the cores that the rival needs
    return ()


def thread_counts() -> list[int]:
    return sorted({1, min(2, machine.usable_cores())})


def groups(rows: Sequence[dict[str, Any]]) -> dict[tuple[int, str, str], list[dict[str, Any]]]:
    alike = grouped(((row["threads"], row["rival"], row["ours"]), row) for row in rows)
    return dict(sorted(alike.items(), key=lambda item: item[0][0]))


def mean_speed(rows: Sequence[dict[str, Any]]) -> float:
    return 1 / geometric_mean(row["ratio"] for row in rows)


@dataclass
class Races:
    subject: str
    quick: bool
    rows: list[dict[str, Any]] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)

    def race(self, case: str, ours: Calls, rivals: Sequence[Rival], **facts: object) -> None:
        """On torch's present threads. `ours` has our call in each of its forms."""
        threads, comparisons = torch.get_num_threads(), len(ours) * len(rivals)
        alternatives = [Alternative(f"ours {name}", call, rewarm=True) for name, call in ours.items()]
        alternatives += [rival.alternative() for rival in rivals]
        seconds, stretch = (QUICK_SECONDS, 0) if self.quick else (SECONDS, STRETCH_SECONDS)
        with settled_heap():
            effort = Effort(seconds, seconds, rounds_needed(comparisons), stretch)
            timed = race(alternatives, effort, control=Control([threads]), attempts=ATTEMPTS)
        if not timed.cores_were_free:
            self.untested.append(Untested(f"{case} on {threads} threads", BUSY))
            return
        for rival in rivals:
            for name in ours:
                own, other = timed.samples[f"ours {name}"], timed.samples[rival.name]
                ratio = timed.ratio(own.name, other.name, comparisons)
                self.rows.append(
                    {"case": case, "threads": threads, "ours": name, "rival": rival.name, "floor": rival.floor}
                    | {"seconds": own.typical_seconds, "rival_seconds": own.typical_seconds / ratio.ratio}
                    | {**asdict(ratio), "verdict": ratio.verdict, **facts}
                )

    def skip(self, what: str, reason: str) -> None:
        if Untested(what, reason) not in self.untested:
            self.untested.append(Untested(what, reason))

    def _summary(self) -> str:
        peers = [row for row in self.rows if not row["floor"]]
        if not peers:
            return "No peer was timed."
        by_rival = {name: [row for row in peers if row["rival"] == name] for name in (row["rival"] for row in peers)}
        speeds = join_words([f"{format_speed(1 / mean_speed(rows))} than {name}" for name, rows in by_rival.items()])
        summary = f"In geometric mean, ours is {speeds}."
        summary += f" In {plural(len(peers), 'pairing')} with a peer: {count_verdicts(peers)}."
        if lost := [row for row in peers if row["verdict"] == "slower"]:
            worst = max(lost, key=lambda row: row["ratio"])
            where = f"{worst['case']}, {plural(worst['threads'], 'thread')}"
            summary += f" At worst ours is {format_speed(worst['ratio'])} than {worst['rival']} ({where})."
        return summary

    def result(self) -> Result:
        return Result(
            investigation="benchmark",
            subject=self.subject,
            summary=self._summary(),
            decided=any(row["verdict"] != "inconclusive" for row in self.rows),
            machine=machine.facts(),
            untested=self.untested,
            rows=self.rows,
        )


def race_cases(subject: str, cases: Sequence[Case], race_case: Callable[[Races, Case], None], quick: bool) -> Result:
    """Every case on each thread count. A quick run takes the first case only."""
    races, work = Races(subject, quick), list(product(thread_counts(), cases[:1] if quick else cases))
    with progress_bar(subject) as progress:
        for done, (threads, case) in enumerate(work, 1):
            with thread_count(threads):
                race_case(races, case)
            progress(done / len(work))
    return races.result()
