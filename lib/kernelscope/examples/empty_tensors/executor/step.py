"""One step: a decision for each node of the graph, by rules that are tried in a given order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from kernelscope.errors import describe_exception
from kernelscope.examples.empty_tensors.executor import memory, nodes
from kernelscope.examples.empty_tensors.executor.aliases import Aliases
from kernelscope.examples.empty_tensors.executor.decisions import Action, Decision, MissingBufferError
from kernelscope.examples.empty_tensors.executor.memory import Absent, Deferred
from kernelscope.kernels.gather.select import INDEX_TYPES, check_bounds, is_identity

# Upstream reads no longer index than this, which bounds what a failed test for identity can cost.
MAX_IDENTITY_LENGTH = 10_240

ORDERS = {
    "fixed": ("empty", "skip_reorder", "skip_gather", "cache_append", "in_place_concat"),
    "old": ("skip_reorder", "skip_gather", "cache_append", "in_place_concat", "empty"),
}


@dataclass(frozen=True)
class Ruling:
    """A rule's answer when it settles the node. One that declines gives its reason, or None if it has no bearing."""

    value: Any
    action: Action
    reason: str
    saved_bytes: int = 0


class Interpreter(fx.Interpreter):
    """`env` holds a tensor for each node that has memory, and only a shape for a node that was empty."""

    def __init__(
        self,
        root: fx.GraphModule,
        aliases: Aliases,
        *,
        number: int,
        order: str,
        caches: Mapping[fx.Node, fx.Node],
        rooms: Mapping[fx.Node, Tensor],
        aliased_before: set[str],
    ) -> None:
        super().__init__(root)
        self.extra_traceback = False
        self.aliases, self.number, self.aliased_before = aliases, number, aliased_before
        self.rules: list[Callable[[fx.Node], Ruling | str | None]] = [getattr(self, name) for name in ORDERS[order]]
        self.caches = caches  # from the concat that extends a state to that state
        self.rooms = dict(rooms)  # from a node to the larger buffer that its value is the start of
        self.given_shapes: dict[fx.Node, object] = {}
        self.decisions: list[Decision] = []

    def run_node(self, n: fx.Node) -> Any:
        if not nodes.is_call(n):
            value = super().run_node(n)
            if n.op == "output":
                return value
            self.given_shapes[n] = getattr(value, "shape", None)
            if not memory.is_empty(value):
                return value
            outcome = Ruling(Absent.like(value), "empty", "it has no elements, so it gets no buffer")
        else:
            try:
                outcome = self._decide(n)
            except Exception as error:
                reason = str(error) if isinstance(error, MissingBufferError) else describe_exception(error)
                self.decisions.append(Decision(self.number, n.name, "fails", reason))
                raise
        shape = tuple(outcome.value.shape) if isinstance(outcome.value, Tensor | Absent | Deferred) else None
        self.decisions.append(Decision(self.number, n.name, outcome.action, outcome.reason, outcome.saved_bytes, shape))
        return outcome.value

    def _decide(self, node: fx.Node) -> Ruling:
        reasons = []
        for rule in self.rules:
            if isinstance(answer := rule(node), Ruling):
                return answer
            reasons += [answer] if answer else []
        if node.name in self.aliased_before:
            reasons.append("the last step's alias is dropped for a buffer of its own")
        if deferred := self._defer(node):
            return Ruling(deferred, "run", f"it waits for {next(iter(node.users)).name}, to write into that buffer")
        value = self._run_with_room(node)
        if value is None:
            value = super().run_node(node)
        if memory.is_empty(value):
            return Ruling(Absent.like(value), "empty", "it ran, and its output has no elements")
        return Ruling(value, "run", "; ".join(reasons) or "no rule applies")

    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        return fx.node.map_arg(args, self._operand)

    def _operand(self, node: fx.Node) -> Any:
        """What torch is given. For an absent buffer that is a tensor with no elements, which is only a shape."""
        value = self.env[node]
        return value.realise() if isinstance(value, Absent | Deferred) else value

    def _buffer(self, producer: fx.Node, reader: fx.Node) -> Tensor:
        value = self.env[producer]
        if isinstance(value, Absent):
            raise MissingBufferError(
                f"{reader.name} asked for the buffer of {producer.name}, which was skipped as empty and has none. "
                'The order "fixed" tests for an empty output first.'
            )
        assert isinstance(value, Tensor)
        return value

    def _is_dense(self, node: fx.Node) -> bool:
        return isinstance(self.env[node], Absent) or memory.is_dense(self.env[node])

    def _gather(self, node: fx.Node) -> nodes.Gather | None:
        gather = nodes.as_gather(node)
        if not (gather and self._is_dense(gather.data) and self._is_dense(gather.indices)):
            return None
        data, index = self.env[gather.data], self.env[gather.indices]
        valid = index.dtype in INDEX_TYPES and -len(data.shape) <= gather.dim < len(data.shape)
        return gather._replace(dim=gather.dim % len(data.shape)) if valid else None

    def empty(self, node: fx.Node) -> Ruling | None:
        absent = [self.env[operand] for operand in node.all_input_nodes if isinstance(self.env[operand], Absent)]
        if not absent or (nodes.as_concat(node) and len(absent) < len(node.all_input_nodes)):
            return None
        if (gather := self._gather(node)) and isinstance(index := self.env[gather.indices], Tensor):
            length = self.env[gather.data].shape[gather.dim]
            check_bounds(index, length, node.name)
        if gather or nodes.as_concat(node) or nodes.name_of(node) in nodes.REORDERS:
            # These only move elements, so torch checks and shapes them at no cost. The skips must never get them.
            value = super().run_node(node)
            if not memory.is_empty(value):
                return Ruling(value, "run", "an operand is empty")
            output: Absent | None = Absent.like(value)
        else:
            output = memory.empty_output(node, self.env)
        if output is None:
            return None
        return Ruling(output, "empty", "its output has no elements, so it gets no buffer")

    def skip_reorder(self, node: fx.Node) -> Ruling | str | None:
        name, source = nodes.name_of(node), node.args[0] if node.args else None
        if name not in nodes.REORDERS or not isinstance(source, fx.Node) or not self._is_dense(source):
            return None
        if name != "clone":
            # torch itself returns the input when nothing changes, so its own answer is the test.
            before = self._operand(source)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            after = getattr(self, node.op)(node.target, (before, *args[1:]), kwargs)
            if after is before:
                return Ruling(self._buffer(source, node), "skip reorder", "its input is as asked, and torch skips too")
            return None if memory.is_empty(after) else Ruling(after, "run", "it has to convert or copy its input")
        if node.kwargs.get("memory_format", torch.preserve_format) is not torch.preserve_format:
            return "it names a memory format"
        return self._alias(node, source, "skip reorder", "a copy would change neither layout nor type")

    def skip_gather(self, node: fx.Node) -> Ruling | str | None:
        if not (gather := self._gather(node)):
            return None
        shape, length = self.env[gather.indices].shape, self.env[gather.data].shape[gather.dim]
        if len(shape) != 1:
            return f"the index has rank {len(shape)}, not 1"
        if shape[0] != length:
            return f"the index picks {shape[0]:,} from an axis of {length:,}"
        if length > MAX_IDENTITY_LENGTH:
            return f"an index of over {MAX_IDENTITY_LENGTH:,} entries is not tested"
        if not is_identity(self._buffer(gather.indices, node), length):
            return "the index is not the identity"
        return self._alias(node, gather.data, "skip gather", "the index is the identity")

    def _alias(self, node: fx.Node, source: fx.Node, action: Action, reason: str) -> Ruling | str:
        value = self._buffer(source, node)
        if objection := self.aliases.objection(node, source):
            return f"{reason}, but {objection}"
        if not value.is_contiguous() and (self.aliases.family(node).returned or not memory.is_row_major(value)):
            return f"{reason}, but its input has other strides than its result would"
        self.aliases.join(node, source)
        if source in self.rooms:
            self.rooms[node] = self.rooms[source]
        return Ruling(value, action, reason, value.nbytes)

    def _concat(self, node: fx.Node) -> nodes.Concat | None:
        concat = nodes.as_concat(node)
        if concat and memory.joined_shape([self.env[part] for part in concat.parts], concat.dim):
            return concat._replace(dim=concat.dim % len(self.env[concat.parts[0]].shape))
        return None

    def cache_append(self, node: fx.Node) -> Ruling | str | None:
        if node not in self.caches or not (concat := self._concat(node)):
            return None
        first, *steps = concat.parts
        past = self.env[first]
        if isinstance(past, Absent):
            return "the past is empty"
        if past.shape != self.given_shapes[self.caches[node]]:
            return "the beam count changed"
        length = sum(self.env[part].shape[concat.dim] for part in concat.parts)
        if first not in self.rooms or self.rooms[first].shape[concat.dim] < length:
            return "there is no spare capacity"
        self.rooms[node] = self.rooms[first]
        self.aliases.join(node, first)
        value = self._fill(self.rooms[node], steps, concat.dim, start=past.shape[concat.dim])
        return Ruling(value, "cache append", "the step fits in the spare capacity after the past", past.nbytes)

    def in_place_concat(self, node: fx.Node) -> Ruling | str | None:
        if not nodes.as_concat(node) or node in self.caches:
            return None
        if not (concat := self._concat(node)):
            return "its parts differ in type or shape, or are all empty"
        values = [self.env[part] for part in concat.parts]
        waiting = [part.name for part in concat.parts if isinstance(self.env[part], Deferred)]
        if not waiting:
            return "none of its parts can be computed straight into it"
        if not all(memory.is_row_major(value) for value in values if isinstance(value, Tensor)):
            return "a part has another layout"
        output = memory.allocate(values, concat.dim, spare=False)
        saved = sum(value.nbytes for value in values if isinstance(value, Deferred))
        reason = f"{', '.join(waiting)} wrote straight into it"
        return Ruling(self._fill(output, concat.parts, concat.dim), "in-place concat", reason, saved)

    def _fill(self, buffer: Tensor, parts: Sequence[fx.Node], dim: int, start: int = 0) -> Tensor:
        for value in (self.env[part] for part in parts):
            slot, start = buffer.narrow(dim, start, value.shape[dim]), start + value.shape[dim]
            if isinstance(value, Deferred):
                value.realise(slot)
            elif not isinstance(value, Absent):
                slot.copy_(value)
        return buffer if start == buffer.shape[dim] else buffer.narrow(dim, 0, start)

    def _defer(self, node: fx.Node) -> Deferred | None:
        """A pointwise op whose one reader is a concat runs there."""
        op, (user, *others) = nodes.WITH_OUT.get(nodes.name_of(node)), [*node.users] or [node]
        if not op or node.kwargs or others or user in self.caches or not (concat := nodes.as_concat(user)):
            return None
        if concat.parts.count(node) != 1:
            return None
        return Deferred.of(op, self.map_nodes_to_values(node.args, node))

    def _run_with_room(self, node: fx.Node) -> Tensor | None:
        """A cache's concat, or the gather just before it, runs into a buffer that later steps can append to."""
        if node in self.caches and (concat := self._concat(node)):
            self.rooms[node] = memory.allocate([self.env[part] for part in concat.parts], concat.dim, spare=True)
            return self._fill(self.rooms[node], concat.parts, concat.dim)
        gather, (user, *others) = self._gather(node), [*node.users] or [node]
        if not gather or others or self.caches.get(user) is not gather.data or gather.data not in self.rooms:
            return None
        data, index, room = self.env[gather.data], self.env[gather.indices], self.rooms[gather.data]
        if not isinstance(index, Tensor) or index.shape != (data.shape[gather.dim],):
            return None
        check_bounds(index, len(index), node.name)
        self.rooms[node] = torch.empty_like(room)
        start = self.rooms[node][tuple(map(slice, data.shape))]
        return torch.index_select(data, gather.dim, index.to(data.device), out=start)
