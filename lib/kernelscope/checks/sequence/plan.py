"""Which readings of a sequence are tried."""

from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import accumulate, cycle, takewhile
from typing import TypeVar

from kernelscope.call.subject import Subject
from kernelscope.checks.sequence.variants import Decoded, Reading, Way
from kernelscope.engine.dimensions.sequence import Tokens

# How many tokens are decoded one at a time, and how many are changed to see what depends on them.
STEPS, STEPS_OF_LARGE = 64, 6
CHANGED, CHANGED_OF_LARGE = 24, 4

# `generate` is slow, and after its first few steps it only repeats what a loop of ours does.
GENERATED = 4

UNEVEN = (3, 1, 2, 5)
PADDING = 3
MAX_DOCUMENTS = 4

# A decoder gets at least this many tokens, however short the example is.
MIN_DECODED = 8

R = TypeVar("R", bound=Reading)


def reading(whole: Tokens, kind: type[R]) -> R:
    return kind(**{field.name: getattr(whole, field.name) for field in fields(Tokens)})


def tokens_to_change(subject: Subject, length: int) -> list[int]:
    """Evenly spread, and the second, which is the first that a wrong mask lets through."""
    count = min(length, CHANGED_OF_LARGE if subject.is_large else CHANGED)
    return sorted({min(1, length - 1), *(round(at * (length - 1) / max(1, count - 1)) for at in range(count))})


def causal(whole: Reading, leaked: int | None, can_cut: bool) -> Iterator[Reading]:
    """`leaked` is a token that an earlier position was seen to depend on."""
    length, step = whole.span[1], whole.sequence.step
    places = (leaked or 0, length // 2, length - 1)
    for at in filter(None, dict.fromkeys(place // step * step for place in places)):
        yield replace(whole, changed=(at, length), kept=(0, at), label=f"with other tokens from position {at} on")
    at = length // 2 // step * step
    if whole.sequence.mask and not whole.sequence.real and 0 < at < length - 1:  # a mask of ones may take another path
        label = f"with padding at the end, and other tokens from position {at} on"
        yield replace(whole, changed=(at, length), kept=(0, at), ends_in_padding=True, label=label)
    is_emptied = any(start >= at for start, _ in whole.sequence.real)
    if can_cut and at and not is_emptied:
        yield replace(whole, span=(0, at), against=whole.span, kept=(0, at), label=f"cut off after {at} tokens")


def causal_when_longer(whole: Reading, length: int) -> Reading:
    """A model may work in chunks only from some length on. An odd place lies inside one."""
    at = (length // whole.sequence.step * 3 // 4 | 1) * whole.sequence.step
    label = f"with other tokens from position {at} on, of {length}"
    return replace(whole, span=(0, length), changed=(at, length), kept=(0, at), is_one_document=True, label=label)


def packed(subject: Subject, whole: Reading) -> Iterator[Reading]:
    """The later documents first, since in a causal model the first is right whatever follows it."""
    documents = whole.sequence.packed(subject)
    has_rows = subject.operands[whole.sequence.axes[0].path].values.ndim > 1 and whole.sequence.axes[0].dim > 0
    for row, span in sorted(documents, key=lambda document: not document[1][0])[:MAX_DOCUMENTS]:
        label = f"packed, for the document at positions {span[0]} to {span[1] - 1}{f' of row {row}' if row else ''}"
        yield replace(whole, way=Way.PACKED, against=span, kept=span, row=row if has_rows else None, label=label)


def _in(base: Decoded, way: Way, label: str, *pieces: int) -> Decoded:
    """The pieces are counted in the steps of the output."""
    pieces = tuple(base.sequence.step * piece for piece in pieces if piece > 0)
    ends = tuple(accumulate(pieces)) if base.ends else ()
    return replace(base, way=way, label=label, pieces=pieces, span=(0, sum(pieces)), ends=ends)


def _generated(base: Decoded, way: Way, label: str, prompt: int, cache: str = "dynamic", padding: int = 0) -> Decoded:
    return replace(_in(base, way, label, prompt, *[1] * GENERATED), prompt=prompt, cache=cache, padding=padding)


def two_at_once(base: Decoded) -> Decoded:
    return _in(base, Way.PIECES, "with two tokens at once", 2)


def decoded(subject: Subject, base: Decoded, length: int, *, generates: bool, pads: bool) -> Iterator[Decoded]:
    steps = min(length, STEPS_OF_LARGE if subject.is_large else STEPS)
    last = min(GENERATED, length // 2)
    yield _in(base, Way.STEPS, "one token at a time", *[1] * steps)
    if not base.model:
        again = _in(base, Way.STEPS, "one token at a time, after another sequence", *[1] * min(steps, GENERATED))
        yield replace(again, after=again.span[1])
    yield _in(base, Way.PIECES, f"one at a time after {length - last} tokens", length - last, *[1] * last)
    yield _in(base, Way.PIECES, f"with {last} tokens at once after {length - last}", length - last, last)
    ends = takewhile(lambda end: end < min(length, 2 * steps), accumulate(cycle(UNEVEN)))
    uneven = [piece for piece, _ in zip(cycle(UNEVEN), ends)]
    yield _in(base, Way.PIECES, "in uneven pieces", *uneven, length - sum(uneven))
    if generates:
        prompt = max(1, length - GENERATED)
        yield _generated(base, Way.GENERATE, "in generate", prompt)
        yield _generated(base, Way.STATIC, "in generate with a static cache", prompt, "static")
        if pads:
            yield _generated(base, Way.PADDED, "in generate with padding on the left", prompt, padding=PADDING)


def with_its_padding(base: Decoded) -> Decoded:
    """For a `decode` that reads the call's own mask, or sees its pad tokens."""
    length = base.sequence.length // base.sequence.step
    last = min(GENERATED, length // 2)
    variant = _in(base, Way.PADDED, "one at a time, with your padding", length - last, *[1] * last)
    return replace(variant, is_one_document=False, kept=variant.span)


def beyond(subject: Subject, base: Decoded, window: int, where: str, *, generates: bool) -> Iterator[Decoded]:
    """Across the window's edge, and from a prompt that is past it."""
    before = max(1, window - 2)
    if not base.model and window <= 4 * STEPS and not subject.is_large:  # `decode` may take only single tokens
        yield _in(base, Way.LONG, f"one token at a time, {where}", *[1] * (window + GENERATED))
    else:
        yield _in(base, Way.LONG, f"one token at a time, {where}", before, *[1] * (window + GENERATED - before))
    yield _in(base, Way.LONG, f"in pieces, {where}", window + 1, 2, 1)
    if generates:
        yield _generated(base, Way.LONG, f"in generate with a static cache, {where}", before, "static")
