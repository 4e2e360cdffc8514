"""How often `compare` is wrong about identical functions, and how often it finds a planted 10%."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import torch

import kernelscope as ks

TRIALS = 200

Function = Callable[[], None]


def repeated(times: int, x: torch.Tensor) -> Function:
    def function() -> None:
        for _ in range(times):
            x.sinc()

    return function


def trials(title: str, first: Function, second: Function) -> None:
    verdicts, spent, calls = Counter[str](), [], []
    for _ in range(TRIALS):
        start = time.perf_counter()
        row = ks.compare({"first": first, "second": second}).rows[1]
        spent.append(time.perf_counter() - start)
        verdicts[row["verdict"]] += 1
        calls.append(row["seconds"])
    print(
        f"{title} ({median(calls) * 1e6:.0f} µs a call): {dict(verdicts)}; "
        f"a trial takes {median(spent):.2f} s, at most {max(spent):.2f} s"
    )


def main() -> None:
    x = torch.rand(900)
    trials("identical", repeated(10, x), repeated(10, x))
    trials("10% more work", repeated(10, x), repeated(11, x))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            trials("identical, beside a busy process", repeated(10, x), repeated(10, x))
            wide = torch.rand(250_000)
            trials("identical and threaded, beside a busy process", lambda: wide.exp(), lambda: wide.exp())
        finally:
            busy.kill()


if __name__ == "__main__":
    main()
