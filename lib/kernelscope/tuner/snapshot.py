"""Putting back the values of tensors and arrays that a probe cannot be given copies of."""

from collections.abc import Iterable

import numpy
import torch
from torch import Tensor


def is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True))


def _is_writable(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_nested or is_expanded(tensor))


class Snapshot:
    """The values are kept on the CPU, where they take nothing from a GPU's budget. Other items are passed over."""

    def __init__(self, items: Iterable[object]) -> None:
        distinct = {id(item): item for item in items}.values()
        self._arrays = [(a, a.copy()) for a in distinct if isinstance(a, numpy.ndarray) and a.flags.writeable]
        self._tensors = [
            (t, t.detach().to("cpu", copy=True)) for t in distinct if isinstance(t, Tensor) and _is_writable(t)
        ]

    def restore(self) -> None:
        for array, values in self._arrays:
            array[...] = values
        for tensor, saved in self._tensors:
            # Through `data`, so that a graph that holds the tensor stays valid. An unchanged one may be read-only.
            if tensor.shape == saved.shape and not torch.equal(tensor.detach().cpu(), saved):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(saved)
