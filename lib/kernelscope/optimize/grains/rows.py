"""The rows of a map of grain against size, for the user's kernel or for ours, and the words for them."""

from collections.abc import Sequence
from typing import Any

from kernelscope.quantities import plural
from kernelscope.results.finding import Untested

BASELINE = "one thread"

NO_THREADS = "Nothing could be decided about threads."
ONE_THREAD_ONLY = Untested("grains", "comparing them with one thread needs at least two threads.")

Row = dict[str, Any]


def powers_of_four(quick: bool) -> list[int]:
    return [4**power for power in range(0, 8, 2 if quick else 1)]


def tally(rows: Sequence[Row], threads: int, size_name: str) -> str:
    if not any(map(is_decided, rows)):
        return "No timing was decided."
    verdicts = [row["verdict"] for row in rows if row["verdict"] != "baseline"]
    return (
        f"Of {plural(len(verdicts), 'pair')} of grain and {size_name} timed on {threads} threads, "
        f"{verdicts.count('faster')} beat one thread, {verdicts.count('slower')} lost to it, "
        f"{verdicts.count('same')} matched it and {verdicts.count('inconclusive')} stayed undecided."
    )


def is_decided(row: Row) -> bool:
    return row["verdict"] in ("faster", "slower", "same")


def was_timed(row: Row) -> bool:
    return is_decided(row) or row["verdict"] == "inconclusive"
