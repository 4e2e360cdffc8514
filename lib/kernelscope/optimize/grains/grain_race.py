"""Several grains of our own kernel against one thread at one size, and the words for any kernel's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from kernelscope.measure.race import Control, race
from kernelscope.measure.statistics import rounds_needed
from kernelscope.measure.timing import Alternative, Effort, sample
from kernelscope.quantities import plural
from kernelscope.results.finding import Untested

BASELINE = "one thread"

SECONDS_PER_SIZE = 0.25
STRETCH_SECONDS = 0.5
ATTEMPTS = 3

NO_THREADS = "Nothing could be decided about threads."
ONE_THREAD_ONLY = Untested("grains", "comparing them with one thread needs at least two threads.")

Row = dict[str, Any]


@dataclass(frozen=True)
class Raced:
    """A row for the baseline and for each grain. On busy cores no row has a verdict."""

    rows: list[Row]
    samples: list[Row]
    cores_were_free: bool


def powers_of_four(quick: bool) -> list[int]:
    return [4**power for power in range(0, 8, 2 if quick else 1)]


def race_grains(
    baseline: Alternative, others: Sequence[Alternative], grains: Mapping[str, int | None], threads: int, *, quick: bool
) -> Raced:
    """`grains` has the grain of each alternative, by its name."""
    alternatives = [replace(baseline, name=BASELINE), *others]
    effort = Effort(SECONDS_PER_SIZE, 0, rounds_needed(len(others)) * (2 if quick else 4), STRETCH_SECONDS)
    timed = race(alternatives, effort, control=Control([threads], sample(baseline, 1)[0]))
    rows = []
    for name in (alternative.name for alternative in alternatives):
        ratio = timed.ratio(name, BASELINE, len(others))
        verdict = "baseline" if name == BASELINE else ratio.verdict if timed.cores_were_free else "inconclusive"
        seconds = timed.samples[name].typical_seconds
        rows.append({"name": name, "grain": grains[name], "seconds": seconds, **asdict(ratio), "verdict": verdict})
    return Raced(rows, timed.saved(), timed.cores_were_free)


def tally(rows: Sequence[Row], threads: int, size_name: str) -> str:
    verdicts = [row["verdict"] for row in rows if row["verdict"] != "baseline"]
    return (
        f"Of {plural(len(verdicts), 'pair')} of grain and {size_name} on {threads} threads, "
        f"{verdicts.count('faster')} beat one thread, {verdicts.count('slower')} lose to it, "
        f"{verdicts.count('same')} match it and {verdicts.count('inconclusive')} are undecided."
    )


def is_decided(row: Row) -> bool:
    return row["verdict"] in ("faster", "slower", "same")


def was_timed(row: Row) -> bool:
    return is_decided(row) or row["verdict"] == "inconclusive"
