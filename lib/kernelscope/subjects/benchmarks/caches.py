"""The two caches, each beside the same work in torch ops."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kernelscope.kernels.kv_cache.cache import KVCache
from kernelscope.measure.state import thread_count
from kernelscope.results.result import Result
from kernelscope.subjects.benchmarks.races import Races, Rival, thread_counts
from kernelscope.subjects.cache_search import INDICES, SETS, CacheSearch

BEAMS, HEADS, FEATURES, TOKENS = 4, 12, 64, 1000
REORDERS = {"no beam moves": [0, 1, 2, 3], "every beam moves": [1, 2, 3, 0]}


def searches(quick: bool = False) -> Result:
    races, divisor = Races("find_uncached", quick), 64 if quick else 1
    subject = CacheSearch(INDICES // divisor, SETS // divisor)
    rivals = [
        Rival("torch ops", subject.torch_ops),
        Rival("torch ops in pieces", subject.torch_ops_in_pieces),
        Rival("a read of one set", subject.floor, floor=True),
    ]
    for threads in thread_counts():
        with thread_count(threads):
            subject.check()
            races.race(f"{INDICES // divisor:,} indices, {SETS // divisor:,} sets", {"": subject.ours}, rivals)
    return races.result()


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


def beam_steps(quick: bool = False) -> Result:
    """The best case and the worst. In a real search beams share most of their tokens, and only the rest moves."""
    races, generator = Races("KVCache", quick), torch.Generator().manual_seed(0)
    past, token = (torch.randn(BEAMS, HEADS, n, FEATURES, generator=generator) for n in (TOKENS, 1))
    for threads, (name, rows) in product(thread_counts(), REORDERS.items()):
        given = past, torch.tensor(rows), token
        ours, stock = _in_place(*given), partial(_stock, *given)
        torch.testing.assert_close(list(ours()), stock(), rtol=0, atol=0)
        with thread_count(threads):
            races.race(f"{BEAMS} beams, {TOKENS:,} tokens", {"": ours}, [Rival(f"torch when {name}", stock)])
    return races.result()
