"""A recommendation model's training step, with the prefetch of its next batch beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, pairwise

import torch
from torch import Tensor

from kernelscope.kernels.embedding_cache.cache import Counters, EmbeddingCache
from kernelscope.kernels.embedding_cache.stages import WAYS
from kernelscope.measure import machine
from kernelscope.measure.lane import device_facts
from kernelscope.measure.state import thread_count
from kernelscope.profile.overlap import measure_overlap
from kernelscope.quantities import plural
from kernelscope.results.result import Result

# FBGEMM's grid for a pipelined search. It counts CUDA blocks, so it says nothing of threads on a CPU.
UPSTREAM_CAP = 8

ZIPF_EXPONENT = 1.05

# Together these hold far more rows than any cache that is tried, so cycling through them is like an endless stream.
BATCHES = 24
# The hit rate is counted over the last of them, once the cache is full.
COUNTED_BATCHES = 8

# The caches whose hit rate is measured hold the table's rows divided by these.
CACHE_DIVISORS = (256, 128, 64, 32, 16, 8, 4)


@dataclass(frozen=True)
class Sizes:
    rows: int = 2**20
    sets: int = 4096
    bags: int = 1024
    bag_length: int = 128
    width: int = 32
    hidden: int = 256


ON_CPU = Sizes()
ON_GPU = Sizes(rows=2**23, sets=2**15, bags=8192, hidden=2048)


def zipf(rows: int, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Row r is drawn in proportion to 1 / (r + 1) ** ZIPF_EXPONENT."""
    device = generator.device
    cumulative = torch.arange(1, rows + 1, dtype=torch.float64, device=device).pow_(-ZIPF_EXPONENT).cumsum_(0)
    drawn = torch.rand(shape, dtype=torch.float64, generator=generator, device=device).mul_(cumulative[-1])
    return torch.searchsorted(cumulative, drawn).clamp_(max=rows - 1)


class Recommender:
    """Zipf indices, summed bags from a cached table, and an MLP."""

    def __init__(
        self, device: torch.device, sizes: Sizes | None = None, kind: type[EmbeddingCache] = EmbeddingCache
    ) -> None:
        self.device, self._kind = device, kind
        self.sizes = sizes = sizes or (ON_GPU if device.type == "cuda" else ON_CPU)
        self.place = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
        self._generator = torch.Generator(device).manual_seed(0)
        self.batches = zipf(sizes.rows, (BATCHES, sizes.bags, sizes.bag_length), self._generator)
        self.cache = kind(self._random(sizes.rows, sizes.width), sizes.sets)
        self._upcoming = cycle(self.batches[1:])
        for _ in range(COUNTED_BATCHES):
            self.prefetch(None)
        self._current = self.cache.prefetch(self.batches[0])

    def _random(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device).uniform_(
            -0.1, 0.1, generator=self._generator
        )

    def step(self, hidden: int) -> Callable[[], object]:
        """Forward and backward. The update is left out: it has to wait for the prefetch, so it never overlaps."""
        weights = [self._random(*sides).requires_grad_() for sides in pairwise((self.sizes.width, hidden, hidden, 1))]
        clicks = (self._random(self.sizes.bags, 1) > 0).float()

        @torch.enable_grad()
        def forward_and_backward() -> object:
            pooled = self.cache.forward(self._current).requires_grad_()
            scores = ((pooled @ weights[0]).relu() @ weights[1]).relu() @ weights[2]
            loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, clicks)
            return torch.autograd.grad(loss, [pooled, *weights])

        return forward_and_backward

    def prefetch(self, cap: int | None) -> None:
        self.cache.release(self.cache.prefetch(next(self._upcoming), cap=cap))

    def search(self, cap: int) -> None:
        self.cache.find_uncached(next(self._upcoming), cap)

    def overlap(
        self,
        caps: Sequence[int],
        max_seconds: float | None,
        *,
        threads: int | None = None,
        hidden: int | None = None,
        search_only: bool = False,
    ) -> Result:
        """`threads` are the foreground's on a CPU."""
        threads, on_gpu = threads or torch.get_num_threads(), self.device.type == "cuda"
        place = self.place if on_gpu else f"{plural(threads, 'thread')} of {self.place}"
        name = f"The {'search' if search_only else 'prefetch'} beside a step on {place}"
        step, background = self.step(hidden or self.sizes.hidden), self.search if search_only else self.prefetch
        with thread_count(threads):
            result = measure_overlap(step, background, caps, device=self.device, max_seconds=max_seconds, name=name)
        return replace(result, details=result.details | {"upstream_cap": UPSTREAM_CAP if on_gpu else None})

    def _count(self, sets: int) -> Counters:
        cache = self._kind(torch.zeros(self.sizes.rows, 1, dtype=torch.float32, device=self.device), sets)
        batch, before = cache.prefetch(self.batches[0]), Counters()
        for number, indices in enumerate(self.batches[1:], 1):
            if number == BATCHES - COUNTED_BATCHES:
                before = cache.counters
            batch, done = cache.prefetch(indices), batch
            cache.release(done)
        return Counters(*(total - early for total, early in zip(cache.counters, before, strict=True)))

    def hit_rates(self, quick: bool = False) -> Result:
        """The counters of real caches of several sizes, each fed the same batches with two in flight."""
        divisors = CACHE_DIVISORS[:: 2 if quick else 1]
        rows = []
        for sets in sorted({max(1, self.sizes.rows // WAYS // divisor) for divisor in divisors}):
            counters = self._count(sets)
            wanted = counters.hits + counters.misses
            rates = {"hit_rate": counters.hits / wanted, "conflict_rate": counters.conflicts / wanted}
            rows.append({"cached_rows": sets * WAYS, **rates, **counters._asdict()})
        least, most = rows[0], rows[-1]
        return Result(
            investigation="cache_hit_rates",
            subject=f"a table of {self.sizes.rows:,} rows, on {self.place}",
            summary=(
                f"Of a batch's {wanted // COUNTED_BATCHES:,} distinct rows, {least['hit_rate']:.0%} are found in "
                f"a cache of {least['cached_rows']:,} rows, "
                f"and {most['hit_rate']:.0%} in one of {most['cached_rows']:,}."
            ),
            decided=True,
            machine=machine.facts(),
            details=device_facts(self.device),
            rows=rows,
        )
