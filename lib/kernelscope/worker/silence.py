"""Why a probe is silent: it is importing or compiling, it waits for a thread that it lacks, or it hangs."""

import os
import platform
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

import psutil

from kernelscope.worker import child

# The child's signal handler needs well under this, even on busy cores.
DUMP_SECONDS = 0.2

# Files that are on the stack only while code is being loaded or built.
PREPARING = (
    "<frozen importlib",
    "/torch/_dynamo/convert_frame",
    "/torch/_dynamo/symbolic_convert",
    "/torch/_inductor/codecache",
    "/torch/_inductor/codegen",
    "/torch/_inductor/compile_fx",
    "/torch/utils/cpp_extension",
    "/triton/compiler",
    "/numba/core/compiler",
    "/kernelscope/kernels/build",
)
WAITING = ("/threading.py", "/selectors.py", "/multiprocessing/connection.py")

# The number of the system call in which a thread waits for another.
FUTEX = {"x86_64": "202", "aarch64": "98"}
SLEEP = {"x86_64": "230", "aarch64": "115"}

Activity = Literal["preparing", "waiting", "running"]


def stacks_of(pid: int, folder: Path) -> list[list[str]]:
    """The frames of each thread, the innermost first. The main thread comes last."""
    path = folder / child.STACK
    path.write_text("")
    with suppress(ProcessLookupError):
        os.kill(pid, child.DUMP_STACK)
    time.sleep(DUMP_SECONDS)
    stacks = path.read_text(errors="replace").strip().split("\n\n")
    # The frames from `serve` on are the parent's.
    return [stack.partition(f" in {child.serve.__name__}\n")[0].splitlines()[1:] for stack in stacks]


def activity(pid: int, folder: Path) -> Activity:
    """What the child's own stacks show it to be doing. On a GPU, a backward pass runs on a thread of autograd's."""
    stacks = stacks_of(pid, folder)
    if any(file in frame for frames in stacks for frame in frames for file in PREPARING):
        return "preparing"
    is_alone, innermost = len(stacks) == 1, "".join(stacks[-1][:1])
    return "waiting" if is_alone and any(file in innermost for file in WAITING) else "running"


def _timeouts(pid: int) -> list[int] | None:
    """If every thread is waiting for a lock or a condition, the address of each one's timeout, which is 0 for none."""
    try:
        calls = [path.read_text().split() for path in Path(f"/proc/{pid}/task").glob("*/syscall")]
    except OSError:
        return None
    are_waiting = calls and all(call[:1] == [FUTEX.get(platform.machine())] for call in calls)
    return [int(call[4], 16) for call in calls] if are_waiting else None


def is_blocked(pid: int) -> bool:
    """Whether its main thread waits for another thread, as in a collective, and none of its threads works or sleeps."""
    with suppress(OSError, IndexError):
        calls = {path.parent.name: path.read_text().split()[0] for path in Path(f"/proc/{pid}/task").glob("*/syscall")}
        is_busy = {"running", SLEEP.get(platform.machine())} & set(calls.values())
        return calls.get(str(pid), "") == FUTEX.get(platform.machine()) and not is_busy
    return False


def is_stuck(process: psutil.Process) -> bool:
    """Whether nothing in it can wake it."""
    if (timeouts := _timeouts(process.pid)) is None or any(timeouts) or process.children():
        return False
    before = process.cpu_times(), process.num_ctx_switches()
    time.sleep(DUMP_SECONDS)
    return _timeouts(process.pid) == timeouts and (process.cpu_times(), process.num_ctx_switches()) == before
