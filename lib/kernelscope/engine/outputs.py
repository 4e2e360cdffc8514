"""Whatever a call returns, as tensors that can be compared. What is not known to be comparable is said to be so."""

import array
import datetime
import inspect
import re
import zlib
from collections import deque
from collections.abc import Container, Iterator, Mapping, Set
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn

from kernelscope.call.tensors import Parts, attributes, leaves, parts_of
from kernelscope.call.transformers import cache_paths, is_cache

NUMBERS = (bool, int, float, complex)

# Their text says all that there is to them.
TEXTS = (str, Enum, PurePath, Decimal, Fraction, range, slice, datetime.date, datetime.time, datetime.timedelta)

# They describe tensors, which are compared themselves.
FACTS = (type(None), type(...), type, torch.dtype, torch.device, torch.layout, numpy.dtype)

# A decimal number in a text is compared as a number, since its last digits may be rounding.
DECIMAL = re.compile(r"-?(?:\d+\.\d+(?:e[-+]?\d+)?|\d+e[-+]\d+)")
NUMBERS_IN = "the numbers in "

Kind = Literal[
    "tensor",
    "array",  # or a picture, or a table's column
    "bytes",
    "number",  # or a list of numbers
    "text",  # or a list of texts. Each is held as its checksum
    "list",  # any other, whose items follow
    "cache",  # its contents follow
    "unknown",
]


@dataclass(frozen=True)
class Leaf:
    path: str
    kind: Kind
    values: Tensor | None = None
    type_name: str = ""


def _shape_of_list(value: Any, kind: type) -> tuple[int, ...] | None:
    """If it is such an item, or lists of them that make a whole array."""
    if type(value) is not list:
        return () if type(value) is kind else None
    shapes = {_shape_of_list(item, kind) for item in value}
    return (len(value), *shape) if len(shapes) == 1 and (shape := shapes.pop()) is not None else None


def _is_one_array(value: Any) -> bool:
    first = value
    while type(first) is list and first:
        first = first[0]
    return type(first) in (*NUMBERS, str) and _shape_of_list(value, type(first)) is not None


def _is_array_like(value: Any) -> bool:
    return any(hasattr(type(value), name) for name in ("__array__", "__array_interface__"))


def _of_a_table(table: Any) -> Parts:
    """A DataFrame or a Series. An index that only counts the rows is no answer."""
    index = [] if type(table.index).__name__ == "RangeIndex" else [(".index", table.index)]
    if table.ndim == 1:
        return [("", table.to_numpy()), *index]
    steps = (f"[{name!r}]" if table.columns.is_unique else f".iloc[:, {at}]" for at, name in enumerate(table.columns))
    return [*((step, table.iloc[:, at].to_numpy()) for at, step in enumerate(steps)), *index]


def _of_an_array(values: Any) -> Parts:
    if isinstance(values, numpy.ma.MaskedArray):
        return [(".filled(0)", values.filled(0)), (".mask", numpy.ma.getmaskarray(values))]
    if values.dtype.names:
        return [(f"[{name!r}]", values[name]) for name in values.dtype.names]
    return None if values.dtype.kind in "biufc" else [("", values.tolist())]


def _of_an_object(value: Any) -> Parts:
    """An object may keep its data in C. How it is pickled tells, and if it cannot be pickled nothing is known of it."""
    try:
        _, arguments, *state = value.__reduce_ex__(4)
    except Exception:
        return None
    is_made_empty = all(each is type(value) for each in arguments)
    has_own_state = "__getstate__" in {name for kind in type(value).__mro__[:-1] for name in vars(kind)}
    if is_made_empty and not has_own_state and (attributes(value) or not any(state)):
        return parts_of(value)
    return [(f".__reduce__()[{at}]", part) for at, part in enumerate([arguments, *state[:1]], 1)]


def _parts(known: Container[int], value: Any) -> Parts:
    """None for a leaf. What was there before the call, such as the model, is `known`, and is no part of the answer."""
    if isinstance(value, Tensor):
        return parts_of(value)
    if isinstance(value, (*NUMBERS, *TEXTS, bytes, bytearray, memoryview)) or _is_one_array(value):
        return None
    if isinstance(value, FACTS) or inspect.ismodule(value) or (callable(value) and id(value) in known):
        return []
    if hasattr(type(value), "iloc"):
        return _of_a_table(value)
    if isinstance(value, numpy.ndarray | numpy.generic):
        return _of_an_array(value)
    if hasattr(type(value), "getpalette") and value.palette:  # its pixels only point to their colours
        return [("", value.convert("RGBA"))]
    if _is_array_like(value) and not isinstance(value, Mapping):
        return [("", numpy.asarray(value))]
    if isinstance(value, Mapping | list | tuple):
        keys = {*(value if isinstance(value, Mapping) else ()), "data"}  # where a UserDict keeps its items
        others = {name: item for name, item in attributes(value).items() if name not in keys and name[0] != "_"}
        return [*(parts_of(value) or ()), *((f".{name}", item) for name, item in others.items())]
    if isinstance(value, Set | deque | array.array):
        return [("", sorted(value, key=repr) if isinstance(value, Set) else list(value))]
    if isinstance(value, nn.Module):
        return [(".state_dict()", dict(value.state_dict()))]
    if inspect.isroutine(value):
        return None if getattr(value, "__closure__", None) or inspect.ismethod(value) else []
    inside = parts_of(value) if is_cache(value) else _of_an_object(value)
    return [] if inside is None and id(value) in known else inside


def _of_texts(path: str, value: Any) -> Iterator[Leaf]:
    texts = numpy.array(value if isinstance(value, list) else str(value), object)
    sums = [zlib.crc32(DECIMAL.sub("0.0", text).encode(errors="backslashreplace")) + 1 for text in texts.flat]
    yield Leaf(path, "text", torch.tensor(sums, device="cpu").view(texts.shape))
    if numbers := [float(number) for text in texts.flat for number in DECIMAL.findall(text)]:
        yield Leaf(NUMBERS_IN + path, "number", torch.tensor(numbers, dtype=torch.float64, device="cpu"))


def _converted(path: str, value: Any) -> Iterator[Leaf]:
    if isinstance(value, Tensor):
        yield from () if value.is_meta else [Leaf(path, "tensor", value)]
    elif isinstance(value, bytes | bytearray | memoryview):
        yield Leaf(path, "bytes", torch.from_numpy(numpy.frombuffer(bytes(value), numpy.uint8).astype(numpy.int16)))
    elif isinstance(value, TEXTS):
        yield from _of_texts(path, value)
    elif isinstance(value, (*NUMBERS, numpy.ndarray, numpy.generic)) or _is_one_array(value):
        values = numpy.array(value)
        if values.dtype.kind in "biufc" and values.dtype.char not in "gG":
            kind: Kind = "array" if isinstance(value, numpy.ndarray) and values.ndim else "number"
            yield Leaf(path, kind, torch.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False)))
        else:
            yield from _of_texts(path, values.astype(str).tolist())
    else:
        yield Leaf(path, "unknown", type_name=type(value).__name__)


def leaves_of(output: Any, known: Container[int]) -> Iterator[Leaf]:
    caches = cache_paths(output)
    for path, value, is_leaf in leaves(output, "output", partial(_parts, known)):
        if is_leaf:
            yield from _converted(path, value)
        elif is_cache(value) or path in caches:
            yield Leaf(path, "cache")
        elif isinstance(value, list):
            yield Leaf(path, "list")
