"""Which size to probe next, and which to pick."""

import math
from collections.abc import Callable, Mapping

from kernelscope.tuner.bisection import most_probes, nearest_allowed
from kernelscope.tuner.prober import Prober

# The full calls that `fastest` may make.
CHUNKED_CALLS = 4
OPAQUE_CALLS = 12

# Of an opaque function's calls, these are kept back from the climb to decide among the best sizes.
DECIDING_CALLS = 3

# The first full call is at most this large. Far smaller chunks spend most of their time on overhead.
MODEST_SIZE = 16

# Times within this factor of the best count as tied.
TIE = 1.1

# A size this much slower than the best, in a single rough timing, is out of the running.
CLEARLY_SLOWER = 1.6
CONTENDER = 1.3

# One stall can spoil a rough timing, so this many sizes are raced even if some look slow.
RACED = 6

# The user's own candidates may lie so close together that it takes further races to narrow them down.
MAX_RACES = 3


def bisect(prober: Prober) -> int | None:
    """The largest size that fits, in at most ceil(log2(candidates)) + 1 probes.

    With no budget the spare probe goes to the top, which often fits. With one it goes to a modest size, since an
    overcommitted CPU allocation does not fail: it gets the process killed.
    """
    allowance = most_probes(len(prober.sizes))
    while sizes := [size for size in prober.bounds.undecided(prober.sizes) if prober.allowed(size)]:
        if prober.bounds.failed:
            wish, reason = len(sizes) // 2, "halves the sizes still open"
        elif prober.budget is None:
            wish, reason = len(sizes) - 1, "the largest candidate, which settles the search if it fits"
        elif not prober.trace:
            wish, reason = sum(size < MODEST_SIZE for size in sizes[:-1]) - 1, "a modest size, to predict from"
        elif len(prober.forecast.peaks) < 2:
            wish, reason = sum(map(prober.safe, sizes)) - 1, "a second size, to predict from"
        else:
            wish, reason = len(sizes) - 1, "towards the largest size predicted to fit"
        prober.probe(sizes[nearest_allowed(wish, len(sizes), allowance - len(prober.trace))], "fit", reason)
    return prober.bounds.low


def search(prober: Prober, objective: str) -> int | None:
    """The pick under a budget, or None if nothing fits."""
    least = prober.choices.minimum
    first = prober.probe(least, "memory", "the first few chunks of the smallest size", race=[least], scout=True)
    if first.outcome in ("over_budget", "out_of_memory"):
        return None
    if prober.rows is not None and prober.regular:
        if (pick := _search_chunked(prober, objective)) is not None:
            return pick
        # The rehearsals misled, so only full calls count from here on.
        prober.forecast.keep_only({probe.size for probe in prober.trace if probe.full})
        prober.estimates.clear()
    return _search_opaque(prober, objective, first.peak_bytes or 0)


def _best_times(prober: Prober) -> dict[int, float]:
    """Noise only ever adds time, and there are too few calls for a median."""
    return {size: min(times) for size, times in prober.times.items() if size not in prober.bounds.failed}


def _past_the_best(times: Mapping[int, float]) -> bool:
    last_two = [times[size] for size in sorted(times)[-2:]]
    return len(times) > 2 and min(last_two) > CLEARLY_SLOWER * min(times.values())


def _climb(prober: Prober, reached: int, top: int, step: Callable[[int], bool], done: Callable[[], bool]) -> int:
    """Go up from a size that fits, skipping sizes only where even quadratic growth would stay within the budget."""
    while not done() and (sizes := [size for size in prober.sizes if reached < size <= top and prober.allowed(size)]):
        stride = max(2, len(sizes) // 3)
        size = max(filter(prober.safe, sizes[:stride]), default=sizes[0])
        reached = size if step(size) else reached
    return reached


def _climb_in_full(prober: Prober, done: Callable[[], bool]) -> None:
    def step(size: int) -> bool:
        known = sorted(prober.forecast.peaks)
        between = [s for s in prober.sizes if len(known) == 2 and known[0] < s < known[1] < size and prober.allowed(s)]
        if between and not prober.safe(size):
            prober.probe(between[-1], "memory", "a third size, to see whether the peak curves upwards")
            return False
        return prober.probe(size, "fit", "a step up, not predicted over budget").fitted

    _climb(prober, prober.bounds.low or 0, prober.choices.maximum, step, done)


def _second_size(prober: Prober, pick: int) -> None:
    smaller = [size for size in prober.sizes if size < pick and prober.allowed(size)]
    if smaller and len(prober.seen) < 2:
        prober.probe(smaller[-1], "memory", "a second size, to compare the outputs")


def _search_chunked(prober: Prober, objective: str) -> int | None:
    def step(size: int) -> bool:
        return prober.probe(size, "memory", "single chunks, not predicted over budget", race=[size]).fitted

    def done() -> bool:
        return not prober.regular or (objective == "fastest" and _past_the_best(prober.estimates))

    # A chunk of more than half the rows is most of a full call, and has a peak of another make.
    half = (prober.rows or 0) // 2
    reached = _climb(prober, prober.choices.minimum, half, step, done)
    if not prober.regular:
        return None
    beyond = [size for size in prober.sizes if size > reached and not done() and prober.allowed(size)]
    if objective == "fastest":
        return _decide(prober, _shortlist(prober, reached, beyond))
    if prober.bounds.low is None and not prober.probe(reached, "fit", "confirms the prediction").fitted:
        return None
    _climb_in_full(prober, lambda: False)
    _second_size(prober, prober.bounds.low or 1)
    return prober.bounds.low


def _shortlist(prober: Prober, reached: int, beyond: list[int]) -> list[int]:
    """The sizes worth a full call, best first. `beyond` are too large to rehearse."""
    rough = dict(prober.estimates)
    if not rough:
        return [*beyond, reached]

    def outlook(size: int) -> float:
        below, above = max(s for s in rough if s <= size), min((s for s in rough if s >= size), default=max(rough))
        return (rough[below] * rough[above]) ** 0.5 if max(rough[below], rough[above]) > 0 else 0

    ranked = sorted((size for size in prober.sizes if size <= reached and prober.allowed(size)), key=outlook)
    field, raced = sorted(ranked), sorted(ranked[:RACED])
    for _ in range(MAX_RACES):
        reason = f"single chunks of sizes {', '.join(map(str, raced))}, in turns"
        if len(raced) <= 2 or not prober.probe(raced[-1], "time", reason, race=raced).fitted:
            break
        prober.estimates = rough = {size: prober.estimates[size] for size in raced}
        ranked = sorted(raced, key=outlook)
        raced = _close_to(ranked[0], raced, field)
    ties = [size for size in ranked if outlook(size) <= TIE * outlook(ranked[0])]
    if reached in ties:
        return [ranked[0], *beyond[::-1], *ranked[1:2]][: CHUNKED_CALLS - 1]
    return ranked[: max(2, min(len(ties), CHUNKED_CALLS - 1))]


def _close_to(best: int, raced: list[int], sizes: list[int]) -> list[int]:
    """The field of another race, if sizes closer to the best than a factor of two were left out of the last."""
    below = max([best / 2, *(size for size in raced if size < best)])
    above = min([best * 2, *(size for size in raced if size > best)])
    left_out = [size for size in sizes if below < size < above and size != best]
    if not left_out:
        return []
    spread = left_out[:: math.ceil(len(left_out) / RACED)]
    return sorted({best, *spread, *(size for size in raced if size in (below, above))})


def _decide(prober: Prober, shortlist: list[int]) -> int | None:
    for size in shortlist:
        if prober.allowed(size) and prober.full_calls < CHUNKED_CALLS:
            fitted = prober.probe(size, "time", "shortlisted on single chunks").fitted
            if not fitted and not prober.times:
                return None
    return _repeat_contenders(prober, CHUNKED_CALLS)


def _repeat_contenders(prober: Prober, calls: int) -> int | None:
    while prober.full_calls < calls and len(times := _best_times(prober)) > 1:
        ranked = sorted(times, key=times.__getitem__)
        # A size that was timed once may have met a stall, or paid for a first use.
        unlucky = [s for s in ranked if len(prober.times[s]) == 1 and times[s] <= CLEARLY_SLOWER * times[ranked[0]]]
        close = [size for size in ranked[:3] if size in unlucky or times[size] <= CONTENDER * times[ranked[0]]]
        if len(close) < 2:
            break
        prober.probe(min(close, key=lambda size: len(prober.times[size])), "time", "close to the fastest so far")
    times = _best_times(prober)
    return min(times, key=times.__getitem__, default=prober.bounds.low)


def _first_size(prober: Prober, scouted: int) -> int:
    """A modest size that the first chunks of the least size, and if need be of size 2, show to be within budget."""
    budget, least = prober.budget or 0, prober.choices.minimum
    sizes = [size for size in prober.sizes if size <= MODEST_SIZE and prober.allowed(size)]
    size = max((size for size in sizes if size * scouted <= budget * least), default=least)
    if least == 1 and size < 4 and {2, 4} <= set(sizes) and not prober.trace[-1].full:
        second = prober.probe(2, "memory", "the first few chunks, for the cost of a row", scout=True)
        per_row = max(0, (second.peak_bytes or 0) - scouted)
        # The square allows for growth that is not linear, and for what the rest of the call adds.
        affordable = [size for size in sizes if size <= 2 or scouted + per_row * size**2 / 2 <= budget]
        size = max(affordable) if second.fitted else 1
    return size


def _search_opaque(prober: Prober, objective: str, scouted: int) -> int | None:
    if not prober.bounds.fitted and not any(probe.full for probe in prober.trace):
        size = _first_size(prober, scouted)
        if size not in prober.bounds.fitted:
            prober.probe(size, "fit", "a modest size, to predict from")
    least, bounds = prober.choices.minimum, prober.bounds
    if bounds.low is None and (least in bounds.failed or not prober.probe(least, "fit", "the least").fitted):
        return None
    low = bounds.low or least
    smaller, larger = [size for size in prober.sizes if size < low], [size for size in prober.sizes if size > low]
    if len(prober.forecast.peaks) < 2 and smaller and larger and not prober.safe(max(2 * low, larger[0])):
        prober.probe(_nearest(low / 2, smaller), "memory", "a second size, to predict from")
    if objective == "largest":
        _climb_in_full(prober, lambda: False)
        _second_size(prober, prober.bounds.low or 1)
        return prober.bounds.low

    def done() -> bool:
        return prober.full_calls >= OPAQUE_CALLS - DECIDING_CALLS or _past_the_best(_best_times(prober))

    _climb_in_full(prober, done)
    while prober.full_calls < OPAQUE_CALLS and (size_next := _untimed_neighbour(prober)):
        prober.probe(size_next, "time", "next to the fastest so far")
    return _repeat_contenders(prober, OPAQUE_CALLS)


def _untimed_neighbour(prober: Prober) -> int | None:
    """Above or below the fastest size, halfway to the next that was timed, and about a factor of two away at most.

    The side with the wider range of untimed sizes comes first.
    """
    times = _best_times(prober)
    best = min(times, key=times.__getitem__, default=prober.bounds.low or prober.choices.minimum)
    above = min((size for size in times if size > best), default=math.inf)
    below = max((size for size in times if size < best), default=0)
    larger = [size for size in prober.sizes if best < size < above and prober.allowed(size)]
    smaller = [size for size in prober.sizes if below < size < best and prober.allowed(size)]
    if larger and (not smaller or larger[-1] / best >= best / smaller[0]):
        return _nearest(min(2 * best, math.sqrt(best * above)), larger)
    if smaller:
        return _nearest(max(best / 2, math.sqrt(best * below)), smaller)
    return best if best not in times and prober.allowed(best) else None


def _nearest(wish: float, sizes: list[int]) -> int:
    return min(sizes, key=lambda size: abs(math.log(size / wish)))


def tied_range(prober: Prober, pick: int) -> list[int]:
    """The run of timed sizes around the pick that took about as long. A few calls make this an estimate."""
    times, estimates = _best_times(prober), prober.estimates
    tied = {size: estimates[size] <= TIE * estimates[pick] for size in estimates if pick in estimates}
    tied |= {size: seconds <= TIE * times[pick] for size, seconds in times.items() if pick in times}
    slower = [size for size, is_tied in tied.items() if not is_tied or not prober.allowed(size)]
    run = [size for size in [pick, *tied] if not any(min(size, pick) <= s <= max(size, pick) for s in slower)]
    return [min(run, default=pick), max(run, default=pick)]
