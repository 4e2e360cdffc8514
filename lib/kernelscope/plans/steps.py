"""Every step that a plan can have. Each takes a function and returns a new one, and leaves the model as it is.

The code that a user pastes is cut from this file, so it may import nothing private of kernelscope's.
"""

import contextlib
import ctypes
import functools
import inspect
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope import kernels

Function = Callable[..., Any]


def within(fn: Function, context: Callable[[], Any]) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return fn(*args, **kwargs)

    return call


def patched(fn: Function, patches: list[tuple[Any, str, Any]]) -> Function:
    """Each (object, attribute, value) holds during a call, and is undone however the call ends."""
    lock = threading.RLock()

    def call(*args: Any, **kwargs: Any) -> Any:
        with lock, contextlib.ExitStack() as undo:
            for holder, name, value in patches:
                own = getattr(holder, "__dict__", {})
                before, was_own = getattr(holder, name), name in own
                setattr(holder, name, value)
                if name in own and not was_own:
                    undo.callback(delattr, holder, name)
                else:
                    undo.callback(setattr, holder, name, before)
            return fn(*args, **kwargs)

    return call


def with_forwards(fn: Function, modules: Iterable[nn.Module], make: Callable[[nn.Module], Function]) -> Function:
    """Each new forward keeps the signature of the old, which some libraries read."""
    return patched(fn, [(module, "forward", functools.wraps(module.forward)(make(module))) for module in modules])


def with_keyword(fn: Function, name: str, value: Any, position: int | None = None) -> Function:
    """The value replaces the caller's, whether that comes by name or at `position`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if position is not None and position < len(args):
            return fn(*args[:position], value, *args[position + 1 :], **kwargs)
        return fn(*args, **kwargs | {name: value})

    return call


def with_attribute(fn: Function, model: nn.Module, paths: list[str], value: Any) -> Function:
    patches = []
    for path in paths:
        holder: Any = model
        *parents, name = path.split(".")
        for parent in parents:
            holder = holder[int(parent)] if isinstance(holder, list | tuple) else getattr(holder, parent)
        patches.append((holder, name, value))
    return patched(fn, patches)


def with_threads(fn: Function, threads: int) -> Function:
    """To save the switch in each call, call torch.set_num_threads once at the start of your program."""

    def call(*args: Any, **kwargs: Any) -> Any:
        before = torch.get_num_threads()
        if before == threads:
            return fn(*args, **kwargs)
        torch.set_num_threads(threads)
        try:
            return fn(*args, **kwargs)
        finally:
            torch.set_num_threads(before)

    return call


def only_at_shapes(fn: Function, shapes: list[tuple[int, ...]], otherwise: Function | None) -> Function:
    """For a plan that was shown to fail at other sizes."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [tuple(x.shape) for x in pytree.tree_leaves((args, sorted(kwargs.items()))) if isinstance(x, Tensor)]
        if given == shapes:
            return fn(*args, **kwargs)
        if otherwise is None:
            raise ValueError(f"This setting holds for tensors of shapes {shapes}, not {given}. Tune again for those.")
        return otherwise(*args, **kwargs)

    return call


def without_autograd(fn: Function) -> Function:
    """A call with an argument that requires a gradient keeps its graph."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_needed = any(isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves((args, kwargs)))
        with torch.set_grad_enabled(is_needed and torch.is_grad_enabled()):
            return fn(*args, **kwargs)

    return call


def with_attention(fn: Function, backend: str) -> Function:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    # Inputs that the chosen kernel does not take still have the plain one.
    backends = [SDPBackend.__members__[backend], SDPBackend.MATH]
    # In torch's own order the plain one comes before cuDNN's. Before torch 2.6 that order cannot be changed.
    in_order = {"set_priority": True} if "set_priority" in inspect.signature(sdpa_kernel).parameters else {}
    return within(fn, lambda: sdpa_kernel(backends, **in_order))


def with_optimizer(fn: Function, optimizer: torch.optim.Optimizer, kind: str) -> Function:
    """`kind` is fused or foreach. Passing that to the optimizer's constructor does the same."""

    def move_step_counts() -> None:
        """A fused step wants each count beside its weight. A plain step and load_state_dict leave it on the CPU."""
        for weight, state in optimizer.state.items():
            if isinstance(state.get("step"), Tensor) and state["step"].device != weight.device:
                state["step"] = state["step"].to(weight.device, torch.float32)

    @contextlib.contextmanager
    def switched() -> Iterator[None]:
        if kind == "fused":
            move_step_counts()
        flags: list[dict[str, Any]] = [
            {name: group[name] for name in ("fused", "foreach") if name in group} for group in optimizer.param_groups
        ]
        for group, own in zip(optimizer.param_groups, flags, strict=True):
            group.update({name: name == kind for name in own})
        try:
            yield
        finally:
            for group, own in zip(optimizer.param_groups, flags, strict=False):
                group.update(own)

    return within(fn, switched)


def flushing_denormals(fn: Function) -> Function:
    """torch.set_flush_denormal reaches only the thread that calls it, so each of OpenMP's threads is made to."""
    on_each_thread = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    switch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda flush: torch.set_flush_denormal(bool(flush)) and None)

    def call(*args: Any, **kwargs: Any) -> Any:
        was_flushing = sys.float_info.min / 2 == 0
        on_each_thread(switch, ctypes.c_void_p(1), torch.get_num_threads(), 0)
        try:
            return fn(*args, **kwargs)
        finally:
            on_each_thread(switch, ctypes.c_void_p(was_flushing), torch.get_num_threads(), 0)

    return call


def in_bfloat16(fn: Function, device: str) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            output = fn(*args, **kwargs)
        return pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, output)

    return call


def laid_out(x: Tensor, layout: str) -> Tensor:
    if layout == "contiguous":
        return x.contiguous()
    if layout == "transposed":
        return x.mT.contiguous().mT
    if x.ndim not in (4, 5) or x.layout != torch.strided or x.is_nested:
        return x
    form = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    if layout == "channels_last" and not x.is_contiguous(memory_format=form):
        return x.contiguous(memory_format=form)
    if x.is_contiguous(memory_format=form) and not x.is_contiguous():
        # Repaired: the same memory, with the strides by which torch knows that format.
        strides = torch.empty(x.shape, device="meta", memory_format=form).stride()
        return x if strides == x.stride() else x.as_strided(x.shape, strides)
    return x


def with_inputs(fn: Function, layout: str) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: laid_out(x, layout), (args, kwargs))
        return fn(*args, **kwargs)

    return call


def with_contiguous_outputs(fn: Function) -> Function:
    """So that a `view` of the output works as it did."""
    return lambda *args, **kwargs: pytree.tree_map_only(Tensor, Tensor.contiguous, fn(*args, **kwargs))


def with_weights(fn: Function, model: nn.Module, names: list[str], layout: str) -> Function:
    """It keeps a copy of those weights."""
    weights = [model.get_parameter(name) for name in names]
    return patched(fn, [(weight, "data", laid_out(weight.data, layout)) for weight in weights])


def repairing_strides(fn: Function) -> Function:
    class Repair(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            output = op(*args, **(kwargs or {}))
            return laid_out(output, "repaired") if type(output) is Tensor else output

    return within(fn, Repair)


def with_own_kernels(fn: Function) -> Function:
    """kernelscope's kernels take the place of torch's. They hand back to torch what they are no faster at."""
    products = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)

    class Swap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if op in products and not kwargs:
                return kernels.matmul(*args)
            if op in (torch.baddbmm, Tensor.baddbmm) and kwargs.keys() <= {"alpha", "beta"}:
                return kernels.baddbmm(*args, **kwargs)
            if op is nn.functional.interpolate and args[0].dtype == torch.uint8 and args[0].is_cpu:
                is_pair = isinstance(kwargs["size"], tuple | list) and len(kwargs["size"]) == 2
                if is_pair and kwargs["mode"] == "bilinear" and not kwargs["align_corners"]:
                    return kernels.resize_bilinear(args[0], kwargs["size"], antialias=kwargs["antialias"])
            return op(*args, **kwargs)

    return within(fn, Swap)


def folding_norms(fn: Function, model: nn.Module, pairs: dict[str, str], layout: str | None = None) -> Function:
    """Each convolution takes over the batch norm that follows it, in a copy of its weights. For inference only."""

    def if_unobserved(fast: Function, forward: Function, convolution: nn.Module, norm: nn.Module) -> Function:
        """Autograd and hooks must see what lies between the two."""
        hooks = convolution._forward_hooks, norm._forward_pre_hooks, norm._forward_hooks
        return lambda input: forward(input) if torch.is_grad_enabled() or any(hooks) else fast(input)

    patches = []
    for names in pairs.items():
        convolution, norm = map(model.get_submodule, names)
        folded = nn.utils.fuse_conv_bn_eval(convolution, norm)  # type: ignore[type-var, arg-type]
        if layout:
            folded.weight.data = laid_out(folded.get_parameter("weight").data, layout)
        patches.append((convolution, "forward", if_unobserved(folded.forward, convolution.forward, convolution, norm)))
        patches.append((norm, "forward", if_unobserved(lambda input: input, norm.forward, convolution, norm)))
    return patched(fn, patches)


def compiled(fn: Function, dynamic: bool | None = None, model: nn.Module | None = None) -> Function:
    """Given a model, only that is compiled. Random numbers stay those of eager torch."""
    if model is not None:
        return with_forwards(fn, [model], lambda module: compiled(module.forward, dynamic))
    return torch.compile(fn, dynamic=dynamic, options={"fallback_random": True})


def frozen(fn: Function, dynamic: bool | None = None, model: nn.Module | None = None) -> Function:
    """Compiled with a copy of the weights built in, for inference only. Given a model, only that is compiled."""
    from torch._inductor import compile_fx, config

    if model is not None:
        return with_forwards(fn, [model], lambda module: frozen(module.forward, dynamic))

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # With code and a back end of its own, no other torch.compile is ever handed these frozen weights.
    call.__code__ = call.__code__.replace()
    fast = torch.compile(call, dynamic=dynamic, backend=lambda graph, inputs: compile_fx.compile_fx(graph, inputs))
    # Inductor's cache on disk would serve the code of other weights, where a scalar is built into it.
    return within(fast, lambda: config.patch(freezing=True, fallback_random=True, fx_graph_cache=False))


def by_path(args: Any, kwargs: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Any]]:
    """The arguments' leaves under names such as args[0], and a function that puts such leaves together again."""
    leaves, structure = pytree.tree_flatten_with_path((args, kwargs))
    named = {("args", "kwargs")[path[0].idx] + pytree.keystr(path[1:]): leaf for path, leaf in leaves}  # type: ignore[attr-defined]
    return named, lambda changed: pytree.tree_unflatten(list((named | changed).values()), structure)


def split(
    fn: Function,
    size: int,
    inputs: dict[str, int | None],
    outputs: list[int | None],
    overlap: int = 0,
    shared: Iterable[str] = (),
) -> Function:
    """Run on `size` items at a time, which see `overlap` more on each side.

    `inputs` and `outputs` give the dimension along which each tensor is cut, or None for one that is not.
    The `shared` inputs had one value for all items. If one has more now, the call runs whole.
    """
    cut = {path: dim for path, dim in inputs.items() if dim is not None}

    def call(*args: Any, **kwargs: Any) -> Any:
        given, rebuild = by_path(args, kwargs)
        is_known = inputs.keys() == {path for path, leaf in given.items() if isinstance(leaf, Tensor)}
        lengths = {given[path].shape[dim] for path, dim in cut.items()} if is_known else set()
        if len(lengths) != 1 or (length := lengths.pop()) <= size:
            return fn(*args, **kwargs)
        if any(given[path].shape[next(iter(cut.values()))] != 1 for path in shared):
            return fn(*args, **kwargs)
        wholes: list[Any] = [None] * len(outputs)
        for start in range(0, length, size):
            stop = min(start + size, length)
            # Without overlap the last piece reaches back, so that every piece has the size that was tested.
            low, high = (max(0, start - overlap), min(length, stop + overlap)) if overlap else (stop - size, stop)
            own_args, own_kwargs = rebuild(
                {path: given[path].narrow(dim, low, high - low) for path, dim in cut.items()}
            )
            parts, structure = pytree.tree_flatten(fn(*own_args, **own_kwargs))
            for index, dim in enumerate(outputs):
                if dim is not None:
                    scale, rest = divmod(parts[index].shape[dim], high - low)
                    shape = (*parts[index].shape[:dim], scale * length, *parts[index].shape[dim + 1 :])
                    if not start:
                        wholes[index] = parts[index].new_empty(shape)
                    if rest or wholes[index].shape != shape:  # the pieces do not join, as texts of other lengths
                        return fn(*args, **kwargs)
                    count = scale * (stop - start)
                    wholes[index].narrow(dim, scale * start, count).copy_(
                        parts[index].narrow(dim, scale * (start - low), count)
                    )
            del parts
        return pytree.tree_unflatten(wholes, structure)

    return call


def split_modules(fn: Function, model: nn.Module, names: list[str], **how: Any) -> Function:
    return with_forwards(fn, map(model.get_submodule, names), lambda module: split(module.forward, **how))


def sorted_by_length(
    fn: Function, size: int, mask: str, inputs: dict[str, int | None], outputs: list[int | None]
) -> Function:
    """Run `size` samples of like length at a time, without the padding that they all end in.

    `inputs` are the tensors that hold the batch. They and `outputs` give each one's padded dimension, if it has one.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        given, rebuild = by_path(args, kwargs)
        count, padded = given[mask].shape
        if not (count and padded):
            return fn(*args, **kwargs)
        lengths = padded - (given[mask] != 0).flip(1).int().argmax(1)
        wholes: list[Any] = [None] * len(outputs)
        for start in range(0, count, size):
            rows = lengths.argsort(stable=True)[max(0, min(start, count - size)) :][:size]
            length = int(lengths[rows].max())
            own_args, own_kwargs = rebuild(
                {
                    path: (given[path].narrow(dim, 0, length) if dim else given[path])[rows]
                    for path, dim in inputs.items()
                }
            )
            parts, structure = pytree.tree_flatten(fn(*own_args, **own_kwargs))
            for index, (part, dim) in enumerate(zip(parts, outputs, strict=True)):
                if part is not None:
                    shape = (count, *(padded if each == dim else part.shape[each] for each in range(1, part.ndim)))
                    if not start:
                        wholes[index] = part.new_zeros(shape)
                    if wholes[index].shape != shape:
                        return fn(*args, **kwargs)
                    (wholes[index].narrow(dim, 0, length) if dim else wholes[index])[rows] = part
        return pytree.tree_unflatten(wholes, structure)

    return call


def recomputed(module: nn.Module) -> Function:
    """The second run gets the first one's random numbers, and copies of the buffers, so that statistics move once."""
    forward = module.forward

    def swap_generators(states: Any) -> Any:
        before = random.getstate(), numpy.random.get_state()
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        return before

    def call(*args: Any, **kwargs: Any) -> Any:
        runs, states = list[int](), (random.getstate(), numpy.random.get_state())
        buffers = [(m, name, b) for m in module.modules() for name, b in m.named_buffers(recurse=False)]
        # A large buffer is a table that does not change, and holding a copy of it would cost memory.
        buffers = [(m, name, b.clone() if b.numel() <= 2**16 else b) for m, name, b in buffers]

        def run(*args: Any) -> Any:
            if not runs:
                runs.append(1)
                return forward(*args, **kwargs)
            later = swap_generators(states)
            try:
                return patched(forward, [(m, name, b.clone()) for m, name, b in buffers])(*args, **kwargs)
            finally:
                swap_generators(later)

        return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)

    return call


def checkpoint(fn: Function, model: nn.Module, names: list[str]) -> Function:
    """These modules keep only their inputs, and run again in the backward pass."""
    return with_forwards(fn, map(model.get_submodule, names), recomputed)


def checkpoint_runs(fn: Function, model: nn.Module, name: str, runs: list[tuple[int, int]]) -> Function:
    """The same for runs of layers of an nn.Sequential, each from its start to before its stop."""
    sequence: Any = model.get_submodule(name)
    layers: list[Function] = list(sequence)
    for start, stop in sorted(runs, reverse=True):
        layers[start:stop] = [recomputed(nn.Sequential(*list(sequence)[start:stop]))]
    return patched(
        fn, [(sequence, "forward", lambda input: functools.reduce(lambda x, layer: layer(x), layers, input))]
    )
