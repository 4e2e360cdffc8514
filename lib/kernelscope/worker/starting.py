"""The two ways in which this process can start a worker: by a fork, and as a fresh process."""

import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.measure import devices
from kernelscope.measure.threadpool import release_workers, wait_for_idle_workers
from kernelscope.worker import child, isolation
from kernelscope.worker.sending import package
from kernelscope.worker.watching import CannotBeSent


class Starter(Protocol):
    def start(self, ties: child.Channels, others: Sequence[int]) -> int:
        """Returns the process's id. It must not keep the `others`, which are this side's ends of its ties."""

    def wait(self, pid: int) -> int | None:
        """Returns its exit code, if that can be had."""


class _OfThisProcess:
    def wait(self, pid: int) -> int | None:
        try:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # the user's process ignores SIGCHLD, or has a handler that took the status
            return None


class Fork(_OfThisProcess):
    def __init__(self, resident: object) -> None:
        self._resident = resident

    def start(self, ties: child.Channels, others: Sequence[int]) -> int:
        # libgomp would wait for ever on workers that the child lacks. Running the probe on a new thread avoids that
        # too, but libgomp then counts the lost workers against the cores and stops spinning: waking a thread takes
        # several times as long as in the user's process.
        release_workers()
        isolation.flush_output()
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

    def start(self, ties: child.Channels, others: Sequence[int]) -> int:
        if devices.gpu_in_use():
            devices.gpu().empty_cache()  # blocks that torch keeps for reuse here are lost to any other process
        os.set_inheritable(ties.channel, True)
        os.set_inheritable(ties.lifeline, True)
        code = f"from {child.__name__} import main; main()"
        command = [sys.executable, "-P", "-c", code, str(self._package), *map(str, ties)]
        search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        return os.posix_spawn(sys.executable, command, {**os.environ, "PYTHONPATH": search_path})
