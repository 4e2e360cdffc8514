"""Which tokens the beams of a search have in common, known from the reorders alone, without reading a cache."""

from dataclasses import dataclass
from functools import lru_cache

import numpy
from numpy.typing import NDArray

# The keys and values of all layers have one history, so each answer is worked out once and then shared.
REMEMBERED = 4


@dataclass(frozen=True, eq=False)
class Lineage:
    """`origins[row, token]` is the row that the token was appended to. Tokens past its end are each row's own.

    Rows with the same origin for a token hold the same bytes there.
    """

    origins: NDArray[numpy.int32]


@lru_cache(REMEMBERED)
def unrelated(beams: int) -> Lineage:
    return Lineage(numpy.empty((beams, 0), numpy.int32))


@lru_cache(REMEMBERED)
def truncated(lineage: Lineage, tokens: int) -> Lineage:
    return Lineage(lineage.origins[:, :tokens])


@lru_cache(REMEMBERED)
def reordered(lineage: Lineage, tokens: int, index: tuple[int, ...]) -> tuple[Lineage, dict[int, tuple[int, int]]]:
    """The next lineage and, if the beam count stays, each row that changes with its source and its first new token."""
    beams, known = lineage.origins.shape
    before = numpy.empty((beams, tokens), numpy.int32)
    before[:, :known], before[:, known:] = lineage.origins, numpy.arange(beams)[:, None]
    after = before[list(index)]
    if len(index) != beams or not before.size:
        return Lineage(after), {}
    differs = after != before
    starts = differs.argmax(1).tolist()
    return Lineage(after), {row: (index[row], starts[row]) for row in differs.any(1).nonzero()[0].tolist()}
