"""What a probe must not share with the user: the compilers' caches, the output, and threads and processes."""

import multiprocessing
import os
import queue
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial, partialmethod
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from kernelscope.kernels.build import cache_folder
from kernelscope.process.containment import refusals

USES_A_LOADER = (
    "takes a batch from a DataLoader whose workers belong to your own process, which a check leaves alone. This is no "
    "fault in your code. Take one batch first, and pass it as an argument"
)

_submit = ThreadPoolExecutor.submit
_OF_A_LOADER = {name: getattr(_MultiProcessingDataLoaderIter, name) for name in ("_reset", "_next_data")}

# Kept alive, since closing one would close its descriptor.
_old_streams: list[object] = []


def compile_apart(folder: Path) -> None:
    """A probe may be killed while it links, and the cut library would then break the user's own `torch.compile`."""
    # inductor keeps its precompiled headers in the temporary folder, whatever its variable says.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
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


def _with_own_workers(method: Callable[..., Any], batches: Any, *args: Any, **kwargs: Any) -> Any:
    if any(worker._parent_pid != os.getpid() for worker in batches._workers):
        refusals.refuse(USES_A_LOADER)
    return method(batches, *args, **kwargs)


def leave_helpers_behind(*, is_contained: bool) -> None:
    """A fork copies no thread and no process, so whatever had some would wait for them for ever, or disturb them."""
    ThreadPoolExecutor.submit = _submit_after_fork  # type: ignore[method-assign]
    if not is_contained:
        return
    for name, method in _OF_A_LOADER.items():
        setattr(_MultiProcessingDataLoaderIter, name, partialmethod(partial(_with_own_workers, method)))
    vars(multiprocessing.current_process())["_config"].pop("tempdir", None)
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
        _old_streams.append(stream)
        with suppress(TypeError):
            vars(stream).update(write=own.write, flush=own.flush)
    sys.stdout = sys.stderr = own
