"""What the two resizes accept. In each check, `function` is the one that the user called."""

import warnings
from operator import index
from typing import Any

import numpy
import torch
from torch import Tensor

from kernelscope.errors import KernelError, shorten

# The table of weights grows with a side, even of an image that is expanded and takes no memory itself.
MAX_SIDE = 2**24

# The kernel knows a filter by its place here.
FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")

# Grey, RGB and RGBA.
USUAL_CHANNELS = (1, 3, 4)
MOST_USUAL_CHANNELS = max(USUAL_CHANNELS)

Pair = tuple[int, int]


def check_tensor(image: Tensor, function: str, name: str = "the image") -> None:
    if image.dtype is not torch.uint8 or not image.is_cpu:
        raise KernelError(
            f"{function} takes uint8 on the CPU, and {name} is {image.dtype} on {image.device}. "
            "Use torch.nn.functional.interpolate."
        )
    if image.layout is not torch.strided or image.is_nested:
        raise KernelError(f"{function} takes a dense tensor, not a sparse or nested one. Pass each image dense.")
    shape = image.shape
    if len(shape) not in (3, 4):
        raise KernelError(
            f"{function} takes (C, H, W) or (N, C, H, W), not {tuple(shape)}. For (H, W), pass image[None]."
        )
    if not (1 <= shape[-2] <= MAX_SIDE and 1 <= shape[-1] <= MAX_SIDE):
        raise KernelError(f"{function} needs a height and width from 1 to 2**24, and {name} is {tuple(shape)}.")


def warn_of_misplaced_channels(given: Any, tensor: Tensor, name: str, stacklevel: int) -> None:
    """`tensor` is the (C, H, W) that was made of what was given, and has unusually many channels."""
    shape = tensor.shape
    if isinstance(given, Tensor) and shape[-1] in USUAL_CHANNELS:
        looks, taken, remedy = "height-width-channel", "a tensor as (C, H, W)", "image.movedim(-1, -3)"
    elif isinstance(given, numpy.ndarray) and shape[-2] in USUAL_CHANNELS:
        looks, taken, remedy = "channel-height-width", "an array as (H, W, C)", "torch.from_numpy(image)"
    elif isinstance(given, numpy.ndarray) and given.ndim == 3 and 2 * shape[-3] > min(shape[-2:]):
        # So many channels are about as long as a side, and are more likely to be the width.
        raise KernelError(
            f"The shape of {name}, {given.shape}, may be a batch of grey images, or one image of {shape[-3]} channels. "
            "For the first pass image[..., None], and for the second image[None]."
        )
    else:
        return
    warnings.warn(
        f"The shape of {name}, {tuple(given.shape)}, looks like {looks}, but resize takes {taken}, so it sees "
        f"{shape[-3]} channels. If that is not meant, pass {remedy}.",
        stacklevel=stacklevel,
    )


def parse_antialias(antialias: Any, function: str) -> bool:
    if not isinstance(antialias, (int, numpy.bool_)):
        raise KernelError(f"{function}'s antialias is True or False, not {shorten(repr(antialias))}.")
    return bool(antialias)


def parse_filter(name: Any) -> int:
    if not isinstance(name, str) or name not in FILTERS:
        raise KernelError(f"resize's filter is one of {', '.join(map(repr, FILTERS))}, not {shorten(repr(name))}.")
    return FILTERS.index(name)


def _side(value: Any) -> int | None:
    if type(value) is not int:
        try:
            value = None if isinstance(value, bool) else index(value)
        except TypeError:
            return None
    return value if value is not None and 1 <= value <= MAX_SIDE else None


def _pair(value: Any) -> Pair | None:
    try:
        height, width, count = _side(value[0]), _side(value[1]), len(value)
    except (TypeError, LookupError):
        return None
    return None if height is None or width is None or count != 2 else (height, width)


def parse_pair(size: Any) -> Pair:
    if (pair := _pair(size)) is None:
        raise KernelError(
            "resize_bilinear's size is a pair (height, width) of whole numbers from 1 to 2**24, such as (224, 224), "
            f"not {shorten(repr(size))}."
        )
    return pair


def parse_pair_or_side(value: Any, argument: str, side: str) -> Pair | int:
    """`side` says what a single number means for this argument."""
    parsed = _side(value) if isinstance(value, int) else _pair(value) or _side(value)
    if parsed is None:
        raise KernelError(
            f"resize's {argument} is a pair (height, width) or {side}, in whole numbers from 1 to 2**24, "
            f"not {shorten(repr(value))}."
        )
    return parsed


def parse_crop(crop: Any) -> Pair:
    parsed = parse_pair_or_side(crop, "crop", "the side of a square")
    return parsed if isinstance(parsed, tuple) else (parsed, parsed)


def resized_sides(image: Tensor, size: Pair | int, crop: Pair | None, name: str) -> Pair:
    """From a shorter side, the longer one is rounded down, as in transformers and torchvision."""
    if isinstance(size, tuple):
        resized = size
    else:
        height, width = image.size(-2), image.size(-1)
        resized = (size, size * width // height) if height <= width else (size * height // width, size)
        if resized[0] > MAX_SIDE or resized[1] > MAX_SIDE:
            raise KernelError(f"With a shorter side of {size}, {name} would be {resized}, and a side is at most 2**24.")
    if crop is not None and (crop[0] > resized[0] or crop[1] > resized[1]):
        raise KernelError(
            f"The crop {crop} does not fit in {name}, which is {resized} once resized. resize does not pad: pass a "
            "larger size or a smaller crop."
        )
    return resized


def parse_scaling(mean: Any, std: Any, channels: int) -> list[float]:
    """Each channel's mean, and then each one's deviation."""
    if mean is None or std is None:
        raise KernelError("resize takes mean and std together. For plain floats from 0 to 1, pass mean=0, std=1.")
    means, deviations = _for_each_channel(mean, "mean", channels), _for_each_channel(std, "std", channels)
    if 0 in deviations:
        raise KernelError(f"resize divides by std, so it cannot have a 0: {deviations}.")
    return means + deviations


def _for_each_channel(given: Any, argument: str, channels: int) -> list[float]:
    values = given
    if not isinstance(values, (tuple, list)):
        values = values.reshape(-1).tolist() if isinstance(values, Tensor | numpy.ndarray) else [values]
    try:
        numbers = [float(value) for value in values if 0 <= value <= 1]
    except (TypeError, ValueError, RuntimeError):
        raise KernelError(
            f"resize's {argument} is a number, or one for each channel, not {shorten(repr(given))}."
        ) from None
    if len(numbers) != len(values):
        raise KernelError(
            f"resize's {argument} is on the scale 0 to 1, not {shorten(repr(given))}. Divide levels by 255."
        )
    if len(numbers) == 1:
        return numbers * channels
    if len(numbers) != channels:
        advice = ' For a grey PIL image, pass image.convert("RGB").' if channels == 1 else ""
        raise KernelError(f"resize's {argument} is for {len(numbers)} channels, and the image has {channels}.{advice}")
    return numbers
