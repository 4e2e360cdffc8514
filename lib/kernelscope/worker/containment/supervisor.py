"""The parent's thread that judges each system call that a worker's filter has stopped."""

import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from kernelscope.worker.containment import places, refusals, seccomp
from kernelscope.worker.containment.places import SERVICES, SHARED_MEMORY, is_within
from kernelscope.worker.folders import root

RECEIVE, SEND = 0xC0502100, 0xC0182101
REQUEST, RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
GO_ON = 1
WORKING_FOLDER = -100
MAX_PATH_BYTES = 4096
LOOPBACK = ("127.0.0.1", "::1")

_OF_THE_CALLER = {"/proc/self/": "", "/dev/fd/": "fd/", "/dev/stdout": "fd/1", "/dev/stderr": "fd/2"}


def _read(thread: int, address: int, size: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _paths(thread: int, syscall: seccomp.Syscall, args: Sequence[int]) -> Iterator[str]:
    """Each as the caller's own system call would resolve it."""
    for descriptor_at, path_at in syscall.paths:
        descriptor = WORKING_FOLDER if descriptor_at is None else ctypes.c_int(args[descriptor_at]).value
        path = f"/proc/{thread}/cwd" if descriptor == WORKING_FOLDER else f"/proc/{thread}/fd/{descriptor}"
        if path_at is not None and args[path_at]:
            path = os.path.join(path, os.fsdecode(_read(thread, args[path_at], MAX_PATH_BYTES).partition(b"\0")[0]))
        for start, own in _OF_THE_CALLER.items():
            if path.startswith(start):
                path = f"/proc/{thread}/{own}{path.removeprefix(start)}"
        if syscall.act in (seccomp.WRITE, seccomp.CHANGE):
            yield os.path.realpath(path)
        else:
            folder, name = os.path.split(path.rstrip("/"))
            yield os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _is_read_only(thread: int, descriptor: int) -> bool:
    return not os.lstat(f"/proc/{thread}/fd/{descriptor}").st_mode & 0o200


def _is_a_workers(host: str, port: int) -> bool:
    """Whether one of our workers listens there, on loopback."""
    for pid in list(root.workers) if host in LOOPBACK else ():
        with suppress(psutil.Error):
            sockets = psutil.Process(pid).net_connections("tcp")
            if any(each.status == psutil.CONN_LISTEN and each.laddr == (host, port) for each in sockets):
                return True
    return False


class Supervisor:
    """It serves one worker and all that it starts, the workers that are forked from it among them."""

    def __init__(self, listener: int, worker: int, has_peers: bool = False) -> None:
        self._listener, self._worker, self._has_peers = listener, worker, has_peers
        self._writable = places.writable()
        self._own_segments: set[str] = set()
        self._syscalls = {
            seccomp.number_of(each): name for name, each in (seccomp.SYSCALLS | seccomp.ON_DESCRIPTORS).items()
        }
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, name="kernelscope supervisor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()
        os.close(self._stop)
        os.close(self._listener)
        for segment in self._own_segments:  # a worker that is killed removes none itself
            with suppress(OSError):
                os.unlink(segment)

    def _serve(self) -> None:
        poll = select.poll()
        poll.register(self._listener, select.POLLIN)
        poll.register(self._stop, select.POLLIN)
        while poll.poll() == [(self._listener, select.POLLIN)]:
            with suppress(OSError):  # the caller has been killed or interrupted
                request = bytearray(REQUEST.size)
                fcntl.ioctl(self._listener, RECEIVE, request)
                identity, thread, _, number, _, _, *args = REQUEST.unpack(request)
                is_allowed = self._judge(thread, self._syscalls[number], args)
                response = (0, GO_ON) if is_allowed else (-errno.EACCES, 0)
                fcntl.ioctl(self._listener, SEND, RESPONSE.pack(identity, 0, *response))

    def _judge(self, thread: int, name: str, args: Sequence[int]) -> bool:
        try:
            if name == "connect":
                refusal = self._of_address(_read(thread, args[1], min(args[2], MAX_PATH_BYTES)), thread)
            elif name == "sendto":
                refusal = self._of_address(_read(thread, args[4], min(args[5], MAX_PATH_BYTES)), thread)
            else:
                refusal = self._of_files(thread, name, args)
        except (OSError, OverflowError, ValueError, struct.error):
            return True  # its arguments cannot be read, so it is left to Landlock
        if refusal:
            with suppress(OSError):
                refusals.note(refusal, self._record_of(thread))
        return not refusal

    def _of_files(self, thread: int, name: str, args: Sequence[int]) -> str:
        if name in seccomp.ON_DESCRIPTORS:
            if not _is_read_only(thread, args[0]):  # its number has gone to another file
                return ""
            path = os.readlink(f"/proc/{thread}/fd/{args[0]}")
            return refusals.of_a_file("write", path, "through an open file that is mapped or too large to copy")
        syscall = seccomp.SYSCALLS[name]
        for path in _paths(thread, syscall, args):
            fails_anyway = syscall.act == seccomp.MAKE and os.path.lexists(path)
            if not (fails_anyway or self._may_change(path)):
                return refusals.of_a_file(syscall.act, path, "from compiled code or another process")
        return ""

    def _may_change(self, path: str) -> bool:
        if is_within(path, self._writable):
            return not path.startswith("/proc/sys")
        if os.path.dirname(path) == SHARED_MEMORY and not os.path.lexists(path):
            self._own_segments.add(path)
        return path in self._own_segments

    def _of_address(self, address: bytes, thread: int) -> str:
        family, port = struct.unpack_from("H", address)[0], int.from_bytes(address[2:4])
        if family in (socket.AF_INET, socket.AF_INET6):
            host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
            return "" if self._has_peers and _is_a_workers(host, port) else refusals.of_a_connection(f"{host}:{port}")
        name = os.fsdecode(address[2:].partition(b"\0")[0])
        if family != socket.AF_UNIX or not name:
            return ""
        path = os.path.realpath(os.path.join(f"/proc/{thread}/cwd", name))
        is_harmless = is_within(path, [*self._writable, *SERVICES]) or not os.path.exists(path)
        return "" if is_harmless else refusals.of_a_connection(path)

    def _record_of(self, thread: int) -> Path:
        """That of the nearest worker among the caller's process and its ancestors."""
        with suppress(psutil.Error, OSError):
            pid = int(Path(f"/proc/{thread}/status").read_text().partition("Tgid:")[2].split()[0])
            for each in (pid, os.getsid(pid), *(parent.pid for parent in psutil.Process(pid).parents())):
                if refusals.record_of(each).exists():
                    return refusals.record_of(each)
        return refusals.record_of(self._worker)
