"""Controls for JupyterLab, which measure again when they are moved. docs/api.md lists them."""

from kernelscope.views.call_widgets import empty, layouts, threads
from kernelscope.views.grain_widgets import kernel_grain
from kernelscope.views.layout_widgets import view_explorer as views
from kernelscope.views.overlap_widgets import overlap
from kernelscope.views.overlap_widgets import overlap_explorer as prefetch
from kernelscope.views.skipping_widgets import step_explorer as decoder_steps
from kernelscope.views.tuner_widgets import budget, search
from kernelscope.views.widgets import grain_explorer as grain

__all__ = [
    "budget",
    "decoder_steps",
    "empty",
    "grain",
    "kernel_grain",
    "layouts",
    "overlap",
    "prefetch",
    "search",
    "threads",
    "views",
]
