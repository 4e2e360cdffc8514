"""The function being tuned, and keeping the probes away from its arguments and its modules' state."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from kernelscope.errors import UsageError
from kernelscope.measure.cases import Call
from kernelscope.measure.memory import CPU
from kernelscope.measure.state import preserved_state

# How many partials, methods and closures are looked through for modules.
MAX_DEPTH = 4


def name_of(fn: object) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


def takes_chunk_size(fn: Callable[..., Any]) -> bool:
    """False only when the signature rules it out."""
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):
        return not inspect.isbuiltin(fn)
    return any(p.kind is p.VAR_KEYWORD or (p.name == "chunk_size" and p.kind != p.POSITIONAL_ONLY) for p in parameters)


def checked_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
    if not callable(fn):
        raise UsageError(f"The function to tune is a {type(fn).__name__}. Pass `f`, not `f(x)`.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args is a {type(args).__name__}, and must be a tuple. One argument needs a comma: `(x,)`.")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs is a {type(kwargs).__name__}, and must be a dict.")
    if kwargs and "chunk_size" in kwargs:
        raise UsageError("kwargs holds chunk_size, which the tuner sets. Remove it, or give it as max_chunk_size.")
    if not takes_chunk_size(fn):
        raise UsageError(f"{name_of(fn)} takes no chunk_size. The tuner calls it as fn(*args, chunk_size=c).")
    return Call(fn, tuple(args), dict(kwargs or {}))


def captured(fn: Any) -> list[Any]:
    """What a plain function closes over, and the global tensors and modules that it names."""
    values = []
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            values.append(cell.cell_contents)
    named = (fn.__globals__.get(name) for name in fn.__code__.co_names)
    return values + [value for value in named if isinstance(value, torch.Tensor | torch.nn.Module)]


def _reachable(value: Any, depth: int = MAX_DEPTH) -> Iterator[Any]:
    yield value
    inner: Sequence[Any] = ()
    if isinstance(value, partial):
        inner = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        inner = [value.__self__]
    elif inspect.isfunction(value):
        inner = captured(value)
    elif isinstance(value, list | tuple | dict):
        inner = list(value.values()) if isinstance(value, dict) else value
    for item in inner if depth else ():
        yield from _reachable(item, depth - 1)


class Subject:
    def __init__(self, call: Call) -> None:
        self.call, self.name = call, name_of(call.fn)
        found = [item for value in (call.fn, call.args, call.kwargs) for item in _reachable(value)]
        modules = {id(inner): inner for item in found if isinstance(item, torch.nn.Module) for inner in item.modules()}
        self._modules = list(modules.values())
        self._parameters = [parameter for module in self._modules for parameter in module.parameters(recurse=False)]
        self.compiled = any(callable(item) and hasattr(item, "_torchdynamo_orig_callable") for item in found) or any(
            "_orig_mod" in module._modules for module in self._modules
        )
        self.generators = [item for item in found if isinstance(item, torch.Generator)]
        tensors = call.tensors()
        others = [item for item in found if isinstance(item, torch.Tensor)]
        self.device = next((t.device for t in tensors + self._parameters + others if t.device != CPU), CPU)
        # A copy of an expanded tensor would be larger and laid out differently, and torch refuses to write to one.
        self._copied = {i for i, t in enumerate(tensors) if t.layout != torch.strided or not _is_expanded(t)}
        self.copy_bytes = sum(t.numel() * t.element_size() for i, t in enumerate(tensors) if i in self._copied)

    def differs(self, copy: Call) -> bool:
        """Whether a probe wrote to its arguments. A NaN counts as a write."""
        before, after = self.call.tensors(), copy.tensors()
        return len(before) != len(after) or any(
            a.layout == torch.strided and not a.is_meta and not torch.equal(a, b)
            for a, b in zip(before, after, strict=True)
        )

    @contextmanager
    def fresh(self) -> Iterator[Call]:
        """A call on copies of the arguments and of the modules' buffers, from the caller's random state."""
        call = self.call.with_copies(self._copied)
        buffers = [(module, dict(module._buffers)) for module in self._modules]
        gradients = [(parameter, parameter.grad) for parameter in self._parameters]
        states = [generator.get_state() for generator in self.generators]
        try:
            for module, own in buffers:
                module._buffers.update({name: buffer.clone() for name, buffer in own.items() if buffer is not None})
            for parameter, _ in gradients:
                parameter.grad = None
            with preserved_state():
                yield call
        finally:
            for module, own in buffers:
                module._buffers.update(own)
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)


def _is_expanded(tensor: torch.Tensor) -> bool:
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape, strict=True))
