"""The devices that can be timed and guarded: the CPU, and GPUs that torch reaches as `cuda`."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelscope.errors import KernelscopeError

CPU = torch.device("cpu")
GPU = "cuda"

# After one of these, every later call on the device fails too, until the process ends.
FAULTS = re.compile(
    r"illegal memory access|device-side assert|misaligned address|unspecified launch failure|illegal instruction"
    r"|hardware stack error|invalid program counter|launch timed out|uncorrectable ECC"
)


def gpu() -> Any:
    """`torch.cuda`, unless a test has named an imitation."""
    return getattr(torch, GPU)


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def gpu_in_use() -> bool:
    return bool(gpu().is_initialized())


def gpus_in_use() -> list[int]:
    """Those on which this process has a context. Waiting for another would make one, which takes memory there."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True)
    return list(filter(has_context, range(gpu().device_count()))) if gpu_in_use() else []


def synchronize(indices: Iterable[int] | None = None) -> None:
    """Wait for all that is queued on these GPUs, by default all in use. A kernel's fault is raised here."""
    for index in gpus_in_use() if indices is None else indices:
        gpu().synchronize(index)


def is_device_fault(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(FAULTS.search(str(error)))


def is_device_assertion(message: str) -> bool:
    """Whether the fault was a kernel's own check, as of an index, for which the CPU would raise an exception."""
    return "device-side assert" in message


def why_unsupported(devices: Iterable[torch.device]) -> str:
    """Nothing if all of them can be timed and guarded."""
    for device in devices:
        if device.type not in ("cpu", "meta", GPU):
            return (
                f"it runs on {device.type}, where kernelscope can neither time a call nor guard its memory. "
                "Move it to the CPU or to CUDA."
            )
    return ""


class UnsupportedDevice(KernelscopeError):
    """Its text is that of `why_unsupported`."""


def has_unsupported_accelerator() -> bool:
    has_plug_in = getattr(torch._C, "_get_privateuse1_backend_name", lambda: GPU)() not in ("privateuseone", GPU)
    others = (getattr(torch, kind).is_available() for kind in ("xpu", "mtia") if hasattr(torch, kind))
    return has_plug_in or torch.backends.mps.is_available() or any(others)


class DeviceWatch(TorchFunctionMode):
    """For a call whose tensors are not known. It notes their GPUs, and refuses a device that cannot be timed."""

    def __init__(self) -> None:
        super().__init__()
        self.gpus: list[torch.device] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if isinstance(output, torch.Tensor):
            if reason := why_unsupported([output.device]):
                raise UnsupportedDevice(reason)
            if is_gpu(output.device) and output.device not in self.gpus:
                self.gpus.append(output.device)
        return output
