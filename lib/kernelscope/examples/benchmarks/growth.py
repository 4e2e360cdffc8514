"""Whether time and memory grow faster than the work."""

from collections.abc import Callable
from functools import partial

import torch

from kernelscope.examples.grain_size.baddbmm import operands
from kernelscope.examples.overlap.cache_search import CacheSearch
from kernelscope.examples.tuner_trace import workloads
from kernelscope.kernels import KVCache, baddbmm, index_select, resize_bilinear
from kernelscope.measure import machine
from kernelscope.measure.compare import compare
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.memory import peak_memory
from kernelscope.measure.state import preserved_state, thread_count
from kernelscope.results.result import Result
from kernelscope.tuner.tune import tune_chunks

GROWTH = 10

Work = Callable[[], object]


def _resize(rows: int) -> Work:
    image = torch.randint(256, (1, rows, 640, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    return partial(resize_bilinear, image, (rows // 2, 224))


def _appends(tokens: int) -> Work:
    token = torch.ones(4, 2, 1, 32)

    def fill() -> None:
        cache = KVCache()
        for _ in range(tokens):
            cache.append(token, token)

    return fill


def _tuning(queries: int) -> Work:
    return partial(tune_chunks, *workloads.neighbours(queries), budget="64MiB", max_chunk_size=32)


# Each with its usual size. The larger stays below 32 MiB a tensor, from where glibc maps every block afresh.
SUBJECTS: dict[str, tuple[Callable[[int], Work], int]] = {
    "baddbmm, matrices": (lambda batch: partial(baddbmm, *operands(batch, (4, 4, 4))), 16_384),
    "resize_bilinear, rows": (_resize, 480),
    "find_uncached, indices": (lambda count: CacheSearch(count).ours, 2_000_000),
    "index_select, rows": (lambda rows: partial(index_select, torch.ones(rows, 64), 0, torch.randperm(rows)), 8192),
    "KVCache, appends": (_appends, 1000),
    "tune_chunks, rows": (_tuning, 64),
}


def _peak(work: Work) -> int:
    if isinstance(work, partial) and work.func is tune_chunks:  # it runs the profiler itself
        return max(probe.peak_bytes or 0 for probe in work().trace)
    with peak_memory() as usage:
        work()
    return usage.peak


def benchmark_growth(quick: bool = False) -> Result:
    """Each kernel's time and peak memory at ten times the work."""
    rows = []
    with preserved_state(), thread_count(1), settled_heap():
        for name, (make, size) in list(SUBJECTS.items())[: 2 if quick else None]:
            usual, large = make(size), make(GROWTH * size)
            timed = compare({"usual": usual, "large": large}).rows[1]
            figures = {key: timed[key] for key in ("seconds", "ratio", "low", "high")}
            rows.append({"case": name, "size": size, **figures, "memory_ratio": _peak(large) / _peak(usual)})
    time, memory = (max(rows, key=lambda row: row[key]) for key in ("ratio", "memory_ratio"))
    return Result(
        investigation="growth",
        subject=f"{GROWTH} times the work, on one thread",
        summary=f"At {GROWTH} times the work, time grows at most {time['ratio']:.1f} times ({time['case']}) "
        f"and memory at most {memory['memory_ratio']:.1f} times ({memory['case']}).",
        decided=True,
        machine=machine.facts(),
        details={"growth": GROWTH},
        rows=rows,
    )
