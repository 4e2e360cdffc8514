"""Counts, lists, byte sizes and times: read as people type them, and written for people to read."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from itertools import islice
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from kernelscope.errors import UsageError, shorten

MAX_LIST_LENGTH = 200
MAX_COUNT = 2**40
MAX_RANGES_NAMED = 4

MAX_NAMED = 3


def _quoted(value: object) -> str:
    return shorten(repr(value))


def parse_count(value: object, name: str) -> int:
    """A whole number from 1, given as a number or as text such as `1_000` or `1e6`."""
    try:
        number = Decimal(str(value.item() if hasattr(value, "item") else value).strip())
    except InvalidOperation:
        number = Decimal("NaN")
    if not number.is_finite() or number < 1 or (number <= MAX_COUNT and number % 1):
        raise UsageError(f"{name} takes whole numbers from 1, such as 64, 1_000 or 1e6, not {_quoted(value)}.")
    if number > MAX_COUNT:
        raise UsageError(f"{name}: {_quoted(value)} is over the limit of 2**40.")
    return int(number)


def parse_counts(value: Any, name: str) -> list[int]:
    """Whole numbers from a sequence, a single number, or text such as `1,2,4` or `[1, 2, 4]`."""
    if isinstance(value, str):
        if re.search(r"\d,0\d\d\b", value):
            raise UsageError(f"{name}: a comma separates values, so {_quoted(value)} is unclear. Write 1000 or 1_000.")
        value = re.findall(r"""[^\s,;'"]+""", value.strip().strip("[]()"))
    items = list(islice(value, MAX_LIST_LENGTH + 1)) if isinstance(value, Iterable) else [value]
    if len(items) > MAX_LIST_LENGTH:
        raise UsageError(f"{name} has more than the limit of {MAX_LIST_LENGTH} values. Give fewer.")
    if not items:
        raise UsageError(f"{name} is empty. Give at least one value, such as 1,2,4.")
    return [parse_count(item, name) for item in items]


def parse_bytes(value: object, name: str) -> int:
    """Bytes from a number, or from text such as `300MiB` or `1.5 GB`."""
    match = re.fullmatch(r"([\d_.]+(?:e[+-]?\d+)?)\s*([kmgt]?)(i?)b?", str(value).strip().lower())
    try:
        # pydantic would take "1,5 GB" for 1 byte and "1e9" for an exabyte, so it is asked for the unit alone.
        size = float(match[1]) * TypeAdapter(ByteSize).validate_python(f"1{match[2]}{match[3]}b") if match else 0
    except (ValueError, ValidationError):
        size = 0
    lacks_its_unit = size < 1024 and size % 1 != 0  # nobody means 1.5 bytes
    if lacks_its_unit or not 1 <= size < math.inf:
        raise UsageError(f"{name} takes a size such as 300MiB, 1.5 GB or 1e9, not {_quoted(value)}.")
    return round(size)


def parse_seconds(value: object, name: str) -> float:
    """A positive time from a number, or from text such as `30`, `30s` or `2 min`."""
    match = re.fullmatch(r"([\d_.e+-]+)\s*(ms|s|secs?|seconds?|m|mins?|minutes?)?", str(value).strip().lower())
    try:
        unit = (match and match[2]) or "s"
        seconds = float(match[1]) * (1e-3 if unit == "ms" else 60 if unit[0] == "m" else 1) if match else 0
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise UsageError(f"{name} takes a positive time such as 30, 30s or 2min, not {_quoted(value)}.")
    return seconds


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if abs(seconds) >= 0.9995 * scale:
            return f"{float(f'{seconds / scale:.3g}'):g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def format_factor(factor: float, like: float | None = None) -> str:
    """With as many decimals as suit it, or suit `like`."""
    size = like or factor
    return f"{factor:,.{2 if size < 2 else 1 if size < 100 else 0}f}"


def format_speed(ratio: float) -> str:
    """`3.4× faster`, for a time that is this share of another."""
    return f"{format_factor(1 / ratio)}× faster" if ratio < 1 else f"{format_factor(ratio)}× slower"


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{float(f'{size / scale:.3g}'):g} {unit}"
    return f"{size:.0f} B"


def format_sizes(chosen: Iterable[int], among: Sequence[int]) -> str:
    """`sizes 2 to 64 and 512`: neighbours in the ascending `among` are joined into ranges."""
    runs: list[list[int]] = []
    for size in sorted(chosen):
        if runs and among.index(size) == among.index(runs[-1][-1]) + 1:
            runs[-1].append(size)
        else:
            runs.append([size])
    return ("size " if sum(map(len, runs)) == 1 else "sizes ") + format_ranges([(run[0], run[-1]) for run in runs])


def format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    words = [f"{first:,}" if first == last else f"{first:,} to {last:,}" for first, last in ranges]
    if len(words) > MAX_RANGES_NAMED + 1:
        words[MAX_RANGES_NAMED:] = [f"{len(words) - MAX_RANGES_NAMED} more ranges up to {ranges[-1][1]:,}"]
    return join_words(words)


def join_words(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], noun: str) -> str:
    """A few by name, or the first and how many more."""
    if len(names) <= MAX_NAMED:
        return join_words(names)
    return f"{names[0]} and {plural(len(names) - 1, f'more {noun}')}"
