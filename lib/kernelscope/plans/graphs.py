"""The step that runs a call as a graph on another runtime. The code that a user pastes is cut from this file."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.plans.clones import Function
from kernelscope.plans.int8 import in_int8
from kernelscope.plans.runtimes import OutsideTheProof, RunGraph, as_array, check_version, first_places, open_graph
from kernelscope.plans.steps import COMPILED_GRAPHS, FALLBACK
from kernelscope.plans.tracing import Traced, flattened, is_graph_value, trace_call

# A first call may take a branch that was not judged. Each trace takes seconds, so no more than this many are made.
MAX_TRACES = 3

# While its `is_on`, this thread makes no new graph. A proof at another size must be of the example's.
NO_TRACING = threading.local()


def form_of(leaves: list[Any], structure: Any, varying: Sequence[Sequence[int]]) -> tuple[Any, ...]:
    """All that a graph takes for granted of its arguments, down to which of them are the same tensor."""
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if torch.is_grad_enabled() or len(tensors) != len(varying) or not all(map(is_graph_value, leaves)):
        raise OutsideTheProof("the graph takes no gradients, and no other kinds of argument than the example's")
    forms = [
        (x.dtype, [None if dim in dims else size for dim, size in enumerate(x.shape)])
        for x, dims in zip(tensors, varying, strict=True)
    ]
    return (
        structure,
        forms,
        first_places(tensors),
        [None if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves],
    )


def judged_trace(fn: Function, leaves: list[Any], structure: Any, how: Mapping[str, Any]) -> Traced:
    """`how` has the `runtime`, its `version`, and the dimensions that are `varying`.

    It may have the `graphs` that were judged, a `precision`, and for int8 the products that are `kept` in float32.
    """
    runtime, varying, graphs = how["runtime"], how["varying"], how.get("graphs")
    precision, kept = how.get("precision", "float32"), how.get("kept", ())
    check_version(runtime, how["version"])
    form, traced = form_of(leaves, structure, varying), trace_call(fn, leaves, structure, varying, runtime)
    digest = hashlib.sha256(repr((traced.digest, form, runtime, precision, list(kept))).encode()).hexdigest()[:16]
    if graphs is not None and digest not in graphs:
        raise OutsideTheProof("the call takes another way through the code than the one that was judged")
    COMPILED_GRAPHS.add(digest)
    return traced._replace(graph=lambda: in_int8(traced.graph(), kept)) if precision == "int8" else traced


def on_runtime(fn: Function, **how: Any) -> Function:
    """The first call is traced into a graph, with a copy of the weights. `how` is as for `judged_trace`.

    A call that the graph does not hold for runs in torch. While the plan is being judged, it raises instead.
    """
    lock, failures, opened = threading.Lock(), list[str](), list[tuple[Any, Traced, RunGraph]]()

    def open_once(leaves: list[Any], structure: Any, form: Any) -> None:
        if getattr(NO_TRACING, "is_on", False):
            raise OutsideTheProof("it would need another graph")
        if len(failures) == MAX_TRACES:
            raise OutsideTheProof(failures[-1])
        try:
            traced = judged_trace(fn, leaves, structure, how)
            run = open_graph(traced.graph(), traced.assumptions, how, torch.get_num_threads())
        except Exception as error:
            failures.append(f"it does not export: {' '.join(str(error).split())[:200]}")
            raise OutsideTheProof(failures[-1]) from error
        opened.append((form, traced._replace(graph=bytes), run))

    def answer(leaves: list[Any], structure: Any) -> Any:
        form = form_of(leaves, structure, how["varying"])
        with lock:
            if not opened:
                open_once(leaves, structure, form)
        known, traced, run = opened[0]
        if form != known:
            raise OutsideTheProof("the arguments are not like those that the graph was made for")
        results = iter(run([as_array(leaf) for leaf in leaves if torch.is_tensor(leaf)]))
        outputs = [torch.from_numpy(next(results)) if leaf is Tensor else leaf for leaf in traced.outputs]
        return pytree.tree_unflatten(outputs, traced.structure)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return answer(*flattened(args, kwargs))
        except OutsideTheProof as outside:
            if how.get("graphs") is None:
                raise
            FALLBACK.reason = f"{outside}, so it ran in torch"
        return fn(*args, **kwargs)

    return call
