"""Runs the repro or the script of every fault in a saved atlas, with kernelscope never imported.

    python benchmarks/atlas_confirm.py reports/latest/op_atlas.json

A fault is confirmed if its sample runs as torch gives it, and its repro then fails in the way that was reported.
For batch, compile, precision and repeat, its script must end in an AssertionError or the crash.
"""

import json
import multiprocessing
import os
import re
import signal
import sys
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

HANG_SECONDS = 120

# The sample is built by the lines before this one.
BODY = "import copy, torch\n"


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


def _words(text: str) -> str:
    return " ".join(re.findall("[A-Za-z]+", text))


def is_as_reported(finding: dict[str, Any], seen: str) -> bool:
    if finding["kind"] in ("crash", "hang"):
        return seen.startswith(finding["kind"])
    if " raises" in finding["summary"]:
        return seen != "ran" and _words(seen)[:36] in _words(finding["summary"])
    return seen.startswith("AssertionError")


def confirm(finding: dict[str, Any]) -> tuple[bool, str]:
    if finding["data"]["check"] not in ("layouts", "empty"):
        seen = outcome(finding["script"]) if "script" in finding else f"no script: {finding['data']['no_script']}"
        return seen.startswith("crash" if finding["kind"] == "crash" else "AssertionError"), seen
    repro = finding["repro"]
    if (control := outcome(repro.partition(BODY)[0] + "fn(*args, **kwargs)")) != "ran":
        return False, f"the sample itself fails. {control}"
    if (
        finding["data"]["check"] == "layouts"
        and (control := outcome(repro.replace("attempt(True)", "attempt(False)"))) != "ran"
    ):
        return False, f"it fails in the usual layout too. {control}"
    seen = outcome(repro)
    return is_as_reported(finding, seen), seen


def main(path: str) -> int:
    torch.set_num_threads(1)  # a forked process would wait for ever on its parent's threads
    import torch.testing._internal.common_methods_invocations as _  # noqa: F401  (once, for every repro)

    faults = json.loads(Path(path).read_text())["findings"]
    confirmed = Counter[str]()
    for finding in faults:
        is_real, seen = confirm(finding)
        confirmed[f"{finding['data']['check']} {finding['kind']}"] += is_real
        print("confirmed" if is_real else "NOT CONFIRMED", finding["key"], seen[:120], sep=" | ", flush=True)
    print(f"{confirmed.total()} of {len(faults)} faults confirmed: {dict(sorted(confirmed.items()))}")
    return int(confirmed.total() < len(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
