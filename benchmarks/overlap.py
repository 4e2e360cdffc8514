"""How often measure_overlap finds a busy background's interference, and how often it blames one that sleeps."""

import time
from collections import Counter
from collections.abc import Callable

import torch

import kernelscope as ks
from kernelscope.measure import machine

TRIALS = 10


def main() -> None:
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
        results = [ks.measure_overlap(foreground, background, [1]) for _ in range(TRIALS)]
        counts, ratios = Counter(r.details["interference"] for r in results), [r.rows[0]["ratio"] for r in results]
        print(
            f"| {name} | {counts[True]} | {counts[False]} | {counts[None]} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
