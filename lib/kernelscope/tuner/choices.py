"""The keyword that a search sets, and the sizes that it may give it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kernelscope.call.keywords import parse_keyword
from kernelscope.errors import UsageError
from kernelscope.quantities import parse_count, parse_counts
from kernelscope.tuner.bisection import candidates

DEFAULT_ARGUMENT = "chunk_size"
DEFAULT_MAX_CHUNK_SIZE = 1024

# Chunks this small are several for nearly any input, and a dimension this short is seldom the one in chunks.
SMALL_SIZE = 4


@dataclass(frozen=True)
class Choices:
    """`listed` are the user's own sizes, ascending. Without any, the powers of two between the limits are used."""

    maximum: int
    minimum: int = 1
    listed: tuple[int, ...] = ()
    argument: str = DEFAULT_ARGUMENT

    def sizes(self, rows: int | None = None) -> list[int]:
        """Every size from the row count up is the same call, so only the first of those is kept."""
        if not self.listed:
            return candidates(self.maximum, rows, self.minimum)
        smaller = sum(rows is None or size < rows for size in self.listed)
        return list(self.listed[: smaller + 1])


def parse_choices(argument: object, sizes: Iterable[int] | None, maximum: int | None) -> Choices:
    name = parse_keyword(argument, "argument")
    if sizes is None:
        top = DEFAULT_MAX_CHUNK_SIZE if maximum is None else parse_count(maximum, "max_chunk_size")
        return Choices(top, argument=name)
    if maximum is not None:
        raise UsageError("Give either candidates or max_chunk_size. The largest candidate is the maximum.")
    if isinstance(sizes, Mapping | bytes):
        raise UsageError(f"candidates takes a list of sizes, such as [48, 96, 192], not a {type(sizes).__name__}.")
    listed = sorted(set(parse_counts(sizes, "candidates")))
    return Choices(listed[-1], listed[0], tuple(listed), name)


def spoken(argument: str) -> str:
    """As a sentence names it."""
    return "the chunk size" if argument == DEFAULT_ARGUMENT else argument
