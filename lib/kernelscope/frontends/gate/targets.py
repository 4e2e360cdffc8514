"""Checking one target so that the verdict is the same in every run, and the name by which the accept file knows it."""

import inspect
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import torch

from kernelscope.api.check import run_check
from kernelscope.api.verdict import Announce, ChosenChecks
from kernelscope.call.cases import Case
from kernelscope.call.walk import LIBRARIES
from kernelscope.frontends.gate.accept_file import AcceptFile
from kernelscope.measure.state import preserved_state
from kernelscope.results.result import Result

# The checks end by themselves. This only stops a run that has gone astray, so no machine is too slow for it.
GATE_SECONDS = 1800


@contextmanager
def seeded() -> Iterator[None]:
    """A case then draws the same weights and inputs in every run."""
    with preserved_state():
        for seed in (torch.manual_seed, numpy.random.seed, random.seed):
            seed(0)
        yield


def target_name(module: Any, name: str, folder: Path) -> str:
    """`models/net.py:pooling`, however the target was spelled. An installed module goes by its name."""
    file = getattr(module, "__file__", None)
    if not file or file.startswith(LIBRARIES):
        return f"{module.__name__}:{name}"
    return f"{os.path.relpath(os.path.realpath(file), folder.resolve())}:{name}"


def name_of_case(function: Callable[..., Any], folder: Path) -> str | None:
    """Only a function that the command could be given has such a name."""
    module, name = inspect.getmodule(function), getattr(function, "__name__", "")
    return target_name(module, name, folder) if getattr(module, name, None) is function else None


def check_for_gate(
    fn: Callable[..., Any] | Case,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    choice: ChosenChecks,
    file: AcceptFile,
    max_seconds: float | None,
    name: str | None = None,
    announce: Announce | None = None,
) -> Result:
    """`ks.check`, seeded. Where a fault may be accepted, the search goes on behind it."""
    with seeded():
        seconds = GATE_SECONDS if max_seconds is None else max_seconds
        every = file.path is not None
        return run_check(fn, args, kwargs, choice, seconds, name, finds_every_cause=every, announce=announce)
