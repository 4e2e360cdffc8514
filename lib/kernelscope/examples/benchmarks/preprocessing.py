"""A bicubic resize, a crop and normalising in one call, beside torch's ops and transformers' image processors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from kernelscope.examples.benchmarks.races import Races, Rival, groups, mean_speed, race_cases
from kernelscope.examples.benchmarks.resizes import LAYOUTS, noise
from kernelscope.kernels.resizing.images import resize
from kernelscope.quantities import format_speed, plural
from kernelscope.results.result import Result

PHOTOGRAPHS = ((375, 500), (640, 480), (1080, 1920))
CROP = 224

# Each side is within a level of the exact result.
LEVELS_APART = 2


@dataclass(frozen=True)
class Recipe:
    """A model's preprocessing, as its preprocessor_config.json gives it."""

    model: str
    processor: str
    shorter_side: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def ours(self, image: Any) -> Callable[[], Tensor]:
        return partial(resize, image, self.shorter_side, filter="bicubic", crop=CROP, mean=self.mean, std=self.std)


CLIP = Recipe(
    "CLIP", "CLIPImageProcessor", 224, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
)
DINOV2 = Recipe("dinov2", "BitImageProcessor", 256, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def _torch_ops(recipe: Recipe, hwc: Tensor) -> Rival:
    """The quickest form that we know: resize in channels_last, crop before converting, and normalise in place."""
    image = LAYOUTS["channels_last"](hwc)
    height, width = (side * recipe.shorter_side // min(hwc.shape[:2]) for side in hwc.shape[:2])
    top, left = (height - CROP) // 2, (width - CROP) // 2
    mean, std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (recipe.mean, recipe.std))

    def call() -> Tensor:
        resized = interpolate(image, (height, width), mode="bicubic", antialias=True)
        kept = resized[..., top : top + CROP, left : left + CROP]
        return kept.to(torch.float32, memory_format=torch.contiguous_format).sub_(mean).div_(std)

    return Rival("torch ops", call)


def _processor(recipe: Recipe, image: Image.Image) -> Rival:
    """transformers' default, which needs torchvision, or else its processor on Pillow. The name says which."""
    import transformers

    name = recipe.processor
    if not find_spec("torchvision") and hasattr(transformers, f"{name}Pil"):
        name += "Pil"
    processor = getattr(transformers, name)(
        size={"shortest_edge": recipe.shorter_side},
        crop_size={"height": CROP, "width": CROP},
        image_mean=recipe.mean,
        image_std=recipe.std,
    )
    return Rival(f"{recipe.model}'s {name}", lambda: processor(image, return_tensors="pt")["pixel_values"])


def _race(races: Races, case: str, recipe: Recipe, images: dict[str, Any], rival: Rival) -> None:
    ours, expected = {name: recipe.ours(image) for name, image in images.items()}, rival.call()
    for call in ours.values():
        torch.testing.assert_close(call(), expected, rtol=0, atol=LEVELS_APART / 255 / min(recipe.std))
    races.race(case, ours, [rival])


def _race_processors(races: Races, case: str, hwc: Tensor) -> None:
    if races.quick:
        races.skip("transformers' processors", "importing them takes too long for a quick run.")
        return
    image = Image.fromarray(hwc.numpy())
    for recipe in (CLIP, DINOV2):
        try:
            rival = _processor(recipe, image)
        except ImportError:
            races.skip("transformers' processors", "it is not installed: pip install transformers")
            return
        _race(races, case, recipe, {"PIL image": [image]}, rival)


def _race_photograph(races: Races, sides: tuple[int, int]) -> None:
    hwc, case = noise(sides), "{}×{}".format(*sides)
    _race(races, case, DINOV2, {name: lay(hwc) for name, lay in LAYOUTS.items()}, _torch_ops(DINOV2, hwc))
    _race_processors(races, case, hwc)


def benchmark_preprocessing(quick: bool = False) -> Result:
    """A resize with a crop and normalising, against torch's ops and transformers' processors."""
    result = race_cases("resize, crop and normalise", PHOTOGRAPHS, _race_photograph, quick)
    return replace(result, summary=" ".join([result.summary, *_at_least(result.rows)]))


def _at_least(rows: list[dict[str, Any]]) -> list[str]:
    """For each thread count, a sentence on each rival against our slowest layout."""
    least: dict[int, dict[str, float]] = {}
    for (threads, rival, _), cases in groups(rows).items():
        speeds = least.setdefault(threads, {})
        speeds[rival] = min(mean_speed(cases), speeds.get(rival, float("inf")))
    return [
        f"On {plural(threads, 'thread')}, in our slowest layout: "
        + ", ".join(f"{format_speed(1 / speed)} than {rival}" for rival, speed in speeds.items())
        + "."
        for threads, speeds in least.items()
    ]
