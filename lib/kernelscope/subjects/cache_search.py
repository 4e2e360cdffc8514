"""The embedding cache's search on a full cache, beside its peers and its floor."""

from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from kernelscope.errors import KernelError
from kernelscope.kernels import build
from kernelscope.kernels.embedding_cache import EmbeddingCache
from kernelscope.kernels.embedding_cache_stages import SOURCE, WAYS, TorchStages, huge_zeros
from kernelscope.measure.compare import compare
from kernelscope.measure.state import thread_count
from kernelscope.results.result import Result

INDICES = 2_000_000
SETS = 65_536

# The peer that is cut into pieces gathers this many sets at a time, which then stay in the processor's cache.
PIECE = 8_192

OURS, TORCH, TORCH_IN_PIECES, FLOOR = "find_uncached", "torch ops", "torch ops in pieces", "read of one set"


class CacheSearch:
    """Distinct indices in random order, of which `hit_share` are cached, as far as the cache has rows for that.

    Each search is that of a new step: it returns every index's line, and stamps and locks the hits.
    """

    def __init__(self, indices: int = INDICES, sets: int = SETS, hit_share: float = 0.5) -> None:
        cpu, generator = torch.device("cpu"), torch.Generator().manual_seed(0)
        offered = 2 * sets * WAYS
        table = torch.zeros(offered + indices, 1, dtype=torch.float32)
        self.cache = EmbeddingCache(table, sets)
        self._cpp, self._torch = self.cache._stages, TorchStages(table, sets, cpu)
        filling = torch.arange(offered)
        lines = self._cpp.look_up(filling)
        self._cpp.insert(filling, lines, 1)
        for name in ("tags", "stamps", "locks"):
            getattr(self._torch, name).copy_(getattr(self._cpp, name))
        cached = filling[lines >= 0]
        hits = cached[torch.randperm(len(cached), generator=generator)[: round(hit_share * indices)]]
        wanted = torch.cat([hits, offered + torch.arange(indices - len(hits))])
        self.indices, self.hits = wanted[torch.randperm(indices, generator=generator)], len(hits)
        self._steps, self._one_line_a_set = count(2), huge_zeros((sets, 8), torch.int64, cpu)

    def ours(self) -> Tensor:
        return self._cpp.find(self.indices, next(self._steps), torch.get_num_threads())

    def torch_ops(self) -> Tensor:
        return self._torch.find(self.indices, next(self._steps), 1)

    def torch_ops_in_pieces(self) -> Tensor:
        step = next(self._steps)
        return torch.cat([self._torch.find(piece, step, 1) for piece in self.indices.split(PIECE)])

    def floor(self) -> int:
        """The hash, and a prefetched read of all four cache lines of a set's 64-bit tags, on torch's threads."""
        return int(build.load(SOURCE).cache_read_sets(self._torch.tags, self.indices))

    def one_line(self) -> int:
        """A lower floor, which no exact search can reach: one cache line of each set, and nothing of the hits."""
        return int(build.load(SOURCE).cache_read_sets(self._one_line_a_set, self.indices))

    def only_looking(self) -> dict[str, Callable[[], Tensor]]:
        """The public method, which checks the indices' range and claims nothing, and the same in torch ops."""
        return {
            OURS: lambda: self.cache.find_uncached(self.indices),
            TORCH: lambda: self._torch.look_up(self.indices) < 0,
        }

    def check(self) -> None:
        """Raise unless every search finds the same lines, and the hits that were planted."""
        ours = self.ours().long()
        agree = torch.equal(ours, self.torch_ops()) and torch.equal(ours, self.torch_ops_in_pieces())
        agree &= all(torch.equal(look(), ours < 0) for look in self.only_looking().values())
        if not agree or int((ours >= 0).sum()) != self.hits:
            raise KernelError("find_uncached and the same search in torch ops disagree, so neither was timed.")

    def functions(self) -> dict[str, Callable[[], object]]:
        """For `compare`, with ours as the baseline."""
        return {OURS: self.ours, TORCH: self.torch_ops, TORCH_IN_PIECES: self.torch_ops_in_pieces, FLOOR: self.floor}


def compare_search(
    threads: int = 1, *, indices: int = INDICES, sets: int = SETS, max_seconds: float | None = None
) -> Result:
    """Check the results, then time the search as the baseline of its peers and its floor."""
    subject = CacheSearch(indices, sets)
    with thread_count(threads):
        subject.check()
        return compare(subject.functions(), max_seconds=max_seconds)
