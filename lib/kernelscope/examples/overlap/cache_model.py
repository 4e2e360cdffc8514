"""An embedding cache's rules in plain Python, and seeded checks of a real cache against them and against torch."""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelscope.kernels.embedding_cache.cache import EmbeddingCache, Prefetched
from kernelscope.kernels.embedding_cache.stages import WAYS

MakeCache = Callable[[Tensor, int], EmbeddingCache]

# In float64, sums in another order differ by about 1e-15, and one lost update by about 1e-2.
WEIGHT_TOLERANCE = 1e-9


def finalise(x: int) -> int:
    """MurmurHash3's 64-bit finaliser."""
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        x = (x ^ x >> 33) * multiplier % 2**64
    return x ^ x >> 33


@dataclass
class Way:
    tag: int = -1
    stamp: int = 0
    locks: int = 0


class Model:
    """One row at a time, with no weights."""

    def __init__(self, sets: int) -> None:
        self.sets = [[Way() for _ in range(WAYS)] for _ in range(sets)]
        self.step = self.hits = self.misses = self.conflicts = self.evictions = 0

    def ways_for(self, index: int) -> list[Way]:
        return self.sets[finalise(index) % len(self.sets)]

    def holder(self, index: int) -> Way | None:
        return next((way for way in self.ways_for(index) if way.tag == index), None)

    def prefetch(self, indices: Iterable[int]) -> list[Way]:
        """Returns the ways that it locked."""
        self.step += 1
        locked = []
        # Hits go first, so that no miss evicts a row of its own batch.
        for index in sorted(set(indices), key=lambda index: (self.holder(index) is None, index)):
            if way := self.holder(index):
                self.hits += 1
            else:
                self.misses += 1
                way = min((way for way in self.ways_for(index) if not way.locks), key=lambda w: w.stamp, default=None)
                if way is None:
                    self.conflicts += 1
                    continue
                self.evictions += way.tag >= 0
            way.tag, way.stamp, way.locks = index, self.step, way.locks + 1
            locked.append(way)
        return locked

    def release(self, locked: list[Way]) -> None:
        for way in locked:
            way.locks -= 1

    def flush(self) -> None:
        for way in (way for ways in self.sets for way in ways if not way.locks):
            way.tag, way.stamp = -1, 0


def _bags(rng: random.Random, rows: int, most: int) -> tuple[Tensor, Tensor]:
    """Skewed indices with repeats, in bags of which some are empty."""
    indices = [int(rows * rng.random() ** 2) for _ in range(rng.choice([0, 1, most, rng.randrange(most)]))]
    offsets = [0, *sorted(rng.randint(0, len(indices)) for _ in range(rng.randrange(6)))]
    return torch.tensor(indices, dtype=torch.int64), torch.tensor(offsets)


def _state_difference(cache: EmbeddingCache, model: Model) -> str | None:
    if cache.counters != (wanted := (model.hits, model.misses, model.conflicts, model.evictions)):
        return f"it has {cache.counters}, and the model {wanted}"
    for name, field in (("tags", "tag"), ("stamps", "stamp"), ("locks", "locks")):
        if getattr(cache._stages, name).tolist() != [[getattr(way, field) for way in ways] for ways in model.sets]:
            return f"its {name} are not the model's"
    return None


def difference_from_model(make: MakeCache, seed: int, cap: int | None, actions: int = 30) -> str | None:
    """Random prefetches, updates, releases and flushes, with up to three batches in flight and ended in any order.

    Returns the first difference in counters, tags, stamps, locks, pooled values or weights, or None.
    """
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    sets, width = rng.choice([1, 2, 3, 4, 7]), rng.choice([1, 4, 11])
    plain = torch.randn(sets * rng.choice([20, 100, 400]), width, dtype=torch.float64, generator=generator)
    cache, model = make(plain.clone(), sets), Model(sets)
    in_flight: list[tuple[Prefetched, list[Way], Tensor, Tensor]] = []
    for action in range(actions):
        indices, offsets = _bags(rng, len(plain), 50 * sets)
        if rng.random() < 0.1:
            if cache.find_uncached(indices, cap).tolist() != [not model.holder(i) for i in indices.tolist()]:
                return f"at action {action}, find_uncached is not the model's"
        elif rng.random() < 0.05:
            cache.flush()
            model.flush()
        elif rng.randint(0, 2) >= len(in_flight):
            batch = cache.prefetch(indices, offsets, cap=cap)
            in_flight.append((batch, model.prefetch(indices.tolist()), indices, offsets))
        else:
            batch, locked, indices, offsets = in_flight.pop(rng.randrange(len(in_flight)))
            bag = torch.bucketize(torch.arange(len(indices)), offsets, right=True) - 1
            pooled = plain.new_zeros(len(offsets), width).index_add_(0, bag, plain[indices])
            if not (cache.forward(batch).cpu() - pooled).abs().max() <= WEIGHT_TOLERANCE:
                return f"at action {action}, its pooled rows are not the table's"
            if rng.random() < 0.8:
                gradient = torch.randn(pooled.shape, dtype=torch.float64, generator=generator)
                cache.update(batch, gradient, 0.5)
                plain.index_add_(0, indices, gradient[bag], alpha=-0.5)
            else:
                cache.release(batch)
            model.release(locked)
        if difference := _state_difference(cache, model):
            return f"after action {action}, {difference}"
    cache.flush()
    return None if (cache._stages.table.cpu() - plain).abs().max() <= WEIGHT_TOLERANCE else "it flushed wrong weights"


def training_error(make: MakeCache, cap: int | None, steps: int = 200) -> tuple[float, EmbeddingCache]:
    """The worst difference from `nn.EmbeddingBag`'s weights after pipelined SGD on a cache small enough to thrash."""
    generator = torch.Generator().manual_seed(0)
    rows, width, bags, length, sets, rate = 400, 8, 12, 5, 2, 0.02
    start, goal = (torch.randn(n, width, dtype=torch.float64, generator=generator) for n in (rows, bags))
    batches = (rows * torch.rand(steps + 1, bags, length, generator=generator) ** 2).long()

    plain = torch.nn.EmbeddingBag.from_pretrained(start.clone(), freeze=False, mode="sum")
    optimizer = torch.optim.SGD(plain.parameters(), lr=rate)
    for indices in batches[:steps]:
        optimizer.zero_grad()
        (plain(indices) - goal).square().sum().backward()
        optimizer.step()

    cache = make(start, sets)
    batch = cache.prefetch(batches[0], cap=cap)
    for indices in batches[1:]:
        upcoming = cache.prefetch(indices, cap=cap)
        pooled = cache.forward(batch).requires_grad_()
        (pooled - goal.to(pooled.device)).square().sum().backward()
        assert pooled.grad is not None
        cache.update(batch, pooled.grad, rate)
        batch = upcoming
    cache.flush()
    return float((cache._stages.table.cpu() - plain.weight.detach()).abs().max()), cache
