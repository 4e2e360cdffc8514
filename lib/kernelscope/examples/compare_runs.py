"""What the notebooks on whole models and on two runs study when they are given nothing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kernelscope.api.check import check_layouts
from kernelscope.measure.compare import compare
from kernelscope.results.result import Result


class _Classifier(nn.Module):
    """The start of a usual image model, behind its resize."""

    def __init__(self) -> None:
        super().__init__()
        self.resize = nn.Upsample(128, mode="bilinear")
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.head = nn.Linear(64, 10)

    @torch.no_grad()
    def forward(self, image: Tensor) -> Any:
        return self.head(self.block(self.stem(self.resize(image))).mean((2, 3)))


def classifier() -> tuple[nn.Module, tuple[Tensor]]:
    """An image arrives as decoders give it, height by width by channel, and is made into a batch of one."""
    return _Classifier().eval(), (torch.rand(240, 320, 3).permute(2, 0, 1)[None],)


def runs_around_an_edit() -> tuple[list[Result], list[Result]]:
    """Two runs of one function, around an edit that mends a `view` and drops a needless sort."""

    def before(x: Tensor) -> Tensor:
        return x.view(-1).sort().values[-1]

    def after(x: Tensor) -> Tensor:
        return x.reshape(-1).max()

    x = torch.randn(64, 64)
    a, b = (
        [
            check_layouts(largest, (x,), timing=False, name="largest"),
            compare({"amax": x.amax, "largest": partial(largest, x)}),
        ]
        for largest in (before, after)
    )
    return a, b
