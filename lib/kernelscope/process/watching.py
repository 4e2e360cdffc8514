"""Watching a probe from outside its process, so that a crash, a hang or a runaway allocation becomes an outcome."""

import math
import os
import pickle
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import psutil

from kernelscope.errors import KernelscopeError, shorten
from kernelscope.measure.progress import Progress, no_progress
from kernelscope.process import child, silence
from kernelscope.process.interrupts import HeldInterrupt
from kernelscope.quantities import format_bytes, format_seconds

# How often the child's memory is read. A process touches a few tens of MiB in this time.
POLL_SECONDS = 0.02

# A fresh process imports torch and the user's modules before its probe's time starts to count.
START_SECONDS = 600

# How long a probe may go on importing or compiling, unless its caller says otherwise.
PREPARE_SECONDS = 600

IN_PROCESS_VARIABLE = "KERNELSCOPE_IN_PROCESS"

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
    """`max_memory` limits what the probe adds.

    The timeout starts again at each message from the probe, and whenever it finds the probe importing or compiling.
    That may go on for `prepare_seconds`.
    """

    timeout: float
    max_memory: int | None = None
    progress: Progress = no_progress
    prepare_seconds: float = PREPARE_SECONDS


class CannotBeSent(KernelscopeError):
    def __str__(self) -> str:
        return (
            "The call cannot be sent to a fresh process, which it needs here since this one cannot fork: "
            f"{str(self.args[0]).rstrip('.')}. Build the call in a file and give it as a target, such as "
            f"my_ops.py:pooling. Or set {IN_PROCESS_VARIABLE}=1 to run it in your own process, which a crash then ends."
        )


class Watch:
    """The parent's side, while the child runs."""

    def __init__(self, pid: int, messages: socket.socket, folder: Path, limits: Limits) -> None:
        self.process, self.messages, self.folder, self.limits = psutil.Process(pid), messages, folder, limits
        self.start = time.perf_counter()
        self.note: Any = None

    def _outcome(self, status: Status, message: str = "", value: Any = None) -> Outcome[Any]:
        return Outcome(status, time.perf_counter() - self.start, value, message, self.note)

    def _has_message(self) -> bool:
        return child.is_readable(self.messages.fileno(), POLL_SECONDS)

    def _private_bytes(self) -> int:
        info = self.process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def until_the_end(self, interrupt: HeldInterrupt) -> Outcome[Any] | None:
        """None if the child ended without an answer, or on Ctrl-C."""
        while not (interrupt.arrived or self._has_message()):
            if time.perf_counter() > self.start + START_SECONDS:
                raise KernelscopeError(f"A process to run your call in did not start within {START_SECONDS} s.")
        self.start = time.perf_counter()
        with suppress(psutil.NoSuchProcess, EOFError, ConnectionError):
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
            raise CannotBeSent(content)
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
