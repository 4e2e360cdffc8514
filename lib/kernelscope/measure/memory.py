"""The true peak of what a call allocates through torch, a kernel's scratch included.

On CPU it is the running sum of the profiler's raw allocation events. The profiler's summary table nets them out op by
op, and a dispatch mode sees only what ops return.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C import _autograd, _profiler

from kernelscope.errors import UsageError
from kernelscope.measure import machine
from kernelscope.measure.devices import CPU, gpu, is_gpu

STDERR = 2

# How libraries that have no exception type for it report a failed allocation: torch's own allocators, CUDA's runtime
# and driver as torch, Triton and NCCL quote them, then cuBLAS, cuFFT, cuDNN 9, cuRAND, cuSPARSE and oneAPI.
EXHAUSTED = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc|(CUDA|HIP|XPU|MPS backend|Cuda failure)\b[^.\n]{0,20}out of memory"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|(CU|HIP|MIOPEN)\w+_ALLOC(ATION)?_FAILED"
    r"|CUSPARSE_STATUS_INSUFFICIENT_RESOURCES|_ERROR_OUT_OF_(DEVICE|HOST)_MEMORY"
)

# Triton's, for blocks that need more shared memory or registers than the GPU has.
TOO_LARGE_BLOCKS = "OutOfResources"

# The share of the free memory that a probe may take. Beyond it, the system might end another process first.
PROBE_SHARE = 0.8

MARK = "kernelscope.mark"


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, RuntimeError) and bool(EXHAUSTED.search(str(error)))
    is_tritons = type(error).__name__ == TOO_LARGE_BLOCKS
    return named or is_tritons or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)


class MemoryEvent(NamedTuple):
    time_ns: int
    address: int
    size: int  # negative when the block is freed
    around: tuple[Any, ...]  # the profiler's events that it happened in, from the outermost


@dataclass(frozen=True)
class Allocation:
    size: int
    level: int  # the bytes held just after it
    scope: str  # the outermost `record_function` around it


@dataclass
class MemoryUsage:
    """Filled in when the measured block ends. Only the CPU lists its allocations.

    To measure only a part of the block, call `mark()` before it and after it. `kept` is what is still held of that
    part's allocations when the block ends.
    """

    mark: Callable[[], None]
    peak: int = 0
    kept: int = 0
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


def memory_events(events: Iterable[Any], device: torch.device, around: tuple[Any, ...] = ()) -> Iterator[MemoryEvent]:
    """In the order of the tree, which is that of time only within one thread."""
    for event in events:
        fields = event.extra_fields
        if not isinstance(fields, _profiler._ExtraFields_Allocation):
            yield from memory_events(event.children, device, (*around, event))
        elif fields.device == device:
            yield MemoryEvent(event.start_time_ns, fields.ptr, fields.alloc_size, around)


def _fill_in(usage: MemoryUsage, roots: list[Any]) -> None:
    held: dict[int, int] = {}  # by address, so that freeing a block from before the call earns no credit
    marks = sorted(root.start_time_ns for root in roots if root.name == MARK)
    start, end = marks[0] if marks else 0, marks[1] if marks[1:] else math.inf
    level = 0
    for time, address, size, around in sorted(memory_events(roots, CPU), key=lambda event: event.time_ns):
        level -= held.pop(address, 0)
        if size > 0 and start <= time < end:
            held[address] = size
            level += size
            usage.allocations.append(Allocation(size, level, around[0].name if around else ""))
    usage.peak, usage.kept = max((allocation.level for allocation in usage.allocations), default=0), level


def _mark() -> None:
    with torch.autograd.profiler.record_function(MARK):
        pass


@contextmanager
def _on_a_gpu(device: torch.device) -> Iterator[MemoryUsage]:
    readings: list[tuple[int, int]] = []  # what is held, and the peak since the reading before

    def read() -> None:
        readings.append((gpu().memory_allocated(device), gpu().max_memory_allocated(device)))
        gpu().reset_peak_memory_stats(device)

    usage = MemoryUsage(read)
    read()
    try:
        yield usage
    finally:
        read()
        (held, _), (_, peak) = readings[:2] if len(readings) == 2 else readings[1:3]
        usage.peak, usage.kept = peak - held, readings[-1][0] - readings[0][0]


@contextmanager
def _on_the_cpu() -> Iterator[MemoryUsage]:
    usage, roots = MemoryUsage(_mark), list[Any]()
    try:
        with recorded_events(ops=False) as roots:
            yield usage
    finally:
        _fill_in(usage, roots)


def peak_memory(device: torch.device = CPU) -> AbstractContextManager[MemoryUsage]:
    """Measure the most that the block holds at once on a device, beyond what was held before it.

    On CUDA this resets torch's peak statistics for the device.

    >>> with peak_memory() as usage:
    ...     _ = torch.ones(1000).sum()
    >>> usage.peak
    4004
    """
    return _on_a_gpu(device) if is_gpu(device) else _on_the_cpu()


def free_bytes(device: torch.device) -> int:
    """What can be allocated on a device now, counting what torch's CUDA allocator holds unused."""
    if not is_gpu(device):
        return machine.free_memory()
    unused = gpu().memory_reserved(device) - gpu().memory_allocated(device)
    return int(gpu().mem_get_info(device)[0] + unused)


def probe_memory_limit() -> int:
    return int(PROBE_SHARE * machine.free_memory())
