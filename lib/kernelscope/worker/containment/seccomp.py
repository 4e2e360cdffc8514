"""A seccomp filter that stops each system call that may change something, until the supervisor has judged it.

Landlock refuses silently, and code in C or a shell often goes on as if all were well. This is how such an act is seen.
"""

import ctypes
import os
import platform
import struct
import sys
from collections.abc import Sequence
from typing import NamedTuple

from kernelscope.worker.containment.landlock import forgo_privileges, system_call

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Syscall(NamedTuple):
    """`paths` has, for each file that it changes, the positions of the descriptor and of the path that name it."""

    on_x86: int
    on_arm: int | None
    act: str
    paths: tuple[tuple[int | None, int | None], ...] = ()
    only_if: tuple[int, int] | None = None  # the argument at this position has one of these bits


_FIRST, _SECOND, _AT, _DESCRIPTOR = (None, 0), (None, 1), (0, 1), (0, None)

WRITE, MAKE, REMOVE, RENAME, LINK, CHANGE, CONNECT = "write", "make", "remove", "rename", "link", "change", "connect"

SYSCALLS = {
    "open": Syscall(2, None, WRITE, (_FIRST,), (1, WRITING_FLAGS)),
    "openat": Syscall(257, 56, WRITE, (_AT,), (2, WRITING_FLAGS)),
    "creat": Syscall(85, None, WRITE, (_FIRST,)),
    "truncate": Syscall(76, 45, WRITE, (_FIRST,)),
    "mkdir": Syscall(83, None, MAKE, (_FIRST,)),
    "mkdirat": Syscall(258, 34, MAKE, (_AT,)),
    "mknod": Syscall(133, None, MAKE, (_FIRST,)),
    "mknodat": Syscall(259, 33, MAKE, (_AT,)),
    "symlink": Syscall(88, None, MAKE, (_SECOND,)),
    "symlinkat": Syscall(266, 36, MAKE, ((1, 2),)),
    "link": Syscall(86, None, LINK, (_SECOND, _FIRST)),
    "linkat": Syscall(265, 37, LINK, ((2, 3), _AT)),
    "unlink": Syscall(87, None, REMOVE, (_FIRST,)),
    "unlinkat": Syscall(263, 35, REMOVE, (_AT,)),
    "rmdir": Syscall(84, None, REMOVE, (_FIRST,)),
    "rename": Syscall(82, None, RENAME, (_FIRST, _SECOND)),
    "renameat": Syscall(264, 38, RENAME, (_AT, (2, 3))),
    "renameat2": Syscall(316, 276, RENAME, (_AT, (2, 3))),
    "chmod": Syscall(90, None, CHANGE, (_FIRST,)),
    "fchmod": Syscall(91, 52, CHANGE, (_DESCRIPTOR,)),
    "fchmodat": Syscall(268, 53, CHANGE, (_AT,)),
    "fchmodat2": Syscall(452, 452, CHANGE, (_AT,)),
    "chown": Syscall(92, None, CHANGE, (_FIRST,)),
    "fchown": Syscall(93, 55, CHANGE, (_DESCRIPTOR,)),
    "fchownat": Syscall(260, 54, CHANGE, (_AT,)),
    "utimensat": Syscall(280, 88, CHANGE, (_AT,)),
    "setxattr": Syscall(188, 5, CHANGE, (_FIRST,)),
    "connect": Syscall(42, 203, CONNECT),
    "sendto": Syscall(44, 206, CONNECT, only_if=(5, 0xFF)),  # it is given an address
}

# These are stopped only on the descriptors that have been made read-only.
ON_DESCRIPTORS = {
    "write": Syscall(1, 64, WRITE, (_DESCRIPTOR,)),
    "writev": Syscall(20, 66, WRITE, (_DESCRIPTOR,)),
    "pwrite": Syscall(18, 68, WRITE, (_DESCRIPTOR,)),
    "ftruncate": Syscall(77, 46, WRITE, (_DESCRIPTOR,)),
}

# The number of the system call `seccomp`, and the architecture as a filter sees it.
MACHINES = {"x86_64": (317, 0xC000003E), "aarch64": (277, 0xC00000B7)}

SET_FILTER, KEEP_SPECULATION, NEW_LISTENER = 1, 1 << 2, 1 << 3  # without speculation, timings would be slower
LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
ALLOW, NOTIFY = 0x7FFF0000, 0x7FC00000
NUMBER_AT, ARCHITECTURE_AT, ARGUMENTS_AT = 0, 4, 16

# A filter may have 4,096 steps, and each descriptor takes two.
MAX_DESCRIPTORS = 1500

# Before this a supervisor could neither let a system call go on, nor learn that the worker had ended.
MIN_LINUX = (5, 8)


def number_of(syscall: Syscall) -> int | None:
    return syscall.on_x86 if platform.machine() == "x86_64" else syscall.on_arm


def _step(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)


def _program(architecture: int, read_only: Sequence[int]) -> list[bytes]:
    allow, notify = _step(RETURN, ALLOW), _step(RETURN, NOTIFY)
    steps = [_step(LOAD, ARCHITECTURE_AT), _step(IF_EQUAL, architecture, 1), allow, _step(LOAD, NUMBER_AT)]
    for syscall in SYSCALLS.values():
        body = [notify]
        if syscall.only_if:
            position, bits = syscall.only_if
            body = [_step(LOAD, ARGUMENTS_AT + 8 * position), _step(IF_ANY_BIT, bits, 0, 1), notify, allow]
        if (number := number_of(syscall)) is not None:
            steps += [_step(IF_EQUAL, number, 0, len(body)), *body]
    for position, syscall in enumerate(ON_DESCRIPTORS.values()):
        steps.append(_step(IF_EQUAL, number_of(syscall) or 0, len(ON_DESCRIPTORS) - position))
    steps += [allow, _step(LOAD, ARGUMENTS_AT)]
    for descriptor in read_only[:MAX_DESCRIPTORS]:
        steps += [_step(IF_EQUAL, descriptor, 0, 1), notify]
    return [*steps, allow]


def install(read_only: Sequence[int]) -> int | None:
    """For this thread and all that it starts. Returns the descriptor for the supervisor, if the system can do it."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        return None
    major, minor, *_ = platform.release().replace("-", ".").split(".")
    if (int(major), int(minor)) < MIN_LINUX:
        return None
    seccomp, architecture = MACHINES[platform.machine()]
    steps = _program(architecture, read_only)
    code = ctypes.create_string_buffer(b"".join(steps))
    forgo_privileges()
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener = system_call(seccomp, SET_FILTER, KEEP_SPECULATION | NEW_LISTENER, program)
    return listener if listener >= 0 else None
