"""Running a call on clones of the modules that a plan changes, so that the user's own are never patched.

A clone shares its original's attributes, weights included, and differs only in those that the plan sets. Whatever
leads from the function to such a module is cloned too: its parents, an object that holds it, a closure.
The code that a user pastes is cut from this file.
"""

import collections
import copy
import dis
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

Function = Callable[..., Any]

# An object, one of its attributes, and what makes that attribute's new value, or a property, from the object's clone.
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
    is_plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    return is_plain and hasattr(value, "__dict__") and not is_of_the_system(kind.__module__)


def original_of(value: Any) -> Any:
    return vars(type(value)).get("_clone_of", value)


def clone_of(original: Any, **own: Any) -> Any:
    """Of a subclass that has `own` members. To save, copy, compare or change it is to do so to the original."""
    kind = type(original)
    members = {
        "__class__": property(lambda _: original.__class__),
        "__getattr__": lambda _, name: getattr(original, name),
        "__setattr__": lambda _, name, value: setattr(original, name, original_of(value)),
        "__delattr__": lambda _, name: delattr(original, name),
        "__eq__": lambda _, other: original == original_of(other),
        "__hash__": lambda _: hash(original),
        "__copy__": lambda _: copy.copy(original),
        "__deepcopy__": None,
        "__reduce_ex__": lambda *_: (operator.getitem, ([original], 0)),
        "__del__": lambda _: None,
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_clone_of": original,
    }
    # Neither a metaclass nor __init_subclass__ may hear of it, since they may keep a registry.
    quiet = type("Quiet", (), {"__init_subclass__": lambda _: None, "__slots__": ()})
    is_a_namespace = kind is types.SimpleNamespace  # its attributes cannot be shared
    clone: Any = object.__new__(
        type.__new__(type(kind), kind.__name__, (quiet, *[kind][is_a_namespace:]), members | own)
    )
    object.__setattr__(clone, "__dict__", vars(original))
    return clone


class Redirected(collections.UserDict[Any, Any]):
    """A dict as it is now, with each value passed through `change`. A write goes to the dict."""

    def __init__(self, data: dict[Any, Any], change: Callable[[Any, Any], Any]) -> None:
        self.data, self.change = data, change

    def __getitem__(self, key: Any) -> Any:
        return self.change(key, self.data[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.data[key] = original_of(value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.data], 0)


def globals_of(function: types.FunctionType) -> list[str]:
    if is_of_the_system(function.__globals__.get("__name__")):
        return []
    return [name for code in codes_in(function.__code__) for name in code.co_names]


def held_by(value: Any) -> list[Any]:
    """What a clone of it could hold in another form."""
    if type(value) in (dict, collections.OrderedDict):
        return list(value.values())[:MAX_ITEMS]
    if type(value) is tuple or (type(value) is list and all(map(callable, value))):
        return list(value[:MAX_ITEMS])
    if type(value) is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.CellType):
        return [] if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.FunctionType):
        used = map(value.__globals__.get, globals_of(value))
        return [value.__closure__, value.__defaults__, *(value.__kwdefaults__ or {}).values(), *used]
    attributes = list(vars(value).items()) if can_be_cloned(value) else []
    return [item for name, item in attributes if not name.endswith("_hooks")]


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


def names_of(function: Any, *opnames: str) -> set[str]:
    instructions = (each for code in codes_in(function.__code__) for each in dis.get_instructions(code))
    return {each.argval for each in instructions if each.opname in opnames}


def functions_with(scope: dict[str, Any]) -> list[types.FunctionType]:
    """Every function, method and lambda that has these globals."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()  # or the search would pass over them
    found = [each for each in gc.get_referrers(scope) if isinstance(each, types.FunctionType)]
    if was_frozen:
        gc.freeze()
    return found


class Globals(dict[str, Any]):
    """A module's variables as they are now, with clones for some. What a function assigns stays here until `flush`."""

    def __init__(self, function: Any, of: Callable[[Any], Any]) -> None:
        self.original, self.of, self.assigned = function.__globals__, of, names_of(function, "STORE_GLOBAL")
        self.update({name: item for name, item in self.original.items() if name.startswith("__")})
        for other in functions_with(self.original) if self.assigned else ():
            is_another = other.__qualname__ != function.__qualname__
            if is_another and (shared := self.assigned & names_of(other, "LOAD_GLOBAL", "STORE_GLOBAL")):
                raise LookupError(f"{other.__name__} would not see what the call assigns to the global {min(shared)}")

    def __missing__(self, name: str) -> Any:
        return self.of(self.original[name])

    def flush(self) -> None:
        for name in self.assigned & self.keys():
            self.original[name] = original_of(self.pop(name))


class Clones:
    """Of the edited objects, and of all that leads to them from the roots."""

    def __init__(self, roots: list[Any], edits: list[Edit]) -> None:
        self.clones: dict[int, tuple[Any, Any]] = {}
        self.globals: list[Globals] = []
        self.leading = leading_to([holder for holder, _, _ in edits], roots)
        for root in roots:
            self.clone(root)
        for holder, name, make in edits:
            value = make(self.of(holder))
            fixed = property(functools.partial(lambda value, _: value, value))
            type.__setattr__(type(self.of(holder)), name, value if isinstance(value, property) else fixed)

    def of(self, value: Any) -> Any:
        return self.clones.get(id(value), (None, value))[1]

    def clone(self, value: Any) -> Any:
        if id(value) in self.leading and id(value) not in self.clones:
            # These are made before what they hold, which may lead back to them.
            if isinstance(value, dict):
                self.clones[id(value)] = value, Redirected(value, lambda key, item: self.of(item))
            elif isinstance(value, types.CellType):
                self.clones[id(value)] = value, types.CellType()
            elif can_be_cloned(value):
                self.clones[id(value)] = value, clone_of(value, **self.redirections(value))
            else:
                self.leading.remove(id(value))
            parts = list(map(self.clone, held_by(value)))
            if id(value) not in self.clones:
                self.clones[id(value)] = value, self.rebuilt(value, parts)
            elif isinstance(value, types.CellType):
                self.of(value).cell_contents = parts[0]
        return self.of(value)

    def redirections(self, holder: Any) -> dict[str, property]:
        held = vars(holder) | (holder._modules if isinstance(holder, nn.Module) else {})
        names = [name for name, item in held.items() if id(item) in self.leading and not name.endswith("_hooks")]
        return {
            name: property(functools.partial(lambda name, _: self.of(getattr(holder, name)), name)) for name in names
        }

    def rebuilt(self, value: Any, parts: list[Any]) -> Any:
        """What cannot be changed is made anew from the clones of its parts."""
        if isinstance(value, list | tuple):
            items = [*parts, *value[MAX_ITEMS:]]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, functools.partial):
            keywords = {name: self.of(item) for name, item in value.keywords.items()}
            return functools.partial(self.of(value.func), *map(self.of, value.args), **keywords)
        if isinstance(value, types.MethodType):
            return types.MethodType(*parts)
        scope = value.__globals__
        if any(id(scope.get(name)) in self.clones for name in globals_of(value)):
            self.globals.append(scope := Globals(value, self.of))
        clone = types.FunctionType(value.__code__, scope, value.__name__, parts[1], parts[0])
        clone.__kwdefaults__ = {name: self.of(item) for name, item in (value.__kwdefaults__ or {}).items()}
        clone.__dict__ = value.__dict__
        return clone


def on_clones(fn: Function, *changes: Iterable[Edit], arguments: Iterable[Any] = ()) -> Function:
    """The function with these changes made. `arguments` has the models that it is passed, or what holds them."""
    clones = Clones([fn, *arguments], [edit for change in changes for edit in change])

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return clones.of(fn)(*map(clones.of, args), **{name: clones.of(value) for name, value in kwargs.items()})
        finally:
            for scope in clones.globals:
                scope.flush()

    return call
