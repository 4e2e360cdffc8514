"""Real kernels, built for this CPU on first use. This is the one part of kernelscope that needs a compiler."""

from kernelscope.kernels.batched_matmul import baddbmm
from kernelscope.kernels.embedding_cache import EmbeddingCache
from kernelscope.kernels.gather import index_select
from kernelscope.kernels.kv_cache import KVCache
from kernelscope.kernels.resize import resize_bilinear

__all__ = ["EmbeddingCache", "KVCache", "baddbmm", "index_select", "resize_bilinear"]
