"""What the checks of batch, precision, repeat and compile cost on a small function.

    python benchmarks/same_answer_cost.py

`check_compile` is held against plain torch, which compiles the same calls, forward and backward. Both run in a new
process with nothing compiled yet, in turns. Each finds the tests of the C++ compiler made, as after any earlier use.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

import kernelscope as ks

ROUNDS = 3
SHAPE = (4, 6)


def small(x: Tensor) -> Tensor:
    return (x * 2 + 1).tanh().softmax(-1)


def by_check() -> None:
    result = ks.check_compile(small, (torch.randn(SHAPE),), max_seconds=600)
    assert result.ok, result
    assert result.details["judged"] == sum(map(len, _runs_of_calls())), result


def _runs_of_calls() -> list[list[Tensor]]:
    """The variants of `check_compile`. Each list starts with nothing compiled."""
    shapes = [SHAPE, SHAPE, (5, 6), (25, 6), (4, 7), (4, 29), (1, 6)]
    return [[torch.randn(shape) for shape in shapes], [torch.randn(SHAPE[::-1]).T]]


def by_plain_torch() -> None:
    for calls in _runs_of_calls():
        torch.compiler.reset()
        compiled = torch.compile(small)
        for x in calls:
            compiled(x)
            output = compiled(x.detach().requires_grad_())
            output.backward(torch.randn_like(output))


def warm_up() -> None:
    torch.compile(torch.cos)(torch.ones(64))
    ks.check_compile(torch.cos, (torch.ones(64),), max_seconds=600)


def seconds_in_a_new_process(step: str, folder: Path) -> float:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder)}
    return float(subprocess.check_output([sys.executable, __file__, step], env=environment))


def main() -> None:
    for check in (ks.check_batch, ks.check_precision, ks.check_repeat):
        seconds = []
        for _ in range(ROUNDS):
            start = time.perf_counter()
            assert check(small, (torch.randn(SHAPE),)).ok
            seconds.append(time.perf_counter() - start)
        print(f"{check.__name__}: {min(seconds):.2f} to {max(seconds):.2f} s", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        warm, ratios = Path(folder, "warm"), []
        seconds_in_a_new_process("warm_up", warm)
        for number in range(ROUNDS):
            cache = shutil.copytree(warm, Path(folder, str(number)))
            ours, plain = (seconds_in_a_new_process(step, cache) for step in ("by_check", "by_plain_torch"))
            ratios.append(ours / plain)
            print(f"check_compile {ours:.1f} s, plain torch {plain:.1f} s", flush=True)
    print(f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    if sys.argv[1:]:
        start = time.perf_counter()
        {"warm_up": warm_up, "by_check": by_check, "by_plain_torch": by_plain_torch}[sys.argv[1]]()
        print(time.perf_counter() - start)
    else:
        main()
