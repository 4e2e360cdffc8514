"""Running a model while each torch call that it makes passes through a function of ours. For a probe's own process."""

import copy
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from kernelscope.measure.cases import Call
from kernelscope.measure.operands import name_of, output_tensors

REPRO_FILE = "<repro>"

_PACKAGE = Path(__file__).parents[2]
_NOT_THE_MODEL = (f"{Path(torch.__file__).parent}/", f"{_PACKAGE}/probes/", f"{_PACKAGE}/measure/", REPRO_FILE)
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_PLAIN = (Tensor, nn.Module, str, int, float, complex, type(None), torch.dtype, torch.device)

Handler = Callable[[Call], Any]


@dataclass(frozen=True)
class Site:
    """Where an op is called. `source` is the user's own line, and `library` the line of a model that they installed."""

    op: str
    module: str | None = None
    source: str | None = None
    library: str | None = None

    def __str__(self) -> str:
        lines = ", ".join(filter(None, (self.source, self.library)))
        return self.op + f" in {self.module}" * bool(self.module) + f" ({lines})" * bool(lines)


@dataclass(frozen=True)
class Weight:
    """A parameter as one module holds it. Tied weights are one parameter under several paths."""

    path: str
    owner: nn.Module
    parameter: nn.Parameter

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]


class _Mode(TorchFunctionMode):
    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.handle(Call(func, tuple(args), kwargs or {}))


def _never(tensors: object) -> bool:
    return False


@contextmanager
def intercepted(handle: Handler) -> Iterator[None]:
    """`handle` gets each op, and makes it. It sees none of the ops inside that one."""
    # torch's attention layers would take their slow path if they knew that they were watched.
    with mock.patch.object(torch.overrides, "has_torch_function", _never), _Mode(handle):
        yield


def dense_tensors(tree: Any) -> list[Tensor]:
    leaves = pytree.tree_leaves(tree)
    return [t for t in leaves if isinstance(t, Tensor) and t.layout == torch.strided and not t.is_nested]


def map_tensors(call: Call, change: Callable[[Tensor], Tensor]) -> Call:
    changed = {id(tensor): change(tensor) for tensor in dense_tensors((call.args, call.kwargs))}
    return Call(call.fn, *pytree.tree_map(lambda leaf: changed.get(id(leaf), leaf), (call.args, call.kwargs)))


def twin(tensor: Tensor) -> Tensor:
    """The same values and strides in new memory, with no history."""
    tensor = tensor.detach()
    if not tensor.numel() or tensor.is_quantized or tensor.is_conj():
        return tensor.clone()
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((reach,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _named_modules(call: Call) -> Iterator[tuple[str, Any]]:
    """What may be a module, under the name that the user's code gives it."""
    fn, held = call.fn, pytree.tree_leaves((call.args, call.kwargs))
    if isinstance(fn, partial):
        held = [*fn.args, *fn.keywords.values(), *held]
        fn = fn.func
    yield from (("model", fn), ("model", getattr(fn, "__self__", None)))
    with suppress(TypeError, ValueError):  # not a Python function, or one with a name that is not bound yet
        variables = inspect.getclosurevars(inspect.unwrap(fn))
        yield from {**variables.nonlocals, **variables.globals}.items()
    yield from (("model", leaf) for leaf in held)


class Model:
    """A call with the modules that it runs. Making one runs the call, which finds them and warms it up."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.roots: dict[str, nn.Module] = {}
        self._paths: dict[int, str] = {}
        self._top: FrameType | None = None
        for name, module in _named_modules(call):
            if isinstance(module, nn.Module):
                self._add_root(name, module)
        leaves = pytree.tree_leaves((call.args, call.kwargs))
        self._changing = [leaf for leaf in leaves if isinstance(leaf, Tensor) or not isinstance(leaf, _PLAIN)]
        first = self.fresh()
        versions = [-1 if tensor.is_inference() else tensor._version for tensor in first.tensors()]
        self.run(first, lambda op: (self.site(op), op())[1])
        untouched = {
            id(given)
            for given, used, version in zip(call.tensors(), first.tensors(), versions, strict=True)
            if version >= 0 and used._version == version
        }
        self._changing = [leaf for leaf in self._changing if id(leaf) not in untouched]

    def _add_root(self, name: str, root: nn.Module) -> None:
        if id(root) not in self._paths:
            name = name if name not in self.roots else f"{name}{len(self.roots) + 1}"
            self.roots[name] = root
            self._paths = {id(module): path for path, module in root.named_modules(prefix=name)} | self._paths

    def fresh(self) -> Call:
        """The call on copies of what it may change: the tensors that it writes to, and objects such as a cache."""
        if not self._changing:
            return self.call
        copies = {id(leaf): _copied(leaf) for leaf in self._changing}
        arguments = pytree.tree_map(lambda leaf: copies.get(id(leaf), leaf), (self.call.args, self.call.kwargs))
        return Call(self.call.fn, *arguments)

    def weights(self) -> list[Weight]:
        return [
            Weight(f"{path}.{name}", module, parameter)
            for root_name, root in self.roots.items()
            for path, module in root.named_modules(prefix=root_name)
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.layout == torch.strided
        ]

    def run(self, call: Callable[[], Any], handle: Handler) -> Any:
        """Compiled code runs eagerly here, since it would otherwise be compiled again around the handler."""
        self._top = sys._getframe()
        eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
        with eager, intercepted(handle):
            return call()

    def site(self, op: Call) -> Site:
        """Where the op that is being handled was called."""
        modules: list[nn.Module] = []
        lines: dict[bool, str] = {}
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._top:
            file = frame.f_code.co_filename
            if frame.f_code is nn.Module._call_impl.__code__:
                modules.append(frame.f_locals["self"])
            elif not file.startswith(_NOT_THE_MODEL):
                installed = file.startswith(_LIBRARIES)
                if not (installed and lines):
                    lines.setdefault(installed, f"{Path(file).name}:{frame.f_lineno}")
            frame = frame.f_back
        if modules:
            self._add_root("model", modules[-1])
        module = next((self._paths[id(m)] for m in modules if id(m) in self._paths), None)
        return Site(op_name(op), module, lines.get(False), lines.get(True))


def op_name(op: Call) -> str:
    name = name_of(op.fn)
    name = name_of(op.fn.__self__) if name == "__get__" else name  # type: ignore[attr-defined]
    return name.strip("_") if name.endswith("__") else name


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return twin(value).requires_grad_(value.requires_grad) if dense_tensors(value) and value.is_leaf else value
    # deepcopy refuses a tensor that has a history. An object that holds a parameter, as an optimiser does, is shared.
    held = [tensor for _, tensor in output_tensors(value)]
    if not held or any(isinstance(tensor, nn.Parameter) for tensor in held):
        return value
    return copy.deepcopy(value, {id(tensor): twin(tensor) for tensor in held})
