"""Describing a call by value, so that a partial or a closure that is made anew for every call finds its pick."""

import weakref
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from kernelscope.call import fingerprints
from kernelscope.measure.state import autocast_dtypes

# Objects can refer to each other in a circle, and what lies deeper than this seldom decides the memory.
MAX_DEPTH = 12
OBJECT_DEPTH = 3

PLAIN = frozenset({int, bool, str, bytes, type(None), torch.dtype, torch.device})

digest = partial(fingerprints.digest, digits=32)

# Walking a model takes milliseconds, so a callable is described once, as it was when first seen.
_described: dict[int, tuple[weakref.ref[Any], str]] = {}


def describe(value: Any, depth: int = MAX_DEPTH) -> Hashable:
    """The same for values that cost the same to work on, in this process and in the next."""
    kind = type(value)
    if kind in PLAIN:
        return value  # type: ignore[no-any-return]
    if isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value):
            return None
        if value.is_nested:
            return tuple(describe(part) for part in value.unbind())
        strides = value.stride() if value.layout == torch.strided else str(value.layout)
        return tuple(value.shape), value.dtype, strides, value.device, value.requires_grad
    if depth <= 0:
        return kind.__qualname__
    if isinstance(value, list | tuple):
        return tuple([describe(item, depth - 1) for item in value])
    if isinstance(value, Mapping):
        return tuple([(str(key), describe(value[key], depth - 1)) for key in sorted(value, key=str)])
    if isinstance(value, partial):
        return describe((value.func, value.args, value.keywords), depth)
    if isinstance(value, MethodType):
        return _once(value.__func__, depth), _once(value.__self__, depth), getattr(value.__self__, "training", None)
    if isinstance(value, torch.nn.Module):
        return _once(value, depth), value.training
    return _once(value, depth) if callable(value) else _by_content(value, depth)


def _once(value: Any, depth: int) -> str:
    key = id(value)
    if known := _described.get(key):
        return known[1]
    description = digest(_by_content(value, depth))
    with suppress(TypeError):
        _described[key] = weakref.ref(value, lambda _: _described.pop(key, None)), description
    return description


def _captured(fn: FunctionType) -> list[Any]:
    """What it closes over, and the global tensors, modules and optimizers that it names.

    Saved picks are filed under these, so this must go on finding exactly what it does, and no more.
    """
    values = []
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            values.append(cell.cell_contents)
    named = (fn.__globals__.get(name) for name in fn.__code__.co_names)
    kinds = torch.Tensor | torch.nn.Module | torch.optim.Optimizer
    return values + [value for value in named if isinstance(value, kinds)]


def _by_content(value: Any, depth: int) -> Hashable:
    name = type(value).__qualname__
    if isinstance(value, FunctionType):
        bound = (_captured(value), value.__defaults__, value.__kwdefaults__)
        return value.__qualname__, _code(value.__code__), describe(bound, depth)
    if isinstance(value, torch.nn.Module):
        return tuple(_layer(module) for module in value.modules())
    if isinstance(value, numpy.ndarray):
        return value.shape, str(value.dtype), value.strides
    if isinstance(value, set | frozenset):
        return tuple(sorted(repr(describe(item, depth - 1)) for item in value))
    if isinstance(value, type | ModuleType):
        return value.__name__
    if hasattr(value, "__dict__") and vars(value) and not isinstance(value, Enum):
        return name, describe(vars(value), min(depth - 1, OBJECT_DEPTH))
    return name, repr(value).partition(" at 0x")[0]


def _layer(module: torch.nn.Module) -> Hashable:
    settings = {key: item for key, item in vars(module).items() if not key.startswith("_") and key != "training"}
    plain = {key: item for key, item in settings.items() if type(item) in PLAIN or isinstance(item, float | tuple)}
    forward = getattr(type(module).__dict__.get("forward"), "__code__", None)
    return type(module).__qualname__, forward and _code(forward), describe((plain, module._parameters, module._buffers))


@lru_cache(maxsize=4096)
def _code(code: CodeType) -> str:
    constants = [_code(item) if isinstance(item, CodeType) else describe(item) for item in code.co_consts]
    return digest((code.co_code, code.co_names, constants))


def modes() -> Hashable:
    autocast = autocast_dtypes()
    return torch.get_num_threads(), autocast.get("cpu", False), autocast.get("cuda", False)
