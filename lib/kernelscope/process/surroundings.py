"""What a probe must not share with the user: the compilers' caches, and threads that a fork leaves behind."""

import os
import queue
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

_submit = ThreadPoolExecutor.submit


def compile_apart(folder: Path) -> None:
    """A probe may be killed while it links, and the cut library would then break the user's own `torch.compile`."""
    tempfile.tempdir = str(folder)  # inductor keeps its precompiled headers there, whatever its variable says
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


def restart_thread_pools() -> None:
    """A fork copies no thread, so a pool would wait for ever on workers that it takes to be idle."""
    ThreadPoolExecutor.submit = _submit_after_fork  # type: ignore[method-assign]
