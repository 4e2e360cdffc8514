"""The models and optimizers of a call, by name, and what a plan remembers of each model's architecture."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from kernelscope.call.fingerprints import digest
from kernelscope.call.walk import Reached
from kernelscope.quantities import plural
from kernelscope.results.values import Named


class Part(NamedTuple):
    """One module of a model."""

    model: Named
    path: str
    module: nn.Module

    @property
    def name(self) -> str:
        return f"{self.model.name}.{self.path}" if self.path else self.model.name


def named_in(reached: Reached) -> dict[str, Any]:
    """Each optimizer, and each module that is no part of another."""
    nodes = reached.of_type((nn.Module, Optimizer))
    inner = {id(child) for node in nodes if isinstance(node.value, nn.Module) for child in node.value.children()}
    return {node.name: node.value for node in reversed(nodes) if id(node.value) not in inner}


def models_in(named: Mapping[str, Any]) -> dict[str, nn.Module]:
    return {name: named[name] for name in sorted(named) if isinstance(named[name], nn.Module)}


def parts_of(reached: Reached) -> Iterator[Part]:
    seen = set()
    for name, model in models_in(named_in(reached)).items():
        for path, module in model.named_modules():
            if id(module) not in seen:
                seen.add(id(module))
                yield Part(Named(name), path, module)


def pattern_of(path: str) -> str:
    """`layers.*.mlp` for `layers.3.mlp`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", path)


def _shapes(module: nn.Module) -> list[tuple[Any, ...]]:
    return [(name, *weight.shape) for name, weight in module.named_parameters(recurse=False)]


def architecture_of(model: nn.Module) -> dict[str, str]:
    """The same for the same architecture, whatever its weights hold."""
    modules = list(model.named_modules())
    layers = [(path, type(module).__name__, _shapes(module)) for path, module in modules]
    count = sum(weight.numel() for weight in model.parameters())
    return {
        "text": f"a {type(model).__name__} of {plural(len(modules), 'module')} and {plural(count, 'parameter')}",
        "layers": digest(layers, 16),
    }
