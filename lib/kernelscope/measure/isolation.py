"""Run a probe in a process of its own, so that a crash, a hang or a runaway allocation becomes an outcome."""

import os
import pickle
import select
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic, Literal, TypeVar

import psutil
import torch

from kernelscope.errors import KernelscopeError, shorten
from kernelscope.measure import child
from kernelscope.measure.interrupts import HeldInterrupt
from kernelscope.measure.progress import Progress, no_progress
from kernelscope.measure.threadpool import release_workers, wait_for_idle_workers
from kernelscope.quantities import format_bytes, format_seconds

# How often the child's memory is read. A process touches a few tens of MiB in this time.
POLL_SECONDS = 0.02

# A fresh process imports torch and the user's modules before its probe's time starts to count.
START_SECONDS = 120

TRIAL_SECONDS = 10

T = TypeVar("T")
Status = Literal["done", "raised", "crashed", "timeout", "memory"]


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """`value` is the probe's when it is done. Otherwise `message` says what happened."""

    status: Status
    seconds: float
    value: T | None = None
    message: str = ""


@dataclass(frozen=True)
class _Limits:
    timeout: float
    max_memory: int | None = None
    progress: Progress = no_progress


def isolate(
    probe: Callable[[], T], *, timeout: float, max_memory: int | None = None, progress: Progress = no_progress
) -> Outcome[T]:
    """Run the probe once, in the caller's grad mode and autocast. `max_memory` limits what it adds.

    The timeout starts again at each of the probe's calls of `child.heartbeat` or `child.report_progress`.
    """
    limits = _Limits(timeout, max_memory, progress)
    if torch.cuda.is_initialized() or not fork_is_safe():
        return _run(probe, limits, fork=False)
    outcome = _run(probe, limits, fork=True)
    # The probe itself may be the first to touch CUDA.
    if "forked subprocess" in (outcome.value if isinstance(outcome.value, str) else outcome.message):
        return _run(probe, limits, fork=False)
    return outcome


@cache
def fork_is_safe() -> bool:
    if sys.platform != "linux" or not release_workers():
        return False
    return _run(_use_threads_and_autograd, _Limits(TRIAL_SECONDS), fork=True).status == "done"


def _use_threads_and_autograd() -> None:
    torch.set_num_threads(2)
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones(100_000, requires_grad=True, device="cpu").sin().sum().backward()


def _fork(probe: child.Probe, folder: Path, pipe: int, interrupt: HeldInterrupt) -> int:
    def load() -> child.Probe:
        interrupt.release()
        return probe

    # libgomp would wait for ever on workers that the child lacks. Running the probe on a new thread avoids that too,
    # but libgomp then counts the lost workers against the cores and stops spinning: waking a thread takes several
    # times as long as in the user's process.
    release_workers()
    wait_for_idle_workers()
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads, which the trial has judged
        pid = os.fork()
    if pid == 0:
        child.serve(load, folder, pipe, parent)
    return pid


def _spawn(probe: Callable[[], object], folder: Path, pipe: int) -> int:
    child.pack(probe, folder)
    os.set_inheritable(pipe, True)
    command = [sys.executable, "-P", "-m", child.__name__, str(folder), str(pipe), str(os.getpid())]
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return os.posix_spawn(sys.executable, command, {**os.environ, "PYTHONPATH": search_path})


def _run(probe: Callable[[], T], limits: _Limits, *, fork: bool) -> Outcome[T]:
    with (
        HeldInterrupt() as interrupt,  # raised once the child and its folder are gone
        # A probe's own probes keep their files in its folder, which is removed even if it is killed.
        tempfile.TemporaryDirectory(prefix="kernelscope-", dir=child.link.folder, ignore_cleanup_errors=True) as name,
    ):
        folder = Path(name)
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0), open(writer, "wb", buffering=0) as own_end:
            pid = _fork(probe, folder, writer, interrupt) if fork else _spawn(probe, folder, writer)
            try:
                own_end.close()
                stopped, seconds = _watch(pid, reader, limits, interrupt)
            finally:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
                os.kill(pid, signal.SIGKILL)  # it may not have made its own group yet
                exit_code = _wait(pid, answered=(folder / child.ANSWER).exists())
        if stopped == "timeout":
            return Outcome("timeout", seconds, message=f"did not finish in {format_seconds(limits.timeout)}")
        if stopped == "memory":
            return Outcome("memory", seconds, message=f"needs more than {format_bytes(limits.max_memory or 0)}")
        return _collect(folder, exit_code, seconds)


def _wait(pid: int, *, answered: bool) -> int:
    """A process takes as long to end as a small probe takes to run, so a probe's own probes end beside the next."""
    child.link.reap()
    if answered and child.link.pipe is not None:
        child.link.exiting = pid
        return 0
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _private_bytes(process: psutil.Process) -> int:
    info = process.memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def _watch(pid: int, pipe: int, limits: _Limits, interrupt: HeldInterrupt) -> tuple[Status | None, float]:
    """Wait for the child's end, or Ctrl-C. Returns the limit that it passed, if any, and how long its probe ran."""
    process, deadline = psutil.Process(pid), time.perf_counter() + START_SECONDS
    while not (interrupt.arrived or select.select([pipe], [], [], POLL_SECONDS)[0]):
        if time.perf_counter() > deadline:
            raise KernelscopeError(f"A process for the probe did not start within {START_SECONDS} s.")
    start = deadline = time.perf_counter()
    with suppress(psutil.ZombieProcess):
        ceiling = _private_bytes(process) + (limits.max_memory or sys.maxsize)
        while not interrupt.arrived:
            if select.select([pipe], [], [], POLL_SECONDS)[0]:
                if not (message := os.read(pipe, child.MESSAGE.size)):
                    break
                share, silence = child.MESSAGE.unpack(message)
                deadline = time.perf_counter() + limits.timeout + silence
                limits.progress(share)
            elif process.status() == psutil.STATUS_ZOMBIE:  # a process that it started holds the pipe open
                break
            elif time.perf_counter() > deadline:
                return "timeout", limits.timeout
            elif _private_bytes(process) > ceiling:
                return "memory", time.perf_counter() - start
    return None, time.perf_counter() - start


def _collect(folder: Path, exit_code: int, seconds: float) -> Outcome[T]:
    if (folder / child.ANSWER).exists():
        status, value = pickle.loads((folder / child.ANSWER).read_bytes())
        if status == "unusable":
            raise KernelscopeError(value)
        return Outcome(status, seconds, value) if status == "done" else Outcome(status, seconds, message=value)
    if exit_code == -signal.SIGKILL:
        return Outcome("memory", seconds, message="was killed by the system, as happens when memory runs out")
    cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
    return Outcome("crashed", seconds, message=f"ended the process with {cause}{_last_words(folder)}")


def _last_words(folder: Path) -> str:
    with suppress(OSError, IndexError), (folder / child.LOG).open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 4096))
        return f" (last output: {shorten(log.read().decode(errors='replace').strip().splitlines()[-1])})"
    return ""
