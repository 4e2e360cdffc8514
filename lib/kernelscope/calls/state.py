"""The Python side of what a call may change: containers, attributes, variables, arrays and generators."""

import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from kernelscope.calls.call import Call
from kernelscope.calls.tensors import attributes, held_tensors
from kernelscope.calls.walk import GENERATORS, Node, Reached, Variable

_MISSING = object()


def _entries(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | deque):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, dict) else attributes(value)


def _put_back(value: Any, entries: dict[Any, Any]) -> None:
    if isinstance(value, list | deque):
        value.clear()
        value.extend(entries.values())
    elif isinstance(value, dict):
        value.clear()
        for key, item in entries.items():
            value[key] = item
    else:
        own = getattr(value, "__dict__", {})
        for name in own.keys() - entries.keys():
            del own[name]
        for name, item in entries.items():
            if name in vars(type(value)).get("__slots__", ()):
                object.__setattr__(value, name, item)
            else:
                own[name] = item


def _read(variable: Variable) -> Any:
    if isinstance(variable.scope, CellType):
        with suppress(ValueError):
            return variable.scope.cell_contents
        return _MISSING
    return variable.scope.get(variable.name, _MISSING)


def _write(variable: Variable, value: Any) -> None:
    if isinstance(variable.scope, CellType):
        variable.scope.cell_contents = value
    else:
        variable.scope[variable.name] = value


def generator_state(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _is_mutable(value: Any) -> bool:
    if isinstance(value, list | deque | dict | nn.Module):
        return True
    return not isinstance(value, Tensor | tuple | type | numpy.ndarray) and not hasattr(value, "__code__")


class PythonState:
    """Remembers it now, and puts it back on request.

    That covers whatever is an argument, has a `state_dict`, or holds tensors before or after the call. A counter or a
    log that has nothing to do with tensors is how users watch their code, and is put back only on request.
    """

    def __init__(self, reached: Reached) -> None:
        self._reached = reached
        with_tensors = reached.leading_to(id(node.value) for node in reached.of_type(Tensor))
        self._holders: list[tuple[Node, dict[Any, Any], bool]] = []
        for key, node in reached.nodes.items():
            if key in reached.opened and _is_mutable(node.value):
                always = key in with_tensors or node.role == "argument" or hasattr(type(node.value), "state_dict")
                if isinstance(node.value, list | deque | dict):  # a trainer's history is part of the trainer
                    always |= any(
                        owner in with_tensors and owner in reached.opened for owner in reached.holders.get(key, ())
                    )
                self._holders.append((node, _entries(node.value), always))
        self._variables = [(variable, _read(variable)) for variable in reached.variables]
        arrays = [node for node in reached.of_type(numpy.ndarray) if node.value.flags.writeable]
        self._arrays = [(node, node.value.copy()) for node in arrays if not isinstance(node.value, numpy.memmap)]
        self._generators: dict[int, tuple[Any, Any]] = {}
        for node in reached.of_type(GENERATORS):
            self.add_generator(node.value)

    @property
    def generators(self) -> list[Any]:
        return [generator for generator, _ in self._generators.values()]

    def add_generator(self, generator: Any) -> None:
        if not isinstance(generator, random.SystemRandom) and generator is not torch.default_generator:
            self._generators.setdefault(id(generator), (generator, generator_state(generator)))

    def _changed(self) -> Iterator[tuple[Node, dict[Any, Any], dict[Any, Any], bool]]:
        """Each holder that the call has changed, with its old entries and those that are new."""
        for node, before, always in self._holders:
            now = _entries(node.value)
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                yield node, before, {k: item for k, item in now.items() if item is not before.get(k, _MISSING)}, always

    def _place(self, holder: Node, key: Any) -> tuple[str, str] | None:
        """The path and the name of one entry. An optimizer files its state under the weights themselves."""
        if isinstance(key, Tensor) and id(key) in self._reached.nodes:
            weight = self._reached.nodes[id(key)]
            return f"{holder.path}[{weight.path}]", f"{holder.name}[{weight.name}]"
        if not isinstance(key, str | int):
            return None
        if holder.name.endswith("._buffers"):
            return f"{holder.path}[{key!r}]", f"{holder.name.removesuffix('_buffers')}{key}"
        step = f"[{key!r}]" if isinstance(holder.value, list | deque | dict) else f".{key}"
        return holder.path + step, holder.name + step

    def new_tensors(self, known: Iterable[Tensor]) -> list[tuple[str, str, Tensor]]:
        """The path, name and value of each tensor that the call has stored, such as an optimizer's first moments."""
        ids = set(map(id, known))
        return [stored for stored in self._stored() if id(stored[2]) not in ids]

    def _stored(self) -> Iterator[tuple[str, str, Tensor]]:
        for node, _, new, _ in self._changed():
            for key, item in new.items():
                if place := self._place(node, key):
                    for rest, tensor in held_tensors(item, "").items():
                        yield place[0] + rest, place[1] + rest, tensor
        for variable, before in self._variables:
            if _read(variable) is not before:
                for rest, tensor in held_tensors(_read(variable), "").items():
                    yield variable.path + rest, variable.name + rest, tensor

    def written_numbers(self) -> Iterator[tuple[str, str, Any]]:
        """The same for arrays that the call has written to, and floats that it has set beside its tensors."""
        for node, before in self._arrays:
            if before.dtype.kind in "biufc" and not numpy.array_equal(node.value, before, equal_nan=True):
                yield node.path, node.name, node.value
        for node, _, new, always in self._changed():
            for key, item in new.items() if always else ():
                if isinstance(item, float) and (place := self._place(node, key)):
                    yield *place, item

    def changed_containers(self) -> list[str]:
        """An expression for each list or dict that the call has changed, an object's attributes included."""
        nodes = (node for node, *_ in self._changed())
        containers = [(node, isinstance(node.value, list | deque | dict)) for node in nodes]
        return [
            n.path if plain else f"vars({n.path})" for n, plain in containers if plain or hasattr(n.value, "__dict__")
        ]

    def substitute(self, call: Call, stand_ins: dict[int, Tensor], undo: ExitStack) -> Call:
        """Put each stand-in wherever the tensor of that id is held, until `undo` closes."""
        reached = self._reached
        holding = reached.leading_to(stand_ins)

        def swapped(value: Any) -> Any:
            """What cannot be changed is made anew."""
            if id(value) in holding and isinstance(value, partial):
                keywords = {name: swapped(item) for name, item in value.keywords.items()}
                return partial(swapped(value.func), *map(swapped, value.args), **keywords)
            if id(value) in holding and isinstance(value, tuple):
                return getattr(value, "_make", type(value))(list(map(swapped, value)))
            return stand_ins.get(id(value), value)

        for node, entries, _ in self._holders:
            if id(node.value) in holding:
                _put_back(node.value, {key: swapped(item) for key, item in entries.items()})
                undo.callback(_put_back, node.value, entries)
        for variable, value in self._variables:
            if swapped(value) is not value:
                _write(variable, swapped(value))
                undo.callback(_write, variable, value)
        for function in (node.value for node in reached.of_type(FunctionType)):
            if id(function) in holding and function.__defaults__:
                undo.callback(setattr, function, "__defaults__", function.__defaults__)
                function.__defaults__ = tuple(map(swapped, function.__defaults__))
        return Call(swapped(call.fn), tuple(map(swapped, call.args)), {k: swapped(v) for k, v in call.kwargs.items()})

    def restore(self, *, everything: bool) -> None:
        for node, before, new, always in list(self._changed()):
            if everything or always or held_tensors(new):
                _put_back(node.value, before)
        for variable, before in self._variables:
            if _read(variable) is not before and (everything or held_tensors([before, _read(variable)])):
                _write(variable, before)
        for node, values in self._arrays:
            node.value[...] = values
        for generator, state in self._generators.values():
            set_generator_state(generator, state)
