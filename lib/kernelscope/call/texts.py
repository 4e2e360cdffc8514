"""Calls that take texts in place of tensors, as a sentence encoder or a pipeline does."""

from collections.abc import Sequence
from itertools import cycle, islice

from kernelscope.call.call import Call

# Where the texts are. They have a shape as a tensor has: their number, and the characters of the longest.
TEXTS = "args[0]"


def texts_of(call: Call) -> list[str]:
    """The first argument, if it is text and the call is given no tensor. A single word is more likely an option."""
    first = call.args[0] if call.args else None
    if type(first) is str:
        texts = [first] if len(first.split()) > 1 else []
    else:
        texts = first if type(first) is list and all(type(each) is str for each in first) else []
    return texts if any(texts) and not call.tensors() else []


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
