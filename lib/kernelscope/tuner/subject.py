"""The function being tuned, and keeping the probes away from its arguments and its modules' state."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from kernelscope.errors import UsageError
from kernelscope.measure.cases import Call
from kernelscope.measure.memory import CPU
from kernelscope.measure.operands import as_call, name_of
from kernelscope.measure.state import preserved_state
from kernelscope.tuner.snapshot import Snapshot, is_expanded

# How many partials, methods, closures, containers and objects are looked through.
MAX_DEPTH = 4

# How far a jittered call moves its arguments, in units of their precision. Half precision has few digits to spare.
JITTER_ULPS, NARROW_JITTER_ULPS = 64, 1


def takes_chunk_size(fn: Callable[..., Any]) -> bool:
    """False only when the signature rules it out."""
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):
        return not inspect.isbuiltin(fn)
    return any(p.kind is p.VAR_KEYWORD or (p.name == "chunk_size" and p.kind != p.POSITIONAL_ONLY) for p in parameters)


def checked_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
    call = as_call(fn, args, kwargs)
    if kwargs and "chunk_size" in kwargs:
        raise UsageError("kwargs holds chunk_size, which the tuner sets. Remove it, or give it as max_chunk_size.")
    if not takes_chunk_size(fn):
        raise UsageError(f"{name_of(fn)} takes no chunk_size. The tuner calls it as fn(*args, chunk_size=c).")
    return call


def captured(fn: Any) -> list[Any]:
    """What a plain function closes over, and the global tensors, modules and optimizers that it names."""
    values = []
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # a variable that is not assigned yet
            values.append(cell.cell_contents)
    named = (fn.__globals__.get(name) for name in fn.__code__.co_names)
    return values + [value for value in named if isinstance(value, torch.Tensor | torch.nn.Module | Optimizer)]


def _inner(value: Any) -> Iterable[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        return captured(value)
    if isinstance(value, list | tuple | dict):
        return value.values() if isinstance(value, dict) else value
    if isinstance(value, torch.Tensor | torch.nn.Module | Optimizer | type | ModuleType):
        return ()
    names = getattr(value, "__dict__", None) or getattr(value, "__dataclass_fields__", ())
    return [getattr(value, name, None) for name in names]


def _reachable(*roots: Any) -> list[Any]:
    found = level = {id(root): root for root in roots}
    for _ in range(MAX_DEPTH):
        level = {id(item): item for value in level.values() for item in _inner(value) if id(item) not in found}
        found = found | level
    return list(found.values())


def _jitter(tensor: torch.Tensor) -> None:
    """Move the values as rounding might have. Whole numbers stay, since they may be masks or counts."""
    if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.element_size() > 1:
        step = torch.finfo(tensor.dtype).eps * (JITTER_ULPS if tensor.element_size() > 2 else NARROW_JITTER_ULPS)
        values, generator = tensor.detach(), torch.Generator(tensor.device).manual_seed(0)
        noise = torch.empty_like(values).uniform_(-step, step, generator=generator)
        values.mul_(noise.masked_fill_(values == values.round(), 0).add_(1))


class Subject:
    def __init__(self, call: Call) -> None:
        self.call, self.name = call, name_of(call.fn)
        given = _reachable(call.args, call.kwargs)
        found = _reachable(call.fn) + given
        modules = {id(inner): inner for item in found if isinstance(item, torch.nn.Module) for inner in item.modules()}
        self._modules = list(modules.values())
        self._optimizers = [item for item in found if isinstance(item, Optimizer)]
        self._parameters = [parameter for module in self._modules for parameter in module.parameters(recurse=False)]
        self._parameters += [p for own in self._optimizers for group in own.param_groups for p in group["params"]]
        self.compiled = any(callable(item) and hasattr(item, "_torchdynamo_orig_callable") for item in found) or any(
            "_orig_mod" in module._modules for module in self._modules
        )
        self.generators = [item for item in found if isinstance(item, torch.Generator)]
        tensors = call.tensors()
        others = [item for item in found if isinstance(item, torch.Tensor)]
        self.device = next((t.device for t in tensors + self._parameters + others if t.device != CPU), CPU)
        # A copy of an expanded tensor would be larger and laid out differently, and torch refuses to write to one.
        self._copied = {i for i, t in enumerate(tensors) if t.layout != torch.strided or not is_expanded(t)}
        self.copy_bytes = sum(t.numel() * t.element_size() for i, t in enumerate(tensors) if i in self._copied)
        # What cannot be swapped for a copy is put back after each probe. Only training is expected to change weights.
        swapped = set(map(id, tensors))
        weights = self._parameters if self._optimizers or torch.is_grad_enabled() else []
        self._kept = Snapshot([item for item in given if id(item) not in swapped] + weights)

    def differs(self, copy: Call) -> bool:
        """Whether a probe wrote to its arguments. A NaN counts as a write."""
        before, after = self.call.tensors(), copy.tensors()
        return len(before) != len(after) or any(
            a.layout == torch.strided and not a.is_meta and not torch.equal(a, b)
            for a, b in zip(before, after, strict=True)
        )

    @contextmanager
    def fresh(self, *, jitter: bool = False) -> Iterator[Call]:
        """A call on copies of the arguments and of the modules' buffers, from the caller's random state."""
        call = self.call.with_copies(self._copied)
        for index, tensor in enumerate(call.tensors() if jitter else ()):
            if index in self._copied:
                _jitter(tensor)
        learnt = [(optimizer, optimizer.state) for optimizer in self._optimizers]
        buffers = [(module, dict(module._buffers)) for module in self._modules]
        gradients = [(parameter, parameter.grad) for parameter in self._parameters]
        states = [generator.get_state() for generator in self.generators]
        try:
            for module, own in buffers:
                module._buffers.update({name: buffer.clone() for name, buffer in own.items() if buffer is not None})
            for parameter, _ in gradients:
                parameter.grad = None
            for optimizer, moments in learnt:
                optimizer.state = defaultdict(dict, {weight: deepcopy(own) for weight, own in moments.items()})
            with preserved_state():
                yield call
        finally:
            self._kept.restore()
            for optimizer, moments in learnt:
                optimizer.state = moments
            for module, own in buffers:
                module._buffers.update(own)
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for generator, state in zip(self.generators, states, strict=True):
                generator.set_state(state)
