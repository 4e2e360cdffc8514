"""The temporary folders of a process's workers. All lie in one, which is the one that workers may write in."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kernelscope.errors import KernelscopeError

# By default these end Python at once, with no clean-up.
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@dataclass
class _Root:
    """It exists while it has `users`. A worker is one for good, so the process that made it is the one to remove it."""

    path: Path = Path()
    users: int = 0
    owner: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)
    workers: set[int] = field(default_factory=set)  # the ids of those that this process has running


root = _Root()


def _handle_ending_signals(old: object, new: object) -> None:
    if threading.current_thread() is threading.main_thread():
        for each in ENDING_SIGNALS:
            if signal.getsignal(each) is old:
                signal.signal(each, new)  # type: ignore[arg-type]


def _tidy_and_end(number: int, _: object) -> None:
    if root.users and root.owner == os.getpid():
        for pid in list(root.workers):
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        for _ in range(2):  # a worker may have been making one last file
            shutil.rmtree(root.path, ignore_errors=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def join(path: Path) -> None:
    """For a new worker: use the root of the process that started it."""
    root.path, root.users, root.owner, root.lock, root.workers = path, 1, 0, threading.Lock(), set()
    _handle_ending_signals(_tidy_and_end, signal.SIG_DFL)


def _new_folder(prefix: str, parent: Path | None) -> Path:
    try:
        return Path(os.path.realpath(tempfile.mkdtemp(prefix=prefix, dir=parent)))
    except OSError as error:
        raise KernelscopeError(f"No temporary folder: {error.strerror}. Free some space, or set TMPDIR.") from None


@contextmanager
def _shared_root() -> Iterator[Path]:
    with root.lock:
        if not root.users:
            root.path, root.owner = _new_folder("kernelscope-", None), os.getpid()
            _handle_ending_signals(signal.SIG_DFL, _tidy_and_end)
        root.users += 1
    try:
        yield root.path
    finally:
        with root.lock:
            root.users -= 1
            if not root.users:
                shutil.rmtree(root.path, ignore_errors=True)
                _handle_ending_signals(_tidy_and_end, signal.SIG_DFL)


@contextmanager
def own_folder() -> Iterator[Path]:
    with _shared_root() as parent:
        folder = _new_folder("", parent)  # a short name, since a socket's path may have only 107 bytes
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
