"""find_uncached beside its peers and its floor, and measure_overlap's verdicts on planted backgrounds."""

import argparse
import time
from collections import Counter
from collections.abc import Callable

import torch

import kernelscope as ks
from kernelscope.measure import machine
from kernelscope.measure.state import thread_count
from kernelscope.quantities import format_seconds
from kernelscope.subjects import cache_search
from kernelscope.subjects.cache_search import FLOOR, OURS, CacheSearch


def search(indices: int, sets: int, hit_share: float, threads: int, peers: bool) -> None:
    subject = CacheSearch(indices, sets, hit_share)
    with thread_count(threads):
        if peers:
            subject.check()
        functions = {name: call for name, call in subject.functions().items() if peers or name in (OURS, FLOOR)}
        result = ks.compare(functions)
    print(f"{indices:,} indices, {sets:,} sets, {subject.hits / indices:.0%} hits, threads: {threads}\n")
    print("| search | time | time over find_uncached's |\n| --- | --- | --- |")
    for row in result.rows:
        ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
        print(f"| {row['name']} | {format_seconds(row['seconds'])} | {ratio} |")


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
    parser.add_argument("part", nargs="?", choices=["search", "planted"], help="both if left out")
    parser.add_argument("--hit-share", type=float, default=0.5)
    parser.add_argument("--threads", type=int, default=1, help="of the search")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the indices and the sets")
    parser.add_argument("--no-peers", action="store_true", help="time only find_uncached and the floor")
    parser.add_argument("--trials", type=int, default=10, help="of each planted background")
    given = parser.parse_args()
    if given.part != "planted":
        indices, sets = given.scale * cache_search.INDICES, given.scale * cache_search.SETS
        search(indices, sets, given.hit_share, given.threads, not given.no_peers)
    if given.part != "search":
        print()
        planted(given.trials)


if __name__ == "__main__":
    main()
