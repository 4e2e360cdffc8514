"""The tuner's pick against the best size found exhaustively, what tuning costs, and the cost of a cache hit."""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn
from tuner_openfold import load_openfold

import kernelscope as ks
from kernelscope.examples.benchmarks.tuning import HOPELESS, MAXIMUM, seconds
from kernelscope.examples.tuner_trace import workloads
from kernelscope.examples.tuner_trace.searches import fixed_search
from kernelscope.examples.tuner_trace.workloads import Workload
from kernelscope.measure.memory import peak_memory
from kernelscope.measure.statistics import paired_ratio
from kernelscope.measure.timing import Alternative, Effort, run_rounds
from kernelscope.quantities import format_bytes, format_seconds, parse_bytes
from kernelscope.tuner import chunk_layer

TOLERANCE = 1.1

# The best size is found in a race of this length among all that are not hopeless.
EFFORT = Effort(max_seconds=12, min_seconds=2, min_rounds=15)


def attention() -> Workload:
    def attend(queries: Tensor, keys: Tensor, chunk_size: int) -> Tensor:
        return torch.cat([(part @ keys.mT / 8).softmax(-1) @ keys for part in queries.split(chunk_size, 1)], 1)

    return attend, (torch.randn(4, 1024, 64), torch.randn(4, 2048, 64))


def gaussian_kernel() -> Workload:
    def density(x: Tensor, y: Tensor, chunk_size: int) -> Tensor:
        return torch.cat([(-(part[:, None] - y).square().sum(-1)).exp().mean(1) for part in x.split(chunk_size)])

    return density, (torch.randn(1000, 8), torch.randn(3000, 8))


def feed_forward() -> Workload:
    layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    return lambda x, chunk_size: torch.cat([layers(part) for part in x.split(chunk_size)]), (torch.randn(3000, 256),)


def spectra() -> Workload:
    def power(signal: Tensor) -> Tensor:
        return torch.fft.rfft(signal).abs().square().log1p().mean(-1)

    return lambda x, chunk_size: chunk_layer(power, {"signal": x}, chunk_size, 1), (torch.randn(1500, 4096),)


def embedding_bags() -> Workload:
    def pooled(indices: Tensor, table: Tensor, chunk_size: int) -> Tensor:
        return torch.cat([table[part].tanh().sum(1) for part in indices.split(chunk_size)])

    return pooled, (torch.randint(50_000, (4096, 50)), torch.randn(50_000, 64))


# Each with its budget. The search was developed on the first five.
WORKLOADS: dict[str, tuple[Callable[[], Workload], str]] = {
    "triangle_attention": (workloads.triangle_attention, "300MiB"),
    "transition": (workloads.transition, "100MiB"),
    "neighbours": (workloads.neighbours, "64MiB"),
    "vocabulary_loss": (workloads.vocabulary_loss, "100MiB"),
    "convolutions": (workloads.convolutions, "64MiB"),
    "attention": (attention, "100MiB"),
    "gaussian_kernel": (gaussian_kernel, "200MiB"),
    "feed_forward": (feed_forward, "64MiB"),
    "spectra": (spectra, "100MiB"),
    "embedding_bags": (embedding_bags, "64MiB"),
}


def theirs(call: Callable[..., object], wheel: Path | None) -> int:
    if wheel:
        return load_openfold(wheel).ChunkSizeTuner().tune_chunk_size(call, (), MAXIMUM)
    return fixed_search(lambda size: call(chunk_size=size) is not None, MAXIMUM)


def against_the_best(call: Callable[..., object], sizes: list[int], budget: int, picks: list[int]) -> dict[int, float]:
    """Each raced size's time over the fastest one's. It runs in this process, as the user's calls will."""
    rough = {}
    for size in sizes:
        with peak_memory() as usage:
            call(chunk_size=size)
        if usage.peak > budget:
            break
        rough[size] = seconds(partial(call, chunk_size=size))
    raced = sorted({*picks, *(size for size in rough if rough[size] <= HOPELESS * min(rough.values()))})
    samples = run_rounds([Alternative(str(size), partial(call, chunk_size=size)) for size in raced], EFFORT)
    best = min(samples.values(), key=lambda series: series.typical_seconds)
    return {size: paired_ratio(samples[str(size)].seconds, best.seconds).ratio for size in raced}


def workload(name: str, runs: int, wheel: Path | None) -> list[float]:
    fn, args = WORKLOADS[name][0]()
    call, budget = partial(fn, *args), parse_bytes(WORKLOADS[name][1], "budget")
    results = [ks.tune_chunks(fn, args, budget=budget, max_chunk_size=MAXIMUM) for _ in range(runs)]
    picks = [result.chunk_size for result in results]
    ratios = against_the_best(call, results[0].details["candidates"], budget, picks)
    start = time.perf_counter()
    their_pick = theirs(call, wheel)
    their_seconds = time.perf_counter() - start
    with peak_memory() as usage:
        call(chunk_size=their_pick)
    drop_in = seconds(partial(ks.tuner.ChunkSizeTuner(budget=budget).tune_chunk_size, fn, args))
    print(
        f"{name}: picks {', '.join(f'{pick} ({ratios[pick]:.2f})' for pick in picks)}, "
        f"best {min(ratios, key=ratios.__getitem__)}. Highest probe "
        f"{format_bytes(max(probe.peak_bytes or 0 for each in results for probe in each.trace))} of "
        f"{format_bytes(budget)}. Tuning {format_seconds(median(each.details['tuning_seconds'] for each in results))}, "
        f"with {results[0].details['full_calls']} full probes. The drop-in, for the largest size in that budget: "
        f"{format_seconds(drop_in)}. OpenFold's search{'' if wheel else ', re-created'}: "
        f"{format_seconds(their_seconds)} to pick {their_pick}, at {format_bytes(usage.peak)}.",
        flush=True,
    )
    return [ratios[pick] for pick in picks]


def cache_hits() -> None:
    layer, (pairs, mask) = workloads.triangle_attention(16)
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
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--openfold", type=Path, help="a folder with the openfold3 wheel installed, to run its tuner")
    parser.add_argument("--runs", type=int, default=2, help="how often each workload is tuned")
    options = parser.parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        ratios = [r for name in options.workloads or WORKLOADS for r in workload(name, options.runs, options.openfold)]
    near = sum(ratio <= TOLERANCE for ratio in ratios)
    print(f"{near} of {len(ratios)} picks are within {TOLERANCE - 1:.0%} of the best. The worst: {max(ratios):.2f}.")
    cache_hits()


if __name__ == "__main__":
    main()
