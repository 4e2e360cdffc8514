"""Everything that can be reached from a call without running it, each under the name that the user's code gives it."""

import dis
import inspect
import random
import re
import site
import sys
import sysconfig
from collections import OrderedDict, UserDict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

import numpy
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from kernelscope.call.call import Call, Sides
from kernelscope.call.tensors import attributes, is_unusable

# Steps through containers, closures and attributes. A module with all its layers is one step.
MAX_DEPTH = 10

# A long container with more values than this, at all its depths, is data. A tensor in it is found if an op reads it.
MAX_VALUES = 5000
FEW_ITEMS = 32  # up to this many may be of any kinds. Of more, the first is taken to be typical

_SITES = (*site.getsitepackages(), site.getusersitepackages(), *map(sysconfig.get_path, ("purelib", "platlib")))
_SITE_NAMES = ("site-packages", "dist-packages")
_INSTALLED = (*_SITES, *(entry for entry in sys.path if Path(entry).name in _SITE_NAMES), *torch.__path__)
LIBRARIES = (sysconfig.get_path("stdlib"), *(f"{Path(folder)}/" for folder in dict.fromkeys(_INSTALLED)), "<frozen")

# The standard library's other objects, and torch's loaders, are tied to threads, files and processes.
PLAIN_PACKAGES = ("argparse", "collections", "types")
OPAQUE_PACKAGES = (
    *("torch.utils.data", "torch._", "torch.fx", "torch.distributed", "IPython", "pandas", "tqdm", "rich.", "fsspec"),
    "kernelscope.plans",  # a planned callable leads to its own function, and to its clones through these
    "kernelscope.checks.runs",  # a trainer's callbacks lead to what pauses it
    "kernelscope.worker",  # in a worker, the user's `open` and `os.remove` lead there
    "kernelscope.tuner.drop_in",  # what a model's tuner has learnt is no state of the model's
)

GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
_ATOMS = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_ENDS = (Tensor, numpy.ndarray, type, ModuleType, *GENERATORS)

# `state` is an optimizer's, and `captured` is whatever else the function refers to.
Role = Literal["argument", "out", "parameter", "buffer", "gradient", "state", "captured"]


@dataclass(frozen=True)
class Node:
    """`name` is for people. `path` is an expression that reaches the value from `fn`, `args` and `kwargs`."""

    value: Any
    name: str
    path: str
    role: Role
    depth: int = 0

    def inner(self, value: Any, step: str) -> "Node":
        return Node(value, self.name + step, self.path + step, self.role, self.depth + 1)

    def named(self, value: Any, name: str, step: str, role: Role = "captured") -> "Node":
        return Node(value, name, self.path + step, role, self.depth + 1)


@dataclass(frozen=True)
class Variable:
    """A name that a function may assign to: a cell of its closure, or one of its globals."""

    scope: CellType | dict[str, Any]
    name: str
    path: str


@dataclass
class Reached:
    """`holders` has, for the id of each node, the ids of those that refer to it."""

    nodes: dict[int, Node] = field(default_factory=dict)
    holders: dict[int, list[int]] = field(default_factory=dict)
    variables: dict[tuple[int, str], Variable] = field(default_factory=dict)  # by the id of its scope, and its name
    opened: set[int] = field(default_factory=set)  # the containers and objects that were looked into
    bulky: set[int] = field(default_factory=set)  # the containers that were too large for that
    classes: set[type] = field(default_factory=set)  # of the objects
    mentioned: set[str] = field(default_factory=set)  # every name in the user's code

    def of_type(self, kind: Any) -> list[Node]:
        return [node for node in self.nodes.values() if isinstance(node.value, kind)]

    @property
    def modules(self) -> list[nn.Module]:
        return [node.value for node in self.of_type(nn.Module)]

    @property
    def named_modules(self) -> dict[str, nn.Module]:
        return {node.name: node.value for node in self.of_type(nn.Module)}

    @property
    def is_in_eval_mode(self) -> bool:
        return {bool(module.training) for module in self.modules} == {False}

    def leading_to(self, ids: Iterable[int]) -> set[int]:
        """The ids of all that hold one of these, at any depth."""
        found, waiting = set[int](), list(ids)
        while waiting:
            new = set(self.holders.get(waiting.pop(), ())) - found
            found |= new
            waiting += new
        return found

    def private_tensors(self) -> set[int]:
        """torch makes these itself and reads them as plain arrays. No caller chooses their layout or their length."""
        return {id(node.value.batch_sizes) for node in self.of_type(PackedSequence)}

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys(node.value.device for node in self.of_type(Tensor)))

    @cached_property
    def has_compiled_code(self) -> bool:
        wrappers = [vars(node.value) for node in self.of_type(FunctionType)]
        return any("_torchdynamo_orig_callable" in each and "_torchdynamo_disable" not in each for each in wrappers)


def outermost(modules: Collection[str]) -> list[str]:
    """The names of those that lie in none of the others."""
    return [name for name in modules if not any(name.startswith(f"{other}.") for other in modules)]


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from with_inner_code(inner)


def names_used(code: CodeType) -> list[str]:
    """All that the code mentions, in its comprehensions and inner functions too."""
    return list(dict.fromkeys(name for each in with_inner_code(code) for name in each.co_names))


@lru_cache(maxsize=4096)
def globals_used(code: CodeType) -> tuple[str, ...]:
    steps = (step for each in with_inner_code(code) for step in dis.get_instructions(each))
    return tuple(dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")))


def is_installed(file: str) -> bool:
    return file.startswith(LIBRARIES) or any(f"/{name}/" in file for name in _SITE_NAMES)


def plain_type(container: object) -> Any:
    """The built-in type whose methods reach its items. A subclass's own may build them, or import them."""
    return next((kind for kind in (OrderedDict, dict, list, tuple, deque) if issubclass(type(container), kind)), None)


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    kind = plain_type(container)
    return kind.items(container) if issubclass(kind, dict) else enumerate(kind.__iter__(container))


def _count_values(value: Any, depth: int = 3) -> int:
    """An estimate, from the first item at each depth."""
    if depth and not (plain_type(value) or isinstance(value, (*_ATOMS, *_ENDS, nn.Module)) or is_opaque(value)):
        value = attributes(value)
    if not (depth and (kind := plain_type(value))):
        return 1
    first = next((item for _, item in items_of(value)), None)
    return max(1, int(kind.__len__(value)) * _count_values(first, depth - 1))


def _is_bulky(node: Node) -> bool:
    is_long = plain_type(node.value).__len__(node.value) > FEW_ITEMS
    return is_long and node.role in ("captured", "buffer") and _count_values(node.value) > MAX_VALUES


def is_the_users(value: type | ModuleType) -> bool:
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    return not is_installed(vars(module).get("__file__") or LIBRARIES[0])


def is_opaque(value: object) -> bool:
    home = str(type(value).__module__)
    package = home.partition(".")[0]
    return home.startswith(OPAQUE_PACKAGES) or (package in sys.stdlib_module_names and package not in PLAIN_PACKAGES)


def _with_members(node: Node, mentioned: Iterable[str]) -> Iterator[Node]:
    """A variable, and if it is a class or a module of the user's, what the code may take from it."""
    yield node
    if isinstance(node.value, type | ModuleType) and is_the_users(node.value):
        members = vars(node.value)
        yield from (node.inner(members[each], f".{each}") for each in mentioned if each in members)


class _Walk:
    def __init__(self, call: Call) -> None:
        self.call, self.reached = call, Reached()
        self.waiting: deque[Node] = deque()
        self.optimizers: deque[Node] = deque()

    def run(self) -> Reached:
        """Breadth first, so that the shortest name wins. Optimizers come last, so weights keep their model's names."""
        call = self.call
        for index, (name, value) in enumerate(zip(call.argument_names(), call.args, strict=True)):
            self._add(Node(value, name, f"args[{index}]", "argument"))
        for name, value in call.kwargs.items():
            self._add(Node(value, name, f"kwargs[{name!r}]", "out" if name == "out" else "argument"))
        model = Node(call.fn, "model" if isinstance(call.fn, nn.Module) else "self", "fn", "captured")
        for root in (model, Node(call.decode, "decode", "decode", "captured")):  # in turn, so decode renames nothing
            self._add(root)
            while self.waiting or self.optimizers:
                node = (self.waiting or self.optimizers).popleft()
                for inner in self._inside(node):
                    self._add(inner, node)
        for node in self.reached.of_type(Tensor):
            if node.value.is_leaf and node.value.grad is not None:
                self._add(node.named(node.value.grad, f"{node.name}.grad", ".grad", "gradient"))
        return self.reached

    def _add(self, node: Node, holder: Node | None = None) -> None:
        value, reached = node.value, self.reached
        if is_unusable(value) or isinstance(value, _ATOMS):
            return
        if holder:
            reached.holders.setdefault(id(value), []).append(id(holder.value))
        if id(value) in reached.nodes:
            return
        if isinstance(value, nn.Parameter) and node.role == "captured":
            node = replace(node, role="parameter")
        reached.nodes[id(value)] = node
        if isinstance(value, nn.Module):
            self._add_module(node)
        elif isinstance(value, Optimizer):
            self.optimizers.append(node)
        elif node.depth < MAX_DEPTH and not isinstance(value, _ENDS):
            self.waiting.append(node)

    def _add_variable(self, variable: Variable) -> None:
        self.reached.variables.setdefault((id(variable.scope), variable.name), variable)

    def _add_module(self, root: Node) -> None:
        for name, parameter in root.value.named_parameters():
            self._add(root.named(parameter, f"{root.name}.{name}", f".get_parameter({name!r})", "parameter"), root)
        for name, buffer in root.value.named_buffers():
            self._add(root.named(buffer, f"{root.name}.{name}", f".get_buffer({name!r})", "buffer"), root)
        for name, module in root.value.named_modules():
            node = root.named(module, f"{root.name}.{name}", f".get_submodule({name!r})") if name else root
            if module is root.value or id(module) not in self.reached.nodes:
                self.reached.nodes[id(module)] = node
                self.waiting.append(replace(node, role="buffer"))

    def _inside(self, node: Node) -> Iterator[Node]:
        value = node.value
        if isinstance(value, partial):
            yield node.inner(value.func, ".func")
            bound = Call(value.func, value.args, value.keywords)
            for index, name in enumerate(bound.argument_names()):
                yield node.named(value.args[index], name, f".args[{index}]")
            yield from (node.named(item, name, f".keywords[{name!r}]") for name, item in value.keywords.items())
        elif isinstance(value, Sides):
            for side, fn in vars(value).items():
                yield node.named(fn, "model" if isinstance(fn, nn.Module) else "self", f".{side}")
        elif isinstance(value, MethodType):
            owner = "model" if isinstance(value.__self__, nn.Module) else "self"
            yield node.named(value.__self__, owner, ".__self__")
            yield node.inner(value.__func__, ".__func__")
        elif isinstance(value, FunctionType):
            yield from self._function(node)
        elif isinstance(value, Optimizer):
            yield from self._optimizer(node)
        elif isinstance(value, nn.modules.lazy.LazyModuleMixin):
            return  # its first call changes its class, so its attributes must never be put back
        elif plain_type(value) and _is_bulky(node):
            self.reached.bulky.add(id(value))
        else:
            yield from self._items(node)
            if isinstance(value, nn.Module) or not (isinstance(value, list | tuple | deque) or is_opaque(value)):
                yield from self._object(node)

    def _items(self, node: Node) -> Iterator[Node]:
        """No mapping is asked for its values, which it may load from a file, unless it was given as an argument."""
        value, items = node.value, None
        if plain_type(value):
            items = items_of(value)
        elif isinstance(value, UserDict) and not _is_bulky(replace(node, value=value.data)):
            items = items_of(value.data)
        elif isinstance(value, Mapping) and node.role == "argument" and not is_opaque(value):
            items = value.items()
        if items is not None:
            self.reached.opened.add(id(value))
            fields = getattr(value, "_fields", None) if isinstance(value, tuple) else None
            for key, item in list(items):  # another thread may be adding to it
                if not issubclass(type(item), _ATOMS):
                    yield node.inner(item, f".{fields[key]}" if fields else f"[{key!r}]")

    def _object(self, node: Node) -> Iterator[Node]:
        self.reached.opened.add(id(node.value))
        for name, item in attributes(node.value).items():
            # Each module has a dozen tables of hooks, nearly all of them empty.
            if not (re.fullmatch(r"_\w*hooks\w*", name) and isinstance(item, dict) and not item):
                yield node.inner(item, f".{name}")
        for position, kind in enumerate(type(node.value).__mro__):
            if kind not in self.reached.classes and is_the_users(kind):
                for name, member in vars(kind).items():
                    if isinstance(member, FunctionType | Tensor | nn.Module):
                        yield node.named(member, f"{node.name}.{name}", f".__class__.__mro__[{position}].{name}")
            self.reached.classes.add(kind)

    def _function(self, node: Node) -> Iterator[Node]:
        function, code = node.value, node.value.__code__
        mentioned = names_used(code)
        for index, (name, cell) in enumerate(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            with suppress(ValueError):  # a variable that is not assigned yet
                inner = node.named(cell.cell_contents, name, f".__closure__[{index}].cell_contents")
                self._add_variable(Variable(cell, name, inner.path))
                yield from _with_members(inner, mentioned)
        positional = code.co_varnames[: code.co_argcount]
        for back, (name, item) in enumerate(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False)):
            yield node.named(item, name, f".__defaults__[{-1 - back}]")
        for name, item in (function.__kwdefaults__ or {}).items():
            yield node.named(item, name, f".__kwdefaults__[{name!r}]")
        if is_installed(code.co_filename) and function is not inspect.unwrap(self.call.fn):
            return
        self.reached.mentioned.update(mentioned)
        for name in filter(function.__globals__.__contains__, globals_used(code)):
            inner = node.named(function.__globals__[name], name, f".__globals__[{name!r}]")
            self._add_variable(Variable(function.__globals__, name, inner.path))
            yield from _with_members(inner, mentioned)

    def _optimizer(self, node: Node) -> Iterator[Node]:
        node = replace(node, role="state")
        for number, group in enumerate(node.value.param_groups):
            for index, weight in enumerate(group["params"]):
                step = f".param_groups[{number}]['params'][{index}]"
                yield node.named(weight, node.name + step, step, "parameter")
                if weight in node.value.state:
                    name = f"{node.name}.state[{self.reached.nodes[id(weight)].name}]"
                    yield node.named(node.value.state[weight], name, f".state[{node.path}{step}]", "state")
        yield from self._object(node)


def walk(call: Call) -> Reached:
    return _Walk(call).run()
