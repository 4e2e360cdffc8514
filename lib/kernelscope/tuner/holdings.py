"""What a callable holds at this moment: the shapes of its tensors, its layers and its settings.

A pick is filed under this, and it is read at every call. So a model is walked once, for the places to look at.
"""

import dis
import math
import operator
import weakref
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from kernelscope.call.call import Call
from kernelscope.call.tensors import is_dense
from kernelscope.call.walk import FEW_ITEMS, globals_used, is_installed, is_the_users, names_used, walk, with_inner_code
from kernelscope.plans.clones import is_of_the_system
from kernelscope.tuner.keys import PLAIN, digest

# Functions may call each other in a circle.
MAX_DEPTH = 6

# A number counts by this many of its leading bits, so a step count does not cause a search at every step.
LEADING_BITS = 3

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_SCALARS = PLAIN | {float}


@lru_cache(maxsize=4096)
def _counters(code: CodeType) -> frozenset[str]:
    """The names that the code adds to with `+=`. A number that the call itself counts up is no setting."""
    steps = [step for each in with_inner_code(code) for step in dis.get_instructions(each) if step.opname != "SWAP"]
    return frozenset(str(store.argval) for add, store in pairwise(steps) if add.argrepr == "+=")


def _rounded(number: float) -> float:
    fraction, exponent = math.frexp(number)
    return math.ldexp(int(fraction * 2**LEADING_BITS), exponent - LEADING_BITS) if math.isfinite(number) else math.inf


def _outline(value: Any) -> Hashable:
    """A list of plain values is taken for a log. A tensor of one whole number may be a fill level."""
    if isinstance(value, Tensor):
        if nn.parameter.is_lazy(value):
            return None
        if value.dtype in (torch.int32, torch.int64) and value.numel() == 1 and value.is_cpu:
            return _rounded(value.item())
        return value.numel() if value.is_nested else value.shape, value.dtype
    kind = type(value)
    if kind in _SCALARS:
        return _rounded(value) if kind in (int, float) else value
    if isinstance(value, numpy.ndarray):
        return tuple(value.shape)
    if isinstance(value, tuple) or (isinstance(value, list) and value and type(value[0]) not in _SCALARS):
        return _rounded(len(value)), *(_outline(item) for item in value[:FEW_ITEMS] if item is not value)
    return kind.__qualname__


def _version(weight: Tensor) -> int:
    return 0 if weight.is_inference() else weight._version


class _Places:
    """Those within one object. The `fixed` ones are only seen to hold what they held, and the others are read anew."""

    def __init__(self, root: object) -> None:
        reached = walk(Call(lambda: root, (), {}))
        called = {"forward", "__call__", "<lambda>", *reached.mentioned}
        codes = [node.value.__code__ for node in reached.of_type(FunctionType) if node.value.__name__ in called]
        counters = {name for code in codes for name in _counters(code)} | {"num_batches_tracked"}
        opened = [node.value for key, node in reached.nodes.items() if key in reached.opened]
        self.tables = [each if isinstance(each, dict) else getattr(each, "__dict__", {}) for each in opened]
        places = [(table, name) for table in self.tables for name in table if name not in _OF_EVERY_MODULE]
        modules = reached.modules
        hooks = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
        self.tables += hooks
        self.lengths = list(map(len, self.tables))
        # A weight that starts at 0, as a gate does, hides what it multiplies from the judge.
        weights = (node.value for node in reached.of_type(nn.Parameter) if is_dense(node.value))
        self.zeros = [(weight, _version(weight)) for weight in weights if not weight.count_nonzero()]
        variables = reached.variables.values()
        places += [(each.scope, each.name) for each in variables if isinstance(each.scope, dict)]
        self.cells = [
            each.scope
            for each in variables
            if isinstance(each.scope, CellType) and each.name not in counters and each.scope.cell_contents is not root
        ]
        homes = filter(_is_the_users, [*reached.classes, *(node.value for node in reached.of_type(type | ModuleType))])
        self.open: list[tuple[Any, Any]] = [
            (own, name) for own in map(vars, homes) for name in own if isinstance(own[name], Tensor)
        ]
        fixed = []
        for table, name in places:
            if name in counters and isinstance(value := dict.get(table, name), Tensor) and value.numel() == 1:
                continue
            if isinstance(value := dict.get(table, name), Tensor | numpy.ndarray | list):
                self.open.append((table, name))
            elif isinstance(name, str) and not (name in counters and type(value) in (int, float)):
                fixed.append((table, name))
        self.fixed_tables, self.fixed_names = [table for table, _ in fixed], [name for _, name in fixed]
        self.values = list(self._fixed_values())
        self.description = digest([*map(_outline, self.values), *map(len, hooks), len(self.zeros)])

    def _fixed_values(self) -> Iterator[Any]:
        return map(dict.get, self.fixed_tables, self.fixed_names)

    def are_current(self) -> bool:
        # A fused optimizer leaves the version as it is, but it needs a gradient.
        written = (weight for weight, version in self.zeros if _version(weight) != version or weight.grad is not None)
        if any(map(Tensor.count_nonzero, written)):
            return False
        return list(map(len, self.tables)) == self.lengths and all(map(operator.is_, self._fixed_values(), self.values))

    def read(self) -> Hashable:
        held = [_outline(table.get(name)) for table, name in self.open]
        return self.description, *held, *[_outline(cell.cell_contents) for cell in self.cells]


class Holdings:
    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], _Places]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a tuner meets other objects."""
        return Holdings, ()

    def of(self, value: Any, depth: int = MAX_DEPTH) -> Hashable:
        """Wrappers are looked through at each call, since they are often made anew for it."""
        if isinstance(value, nn.Module):
            return self._inside(value)
        if type(value) in _SCALARS or isinstance(value, Tensor) or not depth:
            return _outline(value)
        if isinstance(value, FunctionType):
            return tuple([self.of(each, depth - 1) for each in _variables(value)])
        if isinstance(value, partial):
            return tuple([self.of(each, depth) for each in (value.func, *value.args, *value.keywords.values())])
        if isinstance(value, MethodType):
            return self.of(value.__func__, depth), self.of(value.__self__, depth)
        if isinstance(value, list | tuple | dict):
            items = list(value.values()) if isinstance(value, dict) else value
            inner = [self.of(each, depth - 1) for each in items[:FEW_ITEMS] if type(each) not in _SCALARS]
            return _outline(tuple(items) if isinstance(value, dict) else value), *inner
        is_open = hasattr(value, "__dict__") and not isinstance(value, type | ModuleType)
        return self._inside(value) if is_open else _outline(value)

    def _inside(self, value: object) -> Hashable:
        key, known = id(value), self._known
        if key in known and (places := known[key][1]).are_current():
            return places.read()
        places = _Places(value)
        with suppress(TypeError):
            known[key] = weakref.ref(value, lambda _: known.pop(key, None)), places
        return places.read()


def _variables(function: FunctionType) -> list[Any]:
    """With what it takes from the user's own modules and classes, as in `config.bank`."""
    code, scope = function.__code__, function.__globals__
    is_closed = _is_in_a_library(code.co_filename, scope.get("__name__"))
    named = [] if is_closed else [(name, scope.get(name)) for name in globals_used(code)]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            named.append((name, cell.cell_contents))
        except ValueError:  # a variable that is not assigned yet
            continue
    values = [value for name, value in named if type(value) not in (int, float) or name not in _counters(code)]
    homes = [vars(value) for value in values if isinstance(value, type | ModuleType) and _is_the_users(value)]
    members = [home[name] for home in homes for name in names_used(code) if type(home.get(name)) not in _SCALARS]
    return [*values, *members, *(function.__defaults__ or ())]


_is_the_users = lru_cache(maxsize=4096)(is_the_users)


@lru_cache(maxsize=4096)
def _is_in_a_library(file: str, module: str | None) -> bool:
    return is_installed(file) or is_of_the_system(module)
