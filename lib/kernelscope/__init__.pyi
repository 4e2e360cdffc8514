# The public names. At run time each is imported on first use, from the module that this file gives.

import typing

from . import examples as examples
from . import kernels as kernels
from . import tuner as tuner
from . import widgets as widgets
from .api.check import check as check
from .api.check import check_layouts as check_layouts
from .api.investigate import investigate as investigate
from .api.same import record as record
from .api.same import same as same
from .checks.runs.ranks import check_ranks as check_ranks
from .checks.runs.resume import check_resume as check_resume
from .errors import KernelscopeError as KernelscopeError
from .measure.compare import compare as compare
from .measure.strides import explain_strides as explain_strides
from .measure.strides import repair_strides as repair_strides
from .optimize.apply import apply as apply
from .optimize.export import export as export
from .optimize.fit.fit import fit as fit
from .optimize.speed_up.speed_up import speed_up as speed_up
from .optimize.tune.tune import tune as tune
from .profile.layouts.trace import trace_model as trace_model
from .profile.memory.trace_memory import trace_memory as trace_memory
from .profile.overlap import measure_overlap as measure_overlap
from .profile.scans.sizes import scan_sizes as scan_sizes
from .profile.scans.threads import scan_threads as scan_threads
from .report.page import write_report as write_report
from .report.saved_runs import diff as diff
from .report.session import Session as Session
from .results.finding import Finding as Finding
from .results.result import Result as Result
from .results.result import load as load
from .tuner.audit import audit_search as audit_search
from .tuner.tune import tune_chunks as tune_chunks

class _Check(typing.Protocol):
    def __call__(
        self, fn: typing.Any, args: typing.Any, kwargs: typing.Any = None, **options: typing.Any
    ) -> Result: ...

# Each check of the registry has a function, such as check_batch.
def __getattr__(name: str) -> _Check: ...
