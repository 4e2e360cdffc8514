"""All the processes in which one call or case is run, and the choice of how to start them."""

import gc
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from kernelscope.errors import describe_exception
from kernelscope.measure import devices
from kernelscope.measure.heap import keep_freed_memory
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.measure.state import preserved_state, thread_count
from kernelscope.worker.containment.entering import ALL_GUARDS
from kernelscope.worker.folders import own_folder
from kernelscope.worker.isolation import has_process_group
from kernelscope.worker.starting import Fork, Spawn, Starter
from kernelscope.worker.watching import IN_PROCESS_VARIABLE, CannotBeSent, Limits, Outcome, Status
from kernelscope.worker.worker import Worker, can_fork, can_fork_without_autograd

T = TypeVar("T")

# What CUDA says when the call is the first to touch it, in a fork of a process that has looked for a GPU.
REFUSED_IN_A_FORK = re.compile(r"forked subprocess|CUDA error: initialization error")

# A fresh process gets this many times as long as the first one took to warm up, on top of its probe's own time.
WARM_UP_MARGIN = 2


class Processes(ExitStack):
    """As it stands, this runs each probe in the caller's own process: for one that may be lost, or on request."""

    has_worker = False  # whether what a probe leaves in its process is still there for the next
    can_fork = False
    was_sent = False
    is_timing = False
    guards = ALL_GUARDS  # those that every worker so far was under
    refusal = ""  # the first act that a worker was refused

    # Set once a probe has crashed in a used worker and not in a new one: an earlier probe had damaged it.
    was_damaged = False
    runs_twice = False  # so that such a probe meets its own damage

    def run(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        start = time.perf_counter()
        try:
            with preserved_state():
                value = probe()
        except Exception as error:
            if devices.is_device_fault(error):
                raise
            status: Status = "memory" if is_out_of_memory(error) else "raised"
            return Outcome(status, time.perf_counter() - start, message=describe_exception(error))
        return Outcome("done", time.perf_counter() - start, value)

    def run_apart(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        """In a process of its own, as timing needs, where one can be forked."""
        return self.run(probe, limits)

    def warm_up(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        """Later processes start with what this probe has imported and compiled, if they can be forked from it."""
        return self.run(probe, limits)

    def run_in_a_plain_fork(self, probe: Callable[[], T], limits: Limits) -> T | None:
        """Where the resident was sent: its value in a fork that may lack autograd, if even that can be made."""
        return None

    def renew(self) -> None:
        """Let nothing that earlier probes have done reach the next."""

    def start_over(self) -> None:
        """The same, for what a warm-up has done."""

    @contextmanager
    def for_timing(self) -> Iterator[None]:
        """Within it the worker has the usual heap, so that one worker can time many calls and keep what it compiles."""
        if self.can_fork:
            self.renew()
        self.is_timing = True
        try:
            yield
        finally:
            self.is_timing = False

    def send_by_name(self) -> bool:
        """Have each fresh process make the resident for itself. False if there is no such way, or no need."""
        return False


def _on_a_worker(probe: Callable[[], T], keeps_memory: bool, times: int) -> T:
    """New pages can take a virtual machine twenty times as long as the run that needs them, so they are kept."""
    if keeps_memory:
        keep_freed_memory()
        if gc.get_count()[2]:  # an earlier probe has made many objects, and their cycles may hold its tensors
            gc.collect()
    with thread_count(torch.get_num_threads()):
        for _ in range(times - 1):
            probe()
        return probe()


class Isolated(Processes):
    """Workers are forked from the best template that there is. In order, that is

    - a process that has made the call once;
    - the caller's own process, or where that cannot fork, a fresh one that has been sent the resident.

    With neither, as on a GPU, each worker is a fresh process, and only one runs at a time.

    Workers that have peers may connect to each other. None of them is forked from a process that is in a process group.
    """

    has_worker = True

    def __init__(
        self,
        resident: object,
        make: Callable[[], object] | None = None,
        *,
        is_contained: bool = True,
        has_peers: bool = False,
    ) -> None:
        super().__init__()
        self._resident, self._make, self._is_contained = resident, make, is_contained
        self._has_peers = has_peers
        self._warm_up_seconds = 0.0
        self._worker: Worker | None = None
        self._starter: Starter | None = None
        self._templates = self.enter_context(ExitStack())
        self._may_fork, self._is_by_name = True, False
        self.callback(self.renew)

    def _choose_starter(self) -> Starter:
        if self._may_fork and not self.was_sent and not (self._has_peers and has_process_group()) and can_fork():
            self.can_fork = True
            return Fork(self._resident)
        self.can_fork, self.was_sent = False, True
        folder = self._templates.enter_context(own_folder())
        self._starter = Spawn(self._resident, folder, self._make if self._is_by_name else None)
        if self._may_fork and not devices.gpu_in_use():
            self._keep_as_template()
        return self._starter

    def new_worker(self) -> Worker:
        """The caller must close it."""
        self._starter = self._starter or self._choose_starter()
        return Worker(self._starter, self._resident, is_contained=self._is_contained, has_peers=self._has_peers)

    def _current(self) -> Worker:
        self._worker = self._worker or self.new_worker()
        return self._worker

    def _keep_as_template(self) -> None:
        if self._may_fork and (template := self._current()).can_fork():
            self._starter, self._worker = self._templates.enter_context(closing(template)), None
            self.can_fork = True

    def start_over(self) -> None:
        self.renew()
        self._templates.close()
        self._starter = None

    def send_by_name(self) -> bool:
        if not (self.was_sent and self._make) or self._is_by_name:
            return False
        self._is_by_name = True
        self.start_over()
        return True

    def _answer(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        try:
            worker = self._current()
            if not (self.can_fork or worker.is_running):  # it has to load its kernels and fill its caches again
                limits = replace(limits, timeout=limits.timeout + WARM_UP_MARGIN * self._warm_up_seconds)
            outcome = worker.run(probe, limits)
            self.guards &= worker.guards
            if outcome.was_refused:
                self.refusal = self.refusal or outcome.message
        except CannotBeSent:
            if not self.send_by_name():
                raise
            return self._answer(probe, limits)
        if self.can_fork and REFUSED_IN_A_FORK.search(outcome.message):
            self._may_fork = False
            self.start_over()
            return self._answer(probe, limits)
        return outcome

    def run(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        was_used = bool(self._worker and self._worker.is_running)
        # Without forks the same worker must time the call too, for which it needs the usual heap.
        wrapped = partial(_on_a_worker, probe, self.can_fork and not self.is_timing, 2 if self.runs_twice else 1)
        outcome = self._answer(wrapped, limits)
        if outcome.status == "crashed" and was_used:
            outcome = self._answer(wrapped, limits)
            self.was_damaged |= outcome.status == "done"
        return outcome

    def run_apart(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        if self.can_fork:
            self.renew()
        outcome = self._answer(partial(_on_a_worker, probe, False, 1), limits)
        if self.can_fork:
            self.renew()
        return outcome

    def warm_up(self, probe: Callable[[], T], limits: Limits) -> Outcome[T]:
        outcome = self._answer(probe, replace(limits, may_be_stuck=True))
        if outcome.status == "done":
            self._warm_up_seconds += outcome.seconds
            self._keep_as_template()
        return outcome

    def run_in_a_plain_fork(self, probe: Callable[[], T], limits: Limits) -> T | None:
        if not (self.was_sent and self._may_fork and can_fork_without_autograd()):
            return None
        with closing(Worker(Fork(self._resident), self._resident)) as fork:
            return fork.run(probe, limits).value

    def renew(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


def processes_for(resident: object, make: Callable[[], object] | None = None) -> Processes:
    """`make` gives the resident anew, in a process that it cannot be sent to."""
    is_asked_for = os.environ.get(IN_PROCESS_VARIABLE, "").strip().lower() in ("1", "true", "yes")
    return Processes() if is_asked_for else Isolated(resident, make)


def isolate(probe: Callable[[], T], *, timeout: float, **limits: Any) -> Outcome[T]:
    """Run a function of ours once, in a process of its own and in the caller's grad mode and autocast.

    It is not contained, so it can save its results. The workers that it starts are.
    """
    with Isolated(probe, is_contained=False) as processes:
        return processes.run_apart(probe, Limits(timeout, **limits))
