"""The keys and values of one attention layer, kept across the steps of a beam search without copying them all."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelscope.errors import KernelError, shorten
from kernelscope.kernels.gather.select import check_bounds, check_form, is_identity
from kernelscope.kernels.kv_cache.beam_buffer import BeamBuffer
from kernelscope.versions import require_torch


class KVCache:
    """Keys and values of shape (beams, ..., tokens, features), equal to what `cat` and `index_select` would give.

    `capacity` reserves room for that many tokens. The cache grows past it when it has to.

    A reorder moves only the beams that change, and only the tokens after their common past. No call changes what an
    earlier view shows, so drop views such as `keys` first, or a reorder must copy everything. What you append is
    copied, and what you get back is a view of the cache.

    >>> cache = KVCache()
    >>> step = torch.tensor([[[1.0]], [[2.0]]])
    >>> cache.append(step, step)[0].shape
    torch.Size([2, 1, 1])
    >>> cache.reorder([0, 1]), cache.reorder([1, 1])  # the bytes that each wrote
    (0, 8)
    >>> cache.append(step, step)[0].tolist()
    [[[2.0], [1.0]], [[2.0], [2.0]]]
    """

    def __init__(self, *, capacity: int = 0) -> None:
        if not hasattr(torch._C, "_storage_Use_Count"):  # some CUDA builds had it earlier
            require_torch("KVCache", "2.8", KernelError)
        _check_count(capacity, "KVCache's capacity")
        self._keys, self._values = BeamBuffer(int(capacity)), BeamBuffer(int(capacity))

    @staticmethod
    def for_transformers(model: Any, *, capacity: int = 0) -> Any:
        """A cache for `model.generate`, in which each layer of full attention is a KVCache."""
        try:
            from kernelscope.kernels.kv_cache.for_transformers import cache_for
        except ImportError as error:
            raise KernelError(
                f"for_transformers needs transformers 5: pip install 'transformers>=5'. {shorten(str(error))}"
            ) from error
        return cache_for(model, capacity)

    @property
    def length(self) -> int:
        """The number of tokens held."""
        return self._keys.tokens

    @property
    def keys(self) -> Tensor | None:
        """A view of the keys, or None before the first append."""
        return None if self._keys.memory is None else self._keys.view()

    @property
    def values(self) -> Tensor | None:
        """A view of the values, or None before the first append."""
        return None if self._values.memory is None else self._values.view()

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Copy a step in after the past, and return views of the whole. No later call changes what they show."""
        _check_step(keys, self._keys, "keys")
        _check_step(values, self._values, "values")
        if keys.shape[0] != values.shape[0] or keys.shape[-2] != values.shape[-2]:
            raise KernelError(
                f"KVCache.append got keys {tuple(keys.shape)} and values {tuple(values.shape)}. "
                "They need the same number of beams (the first dimension) and of tokens (the last but one)."
            )
        self._keys.append(keys)
        self._values.append(values)
        return self._keys.view(), self._values.view()

    def reorder(self, index: Tensor | Sequence[int]) -> int:
        """Make beam i a copy of beam `index[i]`, and return the bytes written. `index` sets the new beam count.

        It works in place unless the count changes or an earlier view is still alive, which it then leaves as it was.
        """
        index = _as_index(index)
        if self._keys.memory is None:
            return 0
        beams = self._keys.memory.shape[0]
        if is_identity(index, beams):
            return 0
        check_bounds(index, beams, "KVCache.reorder")
        rows = tuple(index.tolist())
        return self._keys.reorder(rows) + self._values.reorder(rows)

    def truncate(self, length: int) -> None:
        """Keep at most the first `length` tokens."""
        _check_count(length, "KVCache.truncate's length")
        for buffer in (self._keys, self._values):
            buffer.truncate(min(int(length), buffer.tokens))

    def __repr__(self) -> str:
        return "KVCache(empty)" if self.keys is None else f"KVCache(keys of shape {tuple(self.keys.shape)})"


def _check_count(count: object, name: str) -> None:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
        raise KernelError(f"{name} is a number of tokens, 0 or more, not {shorten(repr(count))}.")


def _as_index(index: Any) -> Tensor:
    if isinstance(index, list | tuple | range | numpy.ndarray):
        try:
            index = torch.tensor(numpy.array(index)) if len(index) else torch.empty(0, dtype=torch.int64)
        except (TypeError, ValueError) as error:
            raise KernelError(f"KVCache.reorder takes beam numbers, not {shorten(repr(index))}.") from error
    check_form(index, "KVCache.reorder")
    vector: Tensor = index if index.dim() else index[None]
    return vector


def _check_step(step: object, buffer: BeamBuffer, name: str) -> None:
    if not isinstance(step, Tensor) or step.layout is not torch.strided or step.is_nested or step.is_quantized:
        raise KernelError(f"KVCache.append takes its {name} as a dense tensor, not {shorten(repr(step))}.")
    shape, past = step.shape, buffer.memory
    if len(shape) < 3:
        raise KernelError(f"KVCache.append takes {name} of shape (beams, ..., tokens, features), not {tuple(shape)}.")
    if past is None or not buffer.tokens:
        return
    if shape[:-2] != past.shape[:-2] or shape[-1] != past.shape[-1]:
        advice = " To change the number of beams, call reorder first." if shape[0] != past.shape[0] else ""
        raise KernelError(
            f"KVCache.append got {name} of shape {tuple(shape)} for a past of {tuple(buffer.view().shape)}. "
            f"Only the tokens, the last dimension but one, may differ.{advice}"
        )
    if step.device != past.device:
        raise KernelError(f"KVCache.append got {name} on {step.device} for a past on {past.device}. Move them there.")
