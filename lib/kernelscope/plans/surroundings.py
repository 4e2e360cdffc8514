"""All that a call can read besides its tensors' values: layers, hooks, modes, attributes, variables and code.

It is read once, as tables. Python numbers each change to a dict, so seeing that nothing has changed is quick.
"""

import gc
import operator
import os
import re
import threading
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kernelscope.call.call import name_of
from kernelscope.call.fingerprints import digest
from kernelscope.call.tensors import attributes, is_dense
from kernelscope.call.transformers import PROVENANCE, idle_counters, is_idle_hook
from kernelscope.call.walk import globals_used, is_installed, is_opaque, is_the_users
from kernelscope.plans.clones import MAX_ITEMS, codes_in, is_of_the_system

PLAIN = (
    int,
    float,
    complex,
    type(None),
    torch.dtype,
    torch.device,
    torch.memory_format,
    slice,
    range,
    numpy.generic,
    Enum,
)

# A module's tables that no call reads, and notes of where a model came from.
NEVER_READ = re.compile(rf"({'|'.join(('state_dict_', 'hooks_with_kwargs', 'hooks_always_called', *PROVENANCE))})\w*$")

# They are among a call's names only if it has a backward pass.
BACKWARD_HOOKS = frozenset({"_backward_hooks", "_backward_pre_hooks"})

# A longer list is data, and only its length counts. Its items would have to be looked at in every call.
MAX_LISTED = 64


def is_flag(value: Any) -> bool:
    """A tensor that code branches on, as torch's fake quantization does."""
    return is_dense(value) and value.dtype in (torch.bool, torch.uint8) and value.numel() == 1 and value.is_cpu


def describe(value: Any, *, has_gradients: bool = True) -> str:
    """What must stay the same of a value, apart from what it holds. Text may be a secret, so it is not spelt out."""
    if isinstance(value, PLAIN):
        return repr(value)
    if isinstance(value, str | bytes):
        return f"the text with the digest {digest(value)}"
    if is_dense(value):
        form = value.dtype, value.device, tuple(value.shape), value.stride(), value.requires_grad and has_gradients
        return f"{type(value).__name__} {form} {value.item() if is_flag(value) else ''}"
    if isinstance(value, numpy.ndarray):
        return f"a {value.dtype} array of shape {value.shape}"
    if isinstance(value, set | frozenset):
        return f"a set of {len(value)}" if len(value) > MAX_LISTED else str(sorted(map(describe, value)))
    if isinstance(value, nn.Module):
        return f"a {'planned ' * hasattr(type(value), 'plan_usage')}{type(value).__name__}"
    if isinstance(value, type | ModuleType) or (callable(value) and is_of_the_system(type(value).__module__)):
        return name_of(value)
    return f"a {type(value).__name__}"


def _is_leaf(value: Any) -> bool:
    return isinstance(value, (*PLAIN, str, bytes, Tensor, numpy.ndarray))


@dataclass(eq=False)
class Table:
    """A container, a variable of a closure, or a function that gives a dict. If it has `keys`, only those count."""

    name: str
    source: Any
    keys: Collection[str] | None = None
    prefix: str | None = None  # of its entries' names, if they are attributes or variables
    entries: dict[str, Any] = field(default_factory=dict)  # by their names

    def items(self) -> list[tuple[Any, Any]]:
        source = self.source() if isinstance(self.source, partial) else self.source
        if isinstance(source, CellType):
            return [] if source == CellType() else [(self.name.partition(" ")[0], source.cell_contents)]
        if isinstance(source, Mapping) and not isinstance(source, dict):
            source = dict(source)
        if not isinstance(source, dict):
            is_data = len(source) > (MAX_ITEMS if source and callable(source[0]) else MAX_LISTED)
            return [("length", len(source))] if is_data else list(enumerate(source))
        if self.name.endswith("_hooks"):  # its keys count the hooks of the whole process
            return list(enumerate(hook for hook in list(source.values()) if not is_idle_hook(hook)))
        if self.keys is not None:
            return [(key, item) for key, item in list(dict.items(source)) if key in self.keys]
        return [("length", len(source))] if len(source) > MAX_ITEMS else list(dict.items(source))

    def read(self, changing: Collection[str]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, item in self.items():
            is_word = isinstance(key, str) and key.isidentifier()
            text = key if is_word or (isinstance(key, str) and key.isdigit()) else describe(key)
            name = f"{self.name}[{text}]" if self.prefix is None else self.prefix + text
            if not (name in changing or (self.prefix is not None and NEVER_READ.search(name))):
                entries[f"{name} {len(entries)}" if name in entries else name] = item
        return entries


def _written(code: CodeType) -> Any:
    constants = [repr(each) if isinstance(each, tuple) else describe(each) for each in code.co_consts]
    return code.co_code, code.co_names, constants


def _of_this_thread(value: Any) -> dict[str, Any]:
    return {"get": value.get(None)} if isinstance(value, ContextVar) else vars(value)


def _environment(names: list[str]) -> dict[str, Any]:
    return {name: os.environ.get(name) for name in names}


def _flags_of(optimizer: Optimizer) -> dict[Any, Any]:
    groups = enumerate(optimizer.param_groups)
    return {f"{key}_{i}": item for i, group in groups for key, item in group.items() if isinstance(item, bool | None)}


class Surroundings:
    """`facts` has a digest of each table, by its name.

    If the `names` in the call's code are known, no other attribute counts. Nor does what the call is `changing` itself.
    `assumed` has descriptions to use in place of some entries' own.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        names: Collection[str] | None,
        changing: Collection[str],
        assumed: Mapping[str, str] = {},
    ) -> None:
        self.roots, self._names, self.changing, self._assumed = roots, names, changing, assumed
        self._has_gradients = names is None or not BACKWARD_HOOKS.isdisjoint(names)
        self.facts = {"the callable": digest(list(map(describe, roots.values())))}
        self.tables: list[Table] = []
        self._taken, self._met, self._waiting = Counter[str](), dict[int, Any](), deque(roots.items())
        while self._waiting:
            name, value = self._waiting.popleft()
            if not _is_leaf(value) and id(value) not in self._met:
                self._met[id(value)] = value
                self._look_into(name, value)
        dicts = [table for table in self.tables if isinstance(table.source, dict)]
        self._dicts = [table for table in dicts if table.entries or table.source]
        self._unused = [table for table in dicts if not (table.entries or table.source)]  # most are, and stay so
        self._others = [table for table in self.tables if not isinstance(table.source, dict | tuple)]
        self._sources, self._empty = ([table.source for table in tables] for tables in (self._dicts, self._unused))
        self._versions: list[int] = [0] * len(self._dicts)  # so that a change made meanwhile is not lost
        self._items: list[list[Any] | None] = [None] * len(self._others)
        self._note_tensors()

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name} ({self._taken[name]})"

    def _add(self, name: str, source: Any, **how: Any) -> None:
        table = Table(self._unique(name), source, **how)
        if table.name not in self.changing:
            self.tables.append(table)
            self._note(table, table.read(self.changing))
            self._waiting += table.entries.items()

    def _note(self, table: Table, entries: dict[str, Any]) -> None:
        table.entries = entries
        described = [
            (name, self._assumed.get(name) or describe(item, has_gradients=self._has_gradients))
            for name, item in entries.items()
        ]
        self.facts.pop(table.name, None)
        if described:
            is_ordered = table.prefix is None or table.name.endswith("._modules")
            self.facts[table.name] = digest(described if is_ordered else sorted(described))

    def _look_into(self, name: str, value: Any) -> None:
        if isinstance(value, dict | list | tuple | deque):
            owner, _, last = name.rpartition(".")
            self._add(name, value, prefix=f"{owner}." if last in ("_modules", "_parameters", "_buffers") else None)
        elif isinstance(value, partial):
            self._add(name, (value.func, value.args, value.keywords))
        elif isinstance(value, MethodType):
            owner = "model" if isinstance(value.__self__, nn.Module) else "self"
            self._waiting += [(owner, value.__self__), (name, value.__func__)]
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, staticmethod | classmethod | property):
            self._waiting.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, Optimizer):  # its state and its rates change as it trains
            hooks = ["_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"]
            self._add(name, vars(value), keys=hooks, prefix=f"{name}.")
            self._add(f"{name}.param_groups", partial(_flags_of, value))
        elif isinstance(value, threading.local | ContextVar):
            self._add(name, partial(_of_this_thread, value), keys=self._names, prefix=f"{name}.")
        elif isinstance(value, type) and issubclass(value, nn.Module) and not is_the_users(value):
            self._add(value.__name__, gc.get_referents(vars(value))[0], keys=["forward"], prefix=f"{value.__name__}.")
        elif isinstance(value, type | ModuleType):
            if is_the_users(value) and not is_of_the_system(getattr(value, "__module__", value.__name__)):
                own = vars(value) if isinstance(value, ModuleType) else gc.get_referents(vars(value))[0]
                self._add(value.__name__, own, keys=self._names, prefix=f"{value.__name__}.")
        elif isinstance(value, nn.Module) or not (is_opaque(value) or is_of_the_system(type(value).__module__)):
            has_slots = bool(getattr(type(value), "__slots__", ())) or not hasattr(value, "__dict__")
            source = partial(attributes, value) if has_slots else vars(value)
            if counters := idle_counters(value):
                self.changing = {*self.changing, *(f"{name}.{counter}" for counter in counters)}
            self._add(name, source, keys=self._names, prefix=f"{name}.")
            self._waiting += [(kind.__name__, kind) for kind in value.__class__.__mro__]
        if str(type(value).__module__).startswith("kernelscope") and hasattr(value, "__wrapped__"):  # another plan
            self._waiting.append((name, value.__wrapped__))

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        is_root = any(function is root for root in self.roots.values())
        home = function.__globals__.get("__name__")
        is_own = (is_root or not is_installed(code.co_filename)) and not is_of_the_system(home)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if not is_own:  # a library's decorator only leads to what it wraps
                self._waiting += Table(name, cell).items()
            elif id(cell) not in self._met:
                self._met[id(cell)] = cell
                self._add(name, cell, prefix="")
        if is_own:
            name = function.__name__
            self.facts[self._unique(f"the code of {name}")] = digest(list(map(_written, codes_in(code))))
            self._add(f"the defaults of {name}", (function.__defaults__, function.__kwdefaults__))
            self._add(f"a global variable of {name}", function.__globals__, keys=globals_used(code), prefix="")
            if {"environ", "getenv"} & {*code.co_names}:
                words = [word for word in code.co_consts if isinstance(word, str) and word.isidentifier()]
                self._add("os.environ", partial(_environment, words))

    def _note_tensors(self) -> None:
        self._holding = [table for table in self.tables if any(map(is_dense, table.entries.values()))]
        self.tensors = [item for table in self.tables for item in table.entries.values() if isinstance(item, Tensor)]
        self._flags = [(tensor, tensor.item()) for tensor in filter(is_flag, self.tensors)]
        # A vector has no layout, and is cast and moved with the others. Each costs half a microsecond in every call.
        self._dense = [each for each in filter(is_dense, self.tensors) if self._has_gradients or each.ndim > 1]
        self._forms = torch._C._dynamo.guards.TensorGuards(
            *self._dense, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def _touched(self) -> Iterator[Table]:
        """The tables that may have changed since the last look."""
        before, self._versions = self._versions, list(map(torch._C._dynamo.guards.dict_version, self._sources))
        if before != self._versions:
            yield from (table for table, a, b in zip(self._dicts, before, self._versions, strict=True) if a != b)
        if any(self._empty):
            yield from (table for table in self._unused if table.source)
        for index, table in enumerate(self._others):
            if self._has_other_items(index):
                self._items[index] = [item for _, item in table.items()]
                yield table

    def _has_other_items(self, index: int) -> bool:
        items, last = [item for _, item in self._others[index].items()], self._items[index]
        return last is None or len(items) != len(last) or not all(map(operator.is_, items, last))

    def changes(self) -> Iterator[tuple[Table, dict[str, Any], set[str]]]:
        """Each table that has changed since the last look, with its entries and the names of those that differ."""
        for table in self._touched():
            before, now = table.entries, table.read(self.changing)
            differing = {name for name in before.keys() & now.keys() if _differs(before[name], now[name])}
            if names := (before.keys() ^ now.keys()) | differing:
                yield table, now, names

    def is_untouched(self) -> bool:
        """The usual case in as few steps as will do, since a call of the model leaves this code out of the caches."""
        return bool(
            list(map(torch._C._dynamo.guards.dict_version, self._sources)) == self._versions
            and not any(self._empty)
            and self._forms.check(*self._dense)
            and not (self._others and any(map(self._has_other_items, range(len(self._others)))))
            and not (self._flags and any(flag.item() != was for flag, was in self._flags))
        )

    def refresh(self) -> bool | None:
        """Whether anything has changed. None if that is more than numbers and tensors, so all must be read anew."""
        has_changed = False
        for table, now, names in list(self.changes()):
            are_leaves = all(_is_leaf(table.entries.get(name)) and _is_leaf(now.get(name)) for name in names)
            if table in self._unused or not are_leaves:
                return None
            has_changed = True
            self._note(table, now)
        if has_changed or not self._forms.check(*self._dense) or any(flag.item() != was for flag, was in self._flags):
            self._note_tensors()
            for table in self._holding:
                self._note(table, table.entries)
            return True
        return False


def _differs(before: Any, now: Any) -> bool:
    return now is not before and not (isinstance(now, (*PLAIN, str)) and describe(now) == describe(before))
