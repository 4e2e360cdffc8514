"""A process that runs probe after probe, and is replaced when one of them ends it."""

import io
import os
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import TypeVar

import cloudpickle
import psutil
import torch

from kernelscope.errors import KernelscopeError
from kernelscope.measure import devices
from kernelscope.measure.threadpool import can_release_workers
from kernelscope.worker import child
from kernelscope.worker.containment import refusals
from kernelscope.worker.containment.entering import ALL_GUARDS, Guards
from kernelscope.worker.containment.supervisor import Supervisor
from kernelscope.worker.folders import own_folder, root
from kernelscope.worker.interrupts import HeldInterrupt
from kernelscope.worker.starting import Fork, Starter
from kernelscope.worker.watching import START_SECONDS, Limits, Outcome, Watch, wait_for_a_word

T = TypeVar("T")

TRIAL_SECONDS = 10

NO_PROCESS = "No process could be started to run your call in"
AT_A_LIMIT = (
    "Python may be at its limit of memory or of processes. If the call has run out of memory here, restart Python and "
    "do not make that call first."
)


class _Process(ExitStack):
    """On closing it is ended, with all that it has started."""

    def __init__(self, starter: Starter, is_contained: bool, has_peers: bool) -> None:
        super().__init__()
        self._starter, self._has_peers = starter, has_peers
        self._exit_code: int | None = None
        self.guards: Guards | None = None  # known once it has started
        with ExitStack() as kept, ExitStack() as given_away:
            self.folder = kept.enter_context(own_folder())
            self.channel, its_end = socket.socketpair()
            kept.enter_context(self.channel)
            given_away.enter_context(its_end)
            lifeline, our_end = os.pipe()
            kept.callback(os.close, our_end)
            given_away.callback(os.close, lifeline)
            ties = child.Channels(self.folder, its_end.fileno(), lifeline, is_contained, has_peers)
            try:
                self.pid = starter.start(ties, [self.channel.fileno(), our_end])
            except OSError as error:
                raise KernelscopeError(f"{NO_PROCESS}: {error.strerror}. {AT_A_LIMIT}") from None
            self.push(kept.pop_all())
        root.workers.add(self.pid)
        self.callback(refusals.record_of(self.pid).unlink, missing_ok=True)
        self._supervision = self.enter_context(ExitStack())
        self._ending = self.enter_context(ExitStack())
        self._ending.callback(self._end)

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)  # it may not have made its own group yet

    def _end(self) -> None:
        self.kill()
        root.workers.discard(self.pid)
        self._exit_code = self._starter.wait(self.pid)

    def greet(self, interrupt: HeldInterrupt) -> None:
        """Wait until it has started, and supervise it if it asks for that."""
        if wait_for_a_word(self.channel, interrupt):
            with suppress(ConnectionError):
                word, listeners, *_ = socket.recv_fds(self.channel, 1, 1)
                self.guards = Guards(word[0]) if word else None
                for listener in listeners:
                    os.set_inheritable(listener, False)
                    self._supervision.enter_context(closing(Supervisor(listener, self.pid, self._has_peers)))

    def outcome(self, limits: Limits, interrupt: HeldInterrupt) -> Outcome[T]:
        """Wait for its next answer, or for its end."""
        watch = Watch(self.pid, self.channel, self.folder, limits)
        if not (outcome := watch.until_the_end(interrupt)):
            self._ending.close()
            outcome = watch.never_started() if self.guards is None else watch.ended_with(self._exit_code)
        return watch.refusal() or outcome  # whatever followed a refusal says nothing about the call


class Worker:
    """It is a Starter too: one that has imported and compiled can be a template, from which others are forked."""

    def __init__(
        self, starter: Starter, resident: object, *, is_contained: bool = True, has_peers: bool = False
    ) -> None:
        self._starter, self._resident, self._is_contained = starter, resident, is_contained
        self._has_peers = has_peers
        self._waiting = threading.Lock()  # the workers of a team end on threads of their own
        self.guards = ALL_GUARDS
        self.process: _Process | None = None

    @property
    def is_running(self) -> bool:
        return self.process is not None

    def _pickled(self, probe: child.Probe) -> bytes:
        resident, request = self._resident, io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> str | None:
                return "the resident" if value is resident and value is not None else None

        Pickler(request).dump(probe)
        return request.getvalue()

    def run(self, probe: Callable[[], T], limits: Limits, descriptors: Sequence[int] = ()) -> Outcome[T]:
        request = self._pickled(probe)
        # Ctrl-C is raised once the process and its folder are gone.
        with HeldInterrupt() as interrupt, ExitStack() as unless_done:
            unless_done.callback(self.close)
            if self.process is None:
                self.process = _Process(self._starter, self._is_contained, self._has_peers)
                self.process.greet(interrupt)
            process = self.process
            self.guards = self.guards if process.guards is None else process.guards
            if interrupt.arrived:
                raise KeyboardInterrupt
            with suppress(ConnectionError):  # it has ended, as its outcome will say
                child.send(process.channel, request)
                if descriptors:
                    socket.send_fds(process.channel, [b" "], descriptors)
            outcome: Outcome[T] = process.outcome(limits, interrupt)
            if outcome.status == "done":
                unless_done.pop_all()
            return outcome

    def close(self) -> None:
        """The next probe gets a new process."""
        with HeldInterrupt():
            process, self.process = self.process, None
            if process is not None:
                process.close()

    def can_fork(self) -> bool:
        return bool(self.run(can_fork, Limits(2 * TRIAL_SECONDS)).value)

    def start(self, ties: child.Channels, others: Sequence[int]) -> int:
        probe = partial(_fork_for_parent, ties)
        for _ in range(2):  # the system may have killed it for its memory
            outcome = self.run(probe, Limits(START_SECONDS), [ties.channel, ties.lifeline])
            if outcome.value:
                return outcome.value
        raise KernelscopeError(f"{NO_PROCESS}: {outcome.message}")

    def wait(self, pid: int) -> int | None:
        with self._waiting:
            code = self.run(partial(Fork(None).wait, pid), Limits(START_SECONDS)).value if self.is_running else None
        return -signal.SIGKILL if code is None else code


def _fork_for_parent(ties: child.Channels) -> int:
    assert child.link.channel
    descriptors = socket.recv_fds(child.link.channel, 1, 2)[1]
    try:
        return Fork(child.link.resident()).start(ties._replace(channel=descriptors[0], lifeline=descriptors[1]), [])
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _use_threads_and_autograd() -> None:
    torch.set_num_threads(2)
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones(100_000, requires_grad=True, device="cpu").sin().sum().backward()


def can_fork_without_autograd() -> bool:
    if not psutil.LINUX or devices.gpu_in_use():
        return False
    return can_release_workers() or psutil.Process().num_threads() <= child.link.threads


def can_fork() -> bool:
    """It is tried anew each time: on a CUDA build, autograd refuses to run in a fork after any backward pass."""
    if not can_fork_without_autograd():
        return False
    with closing(Worker(Fork(None), None, is_contained=False)) as trial:
        return trial.run(_use_threads_and_autograd, Limits(TRIAL_SECONDS)).status == "done"
