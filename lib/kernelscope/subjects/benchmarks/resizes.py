"""resize_bilinear in each layout, beside each peer in the layout that suits the peer best."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from kernelscope.kernels.resize import resize_bilinear
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.state import thread_count
from kernelscope.results.result import Result
from kernelscope.subjects.benchmarks.races import Races, Rival, thread_counts

Size = tuple[int, int]

RESIZES = (((256, 256), (224, 224)), ((375, 500), (224, 224)), ((1080, 1920), (224, 224)), ((480, 640), (960, 1280)))
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda hwc: hwc.permute(2, 0, 1)[None].contiguous(),
    "channels_last": lambda hwc: hwc[None].permute(0, 3, 1, 2),
    "unsqueezed": lambda hwc: hwc.permute(2, 0, 1)[None],
}

# A peer's call, and how to read what it returns as height by width by channel.
Peer = tuple[Callable[[], Any], Callable[[Any], Any]]


def _torch(hwc: Tensor, size: Size, antialias: bool) -> Peer:
    call = partial(interpolate, LAYOUTS["channels_last"](hwc), size, mode="bilinear", antialias=antialias)
    return call, lambda output: output[0].permute(1, 2, 0)


def _pillow(hwc: Tensor, size: Size) -> Peer:
    from PIL import Image

    return partial(Image.fromarray(hwc.numpy()).resize, size[::-1], Image.Resampling.BILINEAR), numpy.array


def _cykooz(hwc: Tensor, size: Size) -> Peer:
    """It writes into an image that is made once, which spares it an allocation that the others make."""
    import cykooz_resizer as library

    source = library.ImageData(hwc.shape[1], hwc.shape[0], library.PixelType.U8x3, hwc.numpy().tobytes())
    target = library.ImageData(size[1], size[0], library.PixelType.U8x3)
    pool = library.ResizerThreadPool(threads) if (threads := torch.get_num_threads()) > 1 else None
    options = library.ResizeOptions(library.ResizeAlg.convolution(library.FilterType.bilinear), thread_pool=pool)
    call = partial(library.Resizer().resize, source, target, options)
    return call, lambda _: numpy.frombuffer(target.get_buffer(), numpy.uint8).reshape(*size, 3).copy()


def _opencv(hwc: Tensor, size: Size) -> Peer:
    import cv2

    cv2.setNumThreads(torch.get_num_threads())
    return partial(cv2.resize, hwc.numpy(), size[::-1], interpolation=cv2.INTER_LINEAR), numpy.asarray


def _rivals(races: Races, hwc: Tensor, size: Size, antialias: bool, exact: Tensor) -> list[Rival]:
    makers: dict[str, Callable[[Tensor, Size], Peer]] = {"torch": partial(_torch, antialias=antialias)}
    makers |= {"cykooz.resizer": _cykooz, "Pillow": _pillow} if antialias else {"OpenCV": _opencv}
    rivals = []
    for name, make in makers.items():
        try:
            call, read = make(hwc, size)
        except ImportError:
            races.skip(name, "it is not installed: pip install cykooz.resizer opencv-python-headless")
            continue
        # Peers round to a level between their two passes.
        torch.testing.assert_close(torch.as_tensor(read(call())).double(), exact[0].permute(1, 2, 0), rtol=0, atol=2)
        rivals.append(Rival(name, call, own_pool=name in ("cykooz.resizer", "OpenCV")))
    if antialias:  # without it, a large image is not read whole
        words = hwc.view(-1)[: hwc.numel() // 4 * 4].view(torch.float32).abs().clamp_(1, 2).nan_to_num_(1)
        rivals.append(Rival("one read and one write", partial(_read_and_write, words, size), floor=True))
    return rivals


def _read_and_write(words: Tensor, size: Size) -> object:
    return words.sum(), torch.ones(*size, 3, dtype=torch.uint8)


def resizes(antialias: bool, quick: bool = False) -> Result:
    races = Races(f"resize_bilinear {'with' if antialias else 'without'} antialiasing", quick)
    work = list(product(thread_counts(), RESIZES[: 1 if quick else None]))
    with progress_bar(races.subject) as progress:
        for done, (threads, (sides, size)) in enumerate(work, 1):
            hwc = torch.randint(256, (*sides, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
            ours = {
                name: partial(resize_bilinear, lay(hwc), size, antialias=antialias) for name, lay in LAYOUTS.items()
            }
            exact = interpolate(LAYOUTS["contiguous"](hwc).double(), size, mode="bilinear", antialias=antialias)
            with thread_count(threads):
                for call in ours.values():
                    torch.testing.assert_close(call().double(), exact.round(), rtol=0, atol=1)
                races.race("{}×{} to {}×{}".format(*sides, *size), ours, _rivals(races, hwc, size, antialias, exact))
            progress(done / len(work))
    return races.result()
