"""The Python side of what a call may change: containers, attributes, variables, arrays and generators."""

import ctypes
import mmap
import operator
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from kernelscope.call.call import Call
from kernelscope.call.tensors import attributes, held_tensors
from kernelscope.call.walk import GENERATORS, Node, Reached, Variable, items_of, plain_type

# In a worker, the smallest arrays are saved up to this size in all. The others are saved if a run writes to them.
SMALL_ARRAYS_BYTES = 16 * 2**20

# A larger array is never saved there. It would be copied and compared in every run.
MAX_SAVED_BYTES = 256 * 2**20

_MISSING = object()


@dataclass
class _ThisProcess:
    """A worker sets these. In one that `is_contained`, no write to memory can reach the user."""

    is_contained: bool = False
    around_run: Callable[[], AbstractContextManager[None]] = nullcontext  # puts back the files


this_process = _ThisProcess()


def smallest(sizes: Mapping[str, int], total: int) -> set[str]:
    """As many of the keys as fit in the total."""
    keys = sorted(sizes, key=sizes.__getitem__)
    return {key for key, used in zip(keys, accumulate(sizes[key] for key in keys), strict=True) if used <= total}


class _Holder(NamedTuple):
    """The items of a container, or the attributes of an object. A subclass of dict may have both."""

    node: Node
    has_items: bool
    before: dict[Any, Any]
    always: bool  # it is put back even when counters and logs are not

    def now(self) -> dict[Any, Any]:
        return dict(items_of(self.node.value)) if self.has_items else attributes(self.node.value)

    def put(self, entries: dict[Any, Any]) -> None:
        (_put_items if self.has_items else _put_attributes)(self.node.value, entries)


def _put_items(value: Any, entries: dict[Any, Any]) -> None:
    kind = plain_type(value)
    kind.clear(value)
    if isinstance(value, dict):
        for key, item in entries.items():
            kind.__setitem__(value, key, item)
    else:
        kind.extend(value, entries.values())


def _shorten(value: Any, length: int) -> None:
    kind = plain_type(value)
    for _ in range(kind.__len__(value) - length):
        (kind.popitem if isinstance(value, dict) else kind.pop)(value)


def _put_attributes(value: Any, entries: dict[Any, Any]) -> None:
    own = getattr(value, "__dict__", {})
    for name in own.keys() - entries.keys():
        del own[name]
    for name, item in entries.items():
        if name in vars(type(value)).get("__slots__", ()):
            object.__setattr__(value, name, item)
        else:
            own[name] = item


def read_variable(variable: Variable) -> Any:
    if isinstance(variable.scope, CellType):
        with suppress(ValueError):
            return variable.scope.cell_contents
        return _MISSING
    return variable.scope.get(variable.name, _MISSING)


def write_variable(variable: Variable, value: Any) -> None:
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


def _has_attributes(value: Any) -> bool:
    if isinstance(value, Tensor | list | tuple | deque | type | numpy.ndarray) or type(value) in (dict, OrderedDict):
        return False
    return isinstance(value, nn.Module | dict) or not hasattr(value, "__code__")


def _is_shared(array: Any) -> bool:
    while isinstance(array, numpy.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap | memoryview | ctypes.Array)


def _differs(array: Any, before: Any) -> bool:
    if before.dtype.kind in "biufc":
        return not numpy.array_equal(array, before, equal_nan=True)
    return bool(array.tobytes() != before.tobytes())


class PythonState:
    """Remembers it before the first run, and puts it back on request. A process that runs nothing copies nothing.

    That covers whatever is an argument, has a `state_dict`, or holds tensors before or after the call. A counter or a
    log that has nothing to do with tensors is how users watch their code, and is put back only on request.
    """

    def __init__(self, reached: Reached) -> None:
        self._reached, self._has_remembered = reached, False
        self._holders: list[_Holder] = []
        self._lengths: list[tuple[Any, int, bool]] = []  # of bulky containers, which only lose what was added
        self._variables: list[tuple[Variable, Any]] = []
        self._arrays: list[tuple[Node, Any]] = []
        self.unsaved_arrays: list[Node] = []
        self._generators: dict[int, tuple[Any, Any]] = {}
        for node in reached.of_type(GENERATORS):
            self.add_generator(node.value)

    def remember(self, written: Collection[str]) -> None:
        """Only the first time. `written` has the paths of the large arrays that a run is known to write to."""
        if not self._has_remembered:
            self._has_remembered = True
            self._remember_holders()
            self._variables = [(variable, read_variable(variable)) for variable in self._reached.variables.values()]
            self._remember_arrays(written)

    def _remember_holders(self) -> None:
        reached = self._reached
        with_tensors = reached.leading_to(id(node.value) for node in reached.of_type(Tensor))
        for key in (key for key in reached.nodes if key in reached.opened or key in reached.bulky):
            node = reached.nodes[key]
            always = key in with_tensors or node.role == "argument" or hasattr(type(node.value), "state_dict")
            if isinstance(node.value, list | deque | dict):
                # A trainer's history is part of the trainer.
                always |= any(each in with_tensors and each in reached.opened for each in reached.holders.get(key, ()))
                if key in reached.bulky:
                    self._lengths.append((node.value, plain_type(node.value).__len__(node.value), always))
                else:
                    self._holders.append(_Holder(node, True, dict(items_of(node.value)), always))
            if key in reached.opened and _has_attributes(node.value):
                self._holders.append(_Holder(node, False, attributes(node.value), always))

    def _remember_arrays(self, written: Collection[str]) -> None:
        arrays = {node.path: node for node in self._reached.of_type(numpy.ndarray) if node.value.flags.writeable}
        if this_process.is_contained:
            sizes = {path: node.value.nbytes for path, node in arrays.items()}
            saved = smallest(sizes, SMALL_ARRAYS_BYTES)
            saved |= {path for path in written if path in sizes and sizes[path] <= MAX_SAVED_BYTES}
            self.unsaved_arrays = [node for path, node in arrays.items() if path not in saved]
        else:  # to put back shared memory would undo what other processes have written
            saved = {path for path, node in arrays.items() if not _is_shared(node.value)}
        self._arrays = [(node, node.value.copy()) for path, node in arrays.items() if path in saved]

    @property
    def generators(self) -> list[Any]:
        return [generator for generator, _ in self._generators.values()]

    def add_generator(self, generator: Any) -> None:
        if not isinstance(generator, random.SystemRandom) and generator is not torch.default_generator:
            self._generators.setdefault(id(generator), (generator, generator_state(generator)))

    def _changed(self) -> Iterator[tuple[_Holder, dict[Any, Any]]]:
        """Each holder that the call has changed, with the entries that are new."""
        for holder in self._holders:
            before, now = holder.before, holder.now()
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                yield holder, {key: item for key, item in now.items() if item is not before.get(key, _MISSING)}

    def _place(self, changed: _Holder, key: Any) -> tuple[str, str] | None:
        """The path and the name of one entry. An optimizer files its state under the weights themselves."""
        holder = changed.node
        if isinstance(key, Tensor) and id(key) in self._reached.nodes:
            weight = self._reached.nodes[id(key)]
            return f"{holder.path}[{weight.path}]", f"{holder.name}[{weight.name}]"
        if not isinstance(key, str | int):
            return None
        if holder.name.endswith("._buffers"):
            return f"{holder.path}[{key!r}]", f"{holder.name.removesuffix('_buffers')}{key}"
        step = f"[{key!r}]" if changed.has_items else f".{key}"
        return holder.path + step, holder.name + step

    def new_tensors(self, known: Iterable[Tensor]) -> list[tuple[str, str, Tensor]]:
        """The path, name and value of each tensor that the call has stored, such as an optimizer's first moments."""
        ids = set(map(id, known))
        return [stored for stored in self._stored() if id(stored[2]) not in ids]

    def _stored(self) -> Iterator[tuple[str, str, Tensor]]:
        for holder, new in self._changed():
            for key, item in new.items():
                if place := self._place(holder, key):
                    for rest, tensor in held_tensors(item, "").items():
                        yield place[0] + rest, place[1] + rest, tensor
        for variable, before in self._variables:
            if read_variable(variable) is not before:
                for rest, tensor in held_tensors(read_variable(variable), "").items():
                    yield variable.path + rest, variable.name + rest, tensor

    def written_numbers(self) -> Iterator[tuple[str, str, Any]]:
        """The same for arrays that the call has written to, and floats that it has set beside its tensors."""
        for node, before in self._arrays:
            if before.dtype.kind in "biufc" and _differs(node.value, before):
                yield node.path, node.name, node.value
        for holder, new in self._changed():
            for key, item in new.items() if holder.always else ():
                if isinstance(item, float) and (place := self._place(holder, key)):
                    yield *place, item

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

        for holder in self._holders:
            if id(holder.node.value) in holding:
                holder.put({key: swapped(item) for key, item in holder.before.items()})
                undo.callback(holder.put, holder.before)
        for variable, value in self._variables:
            if swapped(value) is not value:
                write_variable(variable, swapped(value))
                undo.callback(write_variable, variable, value)
        for function in (node.value for node in reached.of_type(FunctionType)):
            if id(function) in holding and function.__defaults__:
                undo.callback(setattr, function, "__defaults__", function.__defaults__)
                function.__defaults__ = tuple(map(swapped, function.__defaults__))
        kwargs = {name: swapped(value) for name, value in call.kwargs.items()}
        return Call(swapped(call.fn), tuple(map(swapped, call.args)), kwargs, decode=swapped(call.decode))

    def restore(self, *, everything: bool) -> None:
        for holder, new in list(self._changed()):
            if everything or holder.always or held_tensors(new):
                holder.put(holder.before)
        for container, length, always in self._lengths:
            if everything or always:
                _shorten(container, length)
        for variable, before in self._variables:
            if read_variable(variable) is not before and (
                everything or held_tensors([before, read_variable(variable)])
            ):
                write_variable(variable, before)
        for node, values in self._arrays:
            if _differs(node.value, values):
                node.value[...] = values
        for generator, state in self._generators.values():
            set_generator_state(generator, state)
