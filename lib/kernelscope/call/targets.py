"""From the text `my_ops.py:pooling` or `package.module:pooling` to the function that it names."""

import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelscope.errors import UsageError, describe_exception, unknown_name

# JupyterLab starts a kernel in the notebook's folder. This carries the folder where the user ran the command.
ROOT_VARIABLE = "KERNELSCOPE_ROOT"


def _root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or Path.cwd())


def user_path(text: str) -> Path:
    """A path as the user typed it, from the folder where they ran the command."""
    return Path(os.environ.get(ROOT_VARIABLE, ""), os.path.expanduser(text))


def split_target(target: str) -> tuple[Path | str, str]:
    """The file or module and the function's name. This checks all that can be checked without running their code."""
    place, _, name = (part.strip() for part in target.rpartition(":"))
    place, name = place.removesuffix(":"), name.removesuffix("()")  # as pytest and as a call would spell it
    if not place or not name.isidentifier():
        raise UsageError(f"The target {target!r} names no function. Write my_ops.py:pooling or package.module:pooling.")
    if not place.endswith(".py") and all(part.isidentifier() for part in place.split(".")):
        return place, name
    path = _root() / os.path.expanduser(place)
    if not os.path.isfile(path):
        raise UsageError(f"The target's file {place!r} does not exist. It is looked for from {_root()}.")
    return path.resolve(), name


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def module_name(path: Path) -> str:
    """A name that shadows no other module, whatever the file is called."""
    return f"kernelscope_target_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"


def load_file(path: Path) -> ModuleType:
    """Run a file afresh, with its neighbours importable."""
    module = ModuleType(module_name(path))
    module.__file__ = str(path)
    _add_to_path(path.parent)
    sys.modules[module.__name__] = module
    # Compiled here, because cached bytecode misses an edit of the same length made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _import(place: Path | str, label: str) -> ModuleType:
    _add_to_path(_root())
    importlib.invalidate_caches()
    try:
        return load_file(place) if isinstance(place, Path) else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UsageError(f"The target {label} could not be imported. {describe_exception(error)}") from error


def load_targets(targets: Iterable[str]) -> list[tuple[ModuleType, str]]:
    """Each one's module, and the name of its function there. A file is run once, however many targets it has."""
    modules: dict[Path | str, ModuleType] = {}
    loaded = []
    for place, name in map(split_target, targets):
        label = place.name if isinstance(place, Path) else place
        module = modules[place] = modules.get(place) or _import(place, label)
        if not hasattr(module, name):
            own = [key for key, value in inspect.getmembers(module, callable) if inspect.getmodule(value) is module]
            raise unknown_name(f"function in {label}:", name, own)
        loaded.append((module, name))
    return loaded


def load_target(target: str) -> Callable[..., Any]:
    function: Callable[..., Any] = getattr(*load_targets([target])[0])
    return function
