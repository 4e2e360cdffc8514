"""The user's modules in a fresh process: finding their files, and repeating what was changed since their import."""

import sys
from collections.abc import Collection, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from kernelscope.calls.walk import LIBRARIES, Reached, is_the_users

OWN_PACKAGE = __name__.partition(".")[0]


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == OWN_PACKAGE


def _modules() -> Iterator[tuple[str, ModuleType]]:
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and is_importable(name) and not _is_ours(name):
            yield name, module


def is_importable(name: str | None) -> bool:
    """A notebook or a script is not: it would run again."""
    module = sys.modules.get(name or "")
    has_file = isinstance(getattr(module, "__dict__", {}).get("__file__"), str)
    return has_file and module is not sys.modules.get("__main__")


def users_files() -> dict[str, str]:
    return {name: vars(module)["__file__"] for name, module in _modules() if is_the_users(module)}


class FileFinder(NamedTuple):
    """Imports modules that were loaded from a file and not by their name, as targets and pytest's tests are."""

    files: dict[str, str]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if file := self.files.get(name):
            is_source = not file.endswith(tuple(EXTENSION_SUFFIXES))
            return spec_from_file_location(name, file, loader=SourceFileLoader(name, file) if is_source else None)
        is_package = any(other.startswith(f"{name}.") for other in self.files)
        return ModuleSpec(name, None, is_package=True) if is_package else None


class Setting(NamedTuple):
    """An attribute of a module or a class, with the value that it has in the user's process."""

    owner: Any
    name: str
    value: Any


def _may_have_been_set(name: str, value: Any) -> bool:
    """A marker such as `MISSING = object()` is known by its identity, and a copy would be another."""
    is_descriptor = hasattr(type(value), "__get__") and not isinstance(value, FunctionType)
    is_data = isinstance(value, Tensor | Collection)
    is_marker = type(value) is object or (
        not callable(value) and getattr(value, "__dict__", None) == {} and not is_data
    )
    return not (name.startswith("__") or is_descriptor or is_marker or isinstance(value, ModuleType))


def settings(reached: Reached) -> Iterator[Setting]:
    """What the call's code reads from the user's modules and classes. Importing them gives only the first values."""
    owners: list[tuple[Any, Any]] = [(each, reached.mentioned) for each in reached.classes]
    owners += [(node.value, reached.mentioned) for node in reached.of_type(ModuleType | type)]
    for variable in reached.variables:
        if isinstance(variable.scope, dict) and (module := sys.modules.get(variable.scope.get("__name__", ""))):
            owners.append((module, [variable.name]))
    for owner, names in owners:
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        if is_importable(home) and is_the_users(owner) and not _is_ours(home):
            for name in sorted(vars(owner).keys() & names):
                if _may_have_been_set(name, vars(owner)[name]):
                    yield Setting(owner, name, vars(owner)[name])


def _is_a_patch(value: Any) -> bool:
    function = value.__func__ if type(value) in (staticmethod, classmethod) else value
    if type(function) is not FunctionType or function.__code__.co_filename.startswith(LIBRARIES):
        return False
    name = function.__globals__.get("__name__", "")
    return name in sys.modules and not _is_ours(name) and is_the_users(sys.modules[name])


def patches() -> Iterator[tuple[str, Setting]]:
    """Functions that the user has put in place of a library's, each with the name of the module that it is in."""
    for name, module in _modules():
        if not is_the_users(module) and name.partition(".")[0] not in sys.stdlib_module_names:
            members = list(vars(module).values())
            classes = [each for each in members if issubclass(type(each), type) and each.__module__ == name]
            for owner in (module, *classes):
                yield from ((name, Setting(owner, *item)) for item in list(vars(owner).items()) if _is_a_patch(item[1]))
