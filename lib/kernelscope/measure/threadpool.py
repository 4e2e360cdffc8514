"""torch's OpenMP workers: releasing them, and seeing whether a call wakes them."""

import ctypes
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

OMP_PAUSE_SOFT = 1

# A little over the default KMP_BLOCKTIME.
SPIN_SECONDS = 0.25

# torch's grain: the elements that it deems worth a thread.
CONTROL_ELEMENTS = 32_768


def can_release_workers() -> bool:
    return hasattr(ctypes.CDLL(None), "omp_pause_resource_all")


def release_workers() -> bool:
    """End this thread's OpenMP workers; the next parallel op makes new ones. False if the runtime cannot."""
    return can_release_workers() and ctypes.CDLL(None).omp_pause_resource_all(OMP_PAUSE_SOFT) == 0


def wait_for_idle_workers() -> None:
    """LLVM's and Intel's workers, which conda's torch has, spin on for a while and would take a core from a probe."""
    if hasattr(ctypes.CDLL(None), "__kmpc_fork_call"):
        wait_for_idle_threads()


def wait_for_idle_threads() -> None:
    deadline = time.perf_counter() + SPIN_SECONDS
    while _running_threads() > 1 and time.perf_counter() < deadline:
        time.sleep(0.005)


def seconds_by_thread() -> dict[int, float]:
    return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}


def _running_threads() -> int:
    running = 0
    for status in Path("/proc/self/task").glob("*/status"):
        with suppress(OSError):
            running += "State:\tR" in status.read_text()
    return running


def wakes_workers(call: Callable[[], object]) -> bool | None:
    """Whether the call enters a parallel region, which says nothing of a gain. None if that cannot be seen."""
    process = psutil.Process()
    torch.ones(2 * CONTROL_ELEMENTS).lgamma_()
    with_workers = {thread.id for thread in process.threads()}
    if not release_workers():
        return None
    call()
    after = {thread.id for thread in process.threads()}
    if after - with_workers:
        return True
    # Some runtimes only put their workers to sleep, and then no new thread would appear either way.
    return False if with_workers - after else None
