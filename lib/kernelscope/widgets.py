"""Controls for JupyterLab, which measure again when they are moved. docs/api.md lists them."""

from kernelscope.views.call_widgets import empty, layouts, overlap, threads
from kernelscope.views.grain_widgets import kernel_grain
from kernelscope.views.story_widgets import grain_explorer as grain
from kernelscope.views.story_widgets import overlap_explorer as prefetch
from kernelscope.views.story_widgets import step_explorer as decoder_steps
from kernelscope.views.story_widgets import view_explorer as views
from kernelscope.views.tuner_widgets import budget, search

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
