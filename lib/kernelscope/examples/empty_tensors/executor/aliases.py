"""Which values may share memory, and so whether one more alias could ever be noticed."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import fx

from kernelscope.examples.empty_tensors.executor import nodes


@dataclass(frozen=True)
class Family:
    """Values that may share memory."""

    members: frozenset[fx.Node]
    given: bool  # the caller's memory
    returned: bool
    state: bool  # the state that a step starts from
    kept: int  # how many of the next step's states it holds


class Aliases:
    """It starts with what the graph itself implies. A step adds the aliases that it makes."""

    def __init__(
        self, graph: fx.Graph, states: Collection[fx.Node], returned: Collection[fx.Node], kept: list[fx.Node]
    ) -> None:
        self._families: dict[fx.Node, Family] = {}
        outside: fx.Node | None = None
        for node in list(graph.nodes)[:-1]:
            given = not nodes.is_call(node) and node not in states
            self._families[node] = Family(frozenset([node]), given, node in returned, node in states, kept.count(node))
            if nodes.name_of(node) in nodes.MAY_ALIAS:
                self.join(node, node.all_input_nodes[0])
            if given:  # two arguments may be one tensor
                self.join(node, outside := outside or node)

    def family(self, node: fx.Node) -> Family:
        return self._families[node]

    def join(self, one: fx.Node, other: fx.Node) -> None:
        a, b = self._families[one], self._families[other]
        if a is not b:
            both = Family(
                a.members | b.members, a.given or b.given, a.returned or b.returned, a.state or b.state, a.kept + b.kept
            )
            self._families.update(dict.fromkeys(both.members, both))

    def objection(self, node: fx.Node, source: fx.Node) -> str | None:
        """Why `node` must not become an alias of `source`, if it must not."""
        own, other = self.family(node), self.family(source)
        for a, b in ((own, other), (other, own)):
            if (a.returned or a.given) and (b.given or b.returned or b.state or b.kept):
                return "the caller could write to one of the two, which would show in the other"
        return None
