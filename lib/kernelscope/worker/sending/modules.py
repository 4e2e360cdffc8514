"""The user's modules in a fresh process: finding their files, and the objects that have a name in them."""

import sys
import threading
from collections.abc import Collection, Iterator
from functools import cache
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from kernelscope.call.walk import is_the_users

OWN_PACKAGE = __name__.partition(".")[0]


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == OWN_PACKAGE


def imported_modules() -> Iterator[tuple[str, ModuleType]]:
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and is_importable(name) and not _is_ours(name):
            yield name, module


def is_importable(name: str | None) -> bool:
    """A notebook or a script is not: it would run again."""
    module = sys.modules.get(name or "")
    has_file = isinstance(getattr(module, "__dict__", {}).get("__file__"), str)
    return has_file and module is not sys.modules.get("__main__")


def users_files() -> dict[str, str]:
    return {name: vars(module)["__file__"] for name, module in imported_modules() if is_the_users(module)}


def hidden_files() -> dict[str, str]:
    """Of the user's modules whose name has come to lead to another file, as after a change of sys.path."""
    own = {name: file for name, file in users_files().items() if vars(sys.modules[name]).get("__name__") == name}
    found = ((name, PathFinder.find_spec(name)) for name in own if "." not in name)
    return {name: own[name] for name, spec in found if spec and spec.origin != own[name]}


class FileFinder(NamedTuple):
    """Imports modules that were loaded from a file and not by their name, as targets and pytest's tests are."""

    files: dict[str, str]

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if file := self.files.get(name):
            is_source = not file.endswith(tuple(EXTENSION_SUFFIXES))
            return spec_from_file_location(name, file, loader=SourceFileLoader(name, file) if is_source else None)
        is_package = any(other.startswith(f"{name}.") for other in self.files)
        return ModuleSpec(name, None, is_package=True) if is_package else None


def _namespace(module: str) -> dict[str, Any]:
    return vars(import_module(module))


def _global(module: str, name: str) -> Any:
    return _namespace(module)[name]


class Global(NamedTuple):
    """It is unpickled as the object that the import gives this name."""

    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _global, tuple(self)


class Namespace(NamedTuple):
    """It is unpickled as the globals of this module."""

    module: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace, tuple(self)


def library_of(function: FunctionType) -> Namespace | None:
    """The globals of the installed module that it was defined in."""
    name = function.__globals__.get("__name__", "")
    if not is_importable(name) or _is_ours(name) or is_the_users(sys.modules[name]):
        return None
    return Namespace(name) if vars(sys.modules[name]) is function.__globals__ else None


def is_marker(value: Any) -> bool:
    """Such as `MISSING = object()`, which is known by its identity. A copy would be another."""
    is_data = isinstance(value, Tensor | Collection | threading.local) or callable(value)
    return type(value) is object or (not is_data and getattr(value, "__dict__", None) == {})


@cache
def globals_by_id() -> dict[int, tuple[str, str]]:
    """The first module and name of each. It is made anew for each package."""
    found: dict[int, tuple[str, str]] = {}
    for home, module in imported_modules():
        for name, value in list(vars(module).items()):
            found.setdefault(id(value), (home, name))
    return found


def global_named(value: Any) -> Global | None:
    home, name = globals_by_id().get(id(value), ("", ""))
    return Global(home, name) if home in sys.modules and vars(sys.modules[home]).get(name) is value else None
