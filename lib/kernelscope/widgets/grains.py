"""Controls for the grain of the user's own kernel."""

from collections.abc import Callable, Iterable
from typing import Any

from kernelscope.call.cases import Case
from kernelscope.measure import machine
from kernelscope.optimize.grains.grain_map import default_grains, map_grains, parse_grains
from kernelscope.optimize.grains.kernel import as_kernel
from kernelscope.profile.scans.sweep import planned_sizes
from kernelscope.quantities import parse_count
from kernelscope.report.controls import Explorer, slider, threads_control
from kernelscope.results.result import Result

SECONDS = 10


def kernel_grain(
    case: Case | Callable[..., Any] | str,
    grain: str = "grain",
    sizes: Iterable[int] | None = None,
    *,
    grains: Iterable[int] | None = None,
    threads: int | None = None,
) -> Explorer:
    """Choose a value for the argument that `grain` names, and see it judged and timed at the case's sizes."""
    kernel = as_kernel(case, grain)
    planned = planned_sizes(kernel.case, sizes)
    mapped = default_grains(kernel, planned, quick=False)
    choices = sorted({*mapped, *(2 * each for each in mapped)}) if grains is None else parse_grains(grains)

    def measure(grain: int, threads: int) -> Result:
        options: dict[str, Any] = {"grains": [grain], "threads": threads, "max_seconds": SECONDS, "quick": True}
        return map_grains(kernel.case, kernel.argument, None if sizes is None else planned, **options)

    start = kernel.own if kernel.own in choices else choices[len(choices) // 2]
    return Explorer(
        measure,
        grain=slider({kernel.label(each): each for each in choices}, start, kernel.argument),
        threads=threads_control(machine.usable_cores() if threads is None else parse_count(threads, "threads")),
    )
