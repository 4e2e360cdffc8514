"""Why a probe is silent: it is importing or compiling, it waits for a thread that it lacks, or it hangs."""

import os
import time
from pathlib import Path
from typing import Literal

from kernelscope.process import child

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

Activity = Literal["preparing", "waiting", "running"]


def activity(pid: int, folder: Path) -> Activity:
    """What the child's own stack shows it to be doing."""
    path = folder / child.STACK
    path.write_text("")
    os.kill(pid, child.DUMP_STACK)
    time.sleep(DUMP_SECONDS)
    stacks = path.read_text(errors="replace").strip().split("\n\n")
    # The main thread comes last, with its innermost frame first. The frames from `serve` on are the parent's.
    frames = stacks[-1].partition(f" in {child.serve.__name__}\n")[0].splitlines()[1:]
    if any(file in frame for frame in frames for file in PREPARING):
        return "preparing"
    is_alone = len(stacks) == 1
    return "waiting" if frames and is_alone and any(file in frames[0] for file in WAITING) else "running"
