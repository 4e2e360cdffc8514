"""What one run shows of how a call uses its modules."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from kernelscope.call.subject import Subject
from kernelscope.plans.models import Part, parts_of
from kernelscope.results.values import Named

# A subclass with a forward of its own may do anything, as one that includes the activation does.
CONVOLUTIONS = (nn.Conv1d.forward, nn.Conv2d.forward, nn.Conv3d.forward)
NORMS = (nn.BatchNorm2d.forward,)  # all ranks share it


@dataclass
class Structure:
    """`foldable` has the path of the batch norm that takes each convolution's output. `calls` counts each model's."""

    foldable: dict[Named, dict[str, str]] = field(default_factory=dict)
    calls: dict[Named, int] = field(default_factory=dict)
    stores_a_graph: bool = False  # on a module, as an auxiliary loss is


def _is_plain(module: nn.Module, forwards: tuple[Any, ...]) -> bool:
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in vars(module)
    return type(module).forward in forwards and not has_hooks and not hasattr(module, "parametrizations")


def find_structure(subject: Subject) -> Structure:
    calls, pairs = Counter[Part](), list[tuple[Part, Part]]()
    last: list[Any] = [None, None]  # a convolution, and its output

    def after(part: Part, is_convolution: bool, module: nn.Module, args: Any, output: Any) -> None:
        calls[part] += 1
        if is_convolution:
            last[:] = part, output
        elif part.path and args and args[0] is last[1] and not last[1]._version and last[0].model == part.model:
            pairs.append((last[0], part))

    with subject.fresh(exactly=True) as fresh, ExitStack() as hooks:
        for part in parts_of(subject.reached):
            module = part.module
            is_norm = _is_plain(module, NORMS) and not module.training and module.running_mean is not None
            is_convolution = _is_plain(module, CONVOLUTIONS) and not module.training
            if is_norm or is_convolution or not part.path:
                hooks.enter_context(module.register_forward_hook(partial(after, part, is_convolution)))
        fresh.call()
        stored = pytree.tree_leaves([vars(part.module) for part in parts_of(subject.reached)])
        stores_a_graph = torch.is_grad_enabled() and any(torch.is_tensor(each) and each.grad_fn for each in stored)
    of_models = {part.model: count for part, count in calls.items() if not part.path}
    structure = Structure(calls=of_models, stores_a_graph=stores_a_graph)
    for convolution, norm in pairs:
        if calls[convolution] == calls[norm] == 1:
            structure.foldable.setdefault(norm.model, {})[convolution.path] = norm.path
    return structure
