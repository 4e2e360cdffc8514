"""`ks.same` and three usual tests on wrong kernels and their right twins, in torch, C++ and Triton's interpreter.

    python benchmarks/wrong_kernels.py [--peers] [PATTERN...]

A pattern, such as `triton.*` or `*tile*`, picks kernels by name. With `--peers`, `ks.same` is left out.
Every test gets the same example. A twin counts as a false alarm if it gets an error or a warning, or no pass.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.utils import _pytree as pytree
from wrong_kernel_cases import CASES, Case

import kernelscope as ks

KERNELBENCH_DRAWS = 5


def agree(case: Case, kernel: Callable[..., Any], args: tuple[Any, ...], tolerance: float | None = None) -> bool:
    """Each side gets its own copy of the arguments. Without a tolerance it is that of `assert_close`."""
    try:
        expected, found = (fn(*map(torch.clone, args)) for fn in (case.reference, kernel))
        if tolerance is None:
            torch.testing.assert_close(found, expected)
            return True
        pairs = zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True)
        return all(a.shape == b.shape and torch.allclose(a, b, tolerance, tolerance) for a, b in pairs)
    except (AssertionError, RuntimeError):
        return False


def by_kernelbench(case: Case, kernel: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    def drawn() -> tuple[Any, ...]:
        return tuple(torch.rand_like(each) if each.is_floating_point() else each for each in args)

    return all(agree(case, kernel, drawn(), 1e-4) for _ in range(KERNELBENCH_DRAWS))


PEERS = {"assert_close": agree, "1e-2": partial(agree, tolerance=1e-2), "KernelBench": by_kernelbench}


def rejections(name: str, wrong: bool, with_ours: bool) -> list[str]:
    """The tests that do not pass this kernel. Ours goes first, since its workers leave no state behind."""
    torch.manual_seed(0)
    case = CASES[name]
    kernel, args = partial(case.kernel, wrong), case.example()
    rejecting = []
    if with_ours:
        start, result = time.perf_counter(), ks.same(case.reference, kernel, args, max_seconds=600)
        severities = {finding.severity for finding in result.findings}
        is_rejected = "error" in severities if wrong else not result.ok or "warning" in severities
        rejecting += ["ks.same"] * is_rejected
        outcome = "" if is_rejected == wrong else "MISSED " if wrong else "FALSE ALARM "
        print(f"{outcome}{name}, {'wrong' if wrong else 'right'}, {time.perf_counter() - start:.1f} s: ", end="")
        print(result if outcome else result.summary, flush=True)
    return rejecting + [peer for peer, test in PEERS.items() if not test(case, kernel, args)]


def main(patterns: list[str], with_ours: bool) -> None:
    os.environ |= {"TRITON_INTERPRET": "1", "KERNELSCOPE_NO_PROGRESS": "1"}
    for language in ("torch", "cpp", "triton"):
        import_module(f"wrong_kernel_cases.in_{language}")
    names = [name for name in CASES if any(fnmatch(name, pattern) for pattern in patterns or "*")]
    tests = ["ks.same"] * with_ours + list(PEERS)
    labels = [CASES[name].fault for name in names] + [f"in {CASES[name].language}" for name in names]
    rows = {label: Counter[str]() for label in (*labels, "found", "false alarms")}
    for name in names:
        found, alarms = (["of", *rejections(name, wrong, with_ours)] for wrong in (True, False))
        for row in (CASES[name].fault, f"in {CASES[name].language}", "found"):
            rows[row].update(found)
        rows["false alarms"].update(alarms)
    print(f"\n{'':20}", *(f"{test:>13}" for test in ["of", *tests]))
    for row in rows:
        print(f"{row:20}", *(f"{rows[row][test]:13}" for test in ["of", *tests]))


if __name__ == "__main__":
    main([word for word in sys.argv[1:] if word != "--peers"], with_ours="--peers" not in sys.argv)
