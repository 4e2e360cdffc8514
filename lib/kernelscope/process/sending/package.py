"""The file from which a fresh process rebuilds the call."""

import linecache
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelscope import cells
from kernelscope.calls.call import Call
from kernelscope.calls.walk import walk
from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.process.sending import modules, ops
from kernelscope.process.sending.modules import FileFinder, Setting
from kernelscope.process.sending.pickler import Pickler, can_be_sent, dumps
from kernelscope.process.sending.switches import Switches


class Remade:
    """What is not sent, but made in the fresh process by a function that is."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.make = make


class _Head(NamedTuple):
    """The surroundings of the call, which can be read without importing any of the user's code."""

    finder: FileFinder
    libraries: list[str]
    sources: dict[str, Any]
    cell_numbers: dict[str, int]
    patches: list[tuple[str, bytes | str]]
    switches: Switches


def _packed_patch(patch: Setting) -> bytes | str:
    """A patch that cannot be sent matters only if the call imports what it patches."""
    try:
        return dumps(patch)
    except Exception as error:
        return f"Your replacement for {patch.owner.__name__}.{patch.name} cannot be sent. {describe_exception(error)}"


def pack(resident: object, path: Path) -> None:
    reached = walk(Call(id, (resident,), {}))
    with path.open("wb") as file:
        pickler = Pickler(file)
        pickler.dump((resident, [setting for setting in modules.settings(reached) if can_be_sent(setting)]))
        mentioned: set[str] = set()
        while not mentioned >= reached.mentioned | pickler.mentioned:  # an op's own code may mention further ops
            mentioned = reached.mentioned | pickler.mentioned
            pickler.dump(ops.registrations(mentioned))
        pickler.dump(None)
    head = _Head(
        FileFinder(modules.users_files()),
        sorted(torch.ops.loaded_libraries),
        pickler.sources,
        cells.cell_numbers(),
        [(module, _packed_patch(patch)) for module, patch in modules.patches()],
        Switches.of_this_process(with_compilers=reached.has_compiled_code),
    )
    path.with_suffix(".head").write_bytes(pickle.dumps(head))


def unpack(path: Path, modes: ExitStack) -> object:
    sys.dont_write_bytecode = True  # beside the user's files
    torch.set_num_threads(1)  # where OpenMP's threads cannot be ended, a process that has started them cannot fork
    head: _Head = pickle.loads(path.with_suffix(".head").read_bytes())
    sys.meta_path.append(head.finder)
    linecache.cache.update(head.sources)
    cells.sent_numbers.update(head.cell_numbers)
    for library in head.libraries:
        torch.ops.load_library(library)
    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file)
        resident, settings = unpickler.load()
        for registrations in iter(unpickler.load, None):
            for registration in registrations:
                registration.repeat()
    for setting in settings:
        if vars(setting.owner).get(setting.name) is not setting.value:
            setattr(*setting)
    head.switches.apply(modes)
    resident = resident.make() if isinstance(resident, Remade) else resident
    for module, patch in head.patches:
        if module in sys.modules:
            if isinstance(patch, str):
                raise KernelscopeError(patch)
            setattr(*pickle.loads(patch))
    return resident
