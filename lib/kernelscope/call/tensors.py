"""Plain facts about tensors, and finding those that a value holds."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

MAX_DEPTH = 8
ENDS = (Tensor, str, bytes, int, float, complex, numpy.ndarray, numpy.generic)

# What a value holds, each with the step that leads to it, such as `[0]`. None for a value that is not looked into.
Parts = list[tuple[str, Any]] | None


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


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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


def stride_order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])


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


def is_unusable(value: object) -> bool:
    """It raises when asked what it is: a weak proxy whose object is gone, or the `f` of a file from `numpy.load`.

    So does a view whose base has changed, which autograd refuses to use. The first FSDP leaves such views of weights.
    """
    try:
        _ = value.__class__, isinstance(value, Tensor) and value.is_leaf
    except (AttributeError, ReferenceError, RuntimeError):
        return True
    return False


def parts_of(value: Any) -> Parts:
    """Through containers and attributes."""
    if isinstance(value, Tensor) and value.is_nested:
        return [(".unbind()", value.unbind())]
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        # An optimizer's state is keyed by the weights, whose repr is slow and changes with their values.
        return [
            (f"[<key {at}>]" if isinstance(key, Tensor) else f"[{key!r}]", item) for at, (key, item) in enumerate(items)
        ]
    if isinstance(value, ENDS) or callable(value) or inspect.ismodule(value):
        return None
    return [(f".{name}", item) for name, item in attributes(value).items()]


def leaves(
    value: Any, path: str, parts: Callable[[Any], Parts] = parts_of, within: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any, bool]]:
    """A value and all that it holds, each with the expression that reaches it, and whether it is a leaf."""
    if id(value) not in within:
        inside = parts(value) if len(within) <= MAX_DEPTH else None
        yield path, value, inside is None
        for step, item in inside or ():
            yield from leaves(item, path + step, parts, (*within, id(value)))


def held_tensors(value: Any, path: str = "output") -> dict[str, Tensor]:
    held = ((name, leaf) for name, leaf, is_leaf in leaves(value, path) if is_leaf and isinstance(leaf, Tensor))
    return {name: tensor for name, tensor in held if not tensor.is_meta}


def share_memory(a: Tensor, b: Tensor) -> bool:
    """Whether a write to one could change the other. Two views of one storage may lie apart."""
    if not (a.numel() and b.numel()) or a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    if a.element_size() != b.element_size():
        return True
    marks = torch.zeros(a.untyped_storage().nbytes() // a.element_size(), dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())
