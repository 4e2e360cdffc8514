"""Plain facts about tensors, and finding those that a value holds."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

MAX_DEPTH = 8


def is_dense(value: object) -> bool:
    """Whether it is a tensor with plain memory and strides, which can be copied and laid out anew."""
    if not isinstance(value, Tensor) or isinstance(
        value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer
    ):
        return False
    wraps_others = type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return value.layout == torch.strided and not (
        value.is_nested or value.is_quantized or value.is_meta or wraps_others
    )


def dense_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_flatten(tree)[0] if is_dense(leaf)]


def memory_of(tree: Any) -> list[Tensor]:
    """The dense tensors, and under `vmap` or `grad` those that they wrap."""
    tensors = []
    for tensor in dense_tensors(tree):
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            tensor = torch._C._functorch.get_unwrapped(tensor)
        tensors.append(tensor)
    return tensors


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def same(a: Tensor, b: Tensor) -> bool:
    """Equal in shape and in every element, with NaN equal to NaN."""
    b = b.to(a.device)
    return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a != a) & (b != b)).all()))


def span(tensor: Tensor) -> Tensor:
    """The memory from its first element to its last, as a flat view."""
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach if tensor.numel() else 0,), (1,))


def twin(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """The same values and strides in new memory, with no history."""
    tensor, device = tensor.detach(), device or tensor.device
    if not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return tensor.to(device, copy=True)
    return span(tensor).to(device, copy=True).as_strided(tensor.shape, tensor.stride()).detach()


def attributes(value: Any) -> dict[str, Any]:
    """An object's own, whether it keeps them in a dict or in slots."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    in_slots = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return in_slots | dict(getattr(value, "__dict__", {}))


def leaves(value: Any, path: str, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """What a value holds, through containers and attributes, each with the expression that reaches it.

    A list is itself given too, before its items.
    """
    if id(value) in within or len(within) > MAX_DEPTH:
        return
    within = (*within, id(value))
    if isinstance(value, Tensor) and value.is_nested:
        yield from leaves(value.unbind(), f"{path}.unbind()", within)
    elif isinstance(value, Tensor | str | bytes | int | float | complex | numpy.ndarray | numpy.generic):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        if isinstance(value, list):
            yield path, value
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]", within)
    elif not callable(value) and not inspect.ismodule(value):
        for name, item in attributes(value).items():
            yield from leaves(item, f"{path}.{name}", within)


def held_tensors(value: Any, path: str = "output") -> dict[str, Tensor]:
    return {name: leaf for name, leaf in leaves(value, path) if isinstance(leaf, Tensor) and not leaf.is_meta}


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether a write to one could change the other. Two views of one storage may lie apart."""
    if not (a.numel() and b.numel()) or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    if a.element_size() != b.element_size():
        return True
    marks = torch.zeros(a.untyped_storage().nbytes() // a.element_size(), dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())
