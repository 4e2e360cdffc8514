"""What has been set since the imports, in the user's modules and in libraries. A fresh import would not have it."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from kernelscope.call.walk import Reached, is_the_users, items_of, names_used, plain_type
from kernelscope.worker.sending.modules import Global, imported_modules, is_marker
from kernelscope.worker.sending.pickler import can_be_sent

# A value that the walk did not come to is probably not used, and is sent only up to this size.
MAX_UNREACHED_BYTES = 16 * 2**20


class Setting(NamedTuple):
    """An attribute of a module, a class, a function or a global object, or an item of a library's table."""

    owner: Any
    name: Any
    value: Any

    def apply(self) -> None:
        if isinstance(self.owner, _Table):
            table = vars(self.owner.holder)[self.owner.name]
            # A subclass may turn what it is given into a key, and this is one already.
            plain_type(table).__setitem__(table, self.name, self.value)
            return
        old = vars(self.owner).get(self.name)
        if old is not self.value:
            _update_in_place(old, self.value)
            setattr(self.owner, self.name, self.value)


class _Table(NamedTuple):
    holder: Any
    name: str


def _update_in_place(old: Any, new: Any) -> None:
    """A default argument, or another module, may refer to the object that the import made."""
    if type(old) is type(new) and isinstance(old, dict):
        plain_type(old).clear(old)
        for key, item in items_of(new):  # a subclass's own methods may build or import every entry
            plain_type(old).__setitem__(old, key, item)
    elif type(old) is type(new) and isinstance(old, set):
        old.clear()
        old.update(new)
    elif type(old) is type(new) and isinstance(old, list):
        old[:] = new
    elif type(old) is type(new) and not callable(old) and isinstance(getattr(old, "__dict__", None), dict):
        vars(old).update(vars(new))


def _members(owner: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in list(vars(owner).items()) if not str(name).startswith("__")]


def _defined_in(module: ModuleType) -> list[Any]:
    """Its own classes and functions."""
    members = (value for _, value in _members(module) if type(value) is FunctionType or issubclass(type(value), type))
    return [member for member in members if member.__module__ == module.__name__]


def _needed_by(module: ModuleType, users: dict[str, ModuleType]) -> set[str]:
    """The modules that its globals come from, and those that its functions import."""
    values = [value for _, value in _members(module)]
    names = {value.__name__ for value in values if isinstance(value, ModuleType)}
    names |= {value.__module__ for value in values if type(value) is FunctionType or isinstance(value, type)}
    names |= {type(value).__module__ for value in values}
    for owner in _defined_in(module):
        for member in vars(owner).values() if isinstance(owner, type) else [owner]:
            if code := getattr(getattr(member, "__func__", member), "__code__", None):
                names.update(names_used(code))
    return names & users.keys()


def _in_use(roots: Iterable[str], done: set[str]) -> list[ModuleType]:
    users = {name: module for name, module in imported_modules() if name not in done and is_the_users(module)}
    found, waiting = dict[str, ModuleType](), sorted(users.keys() & set(roots))
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = users[name]
            waiting += sorted(_needed_by(users[name], users))
    done.update(found)
    return list(found.values())


def _may_have_been_set(name: str, value: Any) -> bool:
    is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, FunctionType)
    return name.isidentifier() and not (is_descriptor or is_marker(value) or isinstance(value, ModuleType))


def of_the_users_modules(reached: Reached, roots: Iterable[str], done: set[str]) -> Iterator[Setting]:
    """In those that the call uses: the `roots`, which are names, and all that they lead to.

    Those that are `done` are left out, and the others are added to them.
    """
    for module in _in_use(roots, done):
        for owner in (module, *_defined_in(module)):
            for name, value in _members(owner):
                limit = None if id(value) in reached.nodes else MAX_UNREACHED_BYTES
                if not _may_have_been_set(name, value) or name.startswith("_abc_"):
                    continue
                if can_be_sent(value, limit):
                    yield Setting(owner, name, value)
                elif owner is module and isinstance(getattr(value, "__dict__", None), dict) and not callable(value):
                    # Such as settings with an open file among them. That one keeps what the import gave it.
                    parts = (each for each in _members(value) if can_be_sent(each[1], limit))
                    yield from (Setting(Global(module.__name__, name), *each) for each in parts)


def _is_a_patch(value: Any, users: set[str]) -> bool:
    """Whether it is the user's own function or class, perhaps wrapped."""
    while type(value) in (staticmethod, classmethod, partial):
        value = value.func if type(value) is partial else value.__func__
    if type(value) is FunctionType:
        inner = inspect.unwrap(value)
        return any(getattr(each, "__globals__", {}).get("__name__") in users for each in (value, inner))
    return issubclass(type(value), type) and value.__module__ in users


def patches(classes: set[str]) -> Iterator[tuple[str, Setting]]:
    """The user's functions and classes in a library's modules, classes and tables, each with its module's name.

    Also what a table holds for one of the `classes`, each given as `str(cls)`. A model of transformers makes such an
    entry in its constructor, which unpickling does not run, and has no hidden states without it.
    """
    modules = dict(imported_modules())
    users = {"__main__", *(name for name, module in modules.items() if is_the_users(module))}
    for home, module in modules.items():
        if home in users or home.partition(".")[0] in sys.stdlib_module_names:
            continue
        for owner in (module, *(each for each in _defined_in(module) if isinstance(each, type))):
            for name, value in list(vars(owner).items()):
                if _is_a_patch(value, users):
                    yield home, Setting(owner, name, value)
                elif issubclass(type(value), dict) and not name.startswith("__") and "._" not in home:
                    for key, item in list(dict.items(value)):
                        if _is_a_patch(item, users) or (type(key) is str and key in classes):
                            yield home, Setting(_Table(owner, name), key, item)
