"""Which size to probe next. A search ends with the size that the cost model favours, or None if nothing fits."""

import math
from collections.abc import Callable, Mapping

from kernelscope.tuner.bisection import most_probes, nearest_allowed
from kernelscope.tuner.survey import Survey

# The probes in full that `fastest` may make of a function with its own loop, and those of them on the way up.
OPAQUE_CALLS, CLIMBING_CALLS = 12, 9

# Through `chunk_layer`, as many sizes go on to full calls as take about this long together, up to this many.
SHORTLIST_SECONDS, SHORTLISTED = 0.5, 4

# The first full call is at most this large. Far smaller chunks spend most of their time on overhead.
MODEST_SIZE = 16

# Times within this factor of the best count as tied.
TIE = 1.1

# A size this much slower than the best, in a single rough timing, is out of the running.
CLEARLY_SLOWER = 1.6

# The neighbours of any size within this factor of the best are timed too.
CONTENDER = 1.3

# One stall can spoil a rough timing, so this many sizes are raced even if some look slow.
RACED = 6


def bisect(survey: Survey) -> int | None:
    """The largest size that fits, in at most ceil(log2(candidates)) + 1 probes.

    With no budget the spare probe goes to the top, which often fits. With one it goes to a modest size, since an
    overcommitted CPU allocation does not fail: it gets the process killed.
    """
    allowance = most_probes(len(survey.sizes))
    while sizes := [size for size in survey.bounds.undecided(survey.sizes) if survey.allowed(size)]:
        if survey.bounds.failed:
            wish, reason = len(sizes) // 2, "halves the sizes still open"
        elif survey.budget is None:
            wish, reason = len(sizes) - 1, "the largest candidate, which settles the search if it fits"
        elif not survey.trace:
            wish, reason = sum(size < MODEST_SIZE for size in sizes[:-1]) - 1, "a modest size, to predict from"
        elif len(survey.forecast.peaks) < 2:
            wish, reason = sum(map(survey.safe, sizes)) - 1, "a second size, to predict from"
        else:
            wish, reason = len(sizes) - 1, "towards the largest size predicted to fit"
        survey.probe(sizes[nearest_allowed(wish, len(sizes), allowance - len(survey.trace))], "fit", reason)
    return survey.bounds.low


def search(survey: Survey, objective: str) -> int | None:
    least = survey.choices.minimum
    first = survey.probe(least, "memory", "the first few chunks of the smallest size", race=[least], scouts=True)
    if first.outcome in ("over_budget", "out_of_memory"):
        return None
    if survey.rows is not None and survey.regular:
        if (pick := _search_chunked(survey, objective)) is not None:
            return pick
        # The rehearsals misled, so only full calls count from here on.
        survey.forecast.keep_only({probe.size for probe in survey.trace if probe.full})
        survey.estimates.clear()
    return _search_opaque(survey, objective, first.peak_bytes or 0)


def _fastest(survey: Survey) -> int | None:
    return min(survey.times, key=survey.times.__getitem__, default=None)


def _past_the_best(times: Mapping[int, float]) -> bool:
    last_two = [times[size] for size in sorted(times)[-2:]]
    return len(times) > 2 and min(last_two) > CLEARLY_SLOWER * min(times.values())


def _climb(survey: Survey, reached: int, top: int, step: Callable[[int], bool], done: Callable[[], bool]) -> int:
    """Go up from a size that fits, skipping sizes only where even quadratic growth would stay within the budget."""
    while not done() and (sizes := [size for size in survey.sizes if reached < size <= top and survey.allowed(size)]):
        stride = max(2, len(sizes) // 3)
        size = max(filter(survey.safe, sizes[:stride]), default=sizes[0])
        reached = size if step(size) else reached
    return reached


def _climb_in_full(survey: Survey, done: Callable[[], bool]) -> None:
    def step(size: int) -> bool:
        known = sorted(survey.forecast.peaks)
        between = [s for s in survey.sizes if len(known) == 2 and known[0] < s < known[1] < size and survey.allowed(s)]
        if between and not survey.safe(size):
            survey.probe(between[-1], "memory", "a third size, to see whether the peak curves upwards")
            return False
        return survey.probe(size, "fit", "a step up, not predicted over budget").fitted

    _climb(survey, survey.bounds.low or 0, survey.choices.maximum, step, done)


def _search_chunked(survey: Survey, objective: str) -> int | None:
    def step(size: int) -> bool:
        return survey.probe(size, "memory", "single chunks, not predicted over budget", race=[size]).fitted

    def done() -> bool:
        return not survey.regular or (objective == "fastest" and _past_the_best(survey.estimates))

    # A chunk of more than half the rows is most of a full call, and has a peak of another make.
    half = (survey.rows or 0) // 2
    reached = _climb(survey, survey.choices.minimum, half, step, done)
    if not survey.regular:
        return None
    beyond = [size for size in survey.sizes if size > reached and not done() and survey.allowed(size)]
    if objective == "fastest":
        return _in_full(survey, _shortlist(survey, reached, beyond))
    if survey.bounds.low is None and not survey.probe(reached, "fit", "confirms the prediction").fitted:
        return None
    _climb_in_full(survey, lambda: False)
    return survey.bounds.low


def _shortlist(survey: Survey, reached: int, beyond: list[int]) -> list[int]:
    """The sizes worth a full call, best first. `beyond` are too large to rehearse."""
    if not (rough := survey.estimates):
        return [*beyond, reached]
    while size := _untimed_neighbour(survey, rough, reached):
        survey.probe(size, "time", "single chunks, next to one of the fastest", race=[size])
        if size not in rough:
            break
    raced = sorted(sorted(filter(survey.allowed, rough), key=rough.__getitem__)[:RACED])
    if len(raced) > 1:
        survey.probe(raced[-1], "time", f"single chunks of sizes {', '.join(map(str, raced))}, in turns", race=raced)
    ranked = sorted(raced, key=rough.__getitem__) or [reached]
    affordable = int(SHORTLIST_SECONDS / max(rough[ranked[0]], 1e-9))
    may_gain_beyond = rough[reached] <= TIE * rough[ranked[0]]
    return [*ranked[: max(1, min(affordable, SHORTLISTED))], *(beyond if may_gain_beyond else [])]


def _in_full(survey: Survey, shortlist: list[int]) -> int | None:
    for size in filter(survey.allowed, shortlist):
        if not survey.probe(size, "time", "shortlisted on single chunks").fitted and not survey.times:
            break
    return _fastest(survey)


def _first_size(survey: Survey, scouted: int) -> int:
    """A modest size that the first chunks of the least size, and if need be of size 2, show to be within budget."""
    budget, least = survey.budget or 0, survey.choices.minimum
    sizes = [size for size in survey.sizes if size <= MODEST_SIZE and survey.allowed(size)]
    size = max((size for size in sizes if size * scouted <= budget * least), default=least)
    if least == 1 and size < 4 and {2, 4} <= set(sizes) and not survey.trace[-1].full:
        second = survey.probe(2, "memory", "the first few chunks, for the cost of a row", scouts=True)
        per_row = max(0, (second.peak_bytes or 0) - scouted)
        # The square allows for growth that is not linear, and for what the rest of the call adds.
        affordable = [size for size in sizes if size <= 2 or scouted + per_row * size**2 / 2 <= budget]
        size = max(affordable) if second.fitted else 1
    return size


def _search_opaque(survey: Survey, objective: str, scouted: int) -> int | None:
    if not survey.bounds.fitted and not any(probe.full for probe in survey.trace):
        size = _first_size(survey, scouted)
        if size not in survey.bounds.fitted:
            survey.probe(size, "fit", "a modest size, to predict from")
    least, bounds = survey.choices.minimum, survey.bounds
    if bounds.low is None and (least in bounds.failed or not survey.probe(least, "fit", "the least").fitted):
        return None
    low = bounds.low or least
    smaller, larger = [size for size in survey.sizes if size < low], [size for size in survey.sizes if size > low]
    if len(survey.forecast.peaks) < 2 and smaller and larger and not survey.safe(max(2 * low, larger[0])):
        survey.probe(_nearest(low / 2, smaller), "memory", "a second size, to predict from")
    if objective == "largest":
        _climb_in_full(survey, lambda: False)
        return survey.bounds.low

    def done() -> bool:
        return survey.full_calls >= CLIMBING_CALLS or _past_the_best(survey.times)

    _climb_in_full(survey, done)
    while survey.full_calls < OPAQUE_CALLS and (near := _untimed_neighbour(survey, survey.times, survey.sizes[-1])):
        survey.probe(near, "time", "next to one of the fastest")
    return _fastest(survey)


def _untimed_neighbour(survey: Survey, times: Mapping[int, float], top: int) -> int | None:
    """Of the fastest size, and then of those close to it.

    It lies halfway to the next size that was timed, and about a factor of two away at most. The wider gap comes first.
    """
    untimed = [size for size in survey.sizes if size <= top and size not in times and survey.allowed(size)]
    for best in sorted(times, key=times.__getitem__):
        if times[best] > CONTENDER * min(times.values()):
            break
        above = min((size for size in times if size > best), default=math.inf)
        below = max((size for size in times if size < best), default=0)
        larger, smaller = [s for s in untimed if best < s < above], [s for s in untimed if below < s < best]
        if larger and (not smaller or larger[-1] / best >= best / smaller[0]):
            return _nearest(min(2 * best, math.sqrt(best * above)), larger)
        if smaller:
            return _nearest(max(best / 2, math.sqrt(best * below)), smaller)
    return None


def _nearest(wish: float, sizes: list[int]) -> int:
    return min(sizes, key=lambda size: abs(math.log(size / wish)))
