"""The steps that wrap a call. Each takes a function and returns a new one, and switches nothing for other threads.

The code that a user pastes is cut from this file, so it may import nothing private of kernelscope's.
"""

import ctypes
import hashlib
import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope import kernels
from kernelscope.plans.clones import Function

# A step that has had to run this thread's call as given leaves the `reason` here.
FALLBACK = threading.local()

# The digests of those that this process has compiled.
COMPILED_GRAPHS: set[str] = set()


def with_keyword(fn: Function, name: str, value: Any, position: int | None = None) -> Function:
    """The value replaces the caller's, whether that comes by name or at `position`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if position is not None and position < len(args):
            return fn(*args[:position], value, *args[position + 1 :], **kwargs)
        return fn(*args, **kwargs | {name: value})

    return call


def with_threads(fn: Function, threads: int) -> Function:
    """torch.set_num_threads would also set the count of every thread that starts meanwhile."""
    library = ctypes.CDLL(torch._C.__file__)
    set_for_openmp, set_for_mkl = library.omp_set_num_threads, getattr(library, "MKL_Set_Num_Threads_Local", int)

    def call(*args: Any, **kwargs: Any) -> Any:
        before, of_mkl = torch.get_num_threads(), set_for_mkl(threads)
        set_for_openmp(threads)
        try:
            return fn(*args, **kwargs)
        finally:
            set_for_openmp(before)
            set_for_mkl(of_mkl)

    return call


def has_shape(shape: Sequence[int], proved: Sequence[int | str], sizes: Mapping[str, Any], met: dict[str, int]) -> bool:
    """A name in `proved` stands for one size, within its range in `sizes`. `met` has those of the other tensors."""
    for size, wanted in zip(shape, proved, strict=False):
        low, high = sizes[wanted] if isinstance(wanted, str) else (wanted, wanted)
        if size < low or (high is not None and size > high):
            return False
        if isinstance(wanted, str) and met.setdefault(wanted, size) != size:
            return False
    return len(shape) == len(proved)


def only_at_shapes(
    fn: Function, shapes: list[Any], otherwise: Function | None, sizes: Mapping[str, Any] | None = None
) -> Function:
    """Tensors of other shapes go to `otherwise`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = [tuple(x.shape) for x in pytree.tree_leaves((args, sorted(kwargs.items()))) if isinstance(x, Tensor)]
        met: dict[str, int] = {}
        if len(given) == len(shapes) and all(
            has_shape(*pair, sizes or {}, met) for pair in zip(given, shapes, strict=True)
        ):
            return fn(*args, **kwargs)
        if otherwise is None:
            raise ValueError(f"This setting holds for tensors of shapes {shapes}, not {given}. Tune again for those.")
        warnings.warn("This call runs without its plan, which was not proved for these shapes.", stacklevel=2)
        return otherwise(*args, **kwargs)

    return call


def without_autograd(fn: Function) -> Function:
    """A call with an argument that requires a gradient keeps its graph."""

    def call(*args: Any, **kwargs: Any) -> Any:
        is_needed = any(isinstance(x, Tensor) and x.requires_grad for x in pytree.tree_leaves((args, kwargs)))
        with torch.set_grad_enabled(is_needed and torch.is_grad_enabled()):
            return fn(*args, **kwargs)

    return call


def with_ops(fn: Function, run: Callable[[Any, Any, dict[str, Any]], Any]) -> Function:
    """`run` gets each of torch's ops with its arguments, in this thread only."""

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return run(op, args, kwargs or {})

    def call(*args: Any, **kwargs: Any) -> Any:
        with Mode():
            return fn(*args, **kwargs)

    return call


def with_attention(fn: Function, backend: str) -> Function:
    """It calls that kernel wherever it takes the inputs. torch's own switches would hold for every thread."""
    aten, cuda, kind = torch.ops.aten, torch.backends.cuda, backend.lower()

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        is_grouped = options.pop("enable_gqa", False)
        options |= {"dropout_p": dropout_p, "is_causal": is_causal}
        if is_grouped or query.is_nested or torch.is_autocast_enabled(query.device.type):
            return None
        if kind == "math":
            if attn_mask is not None and attn_mask.dtype == torch.bool:
                attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
            return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]
        if attn_mask is not None or not query.is_cuda or query.shape[-1] % 8:
            return None
        if not getattr(cuda, f"can_use_{kind}")(cuda.SDPAParams(query, key, value, None, dropout_p, is_causal, False)):
            return None
        if kind != "flash_attention":
            options |= {"attn_bias": None, "compute_log_sumexp": torch.is_grad_enabled()}
        return getattr(aten, f"_scaled_dot_product_{kind}")(query, key, value, **options)[0]

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = attend(*args, **kwargs) if op is nn.functional.scaled_dot_product_attention else None
        return op(*args, **kwargs) if output is None else output

    return with_ops(fn, run)


def flushing_denormals(fn: Function) -> Function:
    """torch.set_flush_denormal reaches only the thread that calls it, so each of this one's OpenMP threads is made to.

    This thread itself flushes only inside an op, since a thread that it starts would keep the setting for good.
    """
    on_each_thread = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    switch = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda flush: torch.set_flush_denormal(bool(flush)) and None)

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        torch.set_flush_denormal(True)
        try:
            return op(*args, **kwargs)
        finally:
            torch.set_flush_denormal(False)

    flushing = with_ops(fn, run)

    def call(*args: Any, **kwargs: Any) -> Any:
        was_flushing = sys.float_info.min / 2 == 0
        on_each_thread(switch, ctypes.c_void_p(1), torch.get_num_threads(), 0)
        torch.set_flush_denormal(False)
        try:
            return flushing(*args, **kwargs)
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


def repairing_strides(fn: Function) -> Function:
    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        output = op(*args, **kwargs)
        return laid_out(output, "repaired") if type(output) is Tensor else output

    return with_ops(fn, run)


def with_own_kernels(fn: Function) -> Function:
    """kernelscope's kernels take the place of torch's. They hand back to torch what they are no faster at."""
    products = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)

    def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if op in products and not kwargs:
            return kernels.matmul(*args)
        if op in (torch.baddbmm, Tensor.baddbmm) and kwargs.keys() <= {"alpha", "beta"}:
            return kernels.baddbmm(*args, **kwargs)
        if op is nn.functional.interpolate and args[0].dtype == torch.uint8 and args[0].is_cpu:
            is_pair = isinstance(kwargs["size"], tuple | list) and len(kwargs["size"]) == 2
            if is_pair and kwargs["mode"] == "bilinear" and not kwargs["align_corners"]:
                return kernels.resize_bilinear(args[0], kwargs["size"], antialias=kwargs["antialias"])
        return op(*args, **kwargs)

    return with_ops(fn, run)


def digest_of(graph: Any) -> str:
    """Of its ops, constants and inputs. It is the same in every process, and at any value of a size that may vary."""
    places, facts = {node: index for index, node in enumerate(graph.graph.nodes)}, list[Any]()
    for node in places:
        if node.op.startswith("call") or node.op == "output":
            arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: f"%{places[each]}")
            facts.append((getattr(node.target, "__name__", node.target), arguments))
        elif isinstance(value := node.meta.get("example_value"), Tensor):
            facts.append(
                (value.dtype, value.device.type, [size if type(size) is int else "any" for size in value.shape])
            )
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(facts)).encode()).hexdigest()[:16]


def keep_torchs_errors(graph: Any) -> None:
    """Some ops keep torch's own kernels, which raise for a bad index or divisor. Inductor's would end the process."""
    aten = torch.ops.aten

    def without_negatives(index: Any) -> Any:
        is_negative = graph.call_function(aten.lt.Scalar, (index, 0))
        out_of_range = graph.call_function(aten.mul.Tensor, (is_negative, 2**62))
        return graph.call_function(aten.add.Tensor, (out_of_range, index))

    for node in list(graph.nodes):
        name, original = str(node.target), str(node.meta.get("original_aten"))
        if re.match(r"aten\.((embedding|gather|index|index_put|scatter\w*)\.|div\.Tensor_mode)|prims\.div\.", name):
            node.meta["should_fallback"] = True
        # These refuse a negative index, and have been rewritten as ops that count it from the end.
        if re.match(r"aten\.index(_put)?\.", name) and re.match(r"aten\.index_(select|add|copy)\.", original):
            with graph.inserting_before(node):
                node.update_arg(1, [index and without_negatives(index) for index in node.args[1]])


def inductor_settings() -> dict[str, Any]:
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class KeepErrors(CustomGraphPass):
        def __call__(self, graph: Any) -> None:
            keep_torchs_errors(graph)

        def uuid(self) -> str:
            return "keep torch's errors"

    # Those passes fuse hand-written attention into a kernel that gives 0 where that gives NaN.
    unfused = {"use_joint_graph_passes": False} if hasattr(config, "use_joint_graph_passes") else {}
    return {"fallback_random": True, "post_grad_custom_post_pass": KeepErrors(), **unfused}


def compiled(
    fn: Function, dynamic: bool = False, freezing: bool = False, graphs: Iterable[str] | None = None
) -> Function:
    """Only the `graphs` that were judged are compiled, and any other runs eagerly. Random numbers stay eager torch's.

    With `freezing` a copy of the weights is built in, for inference only.
    """
    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor import compile_fx, config

    # Inductor's cache on disk would serve the code of other weights, where a scalar is built into it.
    settings = {"freezing": True, "fx_graph_cache": False} if freezing else {}
    has_run = threading.Event()

    def backend(graph: Any, inputs: Any) -> Any:
        def eagerly(*args: Any) -> Any:
            FALLBACK.reason = "it has made a graph that was not judged, which ran eagerly"
            return graph(*args)

        if graphs is not None and digest_of(graph) not in graphs:
            return eagerly
        COMPILED_GRAPHS.add(digest_of(graph))
        return compile_fx.compile_fx(graph, inputs, config_patches=inductor_settings())

    def inner(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # With code and a back end of its own, no other torch.compile is ever handed these frozen weights.
    inner.__code__ = inner.__code__.replace()
    fast = torch.compile(inner, dynamic=dynamic, backend=backend)

    def call(*args: Any, **kwargs: Any) -> Any:
        if has_run.is_set():
            return fast(*args, **kwargs)
        with compile_lock, config.patch(settings):  # an older torch has one config for all threads
            output = fast(*args, **kwargs)
        has_run.set()
        return output

    return call
