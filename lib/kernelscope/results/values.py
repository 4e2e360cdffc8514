"""The values of knobs and of a plan's steps, as JSON can hold them."""

import re
from dataclasses import dataclass
from typing import Any, Self

from kernelscope.errors import UsageError, shorten


@dataclass(frozen=True)
class Named:
    """A model or an optimizer, by the name that the user's code gives it. The empty name is the function itself."""

    name: str


class Unsaved(str):
    """A value that JSON cannot hold. It is saved as its text, and has the value itself until then."""

    value: Any

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def text_of(value: Any) -> str:
    name = getattr(value, "__name__", None) if callable(value) else None
    return shorten(str(name) if name else re.sub(r" at 0x\w+", "", repr(value)))


def encode(value: Any) -> Any:
    import numpy
    import torch

    if isinstance(value, numpy.number | numpy.bool_):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Named):
        return {"name": value.name}
    if isinstance(value, torch.dtype | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if type(value) in (list, tuple):
        items = list(map(encode, value))
        return items if isinstance(value, list) else {"tuple": items}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: encode(item) for key, item in value.items()}}
    unsaved = Unsaved(text_of(value))
    unsaved.value = value
    return {"object": unsaved}


def decode(data: Any, *, texts: bool = False) -> Any:
    """With `texts`, a value that was not saved is given as its text."""
    if isinstance(data, list):
        return [decode(item, texts=texts) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "name":
        return Named(content)
    if kind == "tuple":
        return tuple(decode(content, texts=texts))
    if kind == "dict":
        return {key: decode(item, texts=texts) for key, item in content.items()}
    if kind == "torch":
        import torch

        if isinstance(value := vars(torch).get(content), torch.dtype | torch.memory_format):
            return value
    if isinstance(content, Unsaved) or texts:
        return getattr(content, "value", content)
    raise UsageError(f"This plan sets a knob to {shorten(str(content))}, which a file cannot hold. Set it yourself.")
