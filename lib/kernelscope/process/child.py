"""The child's side of isolation, whether it was forked or started as a fresh process."""

import faulthandler
import fcntl
import gc
import io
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
from typing import Any, Literal, NamedTuple, NoReturn

import cloudpickle
import torch

from kernelscope.calls import targets
from kernelscope.calls.tensors import is_dense
from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.progress import QUIET_VARIABLE
from kernelscope.process import surroundings

LOG, PROBE, STACK = "log", "probe", "stack"

# On this signal the child writes where each of its threads is, even from inside a C++ loop.
DUMP_STACK = signal.SIGUSR1

# A message is its length, then a pickle. From the child that is a pair of its kind and its content.
LENGTH = struct.Struct("Q")
MessageKind = Literal["heartbeat", "progress", "note", "answer"]

Probe = Callable[[], object]

# Kept alive in the child: closing them would flush the parent's buffered text a second time.
_inherited_streams: list[object] = []


class Ties(NamedTuple):
    """What a child is given. Nothing is ever written to the `lifeline`, which closes when the parent ends."""

    folder: Path
    pipe: int
    lifeline: int
    parent: int


@dataclass
class _Link:
    """This process's tie to the parent that watches it, if there is one."""

    pipe: int | None = None
    folder: Path | None = None
    exiting: int | None = None  # a probe of this process's own that has answered, and has yet to be waited for

    def reap(self) -> None:
        if self.exiting:
            os.waitpid(self.exiting, 0)
        self.exiting = None


link = _Link()


def send(pipe: int, message: bytes | memoryview) -> None:
    with open(pipe, "wb", closefd=False) as file:
        file.write(LENGTH.pack(len(message)))
        file.write(message)


def _read(pipe: io.FileIO, size: int) -> bytearray:
    content = bytearray(size)
    unfilled = memoryview(content)
    while unfilled:
        if not (count := pipe.readinto(unfilled)):
            raise EOFError
        unfilled = unfilled[count:]
    return content


def receive(pipe: io.FileIO) -> bytearray:
    return _read(pipe, *LENGTH.unpack(_read(pipe, LENGTH.size)))


def _send(message: memoryview) -> None:
    if link.pipe is not None:
        send(link.pipe, message)


def _tensor_from(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).view(shape)


class _Pickler(pickle.Pickler):
    """torch's own way copies a tensor twice more, and cannot read its newer dtypes back."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or not (is_dense(value) and value.is_cpu and value.numel()):
            return NotImplemented
        flat = value.detach().resolve_conj().resolve_neg().reshape(-1)
        flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        return _tensor_from, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _message(kind: MessageKind, content: object) -> memoryview:
    message = io.BytesIO()
    _Pickler(message, protocol=5).dump((kind, content))
    return message.getbuffer()


def heartbeat(seconds: float) -> None:
    """Tell the parent that this process is at work, and may be silent for so long on top of its timeout."""
    _send(_message("heartbeat", seconds))


def report_progress(share: float) -> None:
    _send(_message("progress", share))


def leave_note(note: object) -> None:
    """The parent keeps the last note, so it outlives a crash or a hang."""
    _send(_message("note", note))


def serve(load: Callable[[], Probe], ties: Ties) -> NoReturn:
    """Run the probe and send its answer. The first message marks its start."""
    try:
        _detach(ties)
        if link.pipe is None:
            surroundings.compile_apart(ties.folder)
        link.pipe, link.folder, link.exiting = ties.pipe, ties.folder, None
        answer(load)
    finally:
        os._exit(0)  # a forked child must not run its parent's exit handlers, nor return into its code


def answer(load: Callable[[], Probe]) -> None:
    message = _answer(load)
    link.reap()
    _send(message)


def _detach(ties: Ties) -> None:
    os.setsid()  # Ctrl-C goes to the parent, which then ends this whole group
    if sys.platform == "linux":
        # However the parent ends, the kernel then kills this group, with any process that the user's code started.
        fcntl.fcntl(ties.lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(ties.lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(ties.lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if os.getppid() != ties.parent:
        os._exit(0)
    gc.freeze()  # a collection would touch, and so copy, every page of the parent's objects
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ[QUIET_VARIABLE] = "1"
    log = os.open(ties.folder / LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    _inherited_streams.extend([sys.stdout, sys.stderr])
    sys.stdout = sys.stderr = open(log, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    faulthandler.disable()
    faulthandler.register(DUMP_STACK, os.open(ties.folder / STACK, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    surroundings.restart_thread_pools()


def _answer(load: Callable[[], Probe]) -> memoryview:
    try:
        probe = load()
    except BaseException as error:
        reason = f"The case could not be rebuilt in a fresh process. {describe_exception(error)}"
        return _message("answer", ("unusable", reason))
    heartbeat(0)
    try:
        return _message("answer", ("done", probe()))
    except BaseException as error:
        return _message("answer", ("memory" if is_out_of_memory(error) else "raised", describe_exception(error)))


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


def main() -> None:
    """The start of a fresh process."""
    ties = Ties(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    with ExitStack() as modes:
        serve(lambda: _unpack(ties.folder, modes), ties)
