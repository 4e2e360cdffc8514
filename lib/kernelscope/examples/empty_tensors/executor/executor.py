"""A traced function, run step after step, with the state that it carries between them."""

import inspect
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from kernelscope.call.call import name_of
from kernelscope.errors import UsageError, unknown_name
from kernelscope.examples.empty_tensors.executor import nodes
from kernelscope.examples.empty_tensors.executor.aliases import Aliases
from kernelscope.examples.empty_tensors.executor.decisions import Decision
from kernelscope.examples.empty_tensors.executor.step import ORDERS, Interpreter
from kernelscope.examples.empty_tensors.executor.tracing import trace

# A long run keeps its latest decisions only.
MAX_DECISIONS = 100_000


class Executor:
    """Runs `fn` without gradients, skipping the nodes that this step's shapes and indices make needless.

    `state` names the arguments that carry over from step to step, with their first values. `fn` returns their next
    values after its own outputs, and the executor keeps those. `order="old"` tries the skips before the test for an
    empty output, and so fails on an empty producer.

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
        self.order = order
        state = {} if state is None else state
        if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
            raise UsageError('state takes argument names and first values, such as {"past": torch.empty(4, 0, 64)}.')
        self._name = name_of(fn)
        self._root, self.graph = trace(fn)
        self._inputs = {str(node.target): node for node in self.graph.nodes if node.op == "placeholder"}
        for name in state:
            if name not in self._inputs:
                raise unknown_name(f"argument of {self._name}", str(name), self._inputs)
        self._signature = self._signature_without(fn, state)
        self._state = {name: value.detach().clone() for name, value in state.items()}
        returned, self._kept = self._split_output()
        states = [self._inputs[name] for name in state]
        self._aliases = Aliases(self.graph, self._root, states, returned, list(self._kept.values()))
        self._refuse_written_constants()
        self._caches = {node: self._inputs[name] for name, node in self._kept.items() if self._extends(node, name)}
        self._rooms: dict[fx.Node, Tensor] = {}
        self._aliased: set[str] = set()
        self._steps = 0
        self._decisions: deque[Decision] = deque(maxlen=MAX_DECISIONS)

    @property
    def order(self) -> str:
        """It may change between steps."""
        return self._order

    @order.setter
    def order(self, order: str) -> None:
        if str(order) not in ORDERS:
            raise unknown_name("order", str(order), ORDERS)
        self._order = order

    @property
    def decisions(self) -> list[Decision]:
        """One for each step and each node that computes something or is empty, those of a failed step included."""
        return list(self._decisions)

    @property
    def state(self) -> dict[str, Tensor]:
        """A copy of the state."""
        return {name: value.clone() for name, value in self._state.items()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """One step, on the arguments that are not state. A single output beside the state is returned bare."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise UsageError(f"A step of {self._name} takes {self._signature}: {error}.") from None
        bound.apply_defaults()
        given = bound.arguments | self._state
        step = Interpreter(
            self._root,
            self.graph,
            self._aliases,
            number=self._steps,
            order=self._order,
            caches=self._caches,
            rooms=self._rooms,
            aliased_before=self._aliased,
        )
        self._steps += 1
        try:
            with torch.no_grad():
                output = step.run(*(given[name] for name in self._inputs))
        finally:
            self._decisions.extend(step.decisions)
        self._aliased = {decision.node for decision in step.decisions if decision.action.startswith("skip")}
        if not self._state:
            return _plain(output)
        outputs = output if isinstance(output, tuple | list) else [output]
        count = len(outputs) - len(self._state)
        self._keep(dict(zip(self._state, outputs[count:], strict=True)), step)
        return _plain(tuple(outputs[:count]) if count > 1 else outputs[0] if count else None)

    def _keep(self, values: dict[str, Any], step: Interpreter) -> None:
        for name, value in values.items():
            if not isinstance(value, Tensor):
                raise UsageError(f"{self._name} returned a {type(value).__name__} as the next {name}, not a tensor.")
        self._rooms = {self._inputs[name]: step.rooms[node] for name, node in self._kept.items() if node in step.rooms}
        for name, value in values.items():
            family = step.aliases.family(self._kept[name])
            if family.given or family.returned or family.kept > 1:
                value = value.detach().clone()
            if value is not values[name] or self._kept[name] not in self._caches:
                self._rooms.pop(self._inputs[name], None)
            self._state[name] = value

    def _signature_without(self, fn: Callable[..., Any], state: Mapping[str, Tensor]) -> inspect.Signature:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters
        if set(parameters) != set(self._inputs):
            raise UsageError(f"{self._name} must be a function or module that names each argument, with no * or **.")
        others = [p.replace(annotation=p.empty) for name, p in parameters.items() if name not in state]
        return inspect.Signature(others)

    def _split_output(self) -> tuple[list[fx.Node], dict[str, fx.Node]]:
        output = next(reversed(self.graph.nodes)).args[0]
        outputs = list(output) if isinstance(output, tuple | list) else [output]
        count = len(outputs) - len(self._state)
        if count < 0 or not all(isinstance(node, fx.Node) for node in outputs[count:]):
            raise UsageError(
                f"{self._name} must return the next value of each state, in order, after its own outputs: "
                f"`return output, {', '.join(f'next_{name}' for name in self._state)}`."
            )
        returned: list[fx.Node] = []
        fx.node.map_arg(outputs[:count], returned.append)
        return returned, dict(zip(self._state, outputs[count:], strict=True))

    def _refuse_written_constants(self) -> None:
        """A tensor that `fn` makes without its arguments is made once, by the tracer, so a write would pile up."""
        for writer, targets in self._aliases.writes.items():
            pending = [] if nodes.is_opaque(writer, self._root) else list(targets)
            while pending:
                node = pending.pop()
                if node.op == "get_attr" and str(node.target).startswith("_tensor_constant"):
                    raise UsageError(
                        f"{self._name} writes, in {writer.name}, to a tensor that tracing has made a constant. "
                        "Make it from an argument, as in `x.new_zeros(3)`, or pass it in."
                    )
                pending += nodes.may_alias(node, self._root)[:1]

    def _extends(self, node: fx.Node, name: str) -> bool:
        """Whether `node` is `cat([state, ...])`, perhaps after a gather, and nobody could tell if it had room."""
        if not (concat := nodes.as_concat(node)):
            return False
        state, aliases = self._inputs[name], self._aliases.with_views(self._aliases.doubtful)
        gather, rank = nodes.as_gather(concat.parts[0]), max(self._state[name].dim(), 1)
        gathered = gather and gather.data is state and (gather.dim - concat.dim) % rank
        families = [aliases.family(member) for member in (state, concat.parts[0], node)]
        seen = any(family.last_write >= 0 or family.given or family.returned for family in families)
        dense = aliases.needs_dense[state] or aliases.needs_dense[node]
        return bool(concat.parts[0] is state or gathered) and not (seen or dense) and families[-1].kept == 1


def _plain(output: Any) -> Any:
    """fx hands lists and dicts back as immutable ones of its own."""
    if isinstance(output, fx.immutable_collections.immutable_dict):
        return {key: _plain(value) for key, value in output.items()}
    if isinstance(output, fx.immutable_collections.immutable_list):
        return [_plain(item) for item in output]
    return tuple(map(_plain, output)) if type(output) is tuple else output
