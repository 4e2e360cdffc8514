"""Calls that take texts in place of tensors, as a sentence encoder or a pipeline does."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

from kernelscope.call.call import Call

# Where the texts are. They have a shape as a tensor has: their number, and the characters of the longest.
TEXTS = "args[0]"


def given_texts(call: Call) -> list[str]:
    """The first argument, if it is text and the call is given no tensor."""
    first = call.args[0] if call.args else None
    texts: list[Any] = first if type(first) is list else [first]
    return texts if all(type(each) is str for each in texts) and any(texts) and not call.tensors() else []


def texts_of(call: Call) -> list[str]:
    """Those that a proof may vary. A single word in ASCII is more likely an option."""
    texts = given_texts(call)
    is_a_word = texts and isinstance(call.args[0], str) and texts[0].isascii() and len(texts[0].split()) < 2
    return [] if is_a_word else texts


def shape_of(texts: Sequence[str]) -> tuple[int, int]:
    return len(texts), max(map(len, texts))


def with_texts(call: Call, texts: list[str]) -> Call:
    return Call(call.fn, (texts[0] if isinstance(call.args[0], str) else texts, *call.args[1:]), call.kwargs)


def resized(texts: Sequence[str], dim: int, size: int) -> list[str]:
    """They are cut short or repeated. Each keeps its share of the longest one's length."""
    if dim == 0:
        return list(islice(cycle(texts), size))
    longest = shape_of(texts)[1]
    return ["".join(islice(cycle(f"{text} "), max(1, len(text) * size // longest))) for text in texts]


def reworded(texts: Sequence[str]) -> list[str]:
    """Other texts of the same shape."""
    return [" ".join(reversed(text.split(" "))) for text in reversed(texts)]
