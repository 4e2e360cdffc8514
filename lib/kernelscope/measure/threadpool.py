"""torch's OpenMP workers: releasing them, seeing whether a call wakes them, and whether they have cores to run on."""

import ctypes
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch

from kernelscope.measure.timing import SAMPLE_SECONDS, Alternative, Samples

OMP_PAUSE_SOFT = 1

# A little over the default KMP_BLOCKTIME.
SPIN_SECONDS = 0.25

# The control gives each thread one grain of lgamma: pure arithmetic, in cache, and the same cost for any thread count.
CONTROL_ELEMENTS = 32_768

# The control's samples last as long as the subject's, up to several scheduler slices. Shorter ones would slip
# between the turns of a competing process that the subject's calls cannot avoid.
MAX_CONTROL_SECONDS = 0.012

# Each added thread must add this share of one core's throughput. The second half of an SMT core adds about 0.3.
MIN_EFFICIENCY = 0.2

NO_SCALING = "a control that is known to scale did not, so the cores were not free. Rerun on a quieter machine."


def release_workers() -> bool:
    """End this thread's OpenMP workers; the next parallel op makes new ones. False if the runtime cannot."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return pause is not None and pause(OMP_PAUSE_SOFT) == 0


def wait_for_idle_workers() -> None:
    """LLVM's and Intel's workers, which conda's torch has, spin on for a while and would take a core from a probe."""
    deadline = time.perf_counter() + SPIN_SECONDS
    while hasattr(ctypes.CDLL(None), "__kmpc_fork_call") and _running_threads() > 1 and time.perf_counter() < deadline:
        time.sleep(0.005)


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


def controls(counts: Iterable[int], subject_seconds: float) -> list[Alternative]:
    """Alternatives to time in the same rounds as a subject whose verdict is about threads."""
    sample_seconds = min(max(subject_seconds, SAMPLE_SECONDS), MAX_CONTROL_SECONDS)
    alternatives = []
    for threads in sorted({1, *counts}):
        values = torch.full((threads * CONTROL_ELEMENTS,), 0.7, dtype=torch.float32, device="cpu")
        call = partial(torch.lgamma, values, out=torch.empty_like(values))
        alternatives.append(
            Alternative(f"control on {threads}", call, threads=threads, rewarm=True, sample_seconds=sample_seconds)
        )
    return alternatives


def control_speedup(samples: Samples, threads: int) -> float:
    """The control's throughput on `threads` threads over its throughput on one."""
    pairs = zip(samples["control on 1"].seconds, samples[f"control on {threads}"].seconds, strict=True)
    return threads * median(one / many for one, many in pairs)


def scales(speedup: float, threads: int) -> bool:
    return speedup >= 1 + MIN_EFFICIENCY * (threads - 1)
