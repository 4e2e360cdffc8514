"""Runs the script of every fault in a saved atlas, with kernelscope never imported, or else its repro.

    python benchmarks/atlas_confirm.py reports/latest/op_atlas.json

A script must end in an AssertionError or the crash. A repro is judged by kernelscope, so it is counted apart.
"""

import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

HANG_SECONDS = 120

IN_PLAIN_TORCH, REPLAYED, NOT = "confirmed in plain torch", "replayed", "NOT CONFIRMED"


def _execute(source: str, pipe: Connection) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    try:
        exec(source, {})
        pipe.send("ran")
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {' '.join(str(error).split())}"[:400])


def outcome(source: str) -> str:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_execute, args=(source, writer))
    process.start()
    process.join(HANG_SECONDS)
    if process.exitcode is None:
        process.kill()
        return "hang"
    return f"crash: {signal.Signals(-process.exitcode).name}" if process.exitcode < 0 else reader.recv()


def confirm(finding: dict[str, Any]) -> tuple[str, str]:
    if "script" in finding:
        seen = outcome(finding["script"])
        return IN_PLAIN_TORCH if seen.startswith(
            "crash" if finding["kind"] == "crash" else "AssertionError"
        ) else NOT, seen
    seen = outcome(finding["repro"])
    return REPLAYED if seen.startswith("Reproduced") else NOT, seen


def main(path: str) -> int:
    torch.set_num_threads(1)  # a forked process would wait for ever on its parent's threads
    import torch.testing._internal.common_methods_invocations as _  # noqa: F401  (once, for every repro)

    faults = json.loads(Path(path).read_text())["findings"]
    confirmed = Counter[str]()
    for finding in faults:
        how, seen = confirm(finding)
        confirmed[how] += 1
        print(how, finding["key"], seen[:120], sep=" | ", flush=True)
    print(f"{len(faults)} faults: {dict(confirmed)}")
    return int(confirmed[NOT] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
