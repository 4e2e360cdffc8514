"""The two resizes of uint8 images, and the layout of their output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernelscope.errors import KernelError, shorten
from kernelscope.kernels.resizing import arguments
from kernelscope.kernels.resizing.arguments import Pair
from kernelscope.kernels.resizing.foreign import as_tensor
from kernelscope.kernels.resizing.ops import operator
from kernelscope.versions import is_compiling


def resize(
    image: Any,
    size: int | Sequence[int],
    *,
    filter: str = "bilinear",
    antialias: bool = True,
    crop: int | Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> Tensor:
    """Resize a uint8 image, keep its centre and normalise it, in one pass.

    `image` is a (C, H, W) or (N, C, H, W) tensor, an (H, W, C) NumPy array, an RGB or L PIL image, or a list of these,
    which gives one batch. `size` is a pair (height, width), or the shorter side. `filter` is "bilinear", "bicubic",
    "lanczos" or "nearest", as in Pillow. `crop` is a pair, or the side of a square. With `mean` and `std`, on the scale
    0 to 1, the result is contiguous float32. Without them it is uint8, in the layout of the input.

    The longer side is rounded down. `antialias` widens the filter when the image shrinks, as Pillow does. Without it,
    bicubic is torch's and OpenCV's. `crop` never pads, and an odd margin has its extra pixel at the bottom and right.
    An array may also be (H, W) or (N, H, W, C), so pass a batch of grey images as `batch[..., None]`. Sides run from 1
    to 2**24. RGBA is refused, since alpha is not premultiplied. No call goes to torch.

    Each value is within one level of the result in float64. Overshoot is clipped after each pass, in the order of
    Pillow 13, so an older Pillow can differ by more at sharp edges. Channels that are interleaved in memory come out
    channels_last, and planar ones contiguous. A list comes out channels_last if all its images would.

    >>> photos = [torch.zeros(3, 375, 500, dtype=torch.uint8), torch.zeros(3, 640, 480, dtype=torch.uint8)]
    >>> resize(photos[0], 256, filter="bicubic").shape
    torch.Size([3, 256, 341])
    >>> batch = resize(photos, 256, filter="bicubic", crop=224, mean=0.5, std=0.5)
    >>> batch.shape, batch.dtype, batch.max().item()
    (torch.Size([2, 3, 224, 224]), torch.float32, -1.0)
    """
    size = arguments.parse_pair_or_side(size, "size", "the shorter side")
    kept = None if crop is None else arguments.parse_crop(crop)
    shape, antialias = arguments.parse_filter(filter), arguments.parse_antialias(antialias, "resize")
    operands: tuple[Any, ...]
    if isinstance(image, (list, tuple)):
        images = _tensors(image)
        sides, kept = _sides_of_list(images, size, kept)
        first, interleaved = images[0], all(map(is_interleaved, images))
        op, operands = operator(name="resize_list"), (images, sides)
    else:
        first = _tensor(image, "the image", depth=1)
        resized = arguments.resized_sides(first, size, kept, "the image")
        kept, interleaved = kept or resized, is_interleaved(first)
        op, operands = operator(), (first, *resized)
    scaling = None if mean is None and std is None else arguments.parse_scaling(mean, std, first.shape[-3])
    try:
        output: Tensor = op(*operands, antialias, interleaved and scaling is None, shape, *kept, scaling)
    except RuntimeError as error:
        raise _failure("resize", first, kept, error) from error
    return output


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
    if not isinstance(image, Tensor):
        raise KernelError(
            f"resize_bilinear takes a tensor, not a {type(image).__name__}. "
            "For an (H, W, C) array, pass torch.from_numpy(array).permute(2, 0, 1), or use ks.kernels.resize."
        )
    arguments.check_tensor(image, "resize_bilinear")
    height, width = arguments.parse_pair(size)
    antialias = arguments.parse_antialias(antialias, "resize_bilinear")
    op = operator()
    try:
        output: Tensor = op(image, height, width, antialias, is_interleaved(image))
    except RuntimeError as error:
        raise _failure("resize_bilinear", image, (height, width), error) from error
    return output


def is_interleaved(image: Tensor) -> bool:
    """Whether a pixel's channels lie closer together than neighbouring pixels do."""
    channel, row, pixel = image.stride()[-3:]
    shape = image.shape  # slicing a Size is slow
    height, width = shape[-2], shape[-1]
    if height == 1 or row == 0:
        row = pixel if width > 1 else 0
    if width == 1 or pixel == 0:
        pixel = row
    if pixel == 0:  # a single pixel is both, so here alone the stride of a size-1 dimension is heard
        return 0 < channel < image.stride(-1)
    return 0 < channel <= min(row, pixel)


def _tensor(image: Any, name: str, depth: int) -> Tensor:
    """`depth` counts the calls between the user's and this one, so that a warning names their line."""
    tensor: Tensor = image
    if not isinstance(image, Tensor):
        tensor = (torch.compiler.disable(as_tensor) if is_compiling() else as_tensor)(image, name)
    arguments.check_tensor(tensor, "resize", name)
    if tensor.shape[-3] > arguments.MOST_USUAL_CHANNELS:
        arguments.warn_of_misplaced_channels(image, tensor, name, stacklevel=depth + 3)
    return tensor


def _tensors(images: Sequence[Any]) -> list[Tensor]:
    if len(images) == 0:
        raise KernelError("resize needs at least one image in a list, to know how many channels the batch has.")
    tensors: list[Tensor] = []
    for place, image in enumerate(images):
        tensors.append(_tensor(image, f"image {place} of the list", depth=2))
        if tensors[-1].shape[-3] != tensors[0].shape[-3]:
            raise KernelError(
                f"The images of a batch need equally many channels, but image 0 has {tensors[0].shape[-3]} and image "
                f'{place} has {tensors[-1].shape[-3]}. For PIL images, pass image.convert("RGB").'
            )
    return tensors


def _sides_of_list(images: list[Tensor], size: Pair | int, crop: Pair | None) -> tuple[list[int], Pair]:
    """Each image's height and width after the resize, and those of the output."""
    resized = [
        arguments.resized_sides(image, size, crop, f"image {place} of the list") for place, image in enumerate(images)
    ]
    for place, sides in enumerate(resized):
        if crop is None and sides != resized[0]:
            raise KernelError(
                f"The images of a batch need one size, but image 0 becomes {resized[0]} and image {place} becomes "
                f"{sides}. Pass crop, or a pair (height, width) as size."
            )
    return [side for sides in resized for side in sides], crop or resized[0]


def _failure(function: str, image: Tensor, size: Sequence[int], error: RuntimeError) -> KernelError:
    """Most likely a failed allocation, which torch's stable ABI reports obscurely."""
    return KernelError(
        f"{function} could not resize {tuple(image.shape)} to {tuple(size)}. "
        f"Check that the output fits in memory. {shorten(str(error))}"
    )
