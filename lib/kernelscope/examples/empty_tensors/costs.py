"""What the empty-tensors notebook times and checks by default: skipped copies, the identity test and live torch ops."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernelscope.api.check import function_of
from kernelscope.grouping import grouped
from kernelscope.kernels import KVCache, index_select
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import Race, race
from kernelscope.measure.state import preserved_state
from kernelscope.measure.statistics import Ratio, rounds_needed
from kernelscope.measure.timing import Alternative, Effort
from kernelscope.results.result import Result

# One attention layer of distilgpt2.
BEAMS, HEADS, FEATURES = 4, 12, 64

# The beams of a real search differ only in their latest tokens.
RECENT_TOKENS = 8

STOCK, IDENTITY = "cat and index_select", "KVCache, identity"
SHARED, UNSHARED = f"KVCache, beams differ in {RECENT_TOKENS} tokens", "KVCache, beams share nothing"
TORCH, SKIPPED, WASTED = "torch.index_select", "Ours, identity", "Ours, last two swapped"

Rows = list[dict[str, Any]]


def _summary(rows: Rows, unit: str) -> str:
    """Each alternative at its worst size and at its best, so that no loss goes unsaid."""
    baseline, *others = grouped((row["name"], row) for row in rows).values()
    sentences = [f"The baseline is {baseline[0]['name']}."]
    for own in others:
        ends = (extreme(own, key=lambda row: row["ratio"]) for extreme in (max, min))
        worst, best = (f"{Ratio.of(row).against()} at {row['size']:,} {unit}" for row in ends)
        sentences.append(f"{own[0]['name']}: at worst {worst}, and at best {best}.")
    return " ".join(sentences)


def _sweep(
    investigation: str,
    subject: str,
    make: Callable[[int], list[Alternative]],
    sizes: Sequence[int],
    unit: str,
    quick: bool,
) -> Result:
    """At each size the alternatives take turns, on one thread, and the first is the baseline."""
    rows: Rows = []
    raw: Rows = []
    with preserved_state(), progress_bar(subject) as progress:
        for done, size in enumerate(sizes):
            alternatives = make(size)
            comparisons = (len(alternatives) - 1) * len(sizes)
            effort = Effort(0.3 if quick else 1.5, 0 if quick else 0.3, rounds_needed(comparisons), 1 if quick else 4)
            timed = race(alternatives, effort, partial(Race.is_decided, comparisons=comparisons))
            rows += [{"size": size, **row} for row in timed.rows(comparisons)]
            raw += timed.saved(size=size)
            progress((done + 1) / len(sizes))
    return Result(
        investigation=investigation,
        subject=f"{subject}, on one thread",
        summary=_summary(rows, unit),
        decided=any(row["verdict"] not in ("baseline", "inconclusive") for row in rows),
        machine=machine.facts(),
        rows=rows,
        samples=raw,
    )


def _upkeep(tokens: int) -> list[Alternative]:
    past, step = torch.randn(BEAMS, HEADS, tokens, FEATURES), torch.randn(BEAMS, HEADS, 1, FEATURES)
    identity, recent = torch.arange(BEAMS), past[..., -RECENT_TOKENS:, :]

    def stock() -> list[Tensor]:
        return [torch.cat([past.index_select(0, identity), step], -2) for _ in ("keys", "values")]

    def ours(name: str, index: Tensor, shared: bool) -> Alternative:
        cache = KVCache()
        cache.append(past, past)
        if shared:
            cache.reorder([0] * BEAMS)

        def rewind() -> tuple[()]:
            cache.truncate(tokens - RECENT_TOKENS)
            cache.append(recent, recent)
            return ()

        return Alternative(name, lambda: (cache.reorder(index), cache.append(step, step)), rewind, threads=1)

    return [
        Alternative(STOCK, stock, threads=1),
        ours(UNSHARED, identity.roll(1), False),
        ours(SHARED, identity.roll(1), True),
        ours(IDENTITY, identity, False),
    ]


def cache_upkeep(quick: bool) -> Result:
    """What a step of `KVCache` costs at each length, against `cat` and `index_select`."""
    sizes = (16, 64, 256) if quick else (16, 64, 256, 1000)
    return _sweep("cache_upkeep", f"one layer's cache at {BEAMS} beams", _upkeep, sizes, "tokens", quick)


def _gathers(length: int) -> list[Alternative]:
    table, identity = torch.randn(length, FEATURES), torch.arange(length)
    nearly = torch.cat([identity[:-2], identity[-2:].flip(0)])
    return [
        Alternative(TORCH, partial(torch.index_select, table, 0, nearly), threads=1),
        Alternative(WASTED, partial(index_select, table, 0, nearly), threads=1),
        Alternative(SKIPPED, partial(index_select, table, 0, identity), threads=1),
    ]


def identity_test(quick: bool) -> Result:
    """What `index_select` gains when its index is an identity, and loses when it is not."""
    sizes = (4, 256, 10_240) if quick else (4, 32, 256, 2048, 10_240)
    return _sweep("identity_test", f"a gather of rows of {FEATURES} floats", _gathers, sizes, "rows", quick)


def ops_on_empty_inputs(quick: bool = False, *, skip: Collection[str] = ()) -> Iterator[Result]:
    """torch's own ops, checked as a user's function would be."""
    draw, check_empty = partial(torch.randn, generator=torch.Generator().manual_seed(0)), function_of("empty")
    yield check_empty(functional.pdist, (draw(6, 5),), name="pdist")
    if "pixel_unshuffle" not in skip:
        yield check_empty(partial(functional.pixel_unshuffle, downscale_factor=2), (draw(2, 3, 4, 4),))
    if not quick:
        yield check_empty(torch.fft.rfft, (draw(2, 16),), name="rfft")
        yield check_empty(partial(torch.amax, dim=0), (draw(4, 5),))
        yield check_empty(functional.linear, (draw(3, 4), draw(5, 4), draw(5)))
