"""Whether a script shows the fault. For a probe's own process."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelscope.engine.compare import magnitude
from kernelscope.engine.observe import jittered
from kernelscope.engine.scripts.text import VALUES, Harness
from kernelscope.engine.verdict import wording
from kernelscope.errors import describe_exception
from kernelscope.measure.state import preserved_state
from kernelscope.worker import child

# The note of a probe that has got past the control, so that a crash is the fault's.
PAST_THE_CONTROL = "past the control"


def _run_control(control: str, harness: Harness, names: dict[str, Any]) -> None:
    """A result that rounding alone can spoil, such as a gradient that should be 0, would show a fault of its own."""
    if harness.share:
        exact = names["inputs"]
        names["inputs"] = lambda: [jittered(each, 0) if isinstance(each, Tensor) else each for each in exact()]
        exec(control, names)
        names["inputs"], moved = exact, names["expected"]
        exec(control, names)
        names["compare"](moved, names["expected"])
    else:
        exec(control, names)


def size_shown(parts: tuple[str, str, str], values: list[Tensor], harness: Harness) -> float | None:
    """None if it does not show the fault, and otherwise the size of the result that it expects."""
    definitions, control, fault = parts
    names: dict[str, Any] = {VALUES: values}
    if harness.is_compiled:
        torch.compiler.reset()
    with preserved_state(), torch.enable_grad(), torch.autocast("cpu", enabled=False), suppress(Exception):
        exec(definitions, names)
        _run_control(control, harness, names)
        child.leave_note(PAST_THE_CONTROL)
        try:
            exec(fault, names)
        except AssertionError as failure:
            cause = failure.__cause__
            if not harness.error or (cause is not None and wording(describe_exception(cause)) == harness.error):
                return max(map(magnitude, names["expected"])) if harness.keeps_scale else 0
    return None


def shows_by_itself(script: str, harness: Harness) -> bool:
    """In a new Python, which has nothing that the user or kernelscope has imported or set."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "script.py"
        path.write_text(script, encoding="utf-8")
        environment = os.environ | {"TMPDIR": tempfile.gettempdir()}
        done = subprocess.run([sys.executable, path], cwd=folder, env=environment, capture_output=True, check=False)
    if harness.crashes:
        return done.returncode < 0
    exceptions = [line for line in done.stderr.splitlines() if line.partition(b":")[0].endswith(b"Error")]
    return done.returncode == 1 and any(line.startswith(b"AssertionError") for line in exceptions[-1:])
