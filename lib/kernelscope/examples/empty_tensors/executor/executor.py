"""A traced function, run step after step, with the state that it carries between them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from kernelscope.errors import UsageError, unknown_name
from kernelscope.examples.empty_tensors.executor import nodes
from kernelscope.examples.empty_tensors.executor.aliases import Aliases
from kernelscope.examples.empty_tensors.executor.decisions import Decision
from kernelscope.examples.empty_tensors.executor.step import ORDERS, Interpreter

T = TypeVar("T")


class Executor:
    """Runs `fn` without gradients, skipping the nodes that this step's shapes and indices make needless.

    `state` names the arguments that carry over from step to step, with their first values. `fn` returns their next
    values after its own outputs, and the executor keeps those. `order="old"` tries the skips before the test for an
    empty output, and so fails on an empty producer.

    `fn` must write to nothing. It is refused unless `nodes` lists all its ops, and torch.fx takes `x += y` for `x + y`.

    >>> def decode(past, beams, token):
    ...     present = torch.cat([past.index_select(0, beams), token], 1)
    ...     return present.sum(1), present
    >>> run = Executor(decode, state={"past": torch.empty(2, 0)})
    >>> for _ in range(2):
    ...     output = run(torch.tensor([0, 1]), torch.ones(2, 1))
    >>> [(decision.action, decision.saved_bytes) for decision in run.decisions if decision.step == 1]
    [('skip gather', 8), ('cache append', 8), ('run', 0)]
    """

    def __init__(
        self, fn: Callable[..., Any], *, state: Mapping[str, Tensor] | None = None, order: str = "fixed"
    ) -> None:
        if str(order) not in ORDERS:
            raise unknown_name("order", str(order), ORDERS)
        self.order = order  # it may change between steps
        self._root = fx.symbolic_trace(fn)
        self.graph = self._root.graph
        if unknown := next((node for node in self.graph.nodes if not nodes.is_known(node)), None):
            raise UsageError(f"The executor does not know what {unknown.name} does to memory.")
        self._inputs = {str(node.target): node for node in self.graph.nodes if node.op == "placeholder"}
        self._state = {name: value.detach().clone() for name, value in (state or {}).items()}
        outputs: list[fx.Node] = pytree.tree_leaves(next(reversed(self.graph.nodes)).args[0])
        returned, self._kept = self._split(outputs)
        states = [self._inputs[name] for name in self._state]
        self._new_aliases = partial(Aliases, self.graph, states, returned, list(self._kept.values()))
        self._caches = {node: self._inputs[name] for name, node in self._kept.items() if self._extends(node, name)}
        self._rooms: dict[fx.Node, Tensor] = {}
        self._aliased: set[str] = set()
        self._steps = 0
        # One for each step and each node that computes something or is empty, those of a failed step included.
        self.decisions: list[Decision] = []

    @property
    def state(self) -> dict[str, Tensor]:
        """A copy of the state."""
        return {name: value.clone() for name, value in self._state.items()}

    def __call__(self, *args: Tensor) -> Any:
        """One step, on the arguments that are not state. A single output beside the state is returned bare."""
        given = dict(zip((name for name in self._inputs if name not in self._state), args, strict=True)) | self._state
        step = Interpreter(
            self._root,
            self._new_aliases(),
            number=self._steps,
            order=self.order,
            caches=self._caches,
            rooms=self._rooms,
            aliased_before=self._aliased,
        )
        self._steps += 1
        try:
            with torch.no_grad():
                output = step.run(*(given[name] for name in self._inputs))
        finally:
            self.decisions.extend(step.decisions)
        self._aliased = {decision.node for decision in step.decisions if decision.action.startswith("skip")}
        returned, kept = self._split(pytree.tree_leaves(output))
        self._keep(kept, step)
        return returned[0] if len(returned) == 1 else tuple(returned)

    def _split(self, outputs: list[T]) -> tuple[list[T], dict[str, T]]:
        """The function's own outputs, and the next value of each state."""
        count = len(outputs) - len(self._state)
        return outputs[:count], dict(zip(self._state, outputs[count:], strict=True))

    def _keep(self, values: dict[str, Tensor], step: Interpreter) -> None:
        self._rooms = {self._inputs[name]: step.rooms[node] for name, node in self._kept.items() if node in step.rooms}
        for name, value in values.items():
            family = step.aliases.family(self._kept[name])
            if family.given or family.returned or family.kept > 1:
                value = value.detach().clone()
            if value is not values[name] or self._kept[name] not in self._caches:
                self._rooms.pop(self._inputs[name], None)
            self._state[name] = value

    def _extends(self, node: fx.Node, name: str) -> bool:
        """Whether `node` is `cat([state, ...])`, perhaps after a gather, and nobody could tell if it had room."""
        if not (concat := nodes.as_concat(node)):
            return False
        state, aliases = self._inputs[name], self._new_aliases()
        gather, rank = nodes.as_gather(concat.parts[0]), max(self._state[name].dim(), 1)
        gathered = gather and gather.data is state and (gather.dim - concat.dim) % rank
        families = [aliases.family(member) for member in (state, concat.parts[0], node)]
        seen = any(family.given or family.returned for family in families)
        return bool(concat.parts[0] is state or gathered) and not seen and families[-1].kept == 1
