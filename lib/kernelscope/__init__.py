"""Find where PyTorch code is wrong or slow for reasons that its source does not show.

>>> import kernelscope as ks
>>> ks.compare({"list": lambda: sum(list(range(999))), "range": lambda: sum(range(999))}).table["name"].tolist()
['list', 'range']
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelscope.systems import require_posix

if TYPE_CHECKING:
    from kernelscope import examples as examples
    from kernelscope import kernels, tuner
    from kernelscope import widgets as widgets
    from kernelscope.errors import KernelscopeError
    from kernelscope.investigations.check import (
        check,
        check_batch,
        check_compile,
        check_empty,
        check_layouts,
        check_precision,
        check_repeat,
    )
    from kernelscope.investigations.investigate import investigate
    from kernelscope.measure.compare import compare
    from kernelscope.measure.strides import explain_strides, repair_strides
    from kernelscope.reporting.page import write_report
    from kernelscope.reporting.saved_runs import diff
    from kernelscope.reporting.session import Session as Session
    from kernelscope.results.finding import Finding
    from kernelscope.results.result import Result, load
    from kernelscope.speed.applying import apply
    from kernelscope.speed.fitting.fit import fit
    from kernelscope.speed.fitting.trace_memory import trace_memory
    from kernelscope.speed.overlap import measure_overlap
    from kernelscope.speed.sizes import scan_sizes
    from kernelscope.speed.speedup.speed_up import speed_up
    from kernelscope.speed.threads import scan_threads
    from kernelscope.speed.trace import trace_model
    from kernelscope.speed.tuning.tune import tune
    from kernelscope.tuner.audit import audit_search
    from kernelscope.tuner.tune import tune_chunks

__all__ = [
    "Finding",
    "KernelscopeError",
    "Result",
    "apply",
    "audit_search",
    "check",
    "check_batch",
    "check_compile",
    "check_empty",
    "check_layouts",
    "check_precision",
    "check_repeat",
    "compare",
    "diff",
    "explain_strides",
    "fit",
    "investigate",
    "kernels",
    "load",
    "measure_overlap",
    "repair_strides",
    "scan_sizes",
    "scan_threads",
    "speed_up",
    "trace_memory",
    "trace_model",
    "tune",
    "tune_chunks",
    "tuner",
    "write_report",
]

# These need Jupyter, so `import *` leaves them out.
_FOR_NOTEBOOKS = ["Session", "examples", "widgets"]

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

# Names load on first use. The command line then answers a wrong call without waiting seconds for torch,
# and a machine without matplotlib can still measure.
_HOMES = {
    "Finding": "results.finding",
    "KernelscopeError": "errors",
    "Result": "results.result",
    "Session": "reporting.session",
    "apply": "speed.applying",
    "audit_search": "tuner.audit",
    "check": "investigations.check",
    "check_batch": "investigations.check",
    "check_compile": "investigations.check",
    "check_empty": "investigations.check",
    "check_layouts": "investigations.check",
    "check_precision": "investigations.check",
    "check_repeat": "investigations.check",
    "compare": "measure.compare",
    "diff": "reporting.saved_runs",
    "explain_strides": "measure.strides",
    "fit": "speed.fitting.fit",
    "investigate": "investigations.investigate",
    "load": "results.result",
    "measure_overlap": "speed.overlap",
    "repair_strides": "measure.strides",
    "scan_sizes": "speed.sizes",
    "scan_threads": "speed.threads",
    "speed_up": "speed.speedup.speed_up",
    "trace_memory": "speed.fitting.trace_memory",
    "trace_model": "speed.trace",
    "tune": "speed.tuning.tune",
    "tune_chunks": "tuner.tune",
    "write_report": "reporting.page",
}


def __getattr__(name: str) -> Any:
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name not in _ON_ANY_SYSTEM:
        require_posix(f"ks.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return import_module(f"{__name__}.{name}")


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext kernelscope` calls."""
    require_posix("%ks")
    shell.register_magics(import_module(f"{__name__}.magic").KernelscopeMagics)


def __dir__() -> list[str]:
    return [*__all__, *_FOR_NOTEBOOKS]
