"""Where the graph is cut between the loss and weights that it depends on. For a probe's own process."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, from_the_top, intercepted, op_name, site_of
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, memory_of

# These pass a tensor's values on without its graph, and those take them out of torch, where they cannot be followed.
DETACHING = ("detach", "detach_", "data", "tensor")
LEAVING = ("numpy", "array", "tolist", "item", "float")

# The gradient of these is 0 everywhere.
FLAT = ("round", "floor", "ceil", "trunc", "sign", "sgn")

# To see whether the loss depends on weights, they are shifted by this much. It then changes by more than that share.
SHIFT, CHANGED = 0.1, 1e-4

Cuts = dict[Site, frozenset[str]]


class Lineage(NamedTuple):
    """The weights that a tensor is computed from, and the op, if there is one, at which their graph ends."""

    weights: frozenset[str]
    cut: Site | None = None
    uncut: frozenset[str] = frozenset()  # those of them that also come by a way without such an op


class _Trace:
    """One run, in which the values of some weights are followed to the losses."""

    def __init__(self, subject: Subject, cuts_the_graph: Callable[[str], bool]) -> None:
        self.subject, self.cuts_the_graph = subject, cuts_the_graph
        self.lineages = WeakIdKeyDictionary()
        self.of_losses: list[Lineage] = []
        self.losses: list[float] = []
        self.left_torch: Lineage | None = None  # the first values that did

    def _site(self, op: Call) -> Site:
        site = site_of(op, self.subject.module_names)
        return site if torch.is_grad_enabled() else replace(site, op="")

    def _follow(self, op: Call) -> Any:
        name, inputs = op_name(op), memory_of((op.args, op.kwargs))
        if name == "backward" and inputs:
            self.losses.append(float(inputs[0].detach().real.sum()))
        given = [self.lineages[tensor] for tensor in inputs if tensor in self.lineages]
        if not given or name.endswith("_like") or name.startswith("new_"):
            return op()
        lineage = Lineage(
            frozenset[str]().union(*(each.weights for each in given)),
            next((each.cut for each in given if each.cut), None),
            frozenset[str]().union(*(each.uncut for each in given)),
        )
        if name == "backward":
            self.of_losses.append(lineage)
        elif name in LEAVING:
            self.left_torch = self.left_torch or lineage._replace(cut=lineage.cut or self._site(op))
        elif self.cuts_the_graph(name):
            lineage = Lineage(lineage.weights, lineage.cut or self._site(op))
        output = op()
        for tensor in filter(is_inexact, memory_of(output)):
            if not (tensor.is_leaf and tensor.requires_grad and any(tensor is each for each in inputs)):
                self.lineages[tensor] = lineage
        return output

    def run(self, paths: Collection[str], shift: float = 0) -> Self:
        with self.subject.knowing(written=self.subject.paths).fresh(exactly=True) as fresh:
            for path in paths:
                weight = fresh.leaves[path]
                self.lineages[weight] = Lineage(frozenset([path]), uncut=frozenset([path]))
                if shift:
                    weight.data += shift * torch.linspace(-1, 2, weight.numel()).view(weight.shape).to(weight)
            with intercepted(self._follow):
                from_the_top(fresh.call)
        return self


def cuts(subject: Subject, starved: Collection[str]) -> Cuts:
    """Of weights that get no gradient, those whose values reach the loss. Under no_grad, the site has no op."""
    trace = partial(_Trace, subject, lambda name: name in DETACHING or not torch.is_grad_enabled())
    seen = trace().run(starved)
    found = {each.cut: each.weights for each in seen.of_losses if each.cut}
    if not found and (left := seen.left_torch) and left.cut:
        shifted = trace().run(left.weights, SHIFT)
        if any(abs(a - b) > CHANGED * abs(a) for a, b in zip(seen.losses[:1], shifted.losses, strict=False)):
            return {left.cut: left.weights}
    return found


def flat_spots(subject: Subject, zeroed: Collection[str]) -> Cuts:
    """Of weights whose gradient is 0, those that reach the losses only through an op that always makes it so."""
    seen = _Trace(subject, lambda name: name in FLAT and torch.is_grad_enabled()).run(zeroed)
    uncut = frozenset[str]().union(*(each.uncut for each in seen.of_losses))
    return {each.cut: each.weights - uncut for each in seen.of_losses if each.cut and each.weights - uncut}
