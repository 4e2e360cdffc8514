"""All the state that a training run holds, under the user's names: reading it, and carrying it to another process."""

import pickle
import random
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kernelscope.call.call import Call
from kernelscope.call.state import generator_state, read_variable, set_generator_state, write_variable
from kernelscope.call.tensors import attributes
from kernelscope.call.walk import GENERATORS, Node, is_the_users, items_of, plain_type, walk
from kernelscope.checks.runs.values import Kind, Snapshot, Value, content_of
from kernelscope.measure.state import torch_generators

ATOMS = (int, float, complex, str, bytes, type(None), numpy.generic, Enum)
LEAVES = (*ATOMS, set, Tensor, numpy.ndarray, *GENERATORS)

# Data that is nested more deeply, or that holds itself, is looked at level by level.
MAX_DEPTH = 6

# What DDP, FSDP and torch.compile put into a weight's name.
WRAPPERS = re.compile(r"\.(module|_orig_mod|_fsdp_wrapped_module)(?=\.)")

# A trainer's own bookkeeping, such as its timers and logs, differs after any resume.
TRAINERS = ("transformers.train", "accelerate.", "lightning.", "pytorch_lightning.")

Put = Callable[[Any], object]


class Slot(NamedTuple):
    """One variable, attribute or item that holds data. `owner` is what the user would save in order to keep it."""

    value: Any
    owner: str
    kind: Kind = "other"
    put: Put | None = None  # with none, the value is changed in place


def is_weight(value: object) -> bool:
    return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.requires_grad and value.is_leaf)


def _global_generators() -> dict[str, Any]:
    of_torch = {f"torch's generator{f' on {each.device}' * bool(n)}": each for n, each in enumerate(torch_generators())}
    return of_torch | {"Python's generator": vars(random)["_inst"], "NumPy's generator": numpy.random.mtrand._rand}


def _merged(now: Any, saved: Any) -> Any:
    """The saved value, in the present object where that can be, since others may refer to it."""
    if now is saved or type(now) is not type(saved):
        return saved
    if isinstance(now, Tensor | numpy.ndarray) and (now.shape, now.dtype) == (saved.shape, saved.dtype):
        (now.data if isinstance(now, Tensor) else now)[...] = saved
    elif isinstance(now, GENERATORS):
        set_generator_state(now, generator_state(saved))
    elif isinstance(now, dict):
        entries = {key: _merged(now.get(key), item) for key, item in saved.items()}
        now.clear()
        now.update(entries)
    elif isinstance(now, list | deque):
        items = [_merged(*pair) for pair in zip_longest(now, saved)][: len(saved)]
        now.clear()
        now.extend(items)
    else:
        return saved
    return now


class State:
    """What can be reached from these roots at this moment."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.reached = walk(Call(dict, (), roots))
        self.slots: dict[str, Slot] = {}
        self.weights: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}  # of the weights, by id
        self._roots: dict[int, Node] = {}  # the outermost module, by the id of each module and weight in it
        for node in self.reached.of_type(nn.Module):
            if id(node.value) not in self._roots:
                self._roots = (
                    dict.fromkeys(map(id, (*node.value.modules(), *node.value.parameters())), node) | self._roots
                )
        self._add_weights()
        self._seen = set(self._names)
        for name, generator in _global_generators().items():
            self._add_data(name, Slot(generator, name))
        for variable in self.reached.variables.values():
            put = partial(write_variable, variable)
            self._add_data(variable.name, Slot(read_variable(variable), variable.name, put=put))
        for node in self.reached.nodes.values():
            self._add_parts(node)
        for kind in sorted(self.reached.classes, key=lambda kind: kind.__qualname__):
            self._add_members(kind, kind.__name__)

    def _add(self, name: str, slot: Slot) -> str:
        while name in self.slots:  # two functions may each have a variable of this name
            name += "'"
        self.slots[name] = slot
        return name

    def _add_weights(self) -> None:
        for node in self.reached.of_type(Tensor):
            if is_weight(weight := node.value) and not nn.parameter.is_lazy(weight):
                owner = self._roots.get(id(weight), node).name
                name = self._names[id(weight)] = self._add(
                    WRAPPERS.sub("", node.name), Slot(weight.data, owner, "weight")
                )
                self.weights[name] = weight
                for part in ("grad", "requires_grad"):
                    slot = Slot(getattr(weight, part), f"the .{part} of {owner}", put=partial(setattr, weight, part))
                    self._add(f"{name}.{part}", slot)

    def _is_data(self, value: Any, depth: int = MAX_DEPTH) -> bool:
        if isinstance(value, LEAVES) or id(value) in self.reached.bulky:
            return not isinstance(value, random.SystemRandom)
        return bool(depth and plain_type(value)) and all(self._is_data(item, depth - 1) for _, item in items_of(value))

    def _add_data(self, name: str, slot: Slot) -> None:
        value = slot.value
        if isinstance(value, ATOMS) or (id(value) not in self._seen and self._is_data(value)):
            self._seen.add(id(value))
            self._add(name, slot._replace(kind="generator") if isinstance(value, GENERATORS) else slot)

    def _add_members(self, holder: type | ModuleType, name: str) -> None:
        for key in sorted(self.reached.mentioned & vars(holder).keys()) if is_the_users(holder) else ():
            self._add_data(f"{name}.{key}", Slot(vars(holder)[key], f"{name}.{key}", put=partial(setattr, holder, key)))

    def _add_parts(self, node: Node) -> None:
        holder = node.value
        if isinstance(holder, type | ModuleType):
            self._add_members(holder, node.name)
        elif id(holder) not in self.reached.opened or self._is_data(holder):
            return
        elif isinstance(holder, dict | list | tuple):
            for key, item in items_of(holder):
                put = None if isinstance(holder, tuple) else partial(holder.__setitem__, key)
                self._add_data(name := node.name + self._step(key), Slot(item, name, put=put))
        else:
            self._add_attributes(node)

    def _add_attributes(self, node: Node) -> None:
        holder, entries = node.value, attributes(node.value)
        if isinstance(holder, nn.Module):
            root = self._roots[id(holder)]
            has_weights = any(True for _ in root.value.parameters())
            for key, buffer in entries.pop("_buffers").items():
                name, put = f"{node.name}.{key}", partial(holder._buffers.__setitem__, key)
                is_kept = has_weights and key not in holder._non_persistent_buffers_set
                self._add_data(name, Slot(buffer, root.name, "buffer", put) if is_kept else Slot(buffer, name, put=put))
            entries = {key: item for key, item in entries.items() if not re.search("hook|^_parameters|^_modules", key)}
        kind = _kind_of(holder)
        if kind == "other" and any(each.__module__.startswith(TRAINERS) for each in type(holder).__mro__):
            own = self.reached.mentioned if is_the_users(type(holder)) else ()
            entries = {key: item for key, item in entries.items() if key in own}
        for key, item in entries.items():
            name = f"{node.name}.{key}"
            owner = node.name if kind in ("schedule", "scale") else name
            self._add_data(name, Slot(item, owner, kind, partial(object.__setattr__, holder, key)))

    def _step(self, key: Any) -> str:
        """A table may be keyed by the weights, or by their ids."""
        weight = self._names.get(key if isinstance(key, int) else id(key))
        return f"[{weight or (repr(key) if isinstance(key, (*ATOMS, tuple)) else type(key).__name__)}]"

    def _leaves(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if id(value) in self.reached.bulky or isinstance(value, set):
            yield f"len({name})", len(value)
        elif plain_type(value):
            for key, item in items_of(value):
                yield from self._leaves(name + self._step(key), item)
        elif id(value) not in self._names:
            yield name, value

    def snapshot(self, kinds: Collection[Kind] | None = None) -> Snapshot:
        return {
            name: Value(content_of(leaf), tuple(getattr(leaf, "shape", ())), slot.kind, slot.owner)
            for slot_name, slot in self.slots.items()
            if kinds is None or slot.kind in kinds
            for name, leaf in self._leaves(slot_name, slot.value)
        }

    def keep(self, owners: Collection[str], path: Path) -> None:
        """Write what these hold. A weight that it refers to stands for the other process's own."""
        names = self._names

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> str | None:
                return names.get(id(value))

        path.mkdir()
        for number, (name, slot) in enumerate(self.slots.items()):
            if slot.owner in owners:
                with suppress(Exception), (path / str(number)).open("wb") as file:
                    Pickler(file).dump((name, slot.owner, slot.value))

    def restore(self, owners: Collection[str], path: Path) -> None:
        """What cannot be carried over is left as it is. The run then goes on differing, and that is reported."""
        weights = self.weights

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: Any) -> Tensor:
                return weights[name]

        for kept in sorted(path.iterdir()):
            with suppress(Exception), kept.open("rb") as file:
                name, owner, saved = Unpickler(file).load()
                if owner in owners:
                    slot = self.slots[name]
                    if (merged := _merged(slot.value, saved)) is not slot.value and slot.put:
                        slot.put(merged)

    def named(self, kind: type) -> Iterable[tuple[str, Any]]:
        return [(node.name, node.value) for node in self.reached.of_type(kind)]


def _kind_of(holder: object) -> Literal["optimizer", "schedule", "scale", "other"]:
    if isinstance(holder, Optimizer):
        return "optimizer"
    if isinstance(holder, LRScheduler):
        return "schedule"
    return "scale" if isinstance(holder, torch.amp.GradScaler) else "other"
