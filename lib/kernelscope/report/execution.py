"""One notebook through papermill, on this interpreter, with whatever went wrong put into words."""

import logging
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError

from kernelscope.errors import KernelscopeError, shorten
from kernelscope.files import write_atomically
from kernelscope.measure.progress import QUIET_VARIABLE
from kernelscope.quantities import format_seconds
from kernelscope.report.notebooks import RESULT_VARIABLE, Notebook
from kernelscope.worker.interrupts import HeldInterrupt

ADDED_BY_PAPERMILL = {"injected-parameters", "papermill-error-cell-tag"}

# Where Jupyter puts a notebook's folder: behind the standard library, and ahead of what is installed.
ADD_TO_PATH = """import sys as _sys
_sys.path.insert(next((i for i, p in enumerate(_sys.path) if p.endswith(("site-packages", "dist-packages"))), 0), {!r})
"""


@dataclass(frozen=True)
class NotebookFailure:
    cause: str
    place: str = ""
    source: str = ""
    traceback: str = ""
    wrong_call: bool = False

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" if self.place else self.cause


@contextmanager
def _manager_class(notebook: Notebook, result_path: Path) -> Iterator[type[AsyncKernelManager]]:
    """Inside, Ctrl-C kills the kernel, and is raised on leaving.

    Raised at once, it would land in papermill's event loop, which may lose it or turn it into a failure of the cell.
    """
    groups: list[int] = []

    def kill() -> None:
        with suppress(ProcessLookupError):
            while groups:
                os.killpg(groups.pop(), signal.SIGKILL)

    class Manager(AsyncKernelManager):
        """Ignores the installed kernel specs, one of which may name another environment `python3`."""

        @property
        def kernel_spec(self) -> KernelSpec:
            argv = [sys.executable, "-P", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            if not notebook.is_packaged:  # -P keeps the working folder out, and this runs once the kernel has started
                argv.append(f"--IPKernelApp.code_to_run={ADD_TO_PATH.format(str(notebook.folder))}")
            # A spec's values are templates, in which a dollar sign is doubled.
            variables = {RESULT_VARIABLE: str(result_path).replace("$", "$$"), QUIET_VARIABLE: "1"}
            return KernelSpec(argv=argv, language="python", env=variables)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            # What the cells print is in the notebook already.
            await super().start_kernel(**options, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            groups.append(self.provisioner.pid)  # type: ignore[union-attr]  # a kernel leads its own group
            if interrupt.arrived:
                kill()

    with HeldInterrupt(kill) as interrupt:
        yield Manager


def execute(
    notebook: Notebook, values: Mapping[str, Any], folder: Path, timeout: float
) -> tuple[Any, NotebookFailure | None]:
    """Write NAME.ipynb, and NAME.json if the notebook gets as far as a result. Returns the executed notebook."""
    output, cause = folder / f"{notebook.name}.ipynb", ""
    log = logging.getLogger("papermill")
    log.setLevel(logging.CRITICAL)  # its failures reach us as exceptions
    try:
        with _manager_class(notebook, output.with_suffix(".json")) as manager:
            papermill.execute_notebook(
                notebook.node,
                str(output).replace("{", "{{").replace("}", "}}"),  # papermill formats its paths
                dict(values),
                kernel_name="python3",
                language="python",
                kernel_manager_class=manager,
                execution_timeout=max(1, round(timeout)),
                shutdown_kernel="immediate",
                progress_bar={"desc": notebook.name, "leave": False, "disable": None},
            )
    except CellTimeoutError:
        cause = f"it was still running after {format_seconds(timeout)}. Raise --timeout if it only needs longer."
    except DeadKernelError:
        cause = "the kernel died, as it does on a segmentation fault, an exit or a lack of memory."
    except papermill.PapermillExecutionError:
        pass  # the cell says what went wrong, or that it was meant to raise
    except Exception as error:
        cause = f"{type(error).__name__}: {shorten(str(error))}"
    if not output.exists():
        write_atomically(output, nbformat.writes(notebook.node))
    node = nbformat.read(output, as_version=4)
    for key in ("input_path", "output_path"):  # a report is shared, and these name the machine's folders
        node.metadata.get("papermill", {}).pop(key, None)
    write_atomically(output, nbformat.writes(node))
    return node, _failure(node, cause)


def own_cells(node: Any) -> list[Any]:
    return [cell for cell in node.cells if ADDED_BY_PAPERMILL.isdisjoint(cell.metadata.get("tags", []))]


def strip_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


def _failure(node: Any, cause: str) -> NotebookFailure | None:
    """The last cell that started, if anything went wrong. papermill itself takes sys.exit(0) for success."""
    place, heading, last, number = "", "", None, 0
    for cell in own_cells(node):
        if cell.cell_type == "markdown" and (match := re.match(r"#+ (.+)", cell.source)):
            heading = f", under “{match[1]}”"
        elif cell.cell_type == "code" and cell.metadata.get("papermill", {}).get("start_time"):
            number = cell.execution_count or number + 1  # as Jupyter shows it, and as a finding cites it
            place, last = f"Cell {number}{heading}", cell
    if last is None:
        return NotebookFailure(cause) if cause else None
    error = next((output for output in last.outputs if output.output_type == "error"), None)
    if error is None or (not cause and "raises-exception" in last.metadata.get("tags", [])):
        return NotebookFailure(cause, place, last.source) if cause else None
    if error.traceback == KernelscopeError(error.evalue)._render_traceback_():
        return NotebookFailure(error.evalue, place, last.source, wrong_call=error.ename == "UsageError")
    return NotebookFailure(
        f"{error.ename}: {shorten(error.evalue)}", place, last.source, strip_colours("\n".join(error.traceback))
    )
