"""The C++ kernel's two ops, built on first use, and the outputs that torch.compile is told to expect."""

from typing import Any

import torch
from torch import Tensor

from kernelscope.kernels import build
from kernelscope.versions import is_compiling

SOURCE = "resizing/resize.cpp"

# Not functools.cache, which torch.compile ignores: it would trace the build.
_operators: dict[bool, dict[str, Any]] = {}


def operator(portable: bool = False, name: str = "resize") -> Any:
    """One of the ops themselves, whose arguments resize.cpp describes."""
    if portable not in _operators:
        (torch.compiler.disable(_register) if is_compiling() else _register)(portable)
    return _operators[portable][name]


def _register(portable: bool) -> None:
    library = build.load(SOURCE, portable)
    ops = {"resize": library.resize.default, "resize_list": library.resize_list.default}
    torch.library.register_fake(ops["resize"], _fake_resize)
    torch.library.register_fake(ops["resize_list"], _fake_resize_list)
    _operators[portable] = ops


def _empty(like: Tensor, shape: tuple[int, ...], interleaved: bool, scaling: list[float] | None) -> Tensor:
    dtype = torch.uint8 if scaling is None else torch.float32
    channels, height, width = max(shape[-3], 1), shape[-2], shape[-1]
    strides = (1, width * channels, channels) if interleaved else (height * width, width, 1)
    return like.new_empty_strided(shape, (channels * height * width, *strides)[-len(shape) :], dtype=dtype)


def _fake_resize(
    image: Tensor,
    height: int,
    width: int,
    antialias: bool,
    interleaved: bool,
    filter: int = 1,
    crop_height: int = 0,
    crop_width: int = 0,
    scaling: list[float] | None = None,
) -> Tensor:
    return _empty(image, (*image.shape[:-2], crop_height or height, crop_width or width), interleaved, scaling)


def _fake_resize_list(
    images: list[Tensor],
    sides: list[int],
    antialias: bool,
    interleaved: bool,
    filter: int,
    crop_height: int,
    crop_width: int,
    scaling: list[float] | None,
) -> Tensor:
    count = sum(image.shape[0] if image.dim() == 4 else 1 for image in images)
    return _empty(images[0], (count, images[0].shape[-3], crop_height, crop_width), interleaved, scaling)
