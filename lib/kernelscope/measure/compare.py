"""Which of several functions is faster, said only when the samples settle it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.errors import UsageError, shorten
from kernelscope.measure import machine
from kernelscope.measure.devices import UnsupportedDevice
from kernelscope.measure.progress import Progress, progress_bar
from kernelscope.measure.race import Race, beside_busy_cores, between_controls, race
from kernelscope.measure.state import preserved_state
from kernelscope.measure.statistics import Ratio, rounds_needed
from kernelscope.measure.threadpool import seconds_by_thread, wait_for_idle_threads
from kernelscope.measure.timing import Alternative, Clock, Effort
from kernelscope.quantities import MAX_LIST_LENGTH, format_seconds, parse_seconds, plural
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result

# The default allowance for each comparison, and how far slow functions may stretch it to get their rounds.
SECONDS_PER_COMPARISON = 0.9
STRETCH_SECONDS = 60

# A shorter measurement could lie wholly inside one disturbance.
MIN_SECONDS = 0.1

# A thread has taken part in a race if it ran for this share of it.
MIN_BUSY_SHARE = 0.1

# After a wait the cores are cold, which a longer sample dilutes.
APART_SAMPLE_SECONDS = 0.02


def compare(
    functions: Mapping[str, Callable[..., object]],
    *,
    setup: Callable[[], Any] | None = None,
    max_seconds: float | None = None,
    clock: Clock = time.perf_counter,
) -> Result:
    """Time each function against the first, in interleaved rounds.

    `setup` runs untimed before every call. A tuple that it returns is spread into arguments, None gives none, and
    anything else is the one argument. By default slow functions get the time that a verdict needs, up to a minute.

    >>> import torch
    >>> result = compare({"sort": torch.sort, "max": torch.max}, setup=lambda: torch.randn(50_000))
    >>> result.table[["name", "verdict"]].values.tolist()
    [['sort', 'baseline'], ['max', 'faster']]
    """
    _check(functions, setup)
    comparisons = len(functions) - 1
    if max_seconds is None:
        effort = Effort(SECONDS_PER_COMPARISON * comparisons, MIN_SECONDS, rounds_needed(comparisons), STRETCH_SECONDS)
    else:
        effort = Effort(parse_seconds(max_seconds, "max_seconds"), MIN_SECONDS, rounds_needed(comparisons))
    make_arguments = (lambda: _as_arguments(setup())) if setup else None
    alternatives = [Alternative(str(name), call, make_arguments) for name, call in functions.items()]
    try:
        with preserved_state(), progress_bar("compare") as progress:
            measure = partial(_race, alternatives, effort, clock, progress)
            timed, were_free = between_controls(measure) if clock is time.perf_counter else (measure(), True)
    except UnsupportedDevice as refusal:
        return not_timed("compare", ", ".join(map(str, functions)), refusal)
    return _result(timed) if were_free else beside_busy_cores(_result(timed))


def _race(alternatives: Sequence[Alternative], effort: Effort, clock: Clock, progress: Progress) -> Race:
    """A pool's threads spin after a call, and take the cores from another pool, such as NumPy's or ONNX Runtime's."""
    before, start = seconds_by_thread(), clock()

    def has_two_pools() -> bool:
        spent = [seconds - before.get(thread, 0) for thread, seconds in seconds_by_thread().items()]
        return sum(seconds > MIN_BUSY_SHARE * (clock() - start) for seconds in spent) > torch.get_num_threads()

    timed = race(
        alternatives, effort, lambda each: each.is_decided() or has_two_pools(), clock=clock, progress=progress
    )
    if has_two_pools():
        apart = [replace(each, waits=True, rewarm=True, sample_seconds=APART_SAMPLE_SECONDS) for each in alternatives]
        rest = replace(effort, max_seconds=max(effort.max_seconds - (clock() - start), MIN_SECONDS))
        timed = race(apart, rest, Race.is_decided, clock=clock, progress=progress)
        wait_for_idle_threads()  # or the control would take them for other work
    return timed


def not_timed(investigation: str, subject: str, refusal: UnsupportedDevice) -> Result:
    return Result(
        investigation=investigation,
        subject=subject,
        summary="Not timed.",
        decided=False,
        machine=machine.facts(),
        untested=[Untested("everything", str(refusal))],
    )


def _check(functions: object, setup: object) -> None:
    if not isinstance(functions, Mapping) or not 2 <= len({str(name) for name in functions}) == len(functions):
        raise UsageError(
            'compare takes a dict of at least two functions, baseline first, such as {"old": f, "new": g}, '
            f"not {shorten(repr(functions))}."
        )
    if len(functions) > MAX_LIST_LENGTH:
        raise UsageError(f"compare takes at most {MAX_LIST_LENGTH} functions, not {len(functions):,}.")
    for name, call in [*functions.items(), *([] if setup is None else [("setup", setup)])]:
        if not callable(call):
            raise UsageError(f"{name!r} is a {type(call).__name__}, not a function. Pass `lambda: f(x)`, not `f(x)`.")


def _as_arguments(made: Any) -> Sequence[Any]:
    return made if isinstance(made, tuple) else () if made is None else (made,)


def _result(timed: Race) -> Result:
    baseline, *others = rows = timed.rows()
    rounds = plural(len(timed.samples[baseline["name"]].seconds), "round")
    clauses = "; ".join(f"{row['name']} is {Ratio.of(row).against()}" for row in others)
    undecided = [row["name"] for row in others if row["verdict"] == "inconclusive"]
    return Result(
        investigation="compare",
        subject=", ".join(timed.samples),
        summary=f"Against {baseline['name']}, which takes {format_seconds(baseline['seconds'])}: {clauses}.",
        decided=len(undecided) < len(others),
        machine=machine.facts(),
        untested=[
            Untested(f"{name} against {baseline['name']}", f"not settled in {rounds}. Raise max_seconds.")
            for name in undecided
        ],
        rows=rows,
        samples=timed.saved(),
    )
