"""NumPy arrays and PIL images as tensors, over the same memory where that is possible."""

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelscope.errors import KernelError

_CONVERT = 'Pass image.convert("RGB").'
_HAS_ALPHA = (
    'it has an alpha channel. Pass image.convert("RGB") to drop that, or numpy.asarray(image) to resize it as one more '
    "channel, without premultiplying."
)
_TOO_DEEP = "its values have more than 8 bits. Scale them to uint8 first, since convert() would clip them."
WHY_NOT_MODE = {
    "1": 'it has one bit for each pixel. Pass image.convert("L").',
    **dict.fromkeys(["P", "PA"], f"its values are indices into a palette. {_CONVERT}"),
    **dict.fromkeys(["RGBA", "RGBa", "LA", "La"], _HAS_ALPHA),
    **dict.fromkeys(["F", "I", "I;16", "I;16B", "I;16L", "I;16N"], _TOO_DEEP),
}


def as_tensor(image: Any, name: str) -> Tensor:
    """(C, H, W) or (N, C, H, W). `name` is what a message calls the image."""
    if isinstance(image, numpy.ndarray):
        return _from_array(image, name)
    pillow = sys.modules.get("PIL.Image")
    if pillow and isinstance(image, pillow.Image):
        return _from_pillow(image, name)
    raise KernelError(
        f"resize takes a tensor, a PIL image, a NumPy array or a list of them, and {name} is a {type(image).__name__}."
    )


@dataclass
class _Memory:
    """Bytes that NumPy can view, and whatever keeps them alive."""

    __array_interface__: dict[str, Any]
    owner: object


def _view(owner: object, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """It is declared writable, or torch would warn. The kernel only reads it."""
    interface = {"version": 3, "typestr": "|u1", "data": (address, False), "shape": shape, "strides": strides}
    return torch.from_numpy(numpy.asarray(_Memory(interface, owner)))


def _from_array(array: numpy.ndarray, name: str) -> Tensor:
    if array.dtype != numpy.uint8:
        raise KernelError(f"resize takes uint8, and {name} is an array of {array.dtype}. Scale it to uint8 first.")
    if array.ndim not in (2, 3, 4):
        raise KernelError(f"resize takes an array as (H, W), (H, W, C) or (N, H, W, C), and {name} is {array.shape}.")
    array = numpy.asarray(array)  # a subclass, such as a matrix, may index in another way
    if array.ndim == 2:
        array = array[:, :, None]
    array = array.transpose(2, 0, 1) if array.ndim == 3 else array.transpose(0, 3, 1, 2)
    if min(array.strides) >= 0:
        return _sharing(array)
    # torch has no negative strides, as in bgr[..., ::-1]. Its flip keeps the layout, and is quicker than NumPy's copy.
    backwards = tuple(dim for dim, stride in enumerate(array.strides) if stride < 0)
    return _sharing(numpy.flip(array, backwards)).flip(backwards)


def _sharing(array: numpy.ndarray) -> Tensor:
    if array.flags.writeable:
        return torch.from_numpy(array)
    return _view(array, array.ctypes.data, array.shape, array.strides)


def _from_pillow(image: Any, name: str) -> Tensor:
    if image.mode not in ("RGB", "L"):
        reason = WHY_NOT_MODE.get(image.mode, f"its channels are not red, green and blue. {_CONVERT}")
        raise KernelError(f"resize takes the PIL modes RGB and L, and {name} has mode {image.mode}: {reason}")
    image.load()
    shared = _pillows_own_memory(image)
    return _from_array(numpy.asarray(image), name) if shared is None else shared


class _ArrowArray(ctypes.Structure):
    """The start of the struct of Arrow's C data interface."""


_ArrowArray._fields_ = [
    *((field, ctypes.c_int64) for field in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", ctypes.POINTER(ctypes.c_void_p)),
    ("children", ctypes.POINTER(ctypes.POINTER(_ArrowArray))),
]
_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_ArrowArray), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _pillows_own_memory(image: Any) -> Tensor | None:
    """An RGB image's pixels, of four bytes each, as Pillow 11.2 and later export them. A copy costs more than a resize.

    There is none for an image over borrowed memory, with padded rows, or in several blocks, as one over 16 MiB is.
    """
    width, height = image.size
    if image.mode != "RGB" or image.readonly or not hasattr(image, "__arrow_c_array__") or width * height == 0:
        return None
    if sys.modules["PIL.Image"].core.get_alignment() != 1:
        return None
    try:
        _, capsule = image.__arrow_c_array__()
    except ValueError:
        return None
    pixels = _open_capsule(capsule, b"arrow_array").contents
    if pixels.n_children != 1 or pixels.offset:
        return None
    values = pixels.children[0].contents
    if (values.length, values.offset, values.n_buffers) != (4 * width * height, 0, 2):
        return None
    return _view(capsule, values.buffers[1], (3, height, width), (1, 4 * width, 4))
