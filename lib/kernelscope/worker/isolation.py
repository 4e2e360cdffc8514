"""What a probe must not share with the user: the compilers' caches, the output, and threads and processes."""

import multiprocessing
import os
import queue
import sys
import tempfile
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import torch
from torch.utils.data.dataloader import DataLoader, _MultiProcessingDataLoaderIter

from kernelscope.kernels.build import cache_folder
from kernelscope.worker.containment import refusals

USES_A_LOADER = (
    "takes a batch from a DataLoader whose workers belong to your own process, which a check leaves alone. This is no "
    "fault in your code. Take one batch first, and pass it as an argument"
)

USES_THE_GROUP = (
    "uses your process group, which a check leaves alone. This is no fault in your code. To check a step on several "
    "ranks, call ks.check_ranks(build, batches). For the other checks, pass the model without its DDP or FSDP wrapper"
)

_submit = ThreadPoolExecutor.submit
_iterate, _next_batch = DataLoader.__iter__, _MultiProcessingDataLoaderIter._next_data

# Kept alive, since a stream would close its descriptor, and a loader would try to end its workers.
_left_behind: list[object] = []


def keep_temporary_files_in(folder: Path) -> None:
    """inductor keeps its precompiled headers among them, whatever its variable says."""
    (folder / "tmp").mkdir()
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder / "tmp")
    vars(multiprocessing.current_process())["_config"]["tempdir"] = str(folder)  # a socket's path must be short


def compile_apart(folder: Path) -> None:
    """A probe may be killed while it links, and the cut library would then break the user's own `torch.compile`."""
    os.environ["TORCH_EXTENSIONS_DIR"] = str(folder / "extensions")
    os.environ["CCACHE_DISABLE"] = "1"
    for variable in ("CUDA_CACHE_PATH", "PYTORCH_KERNEL_CACHE_PATH"):  # drivers write there from C
        os.environ[variable] = str(cache_folder())
    if extensions := sys.modules.get("torch.utils.cpp_extension"):
        extensions.JIT_EXTENSION_VERSIONER.entries.clear()  # or it would look there for one that the user has built
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool would go on compiling after the probe has answered
    if config := sys.modules.get("torch._inductor.config"):
        config.compile_threads = 1  # type: ignore[attr-defined]
    if code_cache := sys.modules.get("torch._inductor.codecache"):
        headers = Path(getattr(code_cache, "default_cache_dir", tempfile.gettempdir)()) / "precompiled_headers"
        vars(code_cache).update(_HEADER_DIR=str(headers), _HEADER_LOCK_DIR=str(headers / "locks"))


def _submit_after_fork(pool: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
    if pool._threads and not any(thread.is_alive() for thread in pool._threads):
        pool._threads, pool._idle_semaphore, pool._work_queue = set(), threading.Semaphore(0), queue.SimpleQueue()
    return _submit(pool, *args, **kwargs)


def _has_own_workers(batches: Any) -> bool:
    return all(worker._parent_pid == os.getpid() for worker in batches._workers)


def _next_after_fork(batches: Any) -> Any:
    if not _has_own_workers(batches):
        refusals.refuse(USES_A_LOADER)
    return _next_batch(batches)


def _iterate_after_fork(loader: Any) -> Any:
    """One with persistent workers starts new ones."""
    if getattr(loader, "_iterator", None) is not None and not _has_own_workers(loader._iterator):
        _left_behind.append(loader._iterator)
        loader._iterator = None
    return _iterate(loader)


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _refuse_collectives() -> None:
    """Each goes through one of these ops, even from DDP's C++. It would wait for threads that the fork lacks."""
    _left_behind.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::"):
                with suppress(RuntimeError):  # a template has done it already
                    library.impl(name, lambda *_, **__: refusals.refuse(USES_THE_GROUP), "CPU")


def leave_helpers_behind(*, is_contained: bool) -> None:
    """A fork copies no thread and no process, so whatever had some would wait for them for ever, or disturb them."""
    ThreadPoolExecutor.submit = _submit_after_fork  # type: ignore[method-assign]
    if not is_contained:
        return
    _MultiProcessingDataLoaderIter._next_data = _next_after_fork  # type: ignore[method-assign]
    DataLoader.__iter__ = _iterate_after_fork  # type: ignore[method-assign]
    if has_process_group() and torch.distributed.get_backend() != "fake":
        _refuse_collectives()
    vars(multiprocessing.process)["_children"] = set()
    # The tracker would remove shared memory of the user's when this worker ends.
    vars(resource_tracker).update(register=lambda *_: None, unregister=lambda *_: None)
    vars(resource_tracker._resource_tracker).update(_fd=None, _pid=None)


def flush_output() -> None:
    """Before a fork, which would otherwise have the text too."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def write_output_to(log: int) -> None:
    """Loggers and progress bars hold the old streams. In a notebook those would send their text over a socket."""
    os.dup2(log, 1)
    os.dup2(log, 2)
    own = open(log, "w", buffering=1, errors="backslashreplace")  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        _left_behind.append(stream)
        with suppress(TypeError):
            vars(stream).update(write=own.write, flush=own.flush)
    sys.stdout = sys.stderr = own
