"""Controls for the overlap notebook."""

from collections.abc import Callable, Iterable

import ipywidgets

from kernelscope.measure import machine
from kernelscope.quantities import parse_counts
from kernelscope.results.result import Result
from kernelscope.speed.overlap import measure_overlap
from kernelscope.speed.threads import thread_counts
from kernelscope.subjects.overlap_study import usual_caps
from kernelscope.subjects.recommender import Recommender
from kernelscope.views.widgets import Explorer

SECONDS = 1.5


def overlap(
    foreground: Callable[[], object], background: Callable[[int], object], caps: Iterable[int], *, device: str = "auto"
) -> Explorer:
    """Choose the background's cap, and watch the timeline."""

    def measure(cap: int) -> Result:
        return measure_overlap(foreground, background, [cap], device=device, max_seconds=SECONDS)

    return Explorer(measure, cap=ipywidgets.Dropdown(options=parse_counts(caps, "caps"), description="cap"))


def overlap_explorer(model: Recommender) -> Explorer:
    def measure(cap: int, hidden: int, threads: int | None = None) -> Result:
        return model.overlap([cap], SECONDS, threads=threads, hidden=hidden)

    usual, cores = model.sizes.hidden, machine.usable_cores()
    widths = [usual // 4, usual // 2, usual, 2 * usual]
    controls = {
        "cap": ipywidgets.Dropdown(options=usual_caps(model.device), description="cap"),
        "hidden": ipywidgets.SelectionSlider(
            options=widths, value=usual, description="MLP width", continuous_update=False
        ),
    }
    if model.device.type == "cpu":
        counts = sorted({1, max(1, cores - 1), *thread_counts(cores)})
        controls["threads"] = ipywidgets.Dropdown(options=counts, value=counts[-1], description="threads")
    return Explorer(measure, **controls)
