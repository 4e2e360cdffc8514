"""Where in the user's code an op is called, and running a call with each of its ops handed to a function of ours."""

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kernelscope.call.call import Call, name_of
from kernelscope.call.dispatch import eagerly
from kernelscope.call.walk import LIBRARIES
from kernelscope.cells import cite

_PACKAGE = f"{Path(__file__).parents[1]}/"
_UNDER_STUDY = f"{_PACKAGE}examples/"  # in a notebook, this code stands in for the user's
_TORCH = f"{Path(torch.__file__).parent}/"

Handler = Callable[[Call], Any]


@dataclass(frozen=True)
class Site:
    """Where an op is called. `source` is the user's own line, and `library` the line of a model that they installed."""

    op: str
    module: str | None = None
    source: str | None = None
    library: str | None = None

    @property
    def place(self) -> str:
        """`in model.2 (net.py:31)`, or as much of that as is known."""
        lines = ", ".join(filter(None, (self.source, self.library)))
        return " ".join(filter(None, (self.module and f"in {self.module}", lines and f"({lines})")))

    def __str__(self) -> str:
        return f"{self.op} {self.place}".strip()


class _Mode(TorchFunctionMode):
    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handle(Call(func, tuple(args), kwargs or {}))


def _never(tensors: object) -> bool:
    return False


@contextmanager
def intercepted(handle: Handler) -> Iterator[None]:
    """`handle` gets each op, and makes it. It sees none of the ops inside that one."""
    # torch's attention layers would take their slow path if they knew that they were watched.
    with eagerly(), mock.patch.object(torch.overrides, "has_torch_function", _never), _Mode(handle):
        yield


def op_name(op: Call) -> str:
    name = name_of(op.fn)
    name = name_of(op.fn.__self__) if name == "__get__" else name  # type: ignore[attr-defined]
    return name.strip("_") if name.endswith("__") else name


def from_the_top(run: Callable[[], Any]) -> Any:
    """Make the user's call. The lines that led here are no part of any site."""
    return run()


def is_worth_citing(file: str) -> bool:
    return file.startswith((f"{_TORCH}optim/", _UNDER_STUDY)) or not file.startswith((_TORCH, _PACKAGE))


def _site(op: str, frames: Iterable[tuple[FrameType, int]], module_names: Mapping[int, str]) -> Site:
    """The frames go outwards, as far as `from_the_top`."""
    module = source = library = None
    for frame, line in frames:
        file = frame.f_code.co_filename
        if frame.f_code is from_the_top.__code__:
            break
        if frame.f_code is nn.Module._call_impl.__code__:
            module = module or module_names.get(id(vars(type(own := frame.f_locals["self"])).get("_clone_of", own)))
        elif not source and is_worth_citing(file):
            if file.startswith(LIBRARIES):
                library = library or cite(file, line)
            else:
                source = cite(file, line)
    return Site(op, module, source, library)


def site_of(op: Call, module_names: Mapping[int, str]) -> Site:
    """Of the op that is being handled."""
    return _site(op_name(op), traceback.walk_stack(sys._getframe()), module_names)


def at_site(site: Site, module_names: Mapping[int, str], handle: Handler, run: Callable[[], Any]) -> Any:
    """Run a call, with each op at that site handed to `handle`. A site with no op stands for all of its line."""

    def choose(op: Call) -> Any:
        here = site_of(op, module_names)
        return handle(op) if here == replace(site, op=site.op or here.op) else op()

    with intercepted(choose):
        return run()


def site_of_exception(error: BaseException, module_names: Mapping[int, str]) -> Site:
    return _site("", reversed(list(traceback.walk_tb(error.__traceback__))), module_names)
