"""The child's side of isolation, whether it was forked or started as a fresh process."""

import ctypes
import faulthandler
import gc
import os
import pickle
import resource
import signal
import struct
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle
import torch

from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.measure import targets
from kernelscope.measure.progress import QUIET_VARIABLE

ANSWER, LOG, PROBE = "answer", "log", "probe"

PR_SET_PDEATHSIG = 1

# The share of the work done, and the seconds of silence to allow.
MESSAGE = struct.Struct("ff")

Probe = Callable[[], object]

# Kept alive in the child: closing them would flush the parent's buffered text a second time.
_inherited_streams: list[object] = []


@dataclass
class _Link:
    """This process's tie to the parent that watches it, if there is one."""

    pipe: int | None = None
    folder: Path | None = None
    share: float = 0
    exiting: int | None = None  # a probe of this process's own that has answered, and has yet to be waited for

    def reap(self) -> None:
        if self.exiting:
            os.waitpid(self.exiting, 0)
        self.exiting = None


link = _Link()


def heartbeat(seconds: float) -> None:
    """Tell the parent that this process is at work, and may be silent for so long on top of its timeout."""
    if link.pipe is not None:
        os.write(link.pipe, MESSAGE.pack(link.share, seconds))


def report_progress(share: float) -> None:
    link.share = share
    heartbeat(0)


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed CPU allocation as a plain RuntimeError that names its allocator."""
    named = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return named or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


def serve(load: Callable[[], Probe], folder: Path, pipe: int, parent: int) -> NoReturn:
    """Run the probe and leave its answer in the folder. The first message on the pipe marks its start."""
    try:
        _detach(folder, parent)
        link.pipe, link.folder, link.exiting = pipe, folder, None
        (folder / "partial").write_bytes(_answer(load))
        (folder / "partial").replace(folder / ANSWER)
        link.reap()
        os.close(pipe)
    finally:
        os._exit(0)  # a forked child must not run its parent's exit handlers, nor return into its code


def _detach(folder: Path, parent: int) -> None:
    os.setsid()  # Ctrl-C goes to the parent, which then ends this whole group
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ[QUIET_VARIABLE] = "1"
    log = os.open(folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _inherited_streams.extend([sys.stdout, sys.stderr])
    sys.stdout = sys.stderr = open(log, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115


def _answer(load: Callable[[], Probe]) -> bytes:
    try:
        probe = load()
    except BaseException as error:
        message = f"The case could not be rebuilt in a fresh process. {describe_exception(error)}"
        return pickle.dumps(("unusable", message))
    report_progress(0)
    try:
        return pickle.dumps(("done", probe()))
    except BaseException as error:
        return pickle.dumps(("memory" if is_out_of_memory(error) else "raised", describe_exception(error)))


def _autocast() -> dict[str, torch.dtype]:
    if hasattr(torch, "get_autocast_dtype"):
        return {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    before_torch_2_4 = {
        "cpu": (torch.is_autocast_cpu_enabled(), torch.get_autocast_cpu_dtype()),
        "cuda": (torch.is_autocast_enabled(), torch.get_autocast_gpu_dtype()),
    }
    return {kind: dtype for kind, (enabled, dtype) in before_torch_2_4.items() if enabled}


def pack(probe: Probe, folder: Path) -> None:
    """Write the probe, and what a fork would have inherited, for a fresh process."""
    try:
        pickled = cloudpickle.dumps(probe)
    except Exception as error:
        raise KernelscopeError(
            "Forking is unsafe here, and the case cannot be sent to a fresh process. Put it in a file and give it "
            f"as a target, such as my_ops.py:pooling. {describe_exception(error)}"
        ) from error
    package = {
        "probe": pickled,
        "libraries": sorted(torch.ops.loaded_libraries),
        "files": sorted(targets.loaded_files),
        "threads": torch.get_num_threads(),
        "dtype": torch.get_default_dtype(),
        "rng": torch.get_rng_state(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": _autocast(),
    }
    (folder / PROBE).write_bytes(pickle.dumps(package))


def _unpack(folder: Path, modes: ExitStack) -> Probe:
    package: dict[str, Any] = pickle.loads((folder / PROBE).read_bytes())
    for library in package["libraries"]:
        torch.ops.load_library(library)
    for path in package["files"]:
        if targets.module_name(path).encode() in package["probe"]:
            targets.load_file(path)
    probe: Probe = pickle.loads(package["probe"])
    torch.set_num_threads(package["threads"])
    torch.set_default_dtype(package["dtype"])
    torch.set_rng_state(package["rng"])
    modes.enter_context(torch.inference_mode(package["inference"]))
    torch.set_grad_enabled(package["grad"])
    for kind, dtype in package["autocast"].items():
        modes.enter_context(torch.autocast(kind, dtype))
    return probe


if __name__ == "__main__":
    with ExitStack() as stack:
        serve(lambda: _unpack(Path(sys.argv[1]), stack), Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
