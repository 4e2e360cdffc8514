"""find_uncached beside its peers and its floor, and measure_overlap's verdicts on planted backgrounds."""

import argparse
import time
from collections import Counter
from collections.abc import Callable, Mapping
from itertools import cycle

import psutil
import torch

import kernelscope as ks
from kernelscope.measure import machine
from kernelscope.measure.memory import peak_memory
from kernelscope.quantities import format_bytes, format_seconds
from kernelscope.subjects.cache_search import INDICES, SETS, CacheSearch


def show(title: str, functions: Mapping[str, Callable[[], object]]) -> None:
    print(f"\n| {title} | time | time over find_uncached's |\n| --- | --- | --- |")
    for row in ks.compare(functions).rows:
        ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
        print(f"| {row['name']} | {format_seconds(row['seconds'])} | {ratio} |", flush=True)


def search(hit_share: float) -> None:
    subject = CacheSearch(hit_share=hit_share)
    subject.check()
    print(f"{INDICES:,} indices, {SETS:,} sets, {subject.hits / INDICES:.0%} hits")
    show("as in a prefetch", {**subject.functions(), "read of one cache line": subject.one_line})
    show("only looking", subject.only_looking())


def pipeline(scale: int) -> tuple[Callable[[], None], int]:
    """One training step on uniform indices, and the bytes that the table and the cache hold."""
    before = psutil.Process().memory_info().rss
    table = torch.ones(scale * 2**20, 16)
    cache = ks.kernels.EmbeddingCache(table, scale * 2**13)
    held = psutil.Process().memory_info().rss - before
    batches = cycle(torch.randint(len(table), (8, scale * 2**10, 64)))

    def step() -> None:
        batch = cache.prefetch(next(batches))
        cache.update(batch, cache.forward(batch), 1e-6)

    for _ in range(8):
        step()
    return step, held


def scaling() -> None:
    """Ten times the indices on the same cache, and then on ten times the cache."""
    pipeline(1)  # loads the kernel, which is no part of a cache's memory
    (small, small_bytes), (large, large_bytes) = pipeline(1), pipeline(10)
    usual, longer, larger = CacheSearch(), CacheSearch(10 * INDICES), CacheSearch(10 * INDICES, 10 * SETS)
    pairs = {
        "find_uncached, the indices": (usual.ours, longer.ours),
        "find_uncached, the indices and the sets": (usual.ours, larger.ours),
        "the floor, the indices and the sets": (usual.floor, larger.floor),
        "a training step, the batch, cache and table": (small, large),
    }
    print("| what grows 10 times | time | memory of a call |\n| --- | --- | --- |")
    for name, calls in pairs.items():
        row, peaks = ks.compare(dict(zip(("usual", "large"), calls, strict=True)), max_seconds=5).rows[1], []
        for call in calls:
            with peak_memory() as usage:
                call()
            peaks.append(usage.peak)
        memory = f"{peaks[1] / peaks[0]:.1f}" if peaks[0] else ""
        print(f"| {name} | {row['ratio']:.1f} ({row['low']:.1f} to {row['high']:.1f}) | {memory} |", flush=True)
    print(f"The table and the cache hold {format_bytes(small_bytes)}, and then {format_bytes(large_bytes)}.")


def planted(trials: int) -> None:
    """Each background lasts about as long as the foreground, which uses every core."""
    cores = machine.usable_cores()
    torch.set_num_threads(cores)
    values, own = torch.full((cores * 2**20,), 0.7), torch.full((2**14,), 0.7)
    out = torch.empty_like(values)

    def foreground() -> None:
        torch.lgamma(values, out=out)

    def busy(cap: int) -> None:
        for _ in range(64):
            own.lgamma()

    seconds = ks.compare({"foreground": foreground, "busy": lambda: busy(1)}).rows[0]["seconds"]
    backgrounds: dict[str, Callable[[int], None]] = {"busy": busy, "sleeping": lambda cap: time.sleep(seconds)}
    print("| background | interference | none | undecided | foreground's time over alone |\n|" + " --- |" * 5)
    for name, background in backgrounds.items():
        results = [ks.measure_overlap(foreground, background, [1]) for _ in range(trials)]
        counts, ratios = Counter(r.details["interference"] for r in results), [r.rows[0]["ratio"] for r in results]
        print(
            f"| {name} | {counts[True]} | {counts[False]} | {counts[None]} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["search", "scaling", "planted"])
    parser.add_argument("--hit-share", type=float, default=0.5, help="of the search")
    parser.add_argument("--threads", type=int, default=1, help="of the search and the scaling")
    parser.add_argument("--trials", type=int, default=10, help="of each planted background")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    if given.part == "search":
        search(given.hit_share)
    elif given.part == "scaling":
        scaling()
    else:
        planted(given.trials)


if __name__ == "__main__":
    main()
