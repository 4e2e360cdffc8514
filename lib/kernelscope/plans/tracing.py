"""Tracing a call into a graph that checks, each time it runs, all that the trace has built in.

A trace keeps whatever Python has read from a tensor: a size, a value, the way taken at a branch. Each such reading
becomes an assumption, which the graph computes anew. The code that a user pastes is cut from this file.
"""

import contextlib
import hashlib
import io
import os
import re
import sys
import tempfile
import threading
import traceback
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakTensorKeyDictionary

from kernelscope.plans.clones import Function, is_of_the_system
from kernelscope.plans.known_ops import Op, built_in_sizes, conditions, is_a_count, obstacle
from kernelscope.plans.runtimes import ON_ONNX, OutsideTheProof
from kernelscope.plans.steps import inductor_settings

GRAPH_DTYPES = (torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool)
CONSTANT_TYPES = (type(None), bool, int, float, str)

# These read only what the trace follows by itself, or what is the same in every call.
HARMLESS_READS = {
    *("size", "shape", "numel", "dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "element_size"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse", "is_quantized", "requires_grad"),
    *("is_contiguous", "is_floating_point", "is_complex", "result_type"),
}

# torch and transformers ask these only to pass over a shortcut that depends on values.
ASKING_FOR_A_TRACE = {"is_tracing", "is_in_onnx_export", "_is_tracing", "_get_tracing_state"}
ASKING_FOR_A_COMPILER = {"is_compiling", "is_exporting"}
MAY_ASK = ("torch.", "transformers.")

# Python that reads more values than this computes with them, and the next call would have others.
MAX_ASSUMED_VALUES = 16

# torch's exporter keeps its state in globals.
TRACING_LOCK = threading.RLock()


class Traced(NamedTuple):
    """`outputs` are the leaves of the result, with the class Tensor in the place of each that the graph gives."""

    graph: Callable[[], bytes]  # it may take long, and is asked for only of a trace that was judged
    assumptions: list[str]
    outputs: list[Any]
    structure: Any
    digest: str  # of the ops and the assumed values. It depends on no weight, and on no size that may vary


def is_graph_value(leaf: Any) -> bool:
    if type(leaf) in (Tensor, nn.Parameter):
        return bool(leaf.is_cpu and leaf.dtype in GRAPH_DTYPES and leaf.layout == torch.strided and not leaf.is_nested)
    return type(leaf) in CONSTANT_TYPES


def flattened(args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
    return pytree.tree_flatten((args, dict(sorted(kwargs.items()))))


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextlib.contextmanager
def for_tracing() -> Iterator[None]:
    with TRACING_LOCK, warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
        yield


def calling_line() -> str:
    for frame, line in traceback.walk_stack(None):
        if frame.f_globals is not globals() and not is_of_the_system(frame.f_globals.get("__name__")):
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return "a line of torch's"


def exact_sigmoid(x: Tensor) -> Tensor:
    """ONNX Runtime's own is 0 below -17, so that its logarithm is lost."""
    return 1 / (1 + (-x).exp())


class Assumptions(torch.overrides.TorchFunctionMode):
    """A tensor that an op takes, and that the trace does not record it as taking, has been built in."""

    def __init__(self, inputs: Sequence[Tensor], runtime: str) -> None:
        super().__init__()
        self.is_for_onnx, self.versions = runtime in ON_ONNX, WeakTensorKeyDictionary()
        self.questions = ASKING_FOR_A_TRACE | (ASKING_FOR_A_COMPILER if runtime == "aotinductor" else set())
        self.computed = WeakTensorKeyDictionary()  # as in `Op`
        self.computed.update(dict.fromkeys(inputs, True))
        self.held, self.texts, self.facts = [torch.tensor(True)], [""], list[Any]()
        self.weights: dict[Tensor, Tensor] = {}
        self.failure = ""  # it is kept, since the traced code may catch the exception
        self.is_in_an_op = False

    def watch_python(self, frame: FrameType, event: str, builtin: Any) -> None:
        """As a profiler. It sees two things by which code runs otherwise in a trace, and that no op shows."""
        if self.is_in_an_op or self.failure or event not in ("call", "c_call"):
            return
        if frame.f_code is Tensor.__hash__.__code__ and event == "call":
            self.is_in_an_op = True
            if is_a_count(frame.f_locals["self"]):
                self.failure = f"{calling_line()} looks a size up in a set or a dict"
            self.is_in_an_op = False
        elif event == "c_call" or frame.f_back:
            name, asker = (builtin.__name__, frame) if event == "c_call" else (frame.f_code.co_name, frame.f_back)
            if name in self.questions and not str(asker.f_globals.get("__name__")).startswith(MAY_ASK):  # type: ignore[union-attr]
                self.failure = f"{calling_line()} asks whether it is being traced"

    def assume(self, condition: Tensor, text: str) -> None:
        self.held.append(condition.all())
        self.texts.append(text)

    def assume_unchanged(self, tensor: Tensor) -> None:
        with untraced():
            if tensor.numel() > MAX_ASSUMED_VALUES:
                raise OutsideTheProof(f"{calling_line()} takes a tensor's values out of torch")
            value = tensor.clone()
            self.facts.append(value.tolist())
        text = f"{calling_line()} reads {self.facts[-1]}, as it did in the example"
        if tensor.ndim:  # or the comparison would broadcast
            self.assume(torch._shape_as_tensor(tensor) == torch.tensor(list(map(int, value.shape))), text)
        self.assume(tensor == value, text)

    def as_constant(self, leaf: Any) -> Any:
        """A trace takes no constant that requires a gradient."""
        if not (isinstance(leaf, Tensor) and leaf.requires_grad):
            return leaf
        with untraced():
            return self.weights.setdefault(leaf, leaf.detach())

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.failure:  # an op that raised has left a node on which torch would crash
            raise OutsideTheProof(self.failure)
        was_in_an_op, self.is_in_an_op = self.is_in_an_op, True
        try:
            return self.traced(op, *pytree.tree_map(self.as_constant, (args, kwargs or {})))
        except Exception as error:
            self.failure = self.failure or str(error)
            raise
        finally:
            self.is_in_an_op = was_in_an_op

    def traced(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.__self__.__name__ if op.__name__ == "__get__" else op.__name__
        if name in HARMLESS_READS and (name != "type" or len(args) + len(kwargs) == 1):
            return op(*args, **kwargs)
        self.facts.append(name)
        if name == "__len__":
            self.assume_unchanged(args[0].size(0))
            return op(*args)
        if name == "data":  # the trace would lose sight of it
            name, op = "detach", Tensor.detach
        elif name == "mT":  # the exporter does not know it
            op, args = torch.transpose, (*args, -2, -1)
        elif name == "sigmoid" and self.is_for_onnx:
            op = exact_sigmoid
        return self.run(name, op, args, kwargs)

    def refuse_stale(self, tensors: Sequence[Tensor]) -> None:
        """An ONNX graph has values and no memory, so a write to one tensor does not reach its views."""
        watched = [x for x in tensors if self.is_for_onnx and not x.is_inference()]
        if any(self.versions.setdefault(x, x._version) != x._version for x in watched):
            raise OutsideTheProof(f"{calling_line()} reads a tensor that was written through a view")

    def run(self, name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.refuse_stale(tensors)
        # An op in place would destroy what its conditions are about.
        before = (args[0].clone(), *args[1:]) if re.fullmatch(r"[a-z_]*[a-z]_|__i[a-z]+__", name) else args
        values = list(map(torch._C._get_value_trace, tensors))  # type: ignore[attr-defined]
        uses = [len(value.uses()) for value in values]
        output = op(*args, **kwargs)
        results = [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]
        results += args[:1] if name == "__setitem__" else []
        for tensor, value, count in zip(tensors, values, uses, strict=True):
            if not ((len(value.uses()) > count and results) or any(result is tensor for result in results)):
                self.assume_unchanged(tensor)
        if results and self.is_for_onnx:
            self.hold_to_what_is_known(Op(name, before, kwargs, output, self.computed))
        self.versions.update({result: result._version for result in results if not result.is_inference()})
        self.computed.update(dict.fromkeys(results, any(map(self.computed.get, tensors))))
        return output

    def hold_to_what_is_known(self, op: Op) -> None:
        with untraced():
            if reason := obstacle(op):
                raise OutsideTheProof(f"{op.name} at {calling_line()} {reason}")
        for size in built_in_sizes(op):
            self.assume_unchanged(size)
        for condition, words in conditions(op):
            if condition is not True:
                self.assume(torch.as_tensor(condition), f"{op.name} at {calling_line()} has {words}")

    def output_of(self, fn: Function, tensors: Sequence[Tensor]) -> Any:
        profiler = sys.getprofile()
        try:
            with self:
                sys.setprofile(self.watch_python)
                output = fn(*tensors)
        finally:
            sys.setprofile(profiler)
        if self.failure:
            raise OutsideTheProof(self.failure)
        self.refuse_stale([leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)])
        return output


def compiled_ahead(fn: Function, example: tuple[Tensor, ...], varying: Sequence[Sequence[int]]) -> bytes:
    """A package of AOTInductor's. torch.export itself refuses a branch on values, and notes each on a size."""
    from torch import _inductor
    from torch._inductor.package.package import package_aoti

    class Flat(nn.Module):
        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(leaf.clone() for leaf in pytree.tree_leaves(fn(*tensors)) if torch.is_tensor(leaf))

    any_size, file = torch.export.Dim.AUTO, io.BytesIO()
    free = tuple({dim: any_size for dim in dims if x.shape[dim] > 1} for x, dims in zip(example, varying, strict=True))
    settings = inductor_settings() | {"freezing": True, "fx_graph_cache": False, "cpp.dynamic_threads": True}
    with for_tracing(), tempfile.TemporaryDirectory() as folder:  # or the weights would stay in inductor's cache
        program = torch.export.export(
            Flat(), tuple(map(Tensor.contiguous, example)), dynamic_shapes=(free,), strict=False
        )
        inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
        settings |= {"aot_inductor.package": True, "aot_inductor.output_path": os.path.join(folder, "model")}
        package_aoti(file, _inductor.aot_compile(program.module(), *program.example_inputs, options=settings))  # type: ignore[arg-type]
    sizes = [size for each in inputs for size in each.shape]
    with zipfile.ZipFile(file, "a") as package:
        package.comment = inputs[0].fake_mode.shape_env.produce_guards_expression(sizes, ignore_static=False).encode()
    return file.getvalue()


def trace_call(
    fn: Function, leaves: list[Any], structure: Any, varying: Sequence[Sequence[int]], runtime: str = ON_ONNX[0]
) -> Traced:
    """`varying` has, for each tensor among the leaves of the arguments, the dimensions whose size may change."""
    found: dict[str, Any] = {}

    def of_tensors(*tensors: Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in leaves], structure)
        return fn(*args, **kwargs)

    class Flat(nn.Module):
        """The model is no part of it, since the exporter sets the mode of all that is."""

        def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
            assumptions, versions = Assumptions(tensors, runtime), [tensor._version for tensor in tensors]
            outputs, found["structure"] = pytree.tree_flatten(assumptions.output_of(of_tensors, tensors))
            if versions != [tensor._version for tensor in tensors]:
                raise OutsideTheProof("it writes to an input")
            if odd := [leaf for leaf in outputs if not is_graph_value(leaf)]:
                raise OutsideTheProof(f"it returns a {getattr(odd[0], 'dtype', type(odd[0]).__name__)}")
            found["outputs"] = [Tensor if torch.is_tensor(leaf) else leaf for leaf in outputs]
            found["assumptions"] = assumptions.texts
            found["digest"] = hashlib.sha256(repr(assumptions.facts).encode()).hexdigest()
            return *(leaf.clone() for leaf in outputs if torch.is_tensor(leaf)), torch.stack(assumptions.held)

    names, file = [f"input_{index}" for index in range(len(varying))], io.BytesIO()
    with for_tracing():
        module, example = Flat().eval(), tuple(leaf.detach().clone() for leaf in leaves if torch.is_tensor(leaf))
        if runtime in ON_ONNX:
            axes = {name: list(dims) for name, dims in zip(names, varying, strict=True)}
            options: dict[str, Any] = {"f": file, "input_names": names, "dynamic_axes": axes}
            torch.onnx.export(module, example, dynamo=False, opset_version=20, **options)
        elif runtime == "torch":
            torch.jit.save(torch.jit.trace(module, example, check_trace=False), file)
        else:
            torch.jit.trace(module, example, check_trace=False)  # for its digest, and for all that it refuses
            found["assumptions"] = [""]
            return Traced(lambda: compiled_ahead(of_tensors, example, varying), **found)
    return Traced(file.getvalue, **found)
