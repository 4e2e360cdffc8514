"""Following a run op by op, forward and backward. For a probe's own process."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, intercepted, site_of
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import memory_of
from kernelscope.call.walk import LIBRARIES
from kernelscope.cells import cite
from kernelscope.engine.observe import Options, observe
from kernelscope.engine.variant import Variant
from kernelscope.errors import shorten

# Watching every op takes this many times as long as a run.
WATCHED_RUNS = 20

# These ask about a tensor and compute nothing.
QUESTIONS = {"shape", "size", "ndim", "dim", "dtype", "device", "stride", "numel", "len", "requires_grad", "grad"}

K = TypeVar("K")


class Place(NamedTuple):
    site: Site
    backward: bool = False
    is_own_backward: bool = False  # the user wrote that backward pass


@dataclass(eq=False)
class Event(Generic[K]):
    """One op, or one node of its backward pass."""

    key: object  # the same in two runs, as long as they take the same path
    place: Place
    inputs: list[K]
    outputs: list[K] = field(default_factory=list)
    forward: object = None  # the key of the op whose backward pass this is
    of_output: str | None = None  # for our own last op on an output, that output's path. Such an op is never a cause


def _of_function(node: Any, site: Site, name: str) -> Place:
    """A custom Function of the user's is known by the line of its own backward pass."""
    code = getattr(getattr(getattr(node, "_forward_cls", None), "backward", None), "__code__", None)
    if code is None or code.co_filename.startswith(LIBRARIES):
        return Place(replace(site, op=name), True)
    return Place(Site(name, site.module, cite(code.co_filename, code.co_firstlineno)), True, True)


@dataclass
class Trail(Generic[K]):
    """The handler of every op. A subclass says what is kept of each tensor."""

    subject: Subject
    events: dict[object, Event[K]] = field(default_factory=dict)
    under_way: Place | None = None
    raised: tuple[Place, str] | None = None  # the last op that raised, which other ops may follow in a `finally`
    counts: Counter[object] = field(default_factory=Counter)
    makers: dict[int, tuple[Site, object]] = field(default_factory=dict)
    _next_output: str | None = None

    def note(self, place: Place | None, *_: object) -> None:
        """An op begins, or with None it has ended."""
        self.under_way = place

    def kept(self, tensors: list[Tensor]) -> list[K]:
        return []

    def made(self, event: Event[K], tensors: list[Tensor]) -> list[K]:
        return self.kept(tensors)

    def make(self, event: Event[K], op: Call) -> Any:
        self.note(event.place)
        try:
            output = op()
        except Exception as error:
            self.raised = event.place, shorten(str(error))
            raise
        self.note(None)
        return output

    def _key(self, what: object) -> object:
        self.counts[what] += 1
        return what, self.counts[what]

    def __call__(self, op: Call) -> Any:
        inputs = memory_of((op.args, op.kwargs))
        if torch._C._current_graph_task_id() != -1:  # inside a backward pass, whose nodes are followed by hooks
            return op()
        site = site_of(op, self.subject.module_names)
        if site.op.startswith("is_"):
            return op()
        for tensor in inputs:  # a custom Function makes its node outside any op
            maker, key = self.makers.get(id(tensor), (site, None))
            self._follow(tensor, maker, key, by_node_name=True)
        writes = site.op.endswith("_") or site.op == "setitem" or "out" in op.kwargs
        if not writes and site.op in QUESTIONS:
            return self.make(Event(None, Place(site), []), op)
        key = self._key(site)
        path, self._next_output = self._next_output, None
        event = self.events[key] = Event(key, Place(site), self.kept(inputs), of_output=path)
        output = self.make(event, op)
        made = memory_of(output) + (inputs if writes else [])
        event.outputs = self.made(event, made)
        for tensor in made:
            self.makers[id(tensor)] = site, key
            self._follow(tensor, site, key)
        return output

    def _follow(self, tensor: Tensor, site: Site, key: object, *, by_node_name: bool = False) -> None:
        """One op may make several nodes, and those of earlier ops have their hooks already."""
        nodes: list[Any] = [tensor.grad_fn]
        while nodes:
            node = nodes.pop()
            if node and node.next_functions and "place" not in node.metadata:
                name = re.sub(r"Backward\d*$", "", node.name())
                place = node.metadata["place"] = _of_function(node, site, name) if by_node_name else Place(site, True)
                node.register_prehook(partial(self.note, place))
                node.register_hook(partial(self._after_node, place, self._key((key, name)), key))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _after_node(self, place: Place, key: object, forward: object, made: Any, incoming: Any) -> None:
        self.note(None)
        event = self.events[key] = Event(key, place, self.kept(memory_of(incoming)), forward=forward)
        event.outputs = self.made(event, memory_of(made))

    def _expect_output(self, path: str) -> None:
        self._next_output = path

    def run(self, variant: Variant, options: Options) -> Self:
        options = replace(options, around=partial(intercepted, self), on_output=self._expect_output)
        seen = observe(self.subject, variant, options)
        if not self.under_way and self.raised and self.raised[1] in seen.error:
            self.under_way = self.raised[0]
        return self
