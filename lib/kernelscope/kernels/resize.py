"""Bilinear resize of uint8 images: what the C++ kernel accepts, and the layout of its output."""

from collections.abc import Sequence
from operator import index
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelscope.errors import KernelError, shorten
from kernelscope.kernels import build
from kernelscope.versions import is_compiling

SOURCE = "resize.cpp"

# The table of weights grows with a side, even of an image that is expanded and takes no memory itself.
MAX_SIDE = 2**24

# Not functools.cache, which torch.compile ignores: it would trace the build.
_operators: dict[bool, Any] = {}


def resize_bilinear(image: Tensor, size: Sequence[int], *, antialias: bool = True) -> Tensor:
    """Resize a uint8 (C, H, W) or (N, C, H, W) image to `size`, a pair (height, width), fast in every layout.

    The filter is that of `interpolate(mode="bilinear", align_corners=False)`, and with `antialias` Pillow's too.
    Interleaved input gives channels_last output, whatever the strides of its size-1 dimensions say. Planar input gives
    contiguous output.

    >>> resize_bilinear(torch.tensor([[[0, 200]]], dtype=torch.uint8), (1, 4))
    tensor([[[  0,  50, 150, 200]]], dtype=torch.uint8)
    >>> photo = torch.zeros(480, 640, 3, dtype=torch.uint8)
    >>> resize_bilinear(photo.permute(2, 0, 1)[None], (10, 20)).stride()
    (600, 1, 60, 3)
    """
    _check_image(image)
    height, width = _parse_size(size)
    if not isinstance(antialias, int | numpy.bool_):
        raise KernelError(f"resize_bilinear's antialias is True or False, not {shorten(repr(antialias))}.")
    op = operator()
    try:
        output: Tensor = op(image, height, width, bool(antialias), is_interleaved(image))
    except RuntimeError as error:  # such as a failed allocation, which torch's stable ABI reports obscurely
        raise KernelError(
            f"resize_bilinear could not resize {tuple(image.shape)} to {(height, width)}. "
            f"Check that the output fits in memory. {shorten(str(error))}"
        ) from error
    return output


def is_interleaved(image: Tensor) -> bool:
    """Whether a pixel's channels lie closer together than neighbouring pixels do."""
    channel, row, pixel = image.stride()[-3:]
    height, width = image.shape[-2:]
    if height == 1 or row == 0:
        row = pixel if width > 1 else 0
    if width == 1 or pixel == 0:
        pixel = row
    if pixel == 0:  # a single pixel is both, so here alone the stride of a size-1 dimension is heard
        return 0 < channel < image.stride(-1)
    return 0 < channel <= min(row, pixel)


def _check_image(image: object) -> None:
    if not isinstance(image, Tensor):
        raise KernelError(
            f"resize_bilinear takes a tensor, not a {type(image).__name__}. "
            "For an (H, W, C) array, pass torch.from_numpy(array).permute(2, 0, 1)."
        )
    if image.dtype is not torch.uint8 or not image.is_cpu:
        raise KernelError(
            f"resize_bilinear takes uint8 on the CPU, not {image.dtype} on {image.device}. "
            "Use torch.nn.functional.interpolate."
        )
    if image.layout is not torch.strided or image.is_nested:
        raise KernelError("resize_bilinear takes a dense tensor, not a sparse or nested one. Pass each image dense.")
    shape = image.shape
    if len(shape) not in (3, 4):
        raise KernelError(
            f"resize_bilinear takes (C, H, W) or (N, C, H, W), not {tuple(shape)}. For (H, W), pass image[None]."
        )
    if not (1 <= shape[-2] <= MAX_SIDE and 1 <= shape[-1] <= MAX_SIDE):
        raise KernelError(f"resize_bilinear needs a height and width from 1 to 2**24, and the image is {tuple(shape)}.")


def _parse_size(size: Any) -> tuple[int, int]:
    try:
        height, width = index(size[0]), index(size[1])
        valid = len(size) == 2 and type(size[0]) is not bool and type(size[1]) is not bool
    except (TypeError, LookupError):
        valid = False
    if not (valid and 1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
        raise KernelError(
            "resize_bilinear's size is a pair (height, width) of whole numbers from 1 to 2**24, such as (224, 224), "
            f"not {shorten(repr(size))}."
        )
    return height, width


def operator(portable: bool = False) -> Any:
    """The op itself, which takes the image, height, width, antialias and whether the output is interleaved."""
    if portable not in _operators:
        (torch.compiler.disable(_register) if is_compiling() else _register)(portable)
    return _operators[portable]


def _register(portable: bool) -> None:
    op = build.load(SOURCE, portable).resize_bilinear.default
    torch.library.register_fake(op, _fake)
    _operators[portable] = op


def _fake(image: Tensor, height: int, width: int, antialias: bool, interleaved: bool) -> Tensor:
    channels = max(image.shape[-3], 1)
    strides = (1, width * channels, channels) if interleaved else (height * width, width, 1)
    shape = (*image.shape[:-2], height, width)
    return image.new_empty_strided(shape, (channels * height * width, *strides)[-len(shape) :])
