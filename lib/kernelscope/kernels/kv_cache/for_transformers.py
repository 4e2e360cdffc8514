"""KVCache as a layer of transformers' own cache. This is the one module that imports transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from kernelscope.errors import KernelError
from kernelscope.kernels.kv_cache.beam_buffer import BeamBuffer
from kernelscope.kernels.kv_cache.cache import KVCache


class InPlaceLayer(DynamicLayer):
    """It keeps no view between calls, since a live one would make each reorder copy everything."""

    def __init__(self, capacity: int = 0) -> None:
        self.cache = KVCache(capacity=capacity)
        super().__init__()

    # Some models, and the inherited methods that are not replaced here, assign to these two.
    @property
    def keys(self) -> Tensor | None:
        return self.cache.keys

    @keys.setter
    def keys(self, tensor: Tensor | None) -> None:
        self.cache._keys = BeamBuffer(self.cache._keys.reserved, tensor)

    @property
    def values(self) -> Tensor | None:
        return self.cache.values

    @values.setter
    def values(self, tensor: Tensor | None) -> None:
        self.cache._values = BeamBuffer(self.cache._values.reserved, tensor)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return self.cache.append(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.cache.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.cache.length:
            self.cache.reorder(beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:  # what this means depends on the version of transformers
            super().crop(tokens_to_remove)
        else:
            self.cache.truncate(max(self.cache.length + int(tokens_to_remove), 0))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(self._beams().repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.cache.length:
            self.cache.reorder(self._beams()[torch.as_tensor(indices).cpu()])

    def _beams(self) -> Tensor:
        return torch.arange(0 if self.keys is None else len(self.keys))


def cache_for(model: Any, capacity: int) -> Any:
    config = getattr(model, "config", model)
    if not isinstance(config, PreTrainedConfig):
        raise KernelError(f"for_transformers takes a transformers model or its config, not a {type(model).__name__}.")
    cache = DynamicCache(config=config)
    if not any(type(layer) is DynamicLayer for layer in cache.layers):
        raise KernelError(
            f"{config.model_type} has no layer of full attention, which is all that KVCache replaces. "
            "Leave this model its own cache."
        )
    cache.layers = [InPlaceLayer(capacity) if type(layer) is DynamicLayer else layer for layer in cache.layers]
    return EncoderDecoderCache(cache, DynamicCache(config=config)) if config.is_encoder_decoder else cache
