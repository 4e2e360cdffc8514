"""Controls for JupyterLab, which measure again when they are moved. docs/api.md lists them."""

from kernelscope.examples.widgets import decoder_steps, grain, prefetch, views
from kernelscope.widgets.calls import empty, layouts, overlap, threads
from kernelscope.widgets.grains import kernel_grain
from kernelscope.widgets.searches import budget, live, search

__all__ = [
    "budget",
    "decoder_steps",
    "empty",
    "grain",
    "kernel_grain",
    "layouts",
    "live",
    "overlap",
    "prefetch",
    "search",
    "threads",
    "views",
]
