"""Two real models as cases, downloaded on first use: `kernelscope investigate benchmarks/models.py:resnet`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForImageClassification

import kernelscope as ks

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

Built = tuple[Callable[..., Tensor], tuple[Any, ...]]


@cache
def _loaded(kind: Any, name: str) -> Any:
    return kind.from_pretrained(name).eval()


def resnet() -> Built:
    """A 1080p image as a decoder gives it, through an antialiased resize and normalisation."""
    model = _loaded(AutoModelForImageClassification, "microsoft/resnet-50")

    @torch.no_grad()
    def classify(image: Tensor) -> Tensor:
        small = functional.interpolate(image, (224, 224), mode="bilinear", antialias=True)
        return model((small / 255 - MEAN) / DEVIATION).logits

    return classify, (torch.randint(256, (1080, 1920, 3), dtype=torch.uint8).permute(2, 0, 1)[None],)


def resnet_repaired() -> Built:
    classify, (image,) = resnet()
    return classify, (ks.repair_strides(image),)


def decode_step() -> Built:
    """One token at batch 1, after 64 tokens of context."""
    model = _loaded(AutoModelForCausalLM, "distilbert/distilgpt2")
    with torch.no_grad():
        past = model(torch.arange(64)[None]).past_key_values

    @torch.no_grad()
    def step(token: Tensor, past: Any) -> Tensor:
        return model(token, past_key_values=past).logits

    return step, (torch.tensor([[64]]), past)
