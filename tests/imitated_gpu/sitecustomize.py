"""With this folder on PYTHONPATH, every Python process has two GPUs, `imitation:0` and `imitation:1`.

IMITATED_GPU is the library built from device.cpp. `torch.imitation` stands in for `torch.cuda`.
"""

import ctypes
import os
import time
from types import ModuleType

import torch

from kernelscope.measure import devices

library = ctypes.CDLL(os.environ["IMITATED_GPU"])
library.bytes_held.restype = library.most_bytes_held.restype = ctypes.c_int64
library.is_used.restype = library.is_broken.restype = ctypes.c_bool

queued = [0.0, 0.0]


def index_of(device):
    return device if isinstance(device, int) else device.index or 0


def launch(tensor, seconds):
    """A kernel that returns at once, and takes its time when its GPU is waited for."""
    queued[tensor.device.index] += seconds


def synchronize(device=0):
    if library.is_broken():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    time.sleep(queued[index_of(device)])
    queued[index_of(device)] = 0


module = ModuleType("torch.imitation")
vars(module).update(
    launch=launch,
    fault=library.fault,
    synchronize=synchronize,
    is_initialized=library.is_used,
    is_available=lambda: True,
    device_count=lambda: 2,
    current_device=lambda: 0,
    get_device_name=lambda device=0: "an imitation",
    default_generators=(),
    memory_allocated=lambda device: library.bytes_held(index_of(device)),
    memory_reserved=lambda device: library.bytes_held(index_of(device)),
    max_memory_allocated=lambda device: library.most_bytes_held(),
    reset_peak_memory_stats=lambda device: library.forget_peak(),
    mem_get_info=lambda device: (2**32, 2**32),
    empty_cache=lambda: None,
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
)
torch.utils.rename_privateuse1_backend("imitation")
torch._register_device_module("imitation", module)
if not os.environ.get("IMITATE_UNSUPPORTED"):
    devices.GPU = "imitation"
