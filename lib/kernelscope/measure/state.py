"""Leaving the caller's process as it was found."""

import ctypes
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy
import psutil
import torch

from kernelscope.measure.devices import gpu, gpu_in_use


@cache
def _direct_setters() -> list[Callable[[int], object]]:
    """OpenMP's and MKL's own, in builds such as torch 2.0, and none in the others.

    There, each `set_num_threads` starts a new pool for the mobile kernels, which spins on the cores for many samples.
    """
    process, before, library = psutil.Process(), torch.get_num_threads(), ctypes.CDLL(torch._C.__file__)
    for threads in (2, 1):
        torch.set_num_threads(threads)
    known = {thread.id for thread in process.threads()}
    torch.set_num_threads(2)
    restarts = any(thread.id not in known for thread in process.threads())
    torch.set_num_threads(before)
    names = ["omp_set_num_threads", *["MKL_Set_Num_Threads_Local"] * torch.backends.mkl.is_available()]
    return [getattr(library, name) for name in names] if restarts and all(hasattr(library, n) for n in names) else []


def switch_threads(threads: int) -> None:
    """For use between samples, inside `thread_count`."""
    setters = _direct_setters()
    torch.set_num_threads(1 if setters else threads)
    for setter in setters:
        setter(threads)


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        if threads != before:
            torch.set_num_threads(threads)
        yield
    finally:
        # Setting the count empties oneDNN's cache of compiled kernels, even when the count stays the same.
        if torch.get_num_threads() != before or (_direct_setters.cache_info().currsize and _direct_setters()):
            torch.set_num_threads(before)


def autocast_dtypes() -> dict[str, torch.dtype]:
    """Of the device types on which autocast is on."""
    if hasattr(torch, "get_autocast_dtype"):
        return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    before_torch_2_4 = {
        "cpu": (torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()),
        "cuda": (torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()),
    }
    return {kind: dtype for kind, (enabled, dtype) in before_torch_2_4.items() if enabled}


def torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(gpu().default_generators if gpu_in_use() else ())]


@contextmanager
def preserved_state() -> Iterator[None]:
    """Restore the random generators, grad mode and thread count on the way out, however that happens."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    states = [(generator, generator.get_state()) for generator in torch_generators()]
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), thread_count(torch.get_num_threads()):
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
