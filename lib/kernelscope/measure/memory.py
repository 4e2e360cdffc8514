"""The true peak of what a call allocates through torch, a kernel's scratch included.

On CPU it is the running sum of the profiler's raw allocation events. The profiler's summary table nets them out op by
op, and a dispatch mode sees only what ops return.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._C import _autograd, _profiler

from kernelscope.errors import UsageError
from kernelscope.measure import machine

CPU = torch.device("cpu")
STDERR = 2

# How allocators that have no exception type of their own report a failure.
EXHAUSTED = (
    "DefaultCPUAllocator",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "HIP out of memory",
    "MPS backend out of memory",
    "_STATUS_ALLOC_FAILED",
    "std::bad_alloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and any(words in str(error) for words in EXHAUSTED)
    return named or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


@dataclass(frozen=True)
class Allocation:
    size: int
    level: int  # the bytes held just after it
    scope: str  # the outermost `record_function` around it


@dataclass
class Usage:
    """Filled in when the measured block ends. Only the CPU lists its allocations."""

    peak: int = 0
    allocations: list[Allocation] = field(default_factory=list)


@contextmanager
def _muted_stderr() -> Iterator[None]:
    """The profiler announces each start and stop from C++, and reads its log level only once in a process."""
    saved = os.dup(STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), STDERR)
        yield
    finally:
        os.dup2(saved, STDERR)
        os.close(saved)


@contextmanager
def recorded_events(*, ops: bool = True, shapes: bool = False) -> Iterator[list[Any]]:
    """Yields a list that holds the roots of the profiler's raw event tree once the block ends, however it ends.

    An event has `name`, `children`, `start_time_ns` and `extra_fields`. Without `ops`, only allocations and
    `record_function` scopes are recorded, which barely slows the call.
    """
    if _autograd._profiler_enabled():
        raise UsageError("A torch profiler is already running, and they do not nest. Measure outside its block.")
    config = _profiler.ProfilerConfig(
        _profiler.ProfilerState.KINETO, shapes, True, False, False, False, _profiler._ExperimentalConfig()
    )
    activities = {_profiler.ProfilerActivity.CPU}
    scopes = set() if ops else {_profiler.RecordScope.USER_SCOPE}
    roots: list[Any] = []
    try:
        with _muted_stderr():
            _autograd._prepare_profiler(config, activities)
            _autograd._enable_profiler(config, activities, scopes)  # type: ignore[call-arg]
        yield roots
    finally:
        if _autograd._profiler_enabled():
            with _muted_stderr():
                roots += _autograd._disable_profiler().experimental_event_tree()


def _memory_events(events: Iterable[Any], scope: str = "") -> Iterator[tuple[int, int, int, str]]:
    for event in events:
        fields = event.extra_fields
        if not isinstance(fields, _profiler._ExtraFields_Allocation):
            yield from _memory_events(event.children, scope or event.name)
        elif fields.device == CPU:
            yield event.start_time_ns, fields.ptr, fields.alloc_size, scope


def _allocations(roots: list[Any]) -> list[Allocation]:
    held: dict[int, int] = {}  # by address, so that freeing a block from before the call earns no credit
    level, allocations = 0, []
    for _, address, size, scope in sorted(_memory_events(roots), key=lambda event: event[0]):
        level -= held.pop(address, 0)
        if size > 0:
            held[address] = size
            level += size
            allocations.append(Allocation(size, level, scope))
    return allocations


@contextmanager
def peak_memory(device: torch.device = CPU) -> Iterator[Usage]:
    """Measure the most that the block holds at once on a device, beyond what was held before it.

    On CUDA this resets torch's peak statistics for the device.

    >>> with peak_memory() as usage:
    ...     _ = torch.ones(1000).sum()
    >>> usage.peak
    4004
    """
    usage = Usage()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        try:
            yield usage
        finally:
            usage.peak = torch.cuda.max_memory_allocated(device) - before
        return
    roots: list[Any] = []
    try:
        with recorded_events(ops=False) as roots:
            yield usage
    finally:
        usage.allocations = _allocations(roots)
        usage.peak = max((allocation.level for allocation in usage.allocations), default=0)


def free_bytes(device: torch.device) -> int:
    """What can be allocated on a device now, counting what torch's CUDA allocator holds unused."""
    if device.type != "cuda":
        return machine.free_memory()
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
