"""What the notebook on two runs compares when it is given none."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kernelscope.api.check import check_layouts
from kernelscope.measure.compare import compare
from kernelscope.results.result import Result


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
            replace(compare({"amax": x.amax, "largest": partial(largest, x)}), subject="speed"),
        ]
        for largest in (before, after)
    )
    return a, b
