"""What `check_layouts` itself costs: seconds for small ops, and memory for a large one."""

import threading
import time
from contextlib import suppress

import psutil
import torch
from torch import nn, randn

import kernelscope as ks

SMALL = {
    "relu": (torch.relu, (randn(4, 6),)),
    "matmul": (torch.matmul, (randn(3, 4), randn(4, 5))),
    "Linear": (nn.Linear(64, 32), (randn(16, 64),)),
    "max_pool2d": (nn.MaxPool2d(2), (randn(2, 3, 8, 8),)),
    "Conv2d": (nn.Conv2d(3, 4, 3), (randn(2, 3, 8, 8),)),
}


def memory_in_use() -> int:
    """Of this process and its probes, with shared pages counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main() -> None:
    for name, (fn, args) in SMALL.items():
        start = time.perf_counter()
        result = ks.check_layouts(fn, args, timing=False)
        print(f"{name}: {len(result.rows)} variants in {time.perf_counter() - start:.1f} s")
    x, readings, done = randn(2, 8, 1024, 512), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            readings.append(memory_in_use())

    before, watcher = memory_in_use(), threading.Thread(target=watch)
    watcher.start()
    result = ks.check_layouts(torch.relu, (x,), timing=False)
    done.set()
    watcher.join()
    # The input, the output and the gradient of each.
    copies = (max(readings) - before) / (4 * x.nbytes)
    print(f"relu of 32 MiB, {len(result.rows)} variants: {copies:.1f} copies at peak")


if __name__ == "__main__":
    main()
