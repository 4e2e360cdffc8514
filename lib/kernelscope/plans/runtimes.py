"""Running an ONNX graph on ONNX Runtime or OpenVINO with NumPy alone, or a TorchScript graph on torch.

The code that a user pastes and the loader of an export are cut from this file.
"""

import ctypes
import importlib
import io
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy

RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "torch": "TorchScript"}

# OpenVINO computes with 32-bit integers, whatever the graph says.
LARGEST_INTEGER = 2**31 - 1

RunGraph = Callable[[Sequence[Any]], list[Any]]


class OutsideTheProof(ValueError):
    """The graph was not shown to give the model's answer for this call."""


def import_runtime(runtime: str) -> Any:
    """With its telemetry off. Each would otherwise report to its makers."""
    if runtime not in RUNTIMES:
        raise ValueError(f"{runtime!r} is not a runtime that this version knows")
    if runtime == "onnxruntime":
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    elif runtime == "openvino" and runtime not in sys.modules:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(runtime)


def check_version(runtime: str, version: str) -> None:
    if (found := import_runtime(runtime).__version__.partition("-")[0]) != version:
        raise ImportError(f"the proof is for {runtime}=={version}, and {found} is installed")


def on_onnxruntime(graph: bytes | str, threads: int) -> RunGraph:
    library = import_runtime("onnxruntime")
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would hinder torch's
    options.add_session_config_entry("session.x64quantprecision", "1")  # or int8 sums would saturate on AVX2
    session = library.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    used = {each.name: int(each.name.removeprefix("input_")) for each in session.get_inputs()}
    return lambda arrays: session.run(None, {name: arrays[index] for name, index in used.items()})


def on_openvino(graph: bytes | str, threads: int, precision: str) -> RunGraph:
    core = import_runtime("openvino").Core()
    settings = {
        # Left to itself, it takes bfloat16 wherever the processor has that.
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
    model = core.compile_model(core.read_model(graph), "CPU", settings)
    names = [next(name for name in each.names if name.startswith("input_")) for each in model.inputs]
    used, idle = [int(name.removeprefix("input_")) for name in names], [model.create_infer_request()]

    def run(arrays: Sequence[Any]) -> list[Any]:
        for array in arrays:
            if array.dtype == numpy.int64 and max(int(array.max()), -int(array.min())) > LARGEST_INTEGER:
                raise OutsideTheProof("an input has an integer of over 32 bits")
        try:
            request = idle.pop()
        except IndexError:  # other threads have them all
            request = model.create_infer_request()
        outputs = list(request.infer([arrays[index] for index in used], share_inputs=True).to_tuple())
        idle.append(request)
        return outputs

    return run


def on_torchscript(graph: bytes | str) -> RunGraph:
    library = import_runtime("torch")
    with warnings.catch_warnings(action="ignore"):
        module = library.jit.load(io.BytesIO(graph) if isinstance(graph, bytes) else graph)

    def run(arrays: Sequence[Any]) -> list[Any]:
        with library.no_grad(), library.jit.optimized_execution(False):  # or it would stall, and run other code
            return [output.numpy() for output in module(*map(library.tensor, arrays))]

    return run


def as_array(value: Any) -> Any:
    """A tensor is copied, since NumPy's view of it would leave it unable to grow."""
    return numpy.asarray(value.detach().clone().numpy() if hasattr(value, "detach") else value, order="C")


def is_finite(array: Any) -> bool:
    return array.dtype.kind != "f" or bool(numpy.isfinite(array).all())


def keep_in_a_fork(run: RunGraph, owner: int) -> None:
    """To close a runtime is to wait for its threads, which a fork does not have."""
    if os.getpid() != owner:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(run))


def open_graph(graph: bytes | str, assumptions: Sequence[str], runtime: str, precision: str, threads: int) -> RunGraph:
    """The graph's last output says which of its `assumptions` hold. Where one does not, there is no answer."""
    if runtime == "torch":
        run = on_torchscript(graph)
    else:
        run = on_openvino(graph, threads, precision) if runtime == "openvino" else on_onnxruntime(graph, threads)

    def checked(arrays: Sequence[Any]) -> list[Any]:
        # The runtimes do not pass a NaN on as torch does.
        if not all(array.size and is_finite(array) for array in arrays):
            raise OutsideTheProof("an input is empty, or has a NaN or an infinity")
        try:
            *outputs, held = run(arrays)
        except OutsideTheProof:
            raise
        except Exception as error:
            raise OutsideTheProof(f"{RUNTIMES[runtime]} fails: {' '.join(str(error).split())[-200:]}") from error
        if not held.all():
            raise OutsideTheProof(f"the graph holds only if {assumptions[held.argmin()]}")
        if not all(map(is_finite, outputs)):
            raise OutsideTheProof("an output has a NaN or an infinity")
        return outputs

    weakref.finalize(checked, keep_in_a_fork, run, os.getpid())
    return checked
