"""A cache of embedding rows."""

from kernelscope.kernels.embedding_cache.cache import EmbeddingCache

__all__ = ["EmbeddingCache"]
