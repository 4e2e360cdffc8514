"""Our resize in each layout, beside each peer in the layout that suits the peer best."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from kernelscope.errors import UsageError
from kernelscope.examples.benchmarks import resize_peers
from kernelscope.examples.benchmarks.races import Races, Rival, mean_speed, race_cases
from kernelscope.examples.benchmarks.resize_peers import Size
from kernelscope.kernels.resizing.images import resize, resize_bilinear
from kernelscope.quantities import format_speed, join_words, plural
from kernelscope.results.result import Result

FULL_HD = ((1080, 1920), (224, 224))
RESIZES = (((256, 256), (224, 224)), ((375, 500), (224, 224)), FULL_HD, ((480, 640), (960, 1280)))
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": lambda hwc: hwc.permute(2, 0, 1)[None].contiguous(),
    "channels_last": lambda hwc: hwc[None].permute(0, 3, 1, 2),
    "unsqueezed": lambda hwc: hwc.permute(2, 0, 1)[None],
}


def noise(sides: Size) -> Tensor:
    """Height by width by channel, and too grey to overshoot, which libraries clip in different orders."""
    return torch.randint(80, 176, (*sides, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _case(sides: Size, size: Size) -> str:
    return "{}×{} to {}×{}".format(*sides, *size)


def _in_floats(hwc: Tensor, size: Size, filter: str, antialias: bool) -> Tensor:
    """What every resize is checked against, as height by width by channel."""
    if not antialias:
        return interpolate(LAYOUTS["contiguous"](hwc).double(), size, mode=filter)[0].permute(1, 2, 0)
    planes = [Image.fromarray(plane.float().numpy()) for plane in hwc.unbind(2)]
    resized = [numpy.asarray(plane.resize(size[::-1], Image.Resampling[filter.upper()])) for plane in planes]
    return torch.from_numpy(numpy.dstack(resized)).double()


def _rivals(races: Races, hwc: Tensor, size: Size, filter: str, antialias: bool, exact: Tensor) -> list[Rival]:
    rivals = []
    for name, make in resize_peers.PEERS[filter, antialias].items():
        try:
            call, read = make(hwc, size, filter)
        except ImportError:
            races.skip(name, f"it is not installed: {resize_peers.INSTALL}")
            continue
        try:
            output = read(call())
        except (NotImplementedError, ValueError):  # as older torch has no Lanczos
            races.skip(name, f"this version has no {filter} filter.")
            continue
        if name == "pic-scale":  # it weighs pixels a little differently, above all at the edges
            assert (torch.as_tensor(output) - exact).abs().mean() < 1, "pic-scale is a level off on average"
        else:  # peers round to a level between their two passes
            torch.testing.assert_close(torch.as_tensor(output).double(), exact, rtol=0, atol=2)
        rivals.append(Rival(name, call, own_pool=name in resize_peers.WITH_OWN_THREADS))
    if antialias and filter == "bilinear":  # without antialiasing, a large image is not read whole
        words = hwc.view(-1)[: hwc.numel() // 4 * 4].view(torch.float32).abs().clamp_(1, 2).nan_to_num_(1)
        rivals.append(Rival("one read and one write", partial(_read_and_write, words, size), floor=True))
    return rivals


def _read_and_write(words: Tensor, size: Size) -> object:
    return words.sum(), torch.ones(*size, 3, dtype=torch.uint8)


def _against_the_fastest(rows: list[dict[str, Any]]) -> list[str]:
    """For each thread count, a sentence on the geometric mean over each case's fastest peer."""
    hardest: dict[int, dict[str, dict[str, dict[str, Any]]]] = {}
    for row in sorted((row for row in rows if not row["floor"]), key=lambda row: row["ratio"]):
        hardest.setdefault(row["threads"], {}).setdefault(row["ours"], {})[row["case"]] = row
    sentences = []
    for threads, layouts in sorted(hardest.items()):
        speeds = [f"{format_speed(1 / mean_speed(list(layouts[name].values())))} ({name})" for name in LAYOUTS]
        sentences.append(f"Against each case's fastest peer on {plural(threads, 'thread')}: {join_words(speeds)}.")
    return sentences


def _planar_against_opencv(rows: list[dict[str, Any]]) -> list[str]:
    """OpenCV reads a third as many rows, since its image is interleaved. That makes this our hardest case."""
    return [
        f"Planar 1080p against OpenCV on {plural(row['threads'], 'thread')}: {format_speed(row['ratio'])}."
        for row in rows
        if (row["case"], row["ours"], row["rival"]) == (_case(*FULL_HD), "contiguous", "OpenCV")
    ]


def benchmark_resizes(antialias: bool, quick: bool = False, filter: str = "bilinear") -> Result:
    """`resize` in each layout, against each peer that is installed."""
    if (filter, antialias) not in resize_peers.PEERS:
        raise UsageError(f"Only these pairs of filter and antialias have peers: {list(resize_peers.PEERS)}.")
    function = resize_bilinear if filter == "bilinear" else partial(resize, filter=filter)
    subject = "resize_bilinear" if filter == "bilinear" else f"{filter} resize"

    def race_case(races: Races, case: tuple[Size, Size]) -> None:
        hwc, size = noise(case[0]), case[1]
        ours = {name: partial(function, lay(hwc), size, antialias=antialias) for name, lay in LAYOUTS.items()}
        exact = _in_floats(hwc, size, filter, antialias)
        for call in ours.values():
            torch.testing.assert_close(call()[0].permute(1, 2, 0).double(), exact.round(), rtol=0, atol=1)
        races.race(_case(*case), ours, _rivals(races, hwc, size, filter, antialias, exact))

    result = race_cases(f"{subject} {'with' if antialias else 'without'} antialiasing", RESIZES, race_case, quick)
    sentences = [result.summary, *_against_the_fastest(result.rows), *_planar_against_opencv(result.rows)]
    return replace(result, summary=" ".join(sentences))
