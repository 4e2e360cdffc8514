"""The words and fields that the findings of every check share."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kernelscope.engine.narrowing import Place
from kernelscope.quantities import join_words, plural

MAX_NAMED = 3


def some(names: Sequence[str], noun: str) -> str:
    """A few by name, or the first and how many more."""
    if len(names) <= MAX_NAMED:
        return join_words(names)
    return f"{names[0]} and {plural(len(names) - 1, f'more {noun}')}"


def cause(check: str, kind: str, place: Place | None, symptom: str = "") -> str:
    """`Finding.cause`. Where no op is known, the symptom stands in for it."""
    op = place and place.site.op
    return ":".join([check, kind, op or symptom, (place and place.site.module) or ""]).rstrip(":")


def cause_sentence(place: Place | None) -> str:
    if not place or not str(place.site):
        return ""
    if not place.site.op:
        return f" It happens {place.site.place}." if place.site.module else ""
    op = f"{place.site.op}'s backward pass" if place.backward else place.site.op
    return f" Cause: {op} {place.site.place}".rstrip() + "."


def place_data(place: Place | None) -> dict[str, Any]:
    return {name: value or None for name, value in asdict(place.site).items()} if place else {}


def sentence(text: str) -> str:
    return text.rstrip(".") + "."
