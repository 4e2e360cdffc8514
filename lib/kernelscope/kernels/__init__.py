"""Real kernels, built for this CPU on first use. This is the one part of kernelscope that needs a compiler."""

from kernelscope.kernels.batched_matmul.products import baddbmm, matmul
from kernelscope.kernels.embedding_cache.cache import EmbeddingCache
from kernelscope.kernels.gather.select import index_select
from kernelscope.kernels.kv_cache.cache import KVCache
from kernelscope.kernels.resizing.images import resize, resize_bilinear

__all__ = ["EmbeddingCache", "KVCache", "baddbmm", "index_select", "matmul", "resize", "resize_bilinear"]
