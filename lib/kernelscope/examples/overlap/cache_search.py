"""The embedding cache's search on a full cache, beside its peers and its floor."""

from itertools import count

import torch
from torch import Tensor

from kernelscope.errors import KernelError
from kernelscope.kernels import build
from kernelscope.kernels.embedding_cache.cache import EmbeddingCache
from kernelscope.kernels.embedding_cache.stages import SOURCE, WAYS, TorchStages

INDICES = 2_000_000
SETS = 65_536

# The peer that is cut into pieces gathers this many sets at a time, which then stay in the processor's cache.
PIECE = 8_192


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
        self._steps = count(2)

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

    def check(self) -> None:
        """Raise unless every search finds the same lines, and the hits that were planted."""
        ours = self.ours().long()
        agree = torch.equal(ours, self.torch_ops()) and torch.equal(ours, self.torch_ops_in_pieces())
        agree &= torch.equal(self.cache.find_uncached(self.indices), ours < 0)
        if not agree or int((ours >= 0).sum()) != self.hits:
            raise KernelError("find_uncached and the same search in torch ops disagree, so neither was timed.")
