"""A copy that costs nothing until it or its original is written, where that is known to be safe."""

import torch
from torch import Tensor

# A subclass may keep its values elsewhere, or give a gather a meaning of its own.
PLAIN = (Tensor, torch.nn.Parameter)

CAN_SHARE = hasattr(torch, "_lazy_clone") and hasattr(torch._C, "_storage_Use_Count") and hasattr(Tensor, "_use_count")


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A contiguous clone that shares the tensor's memory until the first write to either. None if it needs a true copy.

    torch notices only the writes that ask it for the address. A CUDA graph replays to the addresses that it recorded,
    so this is for the CPU alone.
    """
    if not (CAN_SHARE and type(tensor) in PLAIN and tensor.is_cpu and _is_dense(tensor)):
        return None
    storage = tensor.untyped_storage()
    # A part would keep the whole alive, and copy the whole when it is written. Memory is not resizable if it is
    # borrowed from an array or a file, or has ever been lent to NumPy.
    if storage.nbytes() != tensor.nbytes or not storage.resizable() or _is_held_elsewhere(tensor, storage):
        return None
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # shared or pinned memory, or another allocator's
        return None


def _is_dense(tensor: Tensor) -> bool:
    is_unusual = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout is torch.strided and not is_unusual and tensor.is_contiguous()


def _is_held_elsewhere(tensor: Tensor, storage: torch.UntypedStorage) -> bool:
    """Whoever got the address through DLPack holds the tensor or a view of it, and writes without asking torch."""
    base = tensor._base
    own_references = 2 if base is None else 3  # `storage`, the tensor, and its base
    if torch._C._storage_Use_Count(storage._cdata) > own_references:
        return True
    if tensor.requires_grad:  # autograd holds it, and DLPack refuses it
        return False
    return _references(tensor) > 1 or (base is not None and _references(base) > 2)


def _references(tensor: Tensor) -> int:
    return int(tensor._use_count())  # type: ignore[attr-defined]
