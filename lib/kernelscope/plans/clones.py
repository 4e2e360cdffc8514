"""Running a call on shallow clones of the modules that a plan changes, so that the user's own are never patched.

Whatever leads from the function to such a module is cloned too: its parents, an object that holds it, a closure.
All else is shared, the weights included. The code that a user pastes is cut from this file.
"""

import collections
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

Function = Callable[..., Any]

# An object, one of its attributes, and what makes that attribute's new value from the object's clone.
Edit = tuple[Any, str, Callable[[Any], Any]]

# A longer container is data, and holds no model.
MAX_ITEMS = 1000


def codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """It, and the code of its comprehensions and inner functions."""
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from codes_in(inner)


def is_of_the_system(module: object) -> bool:
    package = str(module).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package not in ("argparse", "types")
    return is_standard or package in ("torch", "numpy", "kernelscope")


def can_be_cloned(value: object) -> bool:
    """Whether it is no more than its attributes."""
    kind = type(value)
    if isinstance(value, nn.Module | torch.optim.Optimizer | types.SimpleNamespace):
        return True
    is_plain = kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not getattr(kind, "__slots__", ())
    return is_plain and hasattr(value, "__dict__") and not is_of_the_system(kind.__module__)


def shallow_clone(value: Any) -> Any:
    clone = types.SimpleNamespace() if type(value) is types.SimpleNamespace else object.__new__(type(value))
    vars(clone).update(vars(value))
    if isinstance(value, nn.Module):
        vars(clone).setdefault("_clone_of", value)
    return clone


def globals_of(function: types.FunctionType) -> list[str]:
    if is_of_the_system(function.__globals__.get("__name__")):
        return []
    return [name for code in codes_in(function.__code__) for name in code.co_names]


def held_by(value: Any) -> list[Any]:
    """What a clone of it could hold in another form."""
    if type(value) in (dict, collections.OrderedDict):
        return [item for key, item in list(value.items())[:MAX_ITEMS] if not str(key).endswith("_hooks")]
    if type(value) is tuple or (type(value) is list and all(map(callable, value))):
        return list(value[:MAX_ITEMS])
    if type(value) is functools.partial:
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.FunctionType):
        used = map(value.__globals__.get, globals_of(value))
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, *used]
    return [vars(value)] if can_be_cloned(value) else []


def leading_to(targets: list[Any], roots: list[Any]) -> set[int]:
    """The ids of the targets, and of all that lies on a way to them from the roots."""
    holders, waiting = {id(root): list[int]() for root in roots}, list(roots)
    for value in waiting:
        for inner in held_by(value):
            if id(inner) not in holders:
                waiting.append(inner)
            holders.setdefault(id(inner), []).append(id(value))
    if lost := [target for target in targets if id(target) not in holders]:
        raise LookupError(f"the call reaches a {type(lost[0]).__name__} in a way that a plan cannot redirect")
    found = list(map(id, targets))
    for key in found:
        found += holders.pop(key, [])
    return set(found)


class Clones:
    """Each clone's attributes and variables are kept equal to its original's, apart from the edits."""

    def __init__(self, roots: list[Any], edits: list[Edit]) -> None:
        self.clones: dict[int, Any] = {}
        self.originals: dict[int, Any] = {}
        self.tables: list[dict[Any, Any]] = []  # in pairs: each original, and then its clone
        self.names: dict[int, set[str]] = {}  # the only ones that are followed in a table of globals
        targets: list[Any] = [vars(holder) for holder, _, _ in edits]
        for holder, name, _ in edits:  # setattr may write to these
            if isinstance(holder, nn.Module) and name != "forward":
                targets += [holder._parameters, holder._buffers, holder._modules]
        self.leading = leading_to([*(holder for holder, _, _ in edits), *targets], roots)
        for root in roots:
            self.clone(root)
        for holder, name, make in edits:
            setattr(self.of(holder), name, make(self.of(holder)))
        self.versions = self.read_versions()
        self.seen = list(map(self.entries, self.tables))

    def of(self, value: Any) -> Any:
        return self.clones.get(id(value), value)

    def keep(self, original: Any, clone: Any) -> Any:
        self.clones[id(original)], self.originals[id(clone)] = clone, original
        if isinstance(original, dict):
            self.tables += [original, clone]
        return clone

    def clone(self, value: Any) -> Any:
        if id(value) in self.clones or id(value) not in self.leading:
            return self.of(value)
        if isinstance(value, dict):
            self.keep(value, type(value)()).update({key: self.clone(item) for key, item in list(value.items())})
        elif isinstance(value, list):
            self.keep(value, []).extend(map(self.clone, value))
        elif isinstance(value, tuple):
            self.keep(value, tuple(map(self.clone, value)))
        elif isinstance(value, functools.partial):
            func, args, keywords = map(self.clone, held_by(value))
            self.keep(value, functools.partial(func, *args, **keywords))
        elif isinstance(value, types.MethodType):
            self.keep(value, types.MethodType(*map(self.clone, held_by(value))))
        elif isinstance(value, types.CellType):
            cell = self.keep(value, types.CellType())
            cell.cell_contents = self.clone(value.cell_contents)
        elif isinstance(value, types.FunctionType):
            self.clone_function(value)
        else:
            clone = self.keep(value, shallow_clone(value))
            own = self.keep(vars(value), vars(clone))
            own.update({name: self.clone(item) for name, item in list(vars(value).items())})
        return self.of(value)

    def clone_function(self, function: types.FunctionType) -> None:
        original, names = function.__globals__, globals_of(function)
        is_redirected = any(id(original.get(name)) in self.leading for name in names)
        if is_redirected and id(original) not in self.clones:
            own = self.keep(original, {name: item for name, item in original.items() if name.startswith("__")})
            self.names[id(original)] = self.names[id(own)] = set()
        scope = self.of(original) if is_redirected else original
        parts = self.clone(function.__defaults__), self.clone(function.__closure__)
        clone = self.keep(function, types.FunctionType(function.__code__, scope, function.__name__, *parts))
        clone.__kwdefaults__, clone.__dict__ = self.clone(function.__kwdefaults__), function.__dict__
        if is_redirected:
            self.names[id(original)].update(names)
            scope.update({name: self.clone(original[name]) for name in names if name in original})

    def read_versions(self) -> list[int]:
        return list(map(torch._C._dynamo.guards.dict_version, self.tables))

    def entries(self, table: dict[Any, Any]) -> dict[Any, Any]:
        return (
            {name: table[name] for name in self.names[id(table)] & table.keys()}
            if id(table) in self.names
            else {**table}
        )

    def carry(self, source: int, target: int, counterparts: dict[int, Any]) -> None:
        before, now = self.seen[source], self.entries(self.tables[source])
        for key in before.keys() - now.keys():
            self.tables[target].pop(key, None)
            self.seen[target].pop(key, None)
        for key, item in now.items():
            if key not in before or item is not before[key]:
                self.tables[target][key] = self.seen[target][key] = counterparts.get(id(item), item)
        self.seen[source] = now

    def synchronize(self) -> None:
        before, self.versions = self.versions, self.read_versions()
        for index in range(0, len(before), 2) if before != self.versions else ():
            if before[index : index + 2] != self.versions[index : index + 2]:
                self.carry(index + 1, index, self.originals)
                self.carry(index, index + 1, self.clones)


def on_clones(fn: Function, *changes: Iterable[Edit], arguments: Iterable[Any] = ()) -> Function:
    """The function with these changes made. `arguments` has the models that it is passed, or what holds them.

    What a call sets on a clone is set on the original when the call ends.
    """
    clones, lock = Clones([fn, *arguments], [edit for change in changes for edit in change]), threading.RLock()
    of = clones.of

    def call(*args: Any, **kwargs: Any) -> Any:
        with lock:
            clones.synchronize()
        try:
            return of(fn)(*map(of, args), **{name: of(value) for name, value in kwargs.items()})
        finally:
            with lock:
                clones.synchronize()

    return call
