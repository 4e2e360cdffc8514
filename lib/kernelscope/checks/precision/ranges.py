"""How near each layer's values come to the limits of a 16-bit float, in a float32 run."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.checks.precision.variants import Precision
from kernelscope.engine.recording import one_pass
from kernelscope.engine.trail import Event, Trail

# Lower values are masks, which stand for minus infinity.
MASK = -1e8

FLOAT16 = torch.finfo(torch.float16)


@dataclass
class _Ranges(Trail[None]):
    """For each layer and direction, the largest element and the least mean size among the results of its ops."""

    rows: dict[tuple[str, bool], dict[str, Any]] = field(default_factory=dict)

    def made(self, event: Event[None], tensors: list[Tensor]) -> list[None]:
        site, backward = event.place.site, event.place.backward
        if event.of_output is not None:
            return []
        layer = site.module if site.module and len(self.subject.module_names) > 1 else str(site)
        for tensor in tensors:
            if tensor.is_floating_point() and tensor.numel() and "empty" not in site.op:
                with torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
                    values = tensor.detach().float().nan_to_num(0, 0, 0)
                    sizes = values.masked_fill_(values < MASK, 0).abs_()
                    if count := int(sizes.count_nonzero()):
                        self._add(layer, backward, site.op, float(sizes.max()), float(sizes.sum()) / count)
        return []

    def _add(self, layer: str, backward: bool, op: str, largest: float, mean: float) -> None:
        first = {"check": "range", "layer": layer, "backward": backward, "op": op, "largest": largest, "least": mean}
        row = self.rows.setdefault((layer, backward), first)
        if largest > row["largest"]:
            row |= {"op": op, "largest": largest}
        row["least"] = min(row["least"], mean)
        row["share_of_float16"] = row["largest"] / FLOAT16.max


def ranges(subject: Subject, reference: Precision) -> list[dict[str, Any]]:
    return list(_Ranges(subject).run(reference, one_pass(subject, gradients=True)).rows.values())
