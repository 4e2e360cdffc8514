"""Watching a probe from outside its process, so that a crash, a hang or a runaway allocation becomes an outcome."""

import math
import os
import pickle
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import psutil

from kernelscope.errors import KernelscopeError, shorten
from kernelscope.measure.progress import Progress, no_progress
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.worker import child, silence
from kernelscope.worker.containment import refusals
from kernelscope.worker.interrupts import HeldInterrupt

# How often the child's memory is read. A process touches a few tens of MiB in this time.
POLL_SECONDS = 0.02

# A fresh process imports torch and the user's modules before its probe's time starts to count.
START_SECONDS = 600

# How long a probe may go on importing or compiling, unless its caller says otherwise.
PREPARE_SECONDS = 600

# How often a silent first call is looked at, to see whether anything could still wake it.
STUCK_SECONDS = 0.25

IN_PROCESS_VARIABLE = "KERNELSCOPE_IN_PROCESS"

WAITS = (
    "waits for a lock or a thread that only your own process has. Leave that out of the call that you "
    "check, or check it before they are in use"
)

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
    stack: str = ""  # at a crash, of a worker that has peers
    was_refused: bool = False  # it is stalled since it tried something that would have left its process


@dataclass(frozen=True)
class Limits:
    """`max_memory` limits what the probe adds.

    The timeout starts again at each message from the probe, and whenever it finds the probe importing or compiling.
    That may go on for `prepare_seconds`. A probe that `may_be_stuck` is the first in a fork of the user's process,
    where a deadlock is the fork's doing.
    """

    timeout: float
    max_memory: int | None = None
    progress: Progress = no_progress
    prepare_seconds: float = PREPARE_SECONDS
    may_be_stuck: bool = False


class CannotBeSent(KernelscopeError):
    def __str__(self) -> str:
        return (
            "The call cannot be sent to a fresh process, which it needs here since this one cannot fork: "
            f"{str(self.args[0]).rstrip('.')}. Build the call in a file and give it as a target, such as "
            f"my_ops.py:pooling. Or set {IN_PROCESS_VARIABLE}=1 to run it in your own process, which a crash then ends."
        )


def wait_for_a_word(messages: socket.socket, interrupt: HeldInterrupt) -> bool:
    """From a process that is starting. False on Ctrl-C."""
    deadline = time.perf_counter() + START_SECONDS
    while not (interrupt.arrived or child.is_readable(messages.fileno(), POLL_SECONDS)):
        if time.perf_counter() > deadline:
            raise KernelscopeError(f"A process to run your call in did not start within {START_SECONDS} s.")
    return not interrupt.arrived


class Watch:
    """The parent's side, while the child runs."""

    def __init__(self, pid: int, messages: socket.socket, folder: Path, limits: Limits) -> None:
        self.pid, self.messages, self.folder, self.limits = pid, messages, folder, limits
        self.start = time.perf_counter()
        self.note: Any = None

    def _outcome(self, status: Status, message: str = "", value: Any = None) -> Outcome[Any]:
        return Outcome(status, time.perf_counter() - self.start, value, message, self.note)

    @cached_property
    def process(self) -> psutil.Process:
        return psutil.Process(self.pid)

    def refusal(self) -> Outcome[Any] | None:
        message = refusals.first_of(self.pid)
        return replace(self._outcome("stalled", message), was_refused=True) if message else None

    def _has_message(self) -> bool:
        return child.is_readable(self.messages.fileno(), POLL_SECONDS)

    def _private_bytes(self) -> int:
        info = self.process.memory_info()
        return int(info.rss - getattr(info, "shared", 0))

    def until_the_end(self, interrupt: HeldInterrupt) -> Outcome[Any] | None:
        """None if the child ended without an answer, or on Ctrl-C."""
        wait_for_a_word(self.messages, interrupt)
        self.start = time.perf_counter()
        with suppress(psutil.NoSuchProcess, EOFError, ConnectionError):
            return self._follow(interrupt)
        return None

    def _follow(self, interrupt: HeldInterrupt) -> Outcome[Any] | None:
        limits, heard, may_be_silent = self.limits, self.start, 0.0
        ceiling = self._private_bytes() + (limits.max_memory or math.inf)
        looked = self.start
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
            elif refusal := self.refusal():
                return refusal
            elif self._private_bytes() > ceiling:
                return self._outcome("memory", f"needs more than {format_bytes(limits.max_memory or 0)}")
            elif silent > may_be_silent + limits.timeout:
                activity = silence.activity(self.process.pid, self.folder)
                if activity == "preparing" and silent < limits.prepare_seconds:
                    may_be_silent = silent + silence.DUMP_SECONDS
                elif not self._has_message():
                    return self._unfinished(activity, silent)
            elif limits.may_be_stuck and time.perf_counter() > looked + STUCK_SECONDS:
                looked = time.perf_counter()
                if silence.is_stuck(self.process) and not self._has_message():
                    return self._unfinished("waiting", silent)
        return None

    def _answered(self, status: Any, content: Any) -> Outcome[Any]:
        if status == "unusable" and not self.refusal():
            raise CannotBeSent(content)
        return self._outcome(status, value=content) if status == "done" else self._outcome(status, content)

    def _unfinished(self, activity: silence.Activity, seconds: float) -> Outcome[Any]:
        if activity == "preparing":
            return self._outcome("stalled", f"was still importing or compiling after {format_seconds(seconds)}")
        if activity == "waiting":
            return self._outcome("stalled", WAITS)
        return self._outcome("timeout", f"did not finish in {format_seconds(self.limits.timeout)}")

    def never_started(self) -> Outcome[Any]:
        return self._outcome("stalled", f"was not run, since its process could not be set up{_last_words(self.folder)}")

    def ended_with(self, exit_code: int | None) -> Outcome[Any]:
        if exit_code is None:
            return self._outcome("crashed", f"ended the process{_last_words(self.folder)}")
        if exit_code == -signal.SIGKILL:
            return self._outcome("memory", "was killed by the system, as happens when memory runs out")
        cause = signal.Signals(-exit_code).name if exit_code < 0 else f"exit status {exit_code}"
        outcome = self._outcome("crashed", f"ended the process with {cause}{_last_words(self.folder)}")
        with suppress(OSError):
            return replace(outcome, stack=(self.folder / child.STACK).read_text(errors="replace"))
        return outcome


def _last_words(folder: Path) -> str:
    with suppress(OSError, IndexError), (folder / child.LOG).open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 4096))
        return f" (last output: {shorten(log.read().decode(errors='replace').strip().splitlines()[-1])})"
    return ""
