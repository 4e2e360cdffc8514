"""A process that runs probe after probe, and is replaced when one of them ends it.

A new process must fault in every page that it uses, which on a virtual machine can take twenty times as long as a
model's run. Where forking is unsafe it must import torch as well.
"""

import io
import os
import pickle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import cloudpickle

from kernelscope.measure.heap import keep_freed_memory
from kernelscope.process import child
from kernelscope.process.interrupts import HeldInterrupt
from kernelscope.process.isolation import Child, Limits, Outcome, can_fork, pipe

T = TypeVar("T")

RESIDENT = "the resident"


def _load(request: bytearray, resident: object) -> child.Probe:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return resident

    probe: child.Probe = Unpickler(io.BytesIO(request)).load()
    return probe


def _serve(requests: int, resident: object) -> NoReturn:
    keep_freed_memory()
    with io.FileIO(requests) as file:
        while True:
            child.answer(partial(_load, child.receive(file), resident))


class Worker:
    """A back end for the Runner of a host. The `resident` is given to the process once, and not with each probe."""

    def __init__(self, resident: object) -> None:
        self._resident = resident
        self._running: tuple[Child, io.FileIO] | None = None
        self._open = ExitStack()

    def _start(self) -> tuple[Child, io.FileIO]:
        read_end, write_end = self._open.enter_context(pipe())
        os.set_inheritable(read_end.fileno(), True)
        serve = partial(_serve, read_end.fileno(), self._resident)
        process = self._open.enter_context(Child(serve, HeldInterrupt(), fork=can_fork()))
        read_end.close()
        return process, write_end

    def _pickled(self, probe: child.Probe) -> bytes:
        resident, request = self._resident, io.BytesIO()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: object) -> str | None:
                return RESIDENT if value is resident else None

        Pickler(request).dump(probe)
        return request.getvalue()

    def __call__(self, probe: Callable[[], T], **limits: Any) -> Outcome[T]:
        process, requests = self._running = self._running or self._start()
        with suppress(BrokenPipeError):  # it has ended, as its outcome will say
            child.send(requests.fileno(), self._pickled(probe))
        outcome: Outcome[T] = process.outcome(Limits(**limits))
        if outcome.status != "done":
            self.close()
        return outcome

    def close(self) -> None:
        """The next probe gets a new process."""
        self._running = None
        self._open.close()
