"""What the check of layouts costs where no process may be forked, as on a GPU or on macOS.

python benchmarks/without_forks.py
"""

import ctypes
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import kernelscope as ks
from kernelscope.worker import processes
from kernelscope.worker.worker import Worker

FAULTS: dict[str, Callable[[Tensor], object]] = {
    "healthy": lambda x: None,
    "segfault": lambda x: ctypes.string_at(0),
    "hang": lambda x: time.sleep(1000),
    "overrun": lambda x: ctypes.memset(x.data_ptr() + x.nbytes, 0, 8),
}


def planted(conv: nn.Module, fault: Callable[[Tensor], object], x: Tensor) -> Tensor:
    if x.stride() == (192, 1, 24, 3):  # channels_last, at the given batch or at batch 1
        fault(x)
    return conv(x)


def main() -> None:
    processes.can_fork = lambda: False
    Worker.can_fork = lambda self: False
    for name, fault in FAULTS.items():
        call, start = partial(planted, nn.Conv2d(3, 4, 3), fault), time.perf_counter()
        result = ks.check_layouts(call, (torch.randn(2, 3, 8, 8),), timing=False, name=name)
        blamed = {(row["layout"], row["status"]) for row in result.rows if row["status"] != "ok"}
        print(f"{name}: {time.perf_counter() - start:.1f} s. {result.summary} Blamed: {sorted(blamed) or 'none'}")


if __name__ == "__main__":
    main()
