"""The steps that change a model or an optimizer. Each gives edits, which `on_clones` makes to clones.

The code that a user pastes is cut from this file.
"""

import collections
import functools
import random
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from kernelscope.plans.clones import Edit, Function, shallow_clone
from kernelscope.plans.pieces import split
from kernelscope.plans.steps import compiled, laid_out

# While a thread runs a checkpointed module, no other may draw from the generators that it has noted or set back.
GENERATORS_LOCK = threading.RLock()

# A larger buffer is a table that does not change, and holding a copy of it would cost memory.
MAX_COPIED_BUFFER = 2**16


def new_forwards(model: nn.Module, names: Iterable[str], make: Callable[[Any], Function]) -> Iterator[Edit]:
    """Each keeps the signature of the old, which some libraries read."""
    for name in names:
        yield model.get_submodule(name), "forward", lambda clone: functools.wraps(clone.forward)(make(clone))


def with_attribute(model: nn.Module, paths: list[str], value: Any) -> Iterator[Edit]:
    for path in paths:
        holder: Any = model
        *parents, name = path.split(".")
        for parent in parents:
            holder = holder[int(parent)] if isinstance(holder, list | tuple) else getattr(holder, parent)
        yield holder, name, lambda clone: value


def with_weights(model: nn.Module, names: list[str], layout: str) -> Iterator[Edit]:
    """It keeps a copy of those weights, which serves while gradients are off."""
    copies = {weight: laid_out(weight.detach(), layout) for weight in map(model.get_parameter, names)}

    class Weights(collections.UserDict[str, Any]):
        """A module's table of weights. Whoever lists it, as an optimizer or `state_dict` does, gets the real ones."""

        def __init__(self, clone: nn.Module) -> None:
            self.data = clone._parameters
            vars(self).update(items=self.data.items, values=self.data.values)

        def __getitem__(self, name: str) -> Any:
            weight = self.data[name]
            return weight if torch.is_grad_enabled() else copies.get(weight, weight)

    for module in model.modules():
        if any(weight in copies for weight in module.parameters(recurse=False)):
            yield module, "_parameters", Weights


def folding_norms(model: nn.Module, pairs: dict[str, str], layout: str | None = None) -> Iterator[Edit]:
    """Each convolution takes over the batch norm that follows it, in a copy of its weights. For inference only."""

    def if_unobserved(fast: Function, pair: list[nn.Module], clone: nn.Module) -> Function:
        """Autograd and hooks must see what lies between the two."""
        hooks, forward = (pair[0]._forward_hooks, pair[1]._forward_pre_hooks, pair[1]._forward_hooks), clone.forward
        return lambda input: forward(input) if torch.is_grad_enabled() or any(hooks) else fast(input)

    for names in pairs.items():
        convolution, norm = pair = list(map(model.get_submodule, names))
        folded = nn.utils.fuse_conv_bn_eval(convolution, norm)  # type: ignore[type-var, arg-type]
        if layout:
            folded.weight.data = laid_out(folded.get_parameter("weight").data, layout)
        yield convolution, "forward", functools.partial(if_unobserved, folded.forward, pair)
        yield norm, "forward", functools.partial(if_unobserved, lambda input: input, pair)


def compiled_model(model: nn.Module, **how: Any) -> Iterator[Edit]:
    return new_forwards(model, [""], lambda clone: compiled(clone.forward, **how))


def split_modules(model: nn.Module, names: list[str], **how: Any) -> Iterator[Edit]:
    return new_forwards(model, names, lambda clone: split(clone.forward, **how))


def with_optimizer(optimizer: Any, kind: str) -> Iterator[Edit]:
    """`kind` is fused or foreach. Passing that to the optimizer's constructor does the same."""

    def can_be_fused() -> bool:
        """A fused step takes all of a weight's tensors to lie alike, and SGD's that all have a momentum, or none."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        momenta = set()
        for weight in weights:
            state = optimizer.state.get(weight, {})
            if isinstance(state.get("step"), Tensor) and state["step"].device != weight.device:
                state["step"] = state["step"].to(weight.device, torch.float32)  # load_state_dict leaves it on the CPU
            alike = [each for each in (weight.grad, *state.values()) if isinstance(each, Tensor) and each.ndim]
            if any(each.is_sparse or each.stride() != weight.stride() for each in alike):
                return False
            momenta.add(state.get("momentum_buffer") is None)
        return len(momenta) == 1

    def step(*args: Any, **kwargs: Any) -> Any:
        if args or kwargs or (kind == "fused" and not can_be_fused()):  # a closure would make the gradients anew
            return optimizer.step(*args, **kwargs)
        optimizer._opt_called = True  # as a scheduler notes
        own, flags = shallow_clone(optimizer), {"fused": kind == "fused", "foreach": kind == "foreach"}
        own.param_groups = [group | flags for group in optimizer.param_groups]
        return type(optimizer).step(own)

    yield optimizer, "step", lambda clone: step


def snapshot(module: Any) -> Any:
    """The module as it is now, with its own attributes and buffers, and the same weights."""
    if module is None:
        return None
    clone, buffers = shallow_clone(module), module._buffers.items()
    own = {
        name: each.clone() if each is not None and each.numel() <= MAX_COPIED_BUFFER else each for name, each in buffers
    }
    vars(clone).update(_buffers=own, _modules={name: snapshot(child) for name, child in module._modules.items()})
    return clone


def swap_generators(devices: list[torch.device], states: Any = None) -> Any:
    """Returns the states of Python's, NumPy's and torch's, and then sets those that are given."""
    of_gpus = [getattr(torch, device.type).get_rng_state(device) for device in devices]
    before = random.getstate(), numpy.random.get_state(), torch.get_rng_state(), of_gpus
    if states:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for device, state in zip(devices, states[3], strict=True):
            getattr(torch, device.type).set_rng_state(state, device)
    return before


def recomputed(module: nn.Module) -> Function:
    """The second run gets the first one's random numbers, and a snapshot, so that statistics and counters move once."""
    forward = module.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values(), *module.parameters()) if isinstance(each, Tensor)]
        devices = list({each.device for each in tensors if each.device.type not in ("cpu", "meta")})
        before, states = snapshot(module), list[Any]()

        def run(*args: Any) -> Any:
            with GENERATORS_LOCK:
                if not states:
                    states.append(swap_generators(devices))
                    return forward(*args, **kwargs)
                is_own = isinstance(forward, types.MethodType) and forward.__self__ is module
                again = types.MethodType(forward.__func__, snapshot(before)) if is_own else forward  # type: ignore[attr-defined]
                later = swap_generators(devices, states[0])
                try:
                    return again(*args, **kwargs)
                finally:
                    swap_generators(devices, later)

        return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    return call


def checkpoint(model: nn.Module, names: list[str]) -> Iterator[Edit]:
    """These modules keep only their inputs, and run again in the backward pass."""
    return new_forwards(model, names, recomputed)


def checkpoint_runs(model: nn.Module, name: str, runs: list[tuple[int, int]]) -> Iterator[Edit]:
    """The same for runs of layers of an nn.Sequential, each from its start to before its stop."""

    def in_runs(sequence: nn.Sequential) -> Function:
        def forward(input: Any) -> Any:
            layers: list[Function] = list(sequence)
            for start, stop in sorted(runs, reverse=True):
                layers[start:stop] = [recomputed(nn.Sequential(*list(sequence)[start:stop]))]
            return functools.reduce(lambda x, layer: layer(x), layers, input)

        return forward

    return new_forwards(model, [name], in_runs)
