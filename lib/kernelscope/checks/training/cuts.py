"""Where the graph is cut between the loss and weights that it depends on. For a probe's own process."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, from_the_top, intercepted, op_name, site_of
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, memory_of

# These pass a tensor's values on without its graph.
DETACHING = ("detach", "detach_", "data", "tensor")


class Lineage(NamedTuple):
    """The weights that a tensor is computed from, and the op, if there is one, at which their graph ends."""

    weights: frozenset[str]
    cut: Site | None = None


def cuts(subject: Subject, starved: Collection[str]) -> dict[Site, frozenset[str]]:
    """Of weights that get no gradient, those whose values reach the loss. Under no_grad, the site has no op."""
    lineages = WeakIdKeyDictionary()
    found: dict[Site, frozenset[str]] = {}

    def follow(op: Call) -> Any:
        name, inputs = op_name(op), memory_of((op.args, op.kwargs))
        given = [lineages[tensor] for tensor in inputs if tensor in lineages]
        if not given or name.endswith("_like") or name.startswith("new_"):
            return op()
        weights = frozenset[str]().union(*(each.weights for each in given))
        cut = next((each.cut for each in given if each.cut), None)
        if name == "backward" and cut:
            found[cut] = weights
        elif not cut and (name in DETACHING or not torch.is_grad_enabled()):
            site = site_of(op, subject.module_names)
            cut = site if torch.is_grad_enabled() else Site("", site.module, site.source, site.library)
        output = op()
        for tensor in filter(is_inexact, memory_of(output)):
            if not (tensor.is_leaf and tensor.requires_grad and any(tensor is each for each in inputs)):
                lineages[tensor] = Lineage(weights, cut)
        return output

    with subject.fresh(exactly=True) as fresh:
        lineages.update({fresh.leaves[path]: Lineage(frozenset([path])) for path in starved})
        with intercepted(follow):
            from_the_top(fresh.call)
    return found
