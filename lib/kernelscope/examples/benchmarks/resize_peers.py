"""Other libraries' resizes, each given an RGB image in the form that suits it best."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

Size = tuple[int, int]

# A peer's call, and how to read what it returns as height by width by channel.
Peer = tuple[Callable[[], Any], Callable[[Any], Any]]
Maker = Callable[[Tensor, Size, str], Peer]

WITH_OWN_THREADS = ("cykooz.resizer", "OpenCV", "pic-scale")
INSTALL = "pip install cykooz.resizer opencv-python-headless pic-scale"


def _torch(hwc: Tensor, size: Size, filter: str, antialias: bool = True) -> Peer:
    call = partial(interpolate, hwc[None].permute(0, 3, 1, 2), size, mode=filter, antialias=antialias)
    return call, lambda output: output[0].permute(1, 2, 0)


def _pillow(hwc: Tensor, size: Size, filter: str) -> Peer:
    return partial(Image.fromarray(hwc.numpy()).resize, size[::-1], Image.Resampling[filter.upper()]), numpy.array


def _cykooz(hwc: Tensor, size: Size, filter: str) -> Peer:
    """It writes into an image that is made once, which spares it an allocation that the others make."""
    import cykooz_resizer as library

    source = library.ImageData(hwc.shape[1], hwc.shape[0], library.PixelType.U8x3, hwc.numpy().tobytes())
    target = library.ImageData(size[1], size[0], library.PixelType.U8x3)
    pool = library.ResizerThreadPool(threads) if (threads := torch.get_num_threads()) > 1 else None
    kind = getattr(library.FilterType, {"bicubic": "catmull_rom", "lanczos": "lanczos3"}.get(filter, filter))
    options = library.ResizeOptions(library.ResizeAlg.convolution(kind), thread_pool=pool)
    call = partial(library.Resizer().resize, source, target, options)
    return call, lambda _: numpy.frombuffer(target.get_buffer(), numpy.uint8).reshape(*size, 3).copy()


def _pic_scale(hwc: Tensor, size: Size, filter: str) -> Peer:
    """Its weights are computed once, in a plan. It takes and gives only PIL images, which costs it two copies."""
    import pic_scale

    image, kind = Image.fromarray(hwc.numpy()), getattr(pic_scale.Resampling, filter.upper())
    plan = pic_scale.Plan(image.size, size[::-1], kind, "RGB", workers=torch.get_num_threads())
    return partial(plan.resize, image), numpy.array


def _opencv(hwc: Tensor, size: Size, filter: str) -> Peer:
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    return partial(cv2.resize, hwc.numpy(), size[::-1], interpolation=cv2.INTER_LINEAR), numpy.asarray


_ANTIALIASED: dict[str, Maker] = {"torch": _torch, "cykooz.resizer": _cykooz, "Pillow": _pillow}

# By filter and antialiasing. OpenCV does not antialias these filters, and pic-scale's bilinear is another filter.
PEERS: dict[tuple[str, bool], dict[str, Maker]] = {
    ("bilinear", False): {"torch": partial(_torch, antialias=False), "OpenCV": _opencv},
    ("bilinear", True): _ANTIALIASED,
    ("bicubic", True): _ANTIALIASED | {"pic-scale": _pic_scale},
    ("lanczos", True): _ANTIALIASED | {"pic-scale": _pic_scale},
}
