"""The files, pipes and sockets that a worker has inherited. Each number stays in use, for something of its own."""

import fcntl
import os
import signal
import socket
import stat
import sys
from collections.abc import Collection
from contextlib import suppress

from kernelscope.worker.containment import mappings, places, refusals
from kernelscope.worker.containment.mappings import FileId
from kernelscope.worker.containment.scratch import copy_file, real, scratch

# Every new worker copies the files that are open for writing, up to this size.
MAX_COPIED_BYTES = 8 * 2**20

KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK

USES_A_PIPE = (
    "used a pipe or a socket that your own process has open, to a queue, a pool or a server perhaps, which a check "
    f"does not allow. {refusals.LEAVE_IT_OUT}, and pass it the data instead"
)


class _DeadEnd:
    """A socket that takes the place of every pipe and socket, and shows whether any was used.

    It holds one byte and then ends, so a reader does not wait. A writer sets off a signal.
    """

    def __init__(self) -> None:
        self.given, self._kept = socket.socketpair()
        self._kept.send(b"\0")
        self._kept.shutdown(socket.SHUT_WR)
        signal.signal(signal.SIGIO, lambda *_: self.note_any_use())
        fcntl.fcntl(self._kept, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._kept, fcntl.F_SETFL, os.O_ASYNC)

    def note_any_use(self) -> None:
        if _has_data(self._kept) or not _has_data(self.given):
            refusals.note(USES_A_PIPE)


def _has_data(end: socket.socket) -> bool:
    with suppress(BlockingIOError):
        return bool(end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    return False


# The last is this worker's own. The others are its templates', whose numbers must not be closed.
_dead_ends: list[_DeadEnd] = []


def note_any_use() -> None:
    if _dead_ends:
        _dead_ends[-1].note_any_use()


def _replace(descriptor: int, other: int) -> None:
    os.dup2(other, descriptor, inheritable=os.get_inheritable(descriptor))


def _reopen(descriptor: int, location: str, flags: int) -> None:
    own = real.open(location, flags)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    _replace(descriptor, own)
    os.close(own)


class _Files:
    """Each gets an offset of its own, and one that is open for writing gets a copy."""

    def __init__(self, mapped: set[FileId]) -> None:
        self.read_only: list[int] = []  # those that were open for writing, and could not be copied
        self._mapped, self._lasting = mapped, places.lasting_folders()
        self._copies: dict[FileId, str] = {}

    def take_over(self, descriptor: int, path: str, facts: os.stat_result) -> None:
        file, itself = (facts.st_dev, facts.st_ino), f"/proc/self/fd/{descriptor}"
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & KEPT_FLAGS
        access, is_small = flags & os.O_ACCMODE, facts.st_size <= MAX_COPIED_BYTES
        if access == os.O_RDONLY or places.is_within(path, self._lasting):
            _reopen(descriptor, itself, flags)
        elif file in self._mapped or (access == os.O_RDWR and not is_small):
            _reopen(descriptor, itself, os.O_RDONLY)
            self.read_only.append(descriptor)
        else:
            if file not in self._copies:
                self._copies[file] = copy = scratch.new_location(path)
                if is_small:
                    copy_file(itself, copy)
                    if facts.st_nlink:
                        scratch.replace_location(path, copy)
                else:  # a long log, of which nothing can be read through this descriptor
                    with real.open_file(copy, "wb") as hollow:
                        hollow.truncate(facts.st_size)
            _reopen(descriptor, self._copies[file], flags)


def _open_now() -> dict[int, tuple[str, os.stat_result]]:
    found = {}
    for name in real.listdir("/proc/self/fd"):
        with suppress(OSError):  # that of the listing itself
            found[int(name)] = real.readlink(f"/proc/self/fd/{name}"), os.fstat(int(name))
    return found


def let_go(kept: Collection[int], log: int) -> list[int]:
    """Of all but the `kept`. What led to the user's output now leads to the `log`. Returns those made read-only."""
    if sys.platform != "linux":
        return []  # workers are never forked there, and so inherit nothing
    inherited = {descriptor: each for descriptor, each in _open_now().items() if descriptor not in (*kept, log)}
    outputs = [inherited[descriptor][1] for descriptor in (1, 2) if descriptor in inherited]
    files = _Files(mappings.make_private({path: descriptor for descriptor, (path, _) in inherited.items()}))
    _dead_ends.append(dead_end := _DeadEnd())
    for descriptor, (path, facts) in inherited.items():
        if path == os.devnull or stat.S_ISDIR(facts.st_mode):
            continue
        is_output = os.isatty(descriptor) or any(os.path.samestat(facts, output) for output in outputs)
        if descriptor and is_output:
            _replace(descriptor, log)
        elif stat.S_ISREG(facts.st_mode) and path.startswith("/"):
            try:
                files.take_over(descriptor, path, facts)
            except OSError:
                _replace(descriptor, dead_end.given.fileno())
        elif is_output or not stat.S_ISCHR(facts.st_mode):
            _replace(descriptor, dead_end.given.fileno())
    return files.read_only
