"""The memory held inside each chunk loop, which a higher peak elsewhere in the call can hide.

Runs at different chunk sizes are laid side by side. What a call allocates outside its loops is the same in each run,
and cuts the runs into matching stretches. Within a stretch, a place in a loop is recognised by the bytes of the
last few blocks allocated there, each of which is fixed or grows with the chunk.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product, repeat
from typing import NamedTuple

# A slope that has grown by this much from one pair of sizes to the next is taken to go on growing.
CURVED = 1.2

# A block in a loop is fixed, grows with the chunk's rows, or with their square as attention within a chunk does.
POWERS = (0, 1, 2)

# Sizes are often powers of two, so one block alone is easily mistaken for another. This many in a row seldom are.
BLOCKS_OF_A_PLACE = 4


class Block(NamedTuple):
    bytes: int
    level: int  # the bytes held just after it was allocated
    rows: float  # of the `chunk_layer` call that it belongs to, and otherwise infinite


Place = tuple[int, ...]  # the bytes of a block, and of those allocated just before it
Stretch = dict[Place, list[Block]]  # what was allocated at each visit to each place


@dataclass(frozen=True)
class CallMemory:
    """The allocations of one call, in order. If it is not `full`, its loops ran only some of their chunks."""

    blocks: Sequence[Block]
    full: bool


@dataclass(frozen=True)
class Curve:
    """The bytes held at one place in the call, by chunk size. They stop growing at `rows`, where one chunk is all."""

    levels: Mapping[int, int]
    rows: float = math.inf

    def at(self, size: int) -> float:
        """Between two measured sizes, the line through them. Beyond the last, a line, or a parabola if they curve."""
        points = sorted(self.levels.items())
        below, above = [point for point in points if point[0] <= size], [point for point in points if point[0] > size]
        used = [below[-1], above[0]] if below and above else below[-3:] or above[:2]
        slopes = [max(0, (y2 - y1) / (x2 - x1)) for (x1, y1), (x2, y2) in pairwise(used)]
        last, level = used[-1]
        slope, reach = slopes[-1], min(size, max(self.rows, last))
        if len(slopes) == 2 and 0 < slopes[0] * CURVED < slope:
            slope += (slope - slopes[0]) / (last - used[0][0]) * (reach - used[1][0])
        return level + slope * (reach - last)


def _shared(runs: Mapping[int, CallMemory]) -> set[Block]:
    """The blocks from outside the loops: every run has them equally often, at the same level."""
    first, *others = (Counter(run.blocks) for run in runs.values())
    shared = {block for block, count in first.items() if all(other[block] == count for other in others)}
    # A loop's block may match another by chance, but then it has siblings of its size that do not.
    in_loops = {block.bytes for counts in (first, *others) for block in counts if block not in shared}
    return {block for block in shared if block.bytes not in in_loops}


def _stretches(run: CallMemory, shared: set[Block]) -> dict[int, Stretch]:
    """The other blocks, by how many shared ones came before them."""
    stretches: dict[int, Stretch] = {}
    passed = 0
    place: Place = ()
    for block in run.blocks:
        place = (block.bytes, *place)[:BLOCKS_OF_A_PLACE]
        if block in shared:
            passed += 1
        else:
            stretches.setdefault(passed, {}).setdefault(place, []).append(block)
    return stretches


def _top(blocks: Sequence[Block]) -> int:
    return max(block.level for block in blocks)


def _counterparts(place: Place, stretch: Mapping[int, Stretch]) -> dict[int, Place]:
    """A place of the largest size's run, in each run that has it.

    Of several ways in which its blocks might grow, it takes the one that most runs bear out, and then the mildest.
    """
    largest, second, *_ = sorted(stretch, reverse=True)

    def scaled(held: int, size: int, power: int) -> int:
        return int(held * size**power // largest**power)

    readings = []
    for powers in product(POWERS, repeat=len(place)):
        if tuple(map(scaled, place, repeat(second), powers)) in stretch[second]:
            expected = {size: tuple(map(scaled, place, repeat(size), powers)) for size in stretch}
            readings.append({size: other for size, other in expected.items() if other in stretch[size]})
    return max(readings, key=lambda found: (len(found), _top(stretch[second][found[second]])), default={})


def _counts(stretch: Stretch) -> Counter[int]:
    """How often a block of each size was allocated."""
    return Counter(place[0] for place, blocks in stretch.items() for _ in blocks)


def _most_rows(places: Mapping[int, Place], counts: Mapping[int, Counter[int]]) -> float:
    """A bound on the rows of a loop that ran in full: each of its chunks allocates each of its blocks at least once."""
    largest, size, *_ = sorted(places, reverse=True)
    if counts[size].total() <= counts[largest].total():
        return math.inf  # there is no sign of a loop
    bounds = []
    for held, grown in zip(places[size], places[largest], strict=False):
        if (chunks := counts[size][held]) > counts[largest][held]:
            last_chunk = size
            if held * largest == grown * size:  # a shorter last chunk would have left a block of whole rows
                shorter = (divmod(other * size, held) for other in counts[size] if other < held)
                last_chunk = max((rows for rows, rest in shorter if not rest), default=0)
            bounds.append(chunks * size + last_chunk)
    return min(bounds, default=math.inf)


def _curves_of(stretch: Mapping[int, Stretch], are_full: bool) -> list[Curve]:
    """One for each place that is recognised, and one for the highest level if none of those reaches it."""
    largest, counts = max(stretch), {size: _counts(places) for size, places in stretch.items()}

    def through(places: Mapping[int, Place]) -> Curve:
        visits = {size: stretch[size][place] for size, place in places.items()}
        rows = max(block.rows for block in visits[largest])
        if are_full:
            rows = min(rows, _most_rows(places, counts))
        return Curve({size: _top(blocks) for size, blocks in visits.items()}, rows)

    curves = [through(places) for place in stretch[largest] if (places := _counterparts(place, stretch))]
    highest = through({size: _highest(places) for size, places in stretch.items()})
    if all(curve.levels[largest] < highest.levels[largest] for curve in curves):
        curves.append(highest)
    return curves


def _highest(stretch: Stretch) -> Place:
    return max(stretch, key=lambda place: _top(stretch[place]))


def loop_curves(runs: Mapping[int, CallMemory]) -> list[Curve]:
    """From runs at two or three chunk sizes, the curves of what differs between them."""
    shared = _shared(runs)
    stretches = {size: _stretches(run, shared) for size, run in runs.items()}
    curves = []
    for position in stretches[max(runs)]:
        stretch = {size: own[position] for size, own in stretches.items() if position in own}
        if len(stretch) > 1:
            curves += _curves_of(stretch, all(runs[size].full for size in sorted(stretch)[-2:]))
    return curves
