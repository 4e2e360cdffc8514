"""The probes of a trial, which run in a worker: what one call with some changes costs, and a race among several."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dense_tensors
from kernelscope.checks.compile import toolchain
from kernelscope.engine.observation import shared_memory
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.memory import peak_memory
from kernelscope.measure.race import Race, between_controls, race
from kernelscope.measure.state import thread_count
from kernelscope.measure.strides import FORMATS
from kernelscope.measure.timing import REWARM_BELOW_SECONDS, Alternative, Effort, sample, sample_seconds
from kernelscope.optimize.effects import known_reads
from kernelscope.plans.guard import Guard
from kernelscope.plans.signature import Signature
from kernelscope.profile.changed_call import Bench, Changed

# A fast call's rough time is the least of this many.
ROUGH_SAMPLES = 3

# torch's threads spin for some milliseconds after a call. That would slow a call on another runtime that follows it and
# takes less than this, so each such call is timed after one of its own.
HINDERED_BELOW_SECONDS = 0.1

_prepare_compiler = cache(toolchain.prepare)


@dataclass(frozen=True)
class Cost:
    """Of one call with some changes made. `held_bytes` stay allocated between calls, as copies of weights do."""

    seconds: float
    peak_bytes: int
    held_bytes: int = 0
    setup_seconds: float = 0  # what building the plan and the first call take beyond a later call
    shared: frozenset[tuple[str, str]] = frozenset()
    has_planar_images: bool = False  # among its outputs, which are all contiguous


def _first_call(subject: Subject, changed: Changed) -> tuple[float, int]:
    """The seconds that building the plan and one call take, and the bytes that stay held."""
    copies = any(step.copies_weights for step in changed.plan)
    with peak_memory(subject.device) if copies else nullcontext() as usage, Bench(subject) as bench:
        start = time.perf_counter()
        sample(bench.alternative(changed), 1)
        seconds = time.perf_counter() - start
    return seconds, usage.kept if usage else 0


def cost_of(subject: Subject, changed: Changed, threads: int | None, warms_up: bool) -> Cost:
    if changed.uses_inductor and (reason := _prepare_compiler()):
        raise RuntimeError(reason)
    outputs: list[Any] = []
    with settled_heap(), thread_count(threads or torch.get_num_threads()):
        first, held = _first_call(subject, changed) if warms_up else (0, 0)
        with Bench(subject) as bench:
            run = bench.prepare(changed)
            with peak_memory(subject.device) as usage:
                times = [sample(Alternative(changed.name, lambda: outputs.append(run())), 1)[0]]
            shared = shared_memory(subject, bench.call, outputs[0])
            has_planar_images = _has_planar_images(outputs.pop())
            while len(times) < ROUGH_SAMPLES and (min(times) < REWARM_BELOW_SECONDS or changed.is_compiled):
                times.append(sample(bench.alternative(changed), 1)[0])
    return Cost(min(times), usage.peak, held, max(0, first - min(times)), shared, has_planar_images)


def _has_planar_images(output: Any) -> bool:
    tensors = dense_tensors(output)
    return any(tensor.ndim in FORMATS for tensor in tensors) and all(tensor.is_contiguous() for tensor in tensors)


def _guarded(alternative: Alternative, bench: Bench, changed: Changed) -> Alternative:
    """With the work of the guard that `ks.apply` puts before each call. A keyword can be passed without one."""
    if changed.sets_only_keywords:
        return alternative
    reads, guards = known_reads(bench.subject), list[Guard]()

    def setup() -> tuple[Callable[[], Any]]:
        (run,) = alternative.setup()  # type: ignore[misc]
        guards[:] = guards or [Guard(changed.plan, Signature.of(bench.call, reads))]
        for _ in range(2):  # the bench has lent other tensors, and the guard takes a call to get over that
            guards[0].why_not(bench.call)
        return (lambda: (guards[0].why_not(bench.call), run())[1],)

    return replace(alternative, setup=setup)


def race_changes(
    subject: Subject,
    runners: Sequence[tuple[Changed, float, int | None]],
    effort: Effort,
    is_last: bool,
    settled: Callable[[Race], bool],
) -> tuple[Race, bool]:
    """Each runner is a set of changes, its time and its thread count. Also, whether the cores were free."""
    names = [str(index) for index in range(len(runners))]
    switches = len({changed.threads or torch.get_num_threads() for changed, _, _ in runners}) > 1
    switches |= any(changed.is_on_a_runtime and seconds < HINDERED_BELOW_SECONDS for changed, seconds, _ in runners)
    with settled_heap(), Bench(subject) as bench:
        # A new thread count empties oneDNN's cache.
        alternatives = [
            replace(
                _guarded(bench.alternative(changed, warm_each_time=switches, threads=threads), bench, changed),
                name=name,
                calls=1 if seconds > sample_seconds() else None,
            )
            for name, (changed, seconds, threads) in zip(names, runners, strict=True)
        ]
        run = partial(race, alternatives, effort, settled)
        return between_controls(run) if is_last else (run(), True)
