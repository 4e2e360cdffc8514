"""Leaving the caller's process as it was found."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy
import torch


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        if threads != before:
            torch.set_num_threads(threads)
        yield
    finally:
        # Setting the count empties oneDNN's cache of compiled kernels, even when the count stays the same.
        if torch.get_num_threads() != before:
            torch.set_num_threads(before)


@contextmanager
def preserved_state() -> Iterator[None]:
    """Restore the random generators, grad mode and thread count on the way out, however that happens."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    try:
        with (
            torch.random.fork_rng(devices),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            thread_count(torch.get_num_threads()),
        ):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
