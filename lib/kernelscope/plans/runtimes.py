"""Running an ONNX graph on ONNX Runtime or OpenVINO with NumPy alone, or a graph of torch's own on torch.

The code that a user pastes and the loader of an export are cut from this file.
"""

import ctypes
import importlib
import io
import itertools
import os
import sys
import threading
import warnings
import weakref
import zipfile
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy

RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "TorchScript", "aotinductor": "AOTInductor"}

# The quicker to start comes first, so the other must be clearly faster to take its place.
ON_ONNX = ("onnxruntime", "openvino")

# OpenVINO computes with integers as 32-bit ones or as floats, whatever the graph says. Both are exact up to here.
LARGEST_INTEGER = 2**24

# Each failure of OpenVINO's costs a copy of the weights.
MAX_FAILURES = 3

RunGraph = Callable[[Sequence[Any]], list[Any]]
Shapes = Sequence[Sequence[int]]


class OutsideTheProof(ValueError):
    """The graph was not shown to give the model's answer for this call."""


def package_of(runtime: str) -> str:
    return runtime if runtime in ON_ONNX else "torch"


def import_runtime(runtime: str) -> Any:
    """With its telemetry off. Each would otherwise report to its makers."""
    if runtime not in RUNTIMES:
        raise ValueError(f"{runtime!r} is not a runtime that this version knows")
    if runtime == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    elif runtime == "openvino" and runtime not in sys.modules:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(package_of(runtime))


def version_of(runtime: str) -> str:
    """AOTInductor's code may use any instruction of the processor that it was compiled on."""
    library = import_runtime(runtime)
    version = str(library.__version__).partition("-")[0]
    if runtime != "aotinductor":
        return version
    instructions = sorted(name for name, is_there in library.cpu.get_capabilities().items() if is_there is True)
    return f"{version} on a processor of kind {zlib.crc32(repr(instructions).encode()):08x}"


def check_version(runtime: str, version: str) -> None:
    if (found := version_of(runtime)) != version:
        raise ImportError(f"the proof is for {package_of(runtime)}=={version}, and this is {found}")


def on_onnxruntime(graph: bytes | str, threads: int) -> RunGraph:
    library = import_runtime("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would hinder torch's
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 sums would saturate on AVX2
    session = library.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    used = {each.name: int(each.name.removeprefix("input_")) for each in session.get_inputs()}
    return lambda arrays: session.run(None, {name: arrays[index] for name, index in used.items()})


def keep_for_good(value: Any) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def new_core() -> Any:
    """On Linux it sets its own stack for signals. That is undone here.

    Two cores that were closed in the order of their making would leave a freed one, and Ctrl-C would be a SIGSEGV.
    """
    core = import_runtime("openvino").Core()
    if sys.platform == "linux":
        swap_stack, before = ctypes.CDLL(None).sigaltstack, ctypes.create_string_buffer(64)
        swap_stack(None, before)
        core.get_versions("CPU")  # this loads its code for CPUs
        swap_stack(before, None)
    return core


def with_a_receipt(model: Any) -> Any:
    """It takes a number as its last input, and gives that back as its last output once all the others are done.

    On one thread OpenVINO may swallow a failure, and hand over the outputs of the call before.
    """
    ops = importlib.import_module("openvino.opset13")
    receipt = number = ops.parameter([], numpy.float32)
    for result in model.get_results():
        flat = ops.reshape(result.input_value(0), [-1], False)
        first = ops.convert(ops.slice(flat, [0], [1], [1], [0]), numpy.float32)
        never = ops.logical_and(ops.is_nan(first), ops.is_inf(first))
        receipt = ops.add(receipt, ops.reduce_sum(ops.convert(never, numpy.float32), [0]))
    model.add_parameters([number])
    model.add_results([ops.result(receipt)])
    return model


def on_openvino(graph: bytes | str, threads: int, precision: str, shapes: Shapes = ()) -> RunGraph:
    """With `shapes`, it takes inputs of no others."""
    core = new_core()
    settings = {
        # Left to itself, it takes bfloat16 wherever the processor has that.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    model = core.read_model(graph)
    names = [next(name for name in each.names if name.startswith("input_")) for each in model.inputs]
    used = [int(name.removeprefix("input_")) for name in names]
    if shapes:
        model.reshape({name: list(shapes[index]) for name, index in zip(names, used, strict=True)})
    model, lock = with_a_receipt(model), threading.Lock()
    numbers = itertools.cycle(range(1, 200))  # exact in bfloat16 too

    requests = [core.compile_model(model, "CPU", settings).create_infer_request()]
    buffers: dict[int, Any] = {}  # to fill an input's memory is quicker than to hand over other memory

    def infer(arrays: list[Any]) -> list[Any]:
        request, number = requests[-1], next(numbers)
        for index, array in enumerate([*arrays, numpy.array(number, numpy.float32)]):
            if index not in buffers or buffers[index].shape != array.shape:
                buffer = numpy.empty(array.shape, array.dtype)
                request.set_input_tensor(index, import_runtime("openvino").Tensor(buffer, shared_memory=True))
                buffers[index] = buffer
            buffers[index][...] = array
        *outputs, receipt = request.infer().values()
        if receipt.item() != number:
            raise RuntimeError("it gave no answer")
        return list(outputs)

    def run(arrays: Sequence[Any]) -> list[Any]:
        with lock:  # it has one stream, so calls would take turns anyway
            if len(requests) > MAX_FAILURES:
                raise OutsideTheProof(f"OpenVINO has failed {MAX_FAILURES} times, and is no longer used")
            try:
                return infer([arrays[index] for index in used])
            except RuntimeError:
                keep_for_good(requests[-1])  # its threads stay broken, and the next model would be given them
                buffers.clear()
                requests.append(core.compile_model(model, "CPU", settings).create_infer_request())
                raise

    return run


def with_a_fitted_graph(general: RunGraph, fitted: RunGraph, shapes: Shapes) -> RunGraph:
    """A graph for these shapes alone fuses more ops, and need not work out any size."""
    wanted = list(map(tuple, shapes))
    return lambda arrays: (fitted if [array.shape for array in arrays] == wanted else general)(arrays)


def as_file(graph: bytes | str) -> io.BytesIO | str:
    return io.BytesIO(graph) if isinstance(graph, bytes) else graph


def on_torchscript(graph: bytes | str) -> RunGraph:
    library = import_runtime("torch")
    with warnings.catch_warnings(action="ignore"):
        module = library.jit.load(as_file(graph))

    def run(arrays: Sequence[Any]) -> list[Any]:
        with library.no_grad(), library.jit.optimized_execution(False):  # or it would stall, and run other code
            return [output.numpy() for output in module(*map(library.tensor, arrays))]

    return run


def on_aotinductor(graph: bytes | str) -> RunGraph:
    """Its code checks no size. So the package's comment has a condition on them, in Python."""
    library = import_runtime("torch")
    names = importlib.import_module("torch.fx.experimental.symbolic_shapes").SYMPY_INTERP
    with zipfile.ZipFile(as_file(graph)) as package:
        condition = compile(package.comment.decode(), "the sizes", "eval")
    module = importlib.import_module("torch._inductor").aoti_load_package(as_file(graph))

    def run(arrays: Sequence[Any]) -> list[Any]:
        sizes = {f"t{index}": size for index, size in enumerate(size for array in arrays for size in array.shape)}
        if not eval(condition, names | {"L": sizes}):
            raise OutsideTheProof("the code was not compiled for these sizes")
        return [*(output.numpy() for output in module(*map(library.tensor, arrays))), numpy.array([True])]

    return run


def as_array(value: Any) -> Any:
    """`Tensor.numpy` would leave the tensor unable to grow. A copy by torch would leave its threads on the cores."""
    values = numpy.from_dlpack(value.detach().resolve_neg()) if hasattr(value, "detach") else value
    return numpy.asarray(values, order="C")


def first_places(tensors: Sequence[Any]) -> list[int]:
    """Where each is first met. Code may ask whether two arguments are one tensor."""
    identities = list(map(id, tensors))
    return list(map(identities.index, identities))


def is_finite(array: Any) -> bool:
    return array.dtype.kind != "f" or bool(numpy.isfinite(array).all())


def keep_in_a_fork(run: RunGraph, owner: int) -> None:
    """To close a runtime is to wait for its threads, which a fork does not have."""
    if os.getpid() != owner:
        keep_for_good(run)


def last_words(error: Exception) -> str:
    """Without the stack of C++ that torch appends."""
    return " ".join(str(error).partition("Exception raised from")[0].split())[-200:]


def open_graph(graph: bytes | str, assumptions: Sequence[str], how: Mapping[str, Any], threads: int) -> RunGraph:
    """The graph's last output says which of its `assumptions` hold. Where one does not, there is no answer.

    `how` has the `runtime`, and may have a `precision`, the `inputs`' names, and the shapes of a `fitted` graph.
    """
    runtime, precision, shapes = how["runtime"], how.get("precision", "float32"), how.get("fitted")
    if runtime == "openvino":
        run = on_openvino(graph, threads, precision)
        run = with_a_fitted_graph(run, on_openvino(graph, threads, precision, shapes), shapes) if shapes else run
    elif runtime == "onnxruntime":
        run = on_onnxruntime(graph, threads)
    else:
        run = on_torchscript(graph) if runtime == "torch" else on_aotinductor(graph)

    def checked(arrays: Sequence[Any]) -> list[Any]:
        # The runtimes do not pass a NaN on as torch does.
        for name, array in zip(how.get("inputs") or ["an input"] * len(arrays), arrays, strict=True):
            if not (array.size and is_finite(array)):
                raise OutsideTheProof(f"{name} has a NaN or an infinity" if array.size else f"{name} is empty")
            is_limited = runtime == "openvino" and array.dtype.kind == "i"
            if is_limited and max(int(array.max()), -int(array.min())) > LARGEST_INTEGER:
                raise OutsideTheProof(f"{name} has an integer beyond {LARGEST_INTEGER:,}")
        try:
            *outputs, held = run(arrays)
        except OutsideTheProof:
            raise
        except Exception as error:
            raise OutsideTheProof(f"{RUNTIMES[runtime]} fails: {last_words(error)}") from error
        if not held.all():
            raise OutsideTheProof(f"the graph holds only if {assumptions[held.argmin()]}")
        if not all(map(is_finite, outputs)):
            raise OutsideTheProof("an output has a NaN or an infinity")
        return outputs

    weakref.finalize(checked, keep_in_a_fork, run, os.getpid())
    return checked
