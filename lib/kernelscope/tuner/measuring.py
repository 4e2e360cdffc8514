"""One probe of a chunk size, as a worker makes it: the call, whole or in part, with its memory and its rough time."""

import gc
import pickle
import time
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from kernelscope.call.call import Call
from kernelscope.call.subject import Fresh, Subject
from kernelscope.call.tensors import dense_tensors, same
from kernelscope.errors import KernelscopeError, describe_exception
from kernelscope.measure.devices import gpu, gpu_in_use, is_device_fault, synchronize
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.memory import is_out_of_memory, peak_memory
from kernelscope.measure.timing import Clock
from kernelscope.results.probe import Outcome
from kernelscope.tuner.curves import Block
from kernelscope.tuner.rehearsal import CutShort, EarlyStop, Watcher, rows_of_scope


@dataclass(frozen=True)
class Clocked(Call):
    """The clock reaches a worker with the call, since a fake one is part of it."""

    clock: Clock = time.perf_counter

    def now(self) -> float:
        synchronize()
        return self.clock()


@dataclass
class ChunkReading:
    """`kept_bytes` stay allocated after the call, as a library's workspace does."""

    watcher: Watcher
    outcome: Outcome = "fits"
    seconds: float | None = None
    peak_bytes: int | None = None
    kept_bytes: int = 0
    blocks: list[Block] = field(default_factory=list)
    was_cut: bool = False
    output_bytes: int = 0
    writes_arguments: bool = False
    error: BaseException | None = None

    @property
    def is_full(self) -> bool:
        return not (self.watcher.skipped or self.was_cut)


def release_memory() -> None:
    """After a failure, whose frames may hold tensors in a cycle. The youngest generations are quick to collect."""
    gc.collect(2 if gpu_in_use() else 1)
    if gpu_in_use():
        gpu().empty_cache()


def _portable(error: BaseException) -> BaseException:
    """A copy that can leave the worker. Its traceback cannot, so what that shows is noted on it."""
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = KernelscopeError(describe_exception(error))
    asking = {each.__code__ for each in (torch.autograd.backward, torch.autograd.grad, torch.Tensor.register_hook)}
    vars(copy)["needs_gradients"] = any(frame.f_code in asking for frame, _ in traceback.walk_tb(error.__traceback__))
    frames = traceback.format_tb(error.__traceback__)
    copy.add_note(f"In the worker:\n{''.join(frames[1:]).rstrip()}")
    return copy


def _call(reading: ChunkReading, subject: Subject, fresh: Fresh, argument: str, *, scouts: bool) -> None:
    watcher, output = reading.watcher, None
    assert isinstance(subject.call, Clocked)
    with watcher.watching(subject.call.now):
        start = subject.call.now()
        try:
            # torch.compile would compile the scout along with the function.
            with EarlyStop(watcher) if scouts and not subject.is_compiled else nullcontext():
                output = fresh.call.with_keywords(**{argument: watcher.size})()
        except CutShort:
            reading.was_cut = True
        except BaseException as error:
            if is_device_fault(error):
                raise
            reading.outcome = "out_of_memory" if is_out_of_memory(error) else "error"
            reading.error = _portable(error) if reading.outcome == "error" else None
        reading.seconds = subject.call.now() - start
    reading.output_bytes = sum(tensor.nbytes for tensor in dense_tensors(output))


def read(
    subject: Subject, argument: str, size: int, race: Sequence[int], *, scouts: bool, weighs: bool
) -> ChunkReading:
    """With `race` it runs a few chunks of each of those sizes. If it `scouts`, it stops after the first chunks."""
    reading = ChunkReading(Watcher(size, race))
    # Memory is followed until all is put back, so that what the call still holds then can be seen.
    with settled_heap(), peak_memory(subject.device) if weighs else nullcontext() as usage:
        with subject.fresh() as fresh:
            mark = usage.mark if usage else lambda: None
            mark()
            _call(reading, subject, fresh, argument, scouts=scouts)
            mark()
            if reading.outcome == "fits":
                arguments = ((fresh.tensors[each.path].detach(), each.values) for each in subject.arguments)
                reading.writes_arguments = not all(same(after, before) for after, before in arguments)
        del fresh
    if usage:
        reading.peak_bytes, reading.kept_bytes = usage.peak, usage.kept
        reading.blocks = [Block(each.size, each.level, rows_of_scope(each.scope)) for each in usage.allocations]
    if reading.outcome == "out_of_memory":
        release_memory()
    return reading
