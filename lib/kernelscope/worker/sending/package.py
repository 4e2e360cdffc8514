"""The file from which a fresh process rebuilds the call."""

import linecache
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from kernelscope import cells
from kernelscope.call.call import Call
from kernelscope.call.walk import walk
from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.worker.sending import buffers, modules, ops, settings
from kernelscope.worker.sending.modules import FileFinder
from kernelscope.worker.sending.pickler import Pickler, dumps
from kernelscope.worker.sending.switches import Switches


class Remade:
    """What is not sent, but made in the fresh process by a function that is."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.make = make


class _Head(NamedTuple):
    """The surroundings of the call, which can be read without importing any of the user's code."""

    first_finder: FileFinder
    last_finder: FileFinder
    libraries: list[str]
    replaced_kernels: tuple[set[str], list[str]]
    sources: dict[str, Any]
    cell_numbers: dict[str, int]
    patches: list[tuple[str, bytes | str]]
    switches: Switches
    extents: list[buffers.Extent]


def _packed_patch(patch: settings.Setting) -> bytes | str:
    """A patch that cannot be sent matters only if the call imports what it patches."""
    try:
        return dumps(patch)
    except Exception as error:
        return f"Your replacement for {patch.name} cannot be sent. {describe_exception(error)}"


def _active_modes() -> list[Any]:
    """The `with` blocks that the call is made in, which change what its ops do."""
    modes = [*torch.overrides._get_current_function_mode_stack(), *_python_dispatch._get_current_dispatch_mode_stack()]
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)(False)
    saved = [torch.autograd.graph.saved_tensors_hooks(*hooks)] if hooks else []
    return [mode for mode in modes if type(mode).__name__ != "DeviceContext"] + saved


def pack(resident: object, path: Path) -> None:
    modules.globals_by_id.cache_clear()
    reached = walk(Call(id, (resident,), {}))
    with path.open("wb") as file, path.with_suffix(".buffers").open("wb") as beside:
        large = buffers.BufferFile(beside)
        pickler = Pickler(file, large.stays_in_the_pickle)
        pickler.dump((resident, _active_modes()))
        known: set[str] = set()
        done: set[str] = set()
        # Ops and settings have code of their own, which may lead to further ones.
        while not known >= (names := reached.mentioned | pickler.mentioned | pickler.modules):
            known, own = names, list(settings.of_the_users_modules(reached, names, done))
            pickler.dump((ops.registrations(names), own))
        pickler.dump(None)
    kernels = ops.replaced_kernels()
    head = _Head(
        FileFinder(modules.hidden_files()),
        FileFinder(modules.users_files()),
        sorted(torch.ops.loaded_libraries),
        (kernels, ops.modules_that_may_register("aten") if kernels else []),
        pickler.sources,
        cells.cell_numbers(),
        [(module, _packed_patch(patch)) for module, patch in settings.patches(pickler.classes)],
        Switches.of_this_process(with_compilers=reached.has_compiled_code),
        large.extents,
    )
    path.with_suffix(".head").write_bytes(pickle.dumps(head))


def unpack(path: Path, modes: ExitStack) -> object:
    sys.dont_write_bytecode = True  # beside the user's files
    torch.set_num_threads(1)  # where OpenMP's threads cannot be ended, a process that has started them cannot fork
    head: _Head = pickle.loads(path.with_suffix(".head").read_bytes())
    sys.meta_path[:] = [head.first_finder, *sys.meta_path, head.last_finder]
    linecache.cache.update(head.sources)
    cells.sent_numbers.update(head.cell_numbers)
    for library in head.libraries:
        torch.ops.load_library(library)
    with path.open("rb") as file:
        unpickler = pickle.Unpickler(file, buffers=buffers.mapped(path.with_suffix(".buffers"), head.extents))
        resident, active_modes = unpickler.load()
        for registrations, own in iter(unpickler.load, None):
            for registration in registrations:
                registration.repeat()
            for setting in own:
                setting.apply()
    ops.replace_kernels(*head.replaced_kernels)
    head.switches.apply(modes)
    resident = resident.make() if isinstance(resident, Remade) else resident
    for module, patch in head.patches:
        if module in sys.modules:
            if isinstance(patch, str):
                raise KernelscopeError(patch)
            pickle.loads(patch).apply()
    for mode in active_modes:
        modes.enter_context(mode)
    return resident
