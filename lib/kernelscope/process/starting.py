"""The two ways in which this process can start a worker: by a fork, and as a fresh process."""

import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.measure.threadpool import release_workers, wait_for_idle_workers
from kernelscope.process import child
from kernelscope.process.sending import package
from kernelscope.process.watching import CannotBeSent


class Starter(Protocol):
    def start(self, ties: child.Ties, others: Sequence[int]) -> int:
        """Returns the process's id. It must not keep the `others`, which are this side's ends of its ties."""

    def wait(self, pid: int) -> int:
        """Returns its exit code."""


def own_folder() -> tempfile.TemporaryDirectory[str]:
    """A probe's own probes keep their files in its folder, which is removed even if it is killed."""
    try:
        return tempfile.TemporaryDirectory(prefix="kernelscope-", dir=child.link.folder, ignore_cleanup_errors=True)
    except OSError as error:
        raise KernelscopeError(f"No temporary folder: {error.strerror}. Free some space, or set TMPDIR.") from None


class _OfThisProcess:
    def wait(self, pid: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Fork(_OfThisProcess):
    def __init__(self, resident: object) -> None:
        self._resident = resident

    def start(self, ties: child.Ties, others: Sequence[int]) -> int:
        # libgomp would wait for ever on workers that the child lacks. Running the probe on a new thread avoids that
        # too, but libgomp then counts the lost workers against the cores and stops spinning: waking a thread takes
        # several times as long as in the user's process.
        release_workers()
        wait_for_idle_workers()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads, which a trial has judged
            pid = os.fork()
        if pid == 0:
            for descriptor in others:
                os.close(descriptor)
            child.serve(lambda: self._resident, ties)
        return pid


class Spawn(_OfThisProcess):
    """With `make`, the resident itself is not sent, and each process makes its own."""

    def __init__(self, resident: object, folder: Path, make: Callable[[], object] | None = None) -> None:
        self._package = folder / "package"
        try:
            package.pack(package.Remade(make) if make else resident, self._package)
        except OSError as error:
            raise KernelscopeError(f"No room for a copy of the call: {error.strerror}. Set TMPDIR.") from None
        except Exception as error:
            raise CannotBeSent(describe_exception(error)) from error

    def start(self, ties: child.Ties, others: Sequence[int]) -> int:
        os.set_inheritable(ties.channel, True)
        os.set_inheritable(ties.lifeline, True)
        code = f"from {child.__name__} import main; main()"
        command = [sys.executable, "-P", "-c", code, str(self._package), *map(str, ties)]
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        return os.posix_spawn(sys.executable, command, {**os.environ, "PYTHONPATH": search_path})
