"""Three searches for the largest size that fits, on a function that runs out of memory above a given limit.

OpenFold's two are re-created from their described behaviour.
"""

from collections.abc import Callable
from dataclasses import replace
from statistics import mean
from typing import Any

from kernelscope.call.call import Call
from kernelscope.measure import machine
from kernelscope.results.result import Result
from kernelscope.tuner.audit import audit
from kernelscope.tuner.bisection import candidates
from kernelscope.tuner.choices import Choices
from kernelscope.tuner.logs import LoggedSearch, probe_of
from kernelscope.tuner.strategies import bisect
from kernelscope.tuner.tune import survey_of

Fits = Callable[[int], bool]

# The largest size that fitted in the report upstream.
REPORTED_LIMIT = 128
OLD_MINIMUM = 4


def old_search(fits: Fits, maximum: int) -> int:
    """Up to release 0.4.1, less the 4 that it added to the top size. It remembers no failure."""
    sizes = [size for size in candidates(maximum) if size >= min(OLD_MINIMUM, maximum)]
    best = 0
    trial = last = len(sizes) - 1
    while trial > best:
        best, towards = (trial, last) if fits(sizes[trial]) else (best, best)
        trial = (trial + towards) // 2
    return sizes[best]


def fixed_search(fits: Fits, maximum: int) -> int:
    """As in release 0.5.0. It keeps both bounds, and takes size 1 on trust."""
    pick, *sizes = candidates(maximum)
    index = len(sizes) - 1
    while sizes:
        pick, sizes = (sizes[index], sizes[index + 1 :]) if fits(sizes[index]) else (pick, sizes[:index])
        index = (len(sizes) - 1) // 2
    return pick


def _our_search(limit: int, maximum: int) -> LoggedSearch:
    def limited(chunk_size: int) -> None:
        if chunk_size > limit:
            raise MemoryError

    survey = survey_of(Call(limited, (), {}), None, Choices(maximum), measure=False)
    with survey.running():
        return LoggedSearch(OURS, survey.trace, bisect(survey))


THEIRS = {"OpenFold's old search": old_search, "OpenFold's fixed search": fixed_search}
OURS = "kernelscope's search"
METHODS = (*THEIRS, OURS)


def run_search(method: str, limit: int, maximum: int) -> LoggedSearch:
    if method == OURS:
        return _our_search(limit, maximum)
    search = LoggedSearch(method)

    def fits(size: int) -> bool:
        search.probes.append(probe_of(size, size <= limit))
        return size <= limit

    search.pick = THEIRS[method](fits, maximum)
    return search


def three_searches(maximum: int, limit: int = REPORTED_LIMIT) -> Result:
    """The audit of OpenFold's two searches and ours, where sizes up to `limit` fit."""
    result = audit([run_search(method, limit, maximum) for method in METHODS], f"sizes up to {limit:,} fit")
    marked = [replace(each, data=each.data | {"lesson": not each.key.endswith(OURS)}) for each in result.findings]
    return replace(result, findings=marked)


def searches_at_every_limit(maximum: int) -> Result:
    """Limits between two candidates give the same search as the lower one, and 0 means that nothing fits."""
    rows: list[dict[str, Any]] = []
    for method in METHODS:
        for limit in [0, *candidates(maximum)]:
            search = run_search(method, limit, maximum)
            wasted = sum(bool(row["waste"]) for row in audit([search], method).rows)
            counts = {"probes": len(search.probes), "wasted": wasted}
            rows.append(
                {"name": method, "limit": limit, **counts, "pick": search.pick, "right": (search.pick or 0) == limit}
            )
    clauses = []
    for method in METHODS:
        own = [row for row in rows if row["name"] == method]
        clauses.append(
            f"{method} makes {mean(row['probes'] for row in own):.1f} probes on average, wastes "
            f"{sum(row['wasted'] for row in own)} in all, and is right for {sum(row['right'] for row in own)} of "
            f"{len(own)} limits."
        )
    return Result(
        investigation="search_costs",
        subject=f"every limit, with a maximum of {maximum:,}",
        summary=" ".join(clauses),
        decided=True,
        machine=machine.facts(),
        rows=rows,
    )
