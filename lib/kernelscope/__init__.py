"""Find where PyTorch code is wrong or slow for reasons that its source does not show.

>>> import kernelscope as ks
>>> ks.compare({"list": lambda: sum(list(range(999))), "range": lambda: sum(range(999))}).table["name"].tolist()
['list', 'range']
"""

from importlib import import_module
from typing import Any

import lazy_loader

from kernelscope.cells import follow_the_cells
from kernelscope.checks.registry import function_names
from kernelscope.results import display
from kernelscope.systems import require_posix

# Names load on first use. The command line then answers a wrong call without waiting seconds for torch,
# and a machine without matplotlib can still measure.
_load, _, _in_the_stub = lazy_loader.attach_stub(__name__, __file__)

display.register(
    plot="kernelscope.report.figures.drawing:plot",
    html="kernelscope.report.html:result_html",
    other_drawings="kernelscope.examples.figures:DRAWINGS",
    other_topics="kernelscope.examples.topics:TOPICS",
)

follow_the_cells()

# These need Jupyter, so `import *` leaves them out.
_FOR_NOTEBOOKS = {"Session", "examples", "widgets"}

# These start no worker and time nothing, so they work on Windows too.
_ON_ANY_SYSTEM = {
    "Finding",
    "KernelscopeError",
    "Result",
    "apply",
    "explain_strides",
    "kernels",
    "load",
    "repair_strides",
    "write_report",
}


def __dir__() -> list[str]:
    return sorted({*_in_the_stub, *function_names()})


__all__ = [name for name in __dir__() if name not in _FOR_NOTEBOOKS]


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _ON_ANY_SYSTEM:
        require_posix(f"ks.{name}")
    if name in _in_the_stub:
        return _load(name)
    return import_module(f"{__name__}.api.check").function_of(function_names()[name])


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext kernelscope` calls."""
    require_posix("%ks")
    shell.register_magics(import_module(f"{__name__}.frontends.magic").KernelscopeMagics)
