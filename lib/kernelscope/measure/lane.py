"""Somewhere for work to run beside the caller: a thread of its own and, on CUDA, a stream of its own."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from kernelscope.errors import UsageError, shorten
from kernelscope.measure import machine

T = TypeVar("T")


def parse_device(value: object) -> torch.device:
    """The CPU, or a CUDA device that exists, with its index."""
    try:
        device = torch.device(str(value).strip().lower())
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UsageError(f"device takes cpu, cuda or a name such as cuda:1, not {shorten(repr(value))}.")
    if device.type == "cpu":
        return torch.device("cpu")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        seen = f"only {count}" if count else "no"
        raise UsageError(f"The device is {device}, but torch {torch.__version__} sees {seen} CUDA GPU here.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def device_facts(device: torch.device) -> dict[str, str]:
    name = machine.cpu_name() if device.type == "cpu" else torch.cuda.get_device_name(device)
    return {"device": device.type, "device_name": name}


class Lane:
    """Runs what is submitted, in order. A stream alone would not do: ops such as `unique` make their thread wait."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._start()

    def _start(self) -> None:
        self._process, self._thread = os.getpid(), ThreadPoolExecutor(1, thread_name_prefix="kernelscope-lane")

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """The work follows all that the caller's stream holds by now, and is over on the device when the future is."""
        if self._process != os.getpid():  # a fork copies no thread, and the work would wait for ever
            self._start()
        if (stream := self._stream) is None:
            return self._thread.submit(work)
        ready = torch.cuda.current_stream(stream.device).record_event()

        def on_stream() -> T:
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                try:
                    return work()
                finally:
                    stream.synchronize()

        return self._thread.submit(on_stream)

    def close(self) -> None:
        """Wait for the work, and end the thread."""
        self._thread.shutdown()
