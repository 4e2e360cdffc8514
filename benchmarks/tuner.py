"""The tuner's pick against the best size found exhaustively, what tuning costs, and the cost of a cache hit."""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tuner_openfold import load_openfold

import kernelscope as ks
from kernelscope.measure.memory import peak_memory
from kernelscope.quantities import format_bytes, format_seconds, parse_bytes
from kernelscope.subjects import chunked_workloads
from kernelscope.subjects.benchmarks.tuning import MAXIMUM, exhaustive_best, seconds
from kernelscope.subjects.chunk_searches import fixed_search

BUDGETS = {
    "triangle_attention": "300MiB",
    "transition": "100MiB",
    "neighbours": "64MiB",
    "vocabulary_loss": "100MiB",
    "convolutions": "64MiB",
}
TOLERANCE = 1.1


def theirs(call: Callable[..., object], wheel: Path | None) -> int:
    if wheel:
        return load_openfold(wheel).ChunkSizeTuner().tune_chunk_size(call, (), MAXIMUM)
    return fixed_search(lambda size: call(chunk_size=size) is not None, MAXIMUM)


def workload(name: str, wheel: Path | None) -> None:
    fn, args = getattr(chunked_workloads, name)()
    call, budget = partial(fn, *args), parse_bytes(BUDGETS[name], "budget")
    result = ks.tune_chunks(fn, args, budget=budget, max_chunk_size=MAXIMUM)
    details, pick = result.details, result.chunk_size
    best = exhaustive_best(call, details["candidates"], budget)
    against = "the same size"
    if best != pick:
        row = ks.compare({"best": partial(call, chunk_size=best), "pick": partial(call, chunk_size=pick)}).rows[1]
        against = f"{row['ratio']:.2f} times its time ({row['low']:.2f} to {row['high']:.2f})"
        against += ", OVER THE TOLERANCE" * (row["low"] > TOLERANCE)
    start = time.perf_counter()
    their_pick = theirs(call, wheel)
    their_seconds = time.perf_counter() - start
    with peak_memory() as usage:
        their_call = seconds(partial(call, chunk_size=their_pick))
    print(
        f"{name}: pick {pick}, best {best}, {against}. Highest probe "
        f"{format_bytes(max(probe.peak_bytes for probe in result.trace))} of {format_bytes(budget)}. "
        f"{details['full_calls']} full and {details['partial_calls']} partial calls in "
        f"{format_seconds(details['tuning_seconds'])}. OpenFold's search{'' if wheel else ', re-created'}: "
        f"{format_seconds(their_seconds)} to pick {their_pick}, at {format_bytes(usage.peak)} and "
        f"{their_call / seconds(partial(call, chunk_size=pick)):.1f} times our pick's time in one call.",
        flush=True,
    )


def cache_hits() -> None:
    layer, (pairs, mask) = chunked_workloads.triangle_attention(16)
    tuner = ks.tuner.ChunkSizeTuner()
    hits = {
        "a module": lambda: tuner.tune_chunk_size(layer, (pairs, mask), MAXIMUM),
        "a new partial": lambda: tuner.tune_chunk_size(partial(layer, mask=mask), (pairs,), MAXIMUM),
        "a new closure": lambda: tuner.tune_chunk_size(lambda x, chunk_size: layer(x, mask, chunk_size), (pairs,)),
    }
    for name, hit in hits.items():
        hit()
        print(f"cache hit for {name}: {format_seconds(sorted(timeit.repeat(hit, number=1000, repeat=5))[2] / 1000)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(BUDGETS)}; all by default")
    parser.add_argument("--openfold", type=Path, help="a folder with the openfold3 wheel installed, to run its tuner")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        for name in options.workloads or BUDGETS:
            workload(name, options.openfold)
    cache_hits()


if __name__ == "__main__":
    main()
