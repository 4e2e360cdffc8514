"""The steps that change a model or an optimizer. Each gives edits, which `on_clones` makes to clones.

The code that a user pastes is cut from this file.
"""

import collections
import contextlib
import copy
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

from kernelscope.plans.clones import Edit, Function, Redirected, can_be_cloned, clone_of
from kernelscope.plans.graphs import on_runtime
from kernelscope.plans.pieces import sorted_by_length, split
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
    copies: dict[Any, Tensor] = {
        weight: laid_out(weight.detach(), layout) for weight in map(model.get_parameter, names)
    }

    def served(module: nn.Module, name: str, clone: nn.Module) -> Any:
        weight: Any = module._parameters[name]
        return weight if torch.is_grad_enabled() else copies.get(weight, weight)

    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight in copies:
                getter = property(functools.partial(served, module, name))
                yield module, name, functools.partial(lambda getter, clone: getter, getter)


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


def modules_on_runtime(model: nn.Module, names: dict[str, list[list[int]]], **how: Any) -> Iterator[Edit]:
    """`names` has, for each module, the dimensions of its tensors that may vary."""

    def make(varying: list[list[int]], clone: nn.Module) -> Function:
        return on_runtime(clone.forward, varying=varying, **how)

    for name, varying in names.items():
        yield from new_forwards(model, [name], functools.partial(make, varying))


def split_modules(model: nn.Module, names: list[str], **how: Any) -> Iterator[Edit]:
    return new_forwards(model, names, lambda clone: split(clone.forward, **how))


def sorted_modules(model: nn.Module, names: list[str], **how: Any) -> Iterator[Edit]:
    return new_forwards(model, names, lambda clone: sorted_by_length(clone.forward, **how))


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

    flags = {"fused": kind == "fused", "foreach": kind == "foreach"}
    own = clone_of(
        optimizer, param_groups=property(lambda _: [Redirected(each, flags.get) for each in optimizer.param_groups])
    )

    def step(*args: Any, **kwargs: Any) -> Any:
        """A closure would make the gradients anew, and a wrapper that is no scheduler's may do anything."""
        scope = getattr(optimizer.step, "__globals__", None)
        is_wrapped = "step" in vars(optimizer) and scope is not vars(torch.optim.lr_scheduler)
        if args or kwargs or is_wrapped or (kind == "fused" and not can_be_fused()):
            return optimizer.step(*args, **kwargs)
        optimizer._opt_called = True  # as a scheduler notes
        return type(optimizer).step(own)

    yield optimizer, "step", lambda clone: step


def snapshot(module: Any) -> Any:
    """The module as it is now, with its own buffers, containers and settings, and the same weights."""
    if module is None:
        return None
    clone, own = object.__new__(module.__class__), {name: getattr(module, name) for name in vars(module)}
    for name, value in own.items():
        is_a_setting = can_be_cloned(value) and not (
            callable(value) or hasattr(value, "__del__") or hasattr(value, "step")
        )
        if is_a_setting or (isinstance(value, dict | list | set | collections.deque) and not name.endswith("_hooks")):
            own[name] = copy.copy(value)
    for name, buffer in module._buffers.items():
        if buffer is not None and buffer.numel() <= MAX_COPIED_BUFFER:
            own["_buffers"][name] = buffer.clone()
    vars(clone).update(own, _modules={name: snapshot(child) for name, child in module._modules.items()})
    return clone


def generators(kinds: Iterable[str], tensors: Iterable[Any]) -> list[tuple[Function, Function]]:
    """How to read and how to set the state of each: torch's on the tensors' devices, and the `others`."""
    found: list[tuple[Function, Function]] = []
    if "others" in kinds:
        found += [(random.getstate, random.setstate), (numpy.random.get_state, numpy.random.set_state)]
    if "torch" in kinds:
        found.append((torch.get_rng_state, torch.set_rng_state))
        on_gpus = (each for each in tensors if isinstance(each, Tensor) and not (each.is_cpu or each.is_meta))
        for device in {each.device for each in on_gpus}:
            own = getattr(torch, device.type)
            read = functools.partial(own.get_rng_state, device)
            found.append((read, functools.partial(own.set_rng_state, device=device)))
    return found


def recomputed(module: nn.Module, draws: Iterable[str]) -> Function:
    """The second run gets the first one's random numbers, and a snapshot, so that statistics and counters move once."""
    forward: Any = module.forward

    def call(*args: Any, **kwargs: Any) -> Any:
        used = generators(draws, (*args, *kwargs.values(), *module.parameters()))
        before, first = snapshot(module), list[list[Any]]()

        def run(*args: Any) -> Any:
            with GENERATORS_LOCK if used else contextlib.nullcontext(), contextlib.ExitStack() as undo:
                states = [read() for read, _ in used]
                if not first:
                    first.append(states)
                    return forward(*args, **kwargs)
                for (_, put), now, then in zip(used, states, first[0], strict=True):
                    undo.callback(put, now)
                    put(then)
                is_own = getattr(forward, "__self__", None) is module
                return (types.MethodType(forward.__func__, snapshot(before)) if is_own else forward)(*args, **kwargs)

        return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)

    return call


def checkpoint(model: nn.Module, names: list[str], draws: Iterable[str] = ("torch", "others")) -> Iterator[Edit]:
    """These modules keep only their inputs, and run again in the backward pass.

    Only the generators that the call `draws` from are set back for that, since other threads use them too.
    """
    return new_forwards(model, names, lambda clone: recomputed(clone, draws))


def checkpoint_runs(
    model: nn.Module, name: str, runs: list[tuple[int, int]], draws: Iterable[str] = ("torch", "others")
) -> Iterator[Edit]:
    """The same for runs of layers of an nn.Sequential, each from its start to before its stop."""

    def in_runs(sequence: nn.Sequential) -> Function:
        def forward(input: Any) -> Any:
            layers: list[Function] = list(sequence)
            for start, stop in sorted(runs, reverse=True):
                layers[start:stop] = [recomputed(nn.Sequential(*list(sequence)[start:stop]), draws)]
            return functools.reduce(lambda x, layer: layer(x), layers, input)

        return forward

    return new_forwards(model, [name], in_runs)
