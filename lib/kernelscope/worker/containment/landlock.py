"""Landlock, with which Linux refuses a process and all that it starts any write outside given places."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # on every architecture
ASK_FOR_VERSION = PATH_BENEATH = 1
SET_NO_NEW_PRIVILEGES = 38

WRITE_FILE, REMOVE_AND_MAKE, MOVE, TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
CONNECT_TCP = 1 << 1
ABSTRACT_SOCKETS = 1 << 0

# Version 1 forbids every move between folders, even in the places that are allowed, and compilers need those.
MIN_VERSION, TRUNCATE_SINCE, TCP_SINCE, SOCKETS_SINCE = 2, 3, 4, 6


def system_call(number: int, *args: int | bytes | None) -> int:
    """Negative if it fails."""
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *args))
    return int(ctypes.CDLL(None).syscall(*words))


def forgo_privileges() -> None:
    """Linux lets a process restrict itself only after this."""
    ctypes.CDLL(None).prctl(SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def restrict_to(places: Iterable[str], *, may_connect: bool = False) -> bool:
    """For this thread and all that it starts. False if the system cannot.

    It cannot tell hosts apart, so where a worker `may_connect`, the supervisor alone judges each connection.
    """
    version = system_call(CREATE_RULESET, None, 0, ASK_FOR_VERSION) if sys.platform == "linux" else 0
    if version < MIN_VERSION:
        return False
    of_files = WRITE_FILE | (TRUNCATE if version >= TRUNCATE_SINCE else 0)
    of_folders = of_files | REMOVE_AND_MAKE | MOVE
    network = CONNECT_TCP if version >= TCP_SINCE and not may_connect else 0
    handled = struct.pack("QQQ", of_folders, network, ABSTRACT_SOCKETS if version >= SOCKETS_SINCE else 0)
    ruleset = system_call(CREATE_RULESET, handled, len(handled), 0)
    if ruleset < 0:
        return False
    for place in places:
        with suppress(OSError):
            descriptor = os.open(place, os.O_PATH)
            rule = struct.pack("=Qi", of_folders if os.path.isdir(place) else of_files, descriptor)
            system_call(ADD_RULE, ruleset, PATH_BENEATH, rule, 0)
            os.close(descriptor)
    forgo_privileges()
    is_restricted = system_call(RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_restricted
