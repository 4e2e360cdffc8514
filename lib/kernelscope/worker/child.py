"""A worker's own side, whether it was forked or started as a fresh process: it answers probe after probe."""

import faulthandler
import fcntl
import gc
import io
import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import psutil
import torch

from kernelscope.call.tensors import is_dense
from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.measure import devices
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.progress import QUIET_VARIABLE
from kernelscope.worker import folders, interrupts, isolation
from kernelscope.worker.containment import descriptors
from kernelscope.worker.containment.entering import ALL_GUARDS, contain
from kernelscope.worker.sending import package, tensors

LOG, STACK = "log", "stack"

# On this signal the child writes where each of its threads is, even from inside a C++ loop.
DUMP_STACK = signal.SIGUSR1

# A message is its length, then a pickle. From the child that is a pair of its kind and its content.
LENGTH = struct.Struct("Q")
MessageKind = Literal["heartbeat", "progress", "note", "answer"]

Probe = Callable[[], object]


class Channels(NamedTuple):
    """What a child is given. Nothing is ever written to the `lifeline`, which closes when the parent ends."""

    folder: Path
    channel: int
    lifeline: int
    is_contained: bool
    has_peers: bool = False  # it may connect to other workers, as a rank must


@dataclass
class _Link:
    """This process's tie to the one that watches it, if there is one.

    The resident is what the probes are about. It is given once, and a probe's pickle only refers to it.
    """

    channel: socket.socket | None = None
    resident: Callable[[], object] = lambda: None
    was_sent: bool = False  # the resident was rebuilt from a package, here or in a process that this was forked from
    threads: int = 0  # how many it had before any probe ran


link = _Link()


def send(channel: socket.socket, message: bytes | memoryview) -> None:
    channel.sendall(LENGTH.pack(len(message)))
    channel.sendall(message)


def _read(channel: socket.socket, size: int) -> bytearray:
    content = bytearray(size)
    unfilled = memoryview(content)
    while unfilled:
        if not (count := channel.recv_into(unfilled)):
            raise EOFError
        unfilled = unfilled[count:]
    return content


def receive(channel: socket.socket) -> bytearray:
    return _read(channel, *LENGTH.unpack(_read(channel, LENGTH.size)))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return tensors.reduced(value) if type(value) is torch.Tensor and is_dense(value) else NotImplemented


def _message(kind: MessageKind, content: object) -> memoryview:
    message = io.BytesIO()
    _Pickler(message, protocol=5).dump((kind, content))
    return message.getbuffer()


def _tell(kind: MessageKind, content: object) -> None:
    if link.channel:
        send(link.channel, _message(kind, content))


def heartbeat(seconds: float) -> None:
    """Tell the parent that this process is at work, and may be silent for so long on top of its timeout."""
    _tell("heartbeat", seconds)


def report_progress(share: float) -> None:
    _tell("progress", share)


def leave_note(note: object) -> None:
    """The parent keeps the last note, so it outlives a crash or a hang."""
    _tell("note", note)


def serve(resident: Callable[[], object], ties: Channels) -> NoReturn:
    """Its first word is one byte, for the guards that it is under. With it goes the descriptor for a supervisor."""
    log = None
    try:
        _detach(ties)
        if link.channel:
            link.channel.close()
        log = os.open(ties.folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        stack = os.open(ties.folder / STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        isolation.keep_temporary_files_in(ties.folder)
        guards, listener = ALL_GUARDS, None
        if ties.is_contained:
            guards, listener = contain(ties.folder, (ties.channel, ties.lifeline, stack), log, ties.has_peers)
        channel = socket.socket(fileno=ties.channel)
        if listener is None:
            channel.send(bytes([guards]))
        else:  # at once, since any write would wait for the supervisor
            socket.send_fds(channel, [bytes([guards])], [listener])
            os.close(listener)
        isolation.write_output_to(log)
        faulthandler.register(DUMP_STACK, stack)
        if ties.has_peers:  # a rank that dies is reported with its line, though it be in a thread of gloo's
            faulthandler.enable(stack)
        if not link.channel:
            isolation.compile_apart(ties.folder)
        isolation.leave_helpers_behind(is_contained=ties.is_contained)
        link.channel, link.resident, link.threads = channel, cache(resident), 0
        while True:
            answer = _answer(receive(channel))
            descriptors.note_any_use()
            send(channel, answer)
            del answer
    except Exception as error:
        if log is not None:
            os.write(log, f"{describe_exception(error)}\n".encode(errors="replace"))
    finally:
        os._exit(0)  # a forked child must not run its parent's exit handlers, nor return into its code


def end_with_parent(lifeline: int, *, by_signal: bool = sys.platform == "linux") -> None:
    """However the parent ends, this group is then killed, with any process that the user's code has started."""
    if by_signal:
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:  # a thread would not do, since a kernel that hangs may hold the GIL
        as_input = [(os.POSIX_SPAWN_DUP2, lifeline, 0)]
        os.posix_spawn("/bin/sh", ["sh", "-c", "read line; kill -s KILL 0"], {}, file_actions=as_input)


def _detach(ties: Channels) -> None:
    os.setsid()  # Ctrl-C goes to the parent, which then ends this whole group
    interrupts.stop_holding()
    folders.join(ties.folder.parent)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or no exit status could be had
    os.set_inheritable(ties.channel, False)
    end_with_parent(ties.lifeline)
    if is_readable(ties.lifeline, 0):
        os._exit(0)
    gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ[QUIET_VARIABLE] = "1"
    faulthandler.disable()


def is_readable(descriptor: int, seconds: float) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: Any) -> object:
        return link.resident()


def _answer(request: bytearray) -> memoryview:
    """A heartbeat marks the probe's start."""
    try:
        link.resident()
        link.threads = link.threads or psutil.Process().num_threads()
        probe: Probe = _Unpickler(io.BytesIO(request)).load()
    except BaseException as error:
        reason = str(error) if isinstance(error, KernelscopeError) else describe_exception(error)
        return _message("answer", ("memory" if is_out_of_memory(error) else "unusable", reason))
    heartbeat(0)
    try:
        answer = _message("answer", ("done", probe()))
    except BaseException as error:
        if devices.is_device_fault(error):
            return _device_fault(error)
        answer = _message("answer", ("memory" if is_out_of_memory(error) else "raised", describe_exception(error)))
    try:
        devices.synchronize()  # a kernel's fault may not have been raised yet, or the user's code may have caught it
    except RuntimeError as error:
        return _device_fault(error)
    return answer


def _device_fault(error: BaseException) -> memoryview:
    return _message("answer", ("crashed", f"caused a fault on the GPU ({str(error).strip().splitlines()[0]})"))


def main() -> None:
    """The start of a fresh process."""
    path, folder, channel, lifeline, is_contained, has_peers = sys.argv[1:]
    ties = Channels(Path(folder), int(channel), int(lifeline), is_contained == str(True), has_peers == str(True))
    link.was_sent = True
    with ExitStack() as modes:
        serve(partial(package.unpack, Path(path), modes), ties)
