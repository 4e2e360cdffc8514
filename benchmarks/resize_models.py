"""Whether dinov2-small and resnet-50 answer alike from ks.kernels.resize and from their own image processors.

Give it photographs, or folders to search for them. It exits with 1 if any photograph gets another answer.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

import kernelscope as ks

MIN_COSINE = 0.999
SUFFIXES = (".jpg", ".jpeg", ".png")


@dataclass(frozen=True)
class Model:
    name: str
    kind: str  # transformers' class
    processor: str


MODELS = (
    Model("facebook/dinov2-small", "AutoModel", "BitImageProcessor"),
    Model("microsoft/resnet-50", "AutoModelForImageClassification", "ConvNextImageProcessor"),
)


def load_processor(model: Model) -> Any:
    """transformers' default, which needs torchvision, or else its processor on Pillow."""
    name = model.processor
    if not transformers.utils.is_torchvision_available() and hasattr(transformers, f"{name}Pil"):
        name += "Pil"
    return getattr(transformers, name).from_pretrained(model.name)


def our_pixels(processor: Any, photo: Image.Image) -> Tensor:
    side = processor.size["shortest_edge"]
    if crop_pct := getattr(processor, "crop_pct", None):  # ConvNeXt's size is that of the crop
        side, crop = int(side / crop_pct), side
    else:
        crop = (processor.crop_size["height"], processor.crop_size["width"])
    filter = Image.Resampling(processor.resample).name.lower()
    return ks.kernels.resize(
        [photo], side, filter=filter, crop=crop, mean=processor.image_mean, std=processor.image_std
    )


def compare(model: Model, paths: list[Path]) -> bool:
    processor, network = load_processor(model), getattr(transformers, model.kind).from_pretrained(model.name).eval()
    print(f"\n{model.name}, against {type(processor).__name__}\n")
    print("| photograph | size | most levels apart | cosine | same top answer |\n| --- | --- | --- | --- | --- |")
    cosines, agreed = [], 0
    for path in paths:
        with Image.open(path) as file:
            photo = file.convert("RGB")
        pixels = torch.cat([our_pixels(processor, photo), processor(photo, return_tensors="pt")["pixel_values"]])
        levels = ((pixels[0] - pixels[1]).abs().amax((1, 2)) * 255 * torch.tensor(processor.image_std)).max()
        with torch.inference_mode():
            output = network(pixel_values=pixels)
        classifies = "logits" in output
        ours, theirs = output.logits if classifies else output.pooler_output
        cosines.append(torch.cosine_similarity(ours, theirs, dim=0).item())
        same_top = bool(ours.argmax() == theirs.argmax())
        agreed += same_top if classifies else cosines[-1] > MIN_COSINE
        answer = ("yes" if same_top else "no") if classifies else ""
        print(f"| {path.name} | {photo.height}×{photo.width} | {levels:.0f} | {cosines[-1]:.5f} | {answer} |")
    print(f"\n{agreed} of {len(paths)} agree. The least cosine is {min(cosines):.5f}.")
    return agreed == len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path, nargs="+")
    paths = []
    for given in parser.parse_args().photographs:
        if not given.exists():
            parser.error(f"{given} does not exist")
        paths += (
            sorted(path for path in given.rglob("*") if path.suffix.lower() in SUFFIXES) if given.is_dir() else [given]
        )
    if not paths:
        parser.error(f"no file there ends in {', '.join(SUFFIXES)}")
    verdicts = [compare(model, paths) for model in MODELS]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
