"""torch's global switches, which a fork inherits and a fresh process must be told."""

import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

import numpy
import torch
from torch.utils.hooks import RemovableHandle

from kernelscope.measure import devices
from kernelscope.measure.state import autocast_dtypes

# torch._C has `_get_NAME` and `_set_NAME` for each of these that its version knows. A later one may refine an earlier.
PAIRS = """
    float32_matmul_precision cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_allow_tf32
    mkldnn_enabled mkldnn_deterministic nnpack_enabled qengine warnAlways deterministic_fill_uninitialized_memory
    cublas_allow_fp16_accumulation math_sdp_allow_fp16_bf16_reduction sdp_priority_order
    linalg_preferred_backend graph_executor_optimize
""".split()  # noqa: SIM905
ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
PRECISIONS = (
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
)
CONFIGS = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")

Switch = tuple[str, Callable[[], Any], Callable[[Any], object]]


def _call(name: str, *args: Any) -> Any:
    return getattr(torch._C, name)(*args)


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _flushes_denormals() -> bool:
    return not (torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10).item()


def _attribute(owner: Any, name: str) -> Switch:
    return name, partial(getattr, owner, name), partial(setattr, owner, name)


def _switches() -> Iterator[Switch]:
    """Each with its name, the way to read it and the way to set it."""
    for name in PAIRS:
        yield name, partial(_call, f"_get_{name}"), partial(_call, f"_set_{name}")
    for kind in ATTENTION:
        yield kind, partial(_call, f"_get_{kind}_sdp_enabled"), partial(_call, f"_set_sdp_use_{kind}")
    for key in PRECISIONS:
        get, put = (partial(_call, name, *key) for name in ("_get_fp32_precision_getter", "_set_fp32_precision_setter"))
        yield " ".join(key), get, put
    for name in REDUCTIONS:
        yield _attribute(torch.backends.cuda.matmul, name)
    yield _attribute(RemovableHandle, "next_id")  # or a hook of ours would take the place of one of the user's
    if hasattr(torch.backends, "mha"):
        yield "fast path", torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled
    yield "determinism", _determinism, lambda on: torch._C._set_deterministic_algorithms(on[0], warn_only=on[1])
    yield "denormals", _flushes_denormals, torch.set_flush_denormal
    yield "anomalies", torch.is_anomaly_enabled, torch.set_anomaly_enabled
    yield "dtype", torch.get_default_dtype, torch.set_default_dtype
    yield "generator", lambda: torch.get_rng_state().numpy().tobytes(), _set_generator
    yield "random", random.getstate, random.setstate
    yield "threads", torch.get_num_threads, torch.set_num_threads


def _set_generator(state: bytes) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _read() -> dict[str, Any]:
    values: dict[str, Any] = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, get, _ in _switches():
            # An old way to ask raises once the user has taken a newer way to set.
            with suppress(AttributeError, RuntimeError):
                values[name] = get()
    return values


def _settings(config: str) -> dict[str, Any]:
    """A compiler's plain settings."""
    values: dict[str, Any] = getattr(sys.modules[config], "shallow_copy_dict", dict)()
    return {name: value for name, value in values.items() if isinstance(value, bool | int | float | str)}


@dataclass(frozen=True)
class Switches:
    values: dict[str, Any]
    configs: dict[str, dict[str, Any]]
    numpy_state: Any
    default_device: torch.device
    current_gpu: int | None
    autocast: dict[str, torch.dtype]
    inference: bool
    grad: bool

    @staticmethod
    def of_this_process(*, with_compilers: bool) -> "Switches":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            configs = {name: _settings(name) for name in CONFIGS if with_compilers and name in sys.modules}
        return Switches(
            _read(),
            configs,
            numpy.random.get_state(),
            torch.empty(0).device,
            devices.gpu().current_device() if devices.gpu_in_use() else None,
            autocast_dtypes(),
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
        )

    def apply(self, modes: ExitStack) -> None:
        """Only what differs is set, since torch objects to a mixture of its old and new ways to set a precision."""
        for name, _, put in _switches():
            if name in self.values and _read().get(name) != self.values[name]:
                put(self.values[name])
        for config, settings in self.configs.items():
            module, usual = import_module(config), _settings(config)
            for name, value in settings.items():
                if usual.get(name) != value and name != "compile_threads":
                    setattr(module, name, value)
        numpy.random.set_state(self.numpy_state)
        if self.current_gpu:
            devices.gpu().set_device(self.current_gpu)
        if self.default_device != torch.empty(0).device:
            torch.set_default_device(self.default_device)
        modes.enter_context(torch.inference_mode(self.inference))
        torch.set_grad_enabled(self.grad)
        for kind, dtype in self.autocast.items():
            modes.enter_context(torch.autocast(kind, dtype))
