"""Containing a new worker, before any of the user's code runs in it."""

import os
import sys
from collections.abc import Collection
from contextlib import suppress
from enum import IntFlag
from pathlib import Path

from kernelscope.call.state import this_process
from kernelscope.kernels.build import cache_folder
from kernelscope.worker.containment import descriptors, landlock, places, redirects, refusals, seccomp
from kernelscope.worker.containment.scratch import scratch

# A worker that a worker starts afresh is under the same guards, and learns of them here.
GUARDS_VARIABLE = "_KERNELSCOPE_GUARDS"


class Guards(IntFlag):
    """What the system does about an act that cannot be redirected."""

    REFUSES = 1
    REPORTS = 2


ALL_GUARDS = Guards.REFUSES | Guards.REPORTS


def contain(folder: Path, kept: Collection[int], log: int, has_peers: bool) -> tuple[Guards, int | None]:
    """Returns the guards in force, and a descriptor if a supervisor is needed. Every write then waits for that."""
    refusals.start_record()
    scratch.move_to(folder)
    read_only = descriptors.let_go(kept, log)
    if not this_process.is_contained:  # a fork of a template has all this already
        this_process.is_contained, this_process.around_run = True, scratch.one_run
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        with suppress(OSError):
            cache_folder().mkdir(parents=True, exist_ok=True)
        redirects.install()
    if GUARDS_VARIABLE in os.environ:
        return Guards(int(os.environ[GUARDS_VARIABLE])), None
    refuses = landlock.restrict_to([*places.writable(), places.SHARED_MEMORY], may_connect=has_peers)
    listener = seccomp.install(read_only)
    guards = Guards(Guards.REFUSES * refuses | Guards.REPORTS * (listener is not None))
    os.environ[GUARDS_VARIABLE] = str(guards.value)
    return guards, listener


def what_is_unguarded(guards: Guards) -> str:
    """Nothing if all are in force."""
    if not guards & Guards.REFUSES:
        return "this system has no Landlock, so compiled code or another program could have changed your files."
    if not guards & Guards.REPORTS:
        return "such a write is refused, but this system does not say when, so the call may have gone on without it."
    return ""
