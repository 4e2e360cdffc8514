"""Which values may share memory, and so whether one more alias could ever be noticed."""

import copy
import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import fx, nn

from kernelscope.examples.empty_tensors.executor import nodes


@dataclass(frozen=True)
class Family:
    """Values that may share memory. `last_write` is the position of the last node that may write to one."""

    members: frozenset[fx.Node]
    last_write: int = -1
    given: bool = False  # the caller's or the module's memory
    returned: bool = False
    state: bool = False  # the state that a step starts from
    kept: int = 0  # how many of the next step's states it holds


class Aliases:
    """What the graph itself implies. A step takes a copy, and adds to it the aliases that it makes."""

    def __init__(
        self,
        graph: fx.Graph,
        root: nn.Module,
        states: Collection[fx.Node],
        returned: Collection[fx.Node],
        kept: Collection[fx.Node],
    ) -> None:
        self.order = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.order)}
        self.writes = {node: nodes.written_by(node, root) for node in self.order}
        self._families: dict[fx.Node, Family] = {}
        self.doubtful: dict[fx.Node, fx.Node] = {}  # x[index] is a view or a copy, by what the index turns out to be
        outside: fx.Node | None = None
        for node in self.order[:-1]:
            # Code that the graph does not show may keep its operands, or return memory of its own.
            given = (not nodes.is_call(node) and node not in states) or nodes.is_opaque(node, root)
            writers = [self.position[user] for user in node.users if node in self.writes[user]]
            self._families[node] = Family(
                frozenset([node]),
                last_write=max([*writers, self.position[node] if nodes.is_opaque(node, root) else -1]),
                given=given,
                returned=node in returned,
                state=node in states,
                kept=sum(node is other for other in kept),
            )
            if node.target is operator.getitem and (gather := nodes.as_gather(node)):
                self.doubtful[node] = gather.data
            else:
                for operand in nodes.may_alias(node, root):
                    self.join(node, operand)
            if given:  # two arguments may be one tensor
                self.join(node, outside := outside or node)
        self._at_worst = self.with_views(self.doubtful)._families
        self.needs_dense: dict[fx.Node, bool] = {}
        for node in reversed(self.order[:-1]):
            self.needs_dense[node] = node in returned or any(self._passes_need(node, u, root) for u in node.users)

    def _passes_need(self, node: fx.Node, user: fx.Node, root: nn.Module) -> bool:
        name = nodes.name_of(user)
        if user.op == "output" or name == "contiguous":
            return False
        return name in nodes.NEEDS_DENSE or (self.needs_dense[user] and node in nodes.may_alias(user, root))

    def with_views(self, doubtful: Iterable[fx.Node] = ()) -> "Aliases":
        """A copy, in which these doubtful nodes are views."""
        other = copy.copy(self)
        other._families = dict(self._families)
        for node in doubtful:
            other.join(node, self.doubtful[node])
        return other

    def family(self, node: fx.Node) -> Family:
        return self._families[node]

    def join(self, one: fx.Node, other: fx.Node) -> None:
        a, b = self._families[one], self._families[other]
        if a is not b:
            both = Family(
                a.members | b.members,
                max(a.last_write, b.last_write),
                a.given or b.given,
                a.returned or b.returned,
                a.state or b.state,
                a.kept + b.kept,
            )
            self._families.update(dict.fromkeys(both.members, both))

    def objection(self, node: fx.Node, source: fx.Node) -> str | None:
        """Why `node` must not become an alias of `source`, if it must not."""
        later = [view for view in self.doubtful if self.position[view] > self.position[node]]
        own, other = map((self.with_views(later) if later else self).family, (node, source))
        if (write := max(own.last_write, other.last_write)) > self.position[node]:
            return f"{self.order[write].name} may write later, which would show through an alias"
        for a, b in ((own, other), (other, own)):
            if (a.returned or a.given) and (b.given or b.returned or b.state or b.kept):
                return "the caller could write to one of the two, which would show in the other"
        return None

    def is_written_after(self, node: fx.Node) -> bool:
        return self._at_worst[node].last_write >= self.position[node]

    def writes_between(self, first: fx.Node, last: fx.Node) -> bool:
        between = self.order[self.position[first] + 1 : self.position[last]]
        return any(self.writes[node] for node in between)
