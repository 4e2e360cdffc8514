"""The two caches, each beside the same work in torch ops."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kernelscope.examples.benchmarks.races import Races, Rival, race_cases
from kernelscope.examples.overlap.cache_search import INDICES, SETS, CacheSearch
from kernelscope.kernels.kv_cache.cache import KVCache
from kernelscope.results.result import Result

BEAMS, HEADS, FEATURES, TOKENS = 4, 12, 64, 1000
REORDERS = {"no beam moves": [0, 1, 2, 3], "every beam moves": [1, 2, 3, 0]}


def _race_search(races: Races, divisor: int) -> None:
    subject = CacheSearch(INDICES // divisor, SETS // divisor)
    rivals = [
        Rival("torch ops", subject.torch_ops),
        Rival("torch ops in pieces", subject.torch_ops_in_pieces),
        Rival("a read of one set", subject.floor, floor=True),
    ]
    subject.check()
    races.race(f"{INDICES // divisor:,} indices, {SETS // divisor:,} sets", {"": subject.ours}, rivals)


def benchmark_cache_searches(quick: bool = False) -> Result:
    """The embedding cache's search, against the same search in torch ops."""
    return race_cases("find_uncached", [64 if quick else 1], _race_search, quick)


def _stock(past: Tensor, index: Tensor, token: Tensor) -> list[Tensor]:
    return [torch.cat([past.index_select(0, index), token], -2) for _ in ("keys", "values")]


def _in_place(past: Tensor, index: Tensor, token: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    cache = KVCache()
    cache.append(past, past)

    def step() -> tuple[Tensor, Tensor]:
        cache.truncate(past.shape[-2])
        cache.reorder(index)
        return cache.append(token, token)

    return step


def _race_steps(races: Races, tokens: int) -> None:
    generator = torch.Generator().manual_seed(0)
    past, token = (torch.randn(BEAMS, HEADS, n, FEATURES, generator=generator) for n in (tokens, 1))
    for name, rows in REORDERS.items():
        given = past, torch.tensor(rows), token
        ours, stock = _in_place(*given), partial(_stock, *given)
        torch.testing.assert_close(list(ours()), stock(), rtol=0, atol=0)
        races.race(f"{BEAMS} beams, {tokens:,} tokens", {"": ours}, [Rival(f"torch when {name}", stock)])


def benchmark_beam_steps(quick: bool = False) -> Result:
    """The best case and the worst. In a real search beams share most of their tokens, and only the rest moves."""
    return race_cases("KVCache", [TOKENS], _race_steps, quick)
