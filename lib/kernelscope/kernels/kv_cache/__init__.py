"""A cache of keys and values for beam search."""

from kernelscope.kernels.kv_cache.cache import KVCache

__all__ = ["KVCache"]
