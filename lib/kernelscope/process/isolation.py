"""Run a probe in a process of its own, so that a crash, a hang or a runaway allocation becomes an outcome."""

import io
import math
import os
import pickle
import select
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import psutil
import torch

from kernelscope.errors import KernelscopeError, describe_exception, shorten
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.progress import Progress, no_progress
from kernelscope.measure.threadpool import release_workers, wait_for_idle_workers
from kernelscope.process import child, silence
from kernelscope.process.interrupts import HeldInterrupt
from kernelscope.quantities import format_bytes, format_seconds

# How often the child's memory is read. A process touches a few tens of MiB in this time.
POLL_SECONDS = 0.02

# A fresh process imports torch and the user's modules before its probe's time starts to count.
START_SECONDS = 120

# How long a probe may go on importing or compiling, unless its caller says otherwise.
PREPARE_SECONDS = 600

TRIAL_SECONDS = 10

T = TypeVar("T")

# A probe that is `stalled` did not finish either, but for a reason that is no fault of the user's code.
Status = Literal["done", "raised", "crashed", "timeout", "stalled", "memory"]


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """`value` is the probe's when it is done. Otherwise `message` says what happened, and `note` is its last."""

    status: Status
    seconds: float
    value: T | None = None
    message: str = ""
    note: Any = None


@dataclass(frozen=True)
class Limits:
    timeout: float
    max_memory: int | None = None
    progress: Progress = no_progress
    prepare_seconds: float = PREPARE_SECONDS


def isolate(
    probe: Callable[[], T],
    *,
    timeout: float,
    max_memory: int | None = None,
    progress: Progress = no_progress,
    prepare_seconds: float = PREPARE_SECONDS,
) -> Outcome[T]:
    """Run the probe once, in the caller's grad mode and autocast. `max_memory` limits what it adds.

    The timeout starts again at each message from the probe, and whenever it finds the probe importing or compiling.
    That may go on for `prepare_seconds`.
    """
    limits = Limits(timeout, max_memory, progress, prepare_seconds)
    if not can_fork():
        return _run(probe, limits, fork=False)
    outcome = _run(probe, limits, fork=True)
    # The probe itself may be the first to touch CUDA.
    if "forked subprocess" in outcome.message:
        return _run(probe, limits, fork=False)
    return outcome


def in_this_process(probe: Callable[[], T], **limits: Any) -> Outcome[T]:
    """What stands in for `isolate` where the process may be lost anyway, or the probe is known to be safe."""
    start = time.perf_counter()
    try:
        value = probe()
    except Exception as error:
        status: Status = "memory" if is_out_of_memory(error) else "raised"
        return Outcome(status, time.perf_counter() - start, message=describe_exception(error))
    return Outcome("done", time.perf_counter() - start, value)


def can_fork() -> bool:
    return not torch.cuda.is_initialized() and fork_is_safe()


def fork_is_safe() -> bool:
    return _can_release_threads() and _survives_a_fork()


@cache
def _can_release_threads() -> bool:
    return sys.platform == "linux" and release_workers()


@cache
def _survives_a_fork() -> bool:
    return _run(_use_threads_and_autograd, Limits(TRIAL_SECONDS), fork=True).status == "done"


def try_forking_again() -> None:
    """On a CUDA build of torch, autograd refuses to run in a fork once the parent has made a backward pass."""
    _survives_a_fork.cache_clear()


def _use_threads_and_autograd() -> None:
    torch.set_num_threads(2)
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones(100_000, requires_grad=True, device="cpu").sin().sum().backward()


def _fork(probe: child.Probe, ties: child.Ties, parents_end: int, interrupt: HeldInterrupt) -> int:
    def load() -> child.Probe:
        interrupt.release()
        return probe

    # libgomp would wait for ever on workers that the child lacks. Running the probe on a new thread avoids that too,
    # but libgomp then counts the lost workers against the cores and stops spinning: waking a thread takes several
    # times as long as in the user's process.
    release_workers()
    wait_for_idle_workers()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads, which the trial has judged
        pid = os.fork()
    if pid == 0:
        os.close(parents_end)
        child.serve(load, ties)
    return pid


def _spawn(probe: child.Probe, ties: child.Ties) -> int:
    child.pack(probe, ties.folder)
    os.set_inheritable(ties.pipe, True)
    os.set_inheritable(ties.lifeline, True)
    command = [sys.executable, "-P", "-c", f"from {child.__name__} import main; main()", *map(str, ties)]
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return os.posix_spawn(sys.executable, command, {**os.environ, "PYTHONPATH": search_path})


@contextmanager
def pipe() -> Iterator[tuple[io.FileIO, io.FileIO]]:
    reader, writer = os.pipe()
    with io.FileIO(reader, "r") as read_end, io.FileIO(writer, "w") as write_end:
        yield read_end, write_end


def _own_folder() -> tempfile.TemporaryDirectory[str]:
    """A probe's own probes keep their files in its folder, which is removed even if it is killed."""
    try:
        return tempfile.TemporaryDirectory(prefix="kernelscope-", dir=child.link.folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise KernelscopeError(f"No temporary folder: {error.strerror}. Free some space, or set TMPDIR.") from None


class Child(ExitStack):
    """A process that has been started on a probe. On closing it is ended, with all that it has started."""

    def __init__(self, probe: child.Probe, interrupt: HeldInterrupt, *, fork: bool) -> None:
        super().__init__()
        self._interrupt, self._answered, self._exit_code = interrupt, False, 0
        with ExitStack() as starting:
            self._folder = Path(starting.enter_context(_own_folder()))
            self._messages, childs_end = starting.enter_context(pipe())
            lifeline, parents_end = starting.enter_context(pipe())
            ties = child.Ties(self._folder, childs_end.fileno(), lifeline.fileno(), os.getpid())
            self._pid = _fork(probe, ties, parents_end.fileno(), interrupt) if fork else _spawn(probe, ties)
            self.push(starting.pop_all())
        self._ending = self.enter_context(ExitStack())
        self._ending.callback(self._end)
        childs_end.close()

    def _end(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        os.kill(self._pid, signal.SIGKILL)  # it may not have made its own group yet
        self._exit_code = _wait(self._pid, answered=self._answered)

    def outcome(self, limits: Limits) -> Outcome[Any]:
        """Wait for its next answer, or for its end."""
        self._answered = False
        watch = _Watch(self._pid, self._messages, self._folder, limits)
        if outcome := watch.until_the_end(self._interrupt):
            self._answered = outcome.status == "done"
            return outcome
        self._ending.close()
        return watch.ended_with(self._exit_code)


def _run(probe: Callable[[], T], limits: Limits, *, fork: bool) -> Outcome[T]:
    # Ctrl-C is raised once the child and its folder are gone.
    with HeldInterrupt() as interrupt, Child(probe, interrupt, fork=fork) as running:
        return running.outcome(limits)


def _wait(pid: int, *, answered: bool) -> int:
    """A process takes as long to end as a small probe takes to run, so a probe's own probes end beside the next."""
    child.link.reap()
    if answered and child.link.pipe is not None:
        child.link.exiting = pid
        return 0
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class _Watch:
    """The parent's side, while the child runs."""

    def __init__(self, pid: int, messages: io.FileIO, folder: Path, limits: Limits) -> None:
        self.process, self.messages, self.folder, self.limits = psutil.Process(pid), messages, folder, limits
        self.start = time.perf_counter()
        self.note: Any = None

    def _outcome(self, status: Status, message: str = "", value: Any = None) -> Outcome[Any]:
        return Outcome(status, time.perf_counter() - self.start, value, message, self.note)

    def _has_message(self) -> bool:
        return bool(select.select([self.messages], [], [], POLL_SECONDS)[0])

    def _private_bytes(self) -> int:
        info = self.process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def until_the_end(self, interrupt: HeldInterrupt) -> Outcome[Any] | None:
        """None if the child ended without an answer, or on Ctrl-C."""
        while not (interrupt.arrived or self._has_message()):
            if time.perf_counter() > self.start + START_SECONDS:
                raise KernelscopeError(f"A process for the probe did not start within {START_SECONDS} s.")
        self.start = time.perf_counter()
        with suppress(psutil.ZombieProcess, EOFError):
            return self._follow(interrupt)
        return None

    def _follow(self, interrupt: HeldInterrupt) -> Outcome[Any] | None:
        limits, heard, may_be_silent = self.limits, self.start, 0.0
        ceiling = self._private_bytes() + (limits.max_memory or math.inf)
        while not interrupt.arrived:
            silent = time.perf_counter() - heard
            if self._has_message():
                kind, content = pickle.loads(child.receive(self.messages))
                if kind == "answer":
                    return self._answered(*content)
                heard, may_be_silent = time.perf_counter(), content if kind == "heartbeat" else 0
                if kind == "progress":
                    limits.progress(content)
                elif kind == "note":
                    self.note = content
            elif self.process.status() == psutil.STATUS_ZOMBIE:  # a process that it started holds the pipe open
                break
            elif self._private_bytes() > ceiling:
                return self._outcome("memory", f"needs more than {format_bytes(limits.max_memory or 0)}")
            elif silent > may_be_silent + limits.timeout:
                activity = silence.activity(self.process.pid, self.folder)
                if activity == "preparing" and silent < limits.prepare_seconds:
                    may_be_silent = silent + silence.DUMP_SECONDS
                elif not self._has_message():
                    return self._unfinished(activity, silent)
        return None

    def _answered(self, status: Any, content: Any) -> Outcome[Any]:
        if status == "unusable":
            raise KernelscopeError(content)
        return self._outcome(status, value=content) if status == "done" else self._outcome(status, content)

    def _unfinished(self, activity: silence.Activity, seconds: float) -> Outcome[Any]:
        if activity == "preparing":
            return self._outcome("stalled", f"was still importing or compiling after {format_seconds(seconds)}")
        if activity == "waiting":
            return self._outcome("stalled", "waits for a thread or a process that only your own process has")
        return self._outcome("timeout", f"did not finish in {format_seconds(self.limits.timeout)}")

    def ended_with(self, exit_code: int) -> Outcome[Any]:
        if exit_code == -signal.SIGKILL:
            return self._outcome("memory", "was killed by the system, as happens when memory runs out")
        cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
        return self._outcome("crashed", f"ended the process with {cause}{_last_words(self.folder)}")


def _last_words(folder: Path) -> str:
    with suppress(OSError, IndexError), (folder / child.LOG).open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 4096))
        return f" (last output: {shorten(log.read().decode(errors='replace').strip().splitlines()[-1])})"
    return ""
