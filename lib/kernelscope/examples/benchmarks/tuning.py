"""A call at the tuner's pick, beside OpenFold's pick and the best size that trying them all can find."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch

from kernelscope.examples.benchmarks.races import Races, Rival, thread_counts
from kernelscope.examples.tuner_trace import workloads
from kernelscope.examples.tuner_trace.searches import fixed_search
from kernelscope.measure.heap import settled_heap
from kernelscope.measure.memory import peak_memory
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.state import preserved_state, thread_count
from kernelscope.results.result import Result
from kernelscope.tuner.tune import tune_chunks

MAXIMUM = 1024

# Each with its size and its budget in MiB.
WORKLOADS = (
    (workloads.convolutions, 64, 32),
    (workloads.triangle_attention, 160, 64),
    (workloads.transition, 128, 32),
    (workloads.neighbours, 1024, 64),
    (workloads.vocabulary_loss, 1024, 100),
)

# Sizes this much slower than the best in a first pass are not timed again.
HOPELESS = 1.5
PASSES = 3


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def exhaustive_best(call: Callable[..., object], sizes: Sequence[int], budget: int) -> int:
    times = {}
    for size in sizes:
        with peak_memory() as usage:
            call(chunk_size=size)
        if usage.peak > budget:
            break
        times[size] = [seconds(partial(call, chunk_size=size))]
    hopeful = [size for size in times if times[size][0] <= HOPELESS * min(times.values())[0]]
    for size in hopeful * PASSES:
        times[size].append(seconds(partial(call, chunk_size=size)))
    return min(hopeful, key=lambda size: sorted(times[size])[1])


def benchmark_picks(quick: bool = False) -> Result:
    """A call at the tuner's pick, against OpenFold's pick and the best size that fits."""
    races, work = Races("The tuner's pick", quick), list(product(thread_counts(), WORKLOADS[: 1 if quick else None]))
    with preserved_state(), torch.no_grad(), progress_bar(races.subject) as progress:
        for done, (threads, (workload, size, mebibytes)) in enumerate(work, 1):
            fn, args = workload(size // 4 if quick else size)
            call, budget = partial(fn, *args), mebibytes * 2**20
            with thread_count(threads), settled_heap():  # tuned on the heap that the race will have
                tuned = tune_chunks(fn, args, budget=budget, max_chunk_size=MAXIMUM)
                # OpenFold's search knows no budget, and none of these sizes fails.
                theirs = fixed_search(lambda size: True, MAXIMUM)
                best = exhaustive_best(call, tuned.details["candidates"], budget)
                ours, peer, floor = (partial(call, chunk_size=size) for size in (tuned.chunk_size, theirs, best))
                torch.testing.assert_close(*(torch.as_tensor(run()[0]) for run in (ours, peer)), rtol=1e-3, atol=1e-3)
                rivals = [Rival("OpenFold's pick", peer), Rival("the best size that fits", floor, floor=True)]
                facts = {"pick": tuned.chunk_size, "best": best, "tuning_seconds": tuned.details["tuning_seconds"]}
                races.race(workload.__name__, {"": ours}, rivals, **facts)
            progress(done / len(work))
    return races.result()
