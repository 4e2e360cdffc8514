"""Reading searches out of a log in OpenFold's wording."""

import re
from dataclasses import dataclass, field

from kernelscope.errors import UsageError, shorten
from kernelscope.quantities import format_bytes, parse_count
from kernelscope.results.probe import Probe

MAX_LOG_BYTES = 16 * 2**20
MAX_NAME_CHARACTERS = 300

_NUMBER = r"(?P<size>\d{1,3}(?:[,_]\d{3})+|\d{1,20})"
_START = re.compile(rf"tuning chunk size for (?P<name>.{{1,{MAX_NAME_CHARACTERS}}}?) between \d", re.IGNORECASE)
_PROBE = re.compile(rf"chunk size {_NUMBER} is (?P<negated>not )?viable for (?P<name>.+)", re.IGNORECASE)
_PICK = re.compile(rf"selected chunk size {_NUMBER} for (?P<name>.+)", re.IGNORECASE)
_DAMAGED = re.compile(r"chunk size .{0,40}viable|selected chunk size|tuning chunk size for", re.IGNORECASE)
_RANK = re.compile(r"\brank[ :=_]{0,2}(\d+)", re.IGNORECASE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")

FORMS = (
    "`Tuning chunk size for NAME between 4 and 1024`, `Chunk size 256 is viable for NAME` (or `is not viable`) and "
    "`Selected chunk size 128 for NAME`"
)


@dataclass
class LoggedSearch:
    name: str
    probes: list[Probe] = field(default_factory=list)
    pick: int | None = None
    whole: bool = True  # its first probes are not missing


def probe_of(size: int, fitted: bool) -> Probe:
    return Probe(size, "fits" if fitted else "out_of_memory")


class _Reader:
    def __init__(self) -> None:
        self.searches: list[LoggedSearch] = []
        self._open: dict[tuple[str, str], LoggedSearch] = {}  # by rank and name
        self._restarted: set[tuple[str, str]] = set()

    def read(self, line: str, number: int) -> None:
        match = _START.search(line) or _PROBE.search(line) or _PICK.search(line)
        if not match:
            if _DAMAGED.search(line):
                raise UsageError(
                    f"Line {number} of the log is cut off or garbled: {shorten(line)!r}. Expected {FORMS}."
                )
            return
        if _DAMAGED.search(line, match.start("name")):
            raise UsageError(f"Line {number} of the log holds several messages. Give each a line of its own.")
        tagged = _RANK.search(line, 0, match.start())
        rank, name = tagged[1] if tagged else "", match["name"][:MAX_NAME_CHARACTERS]
        if match.re is _START:
            if (key := (rank, name.lower())) in self._open:
                self._restarted.add(key)
            self._begin(rank, name, whole=True)
            return
        key = self._key(rank, name.lower())
        if key not in self._open:
            if key in self._restarted:
                raise UsageError(
                    f"Line {number} of the log belongs to one of several overlapping searches for {shorten(name)}, "
                    "whose probes cannot be told apart. Keep the lines of one process, each once."
                )
            self._begin(rank, name, whole=False)
        size = parse_count(match["size"].replace(",", ""), f"The size on line {number} of the log")
        if match.re is _PICK:
            self._open.pop(key).pick = size
        else:
            self._open[key].probes.append(probe_of(size, not match["negated"]))

    def _key(self, rank: str, text: str) -> tuple[str, str]:
        """A logger may put more after the name, such as a closing quote or a file's name."""
        for end in [len(text), *(mark.start() for mark in reversed(list(re.finditer(r"""[\s"',;|]|\.$""", text))))]:
            if (rank, text[:end]) in self._open or (rank, text[:end]) in self._restarted:
                return rank, text[:end]
        return rank, text

    def _begin(self, rank: str, name: str, *, whole: bool) -> None:
        self.searches.append(LoggedSearch(f"{name} (rank {rank})" if rank else name, whole=whole))
        self._open[rank, name.lower()] = self.searches[-1]


def read_log(text: str) -> list[LoggedSearch]:
    if len(text) > MAX_LOG_BYTES:
        raise UsageError(f"The log is over the limit of {format_bytes(MAX_LOG_BYTES)}. Keep its lines on chunk sizes.")
    reader, text = _Reader(), text.encode(errors="replace").decode()  # no figure can draw a lone surrogate
    for number, line in enumerate(text.splitlines(), 1):
        if "chunk" in line.lower():
            reader.read(" ".join(_COLOUR.sub("", line).split()), number)
    if not reader.searches:
        raise UsageError(
            f"No search was found in {shorten(text[:80])!r}. Give a log, or the path of one in UTF-8, with lines such "
            f"as {FORMS}."
        )
    return reader.searches
