"""Controls for any call: its size and threads, its tensors' layouts, the length of a dimension, and a cap."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ipywidgets

from kernelscope.call.call import Call, as_call, name_of
from kernelscope.call.cases import Case, as_case, case_of_call
from kernelscope.call.subject import Subject
from kernelscope.checks.layouts.catalogue import AS_GIVEN
from kernelscope.engine.dimensions.finder import inputs
from kernelscope.engine.dimensions.resizing import Axis
from kernelscope.errors import UsageError
from kernelscope.measure import machine
from kernelscope.profile.overlap import measure_overlap
from kernelscope.profile.scans.sweep import planned_sizes
from kernelscope.profile.scans.threads import scan_threads, thread_counts
from kernelscope.quantities import join_words, parse_counts
from kernelscope.report.controls import OVERLAP_SECONDS, Explorer, slider
from kernelscope.results.result import Result
from kernelscope.widgets.one_choice import layouts_for, try_layouts, try_size

SECONDS = 10

# A model's further tensors share one control.
MAX_TENSORS = 8
OTHERS = "the others"

Function = Callable[..., Any]


def threads(
    case: Case | Function | str, args: Sequence[Any] | None = None, *, sizes: Iterable[int] | None = None
) -> Explorer:
    """Time a case at one size and its two neighbours, on one thread and on several. With `args`, `case` is a call."""
    made = as_case(case) if args is None else case_of_call(as_call(case, args, None), name_of(case))  # type: ignore[arg-type]
    planned, counts = planned_sizes(made, sizes), thread_counts(machine.usable_cores()) or [2]

    def measure(threads: int, size: int | None = None) -> Result:
        at = planned.index(size) if size else 0
        around = planned[max(0, at - 1) : at + 2] or None
        return scan_threads(made, around, threads=[threads], max_seconds=SECONDS)

    controls = {"threads": ipywidgets.Dropdown(options=counts, value=counts[-1], description="threads")}
    if planned:
        start = min(planned, key=lambda size: abs(size - (made.default_size or 0)))
        controls = {"size": slider({f"{size:,}": size for size in planned}, start, made.size_name or ""), **controls}
    return Explorer(measure, **controls)


def layouts(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Explorer:
    """Choose a layout for each tensor of a call, and see the verdict and the time."""
    call = as_call(fn, args, kwargs)
    subject = Subject.walked(call)
    operands = [*subject.arguments, *subject.with_role("parameter", "captured", "buffer")]
    names = {each.path: layouts_for(tuple(each.values.shape)) for each in operands if each.values.numel() > 1}
    paths = list(names)
    groups = {subject.operands[path].name: [path] for path in paths[:MAX_TENSORS]}
    groups |= {OTHERS: paths[MAX_TENSORS:]} if paths[MAX_TENSORS:] else {}
    if not groups:
        raise UsageError(f"{name_of(fn)} has no tensor whose layout could be chosen.")

    def measure(**choices: str) -> Result:
        chosen = {path: layout for group, layout in choices.items() for path in groups[group] if layout in names[path]}
        return try_layouts(call, name_of(fn), chosen)

    def control(group: str) -> ipywidgets.Dropdown:
        options = dict.fromkeys([AS_GIVEN, *(layout for path in groups[group] for layout in names[path])])
        return ipywidgets.Dropdown(options=list(options), description=group)

    return Explorer(measure, {group: control(group) for group in groups})


def _dimensions(call: Call) -> dict[str, tuple[tuple[Axis, ...], int]]:
    """Each axis by itself, and first those at one position and of one length together, as a batch is."""
    alike: dict[tuple[int, int], dict[str, Axis]] = {}
    for operand in inputs(Subject.walked(call)):
        for dim, size in enumerate(operand.values.shape):
            if size:
                alike.setdefault((dim, size), {})[operand.name] = Axis(operand.path, dim)
    found = {}
    for (dim, size), axes in alike.items():
        found[f"dim {dim} of {join_words(list(axes))}"] = tuple(axes.values()), size
        found |= {f"dim {dim} of {name}": ((axis,), size) for name, axis in axes.items()}
    return found


def empty(fn: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Explorer:
    """Shrink one dimension of a call's arguments down to 0, and see what comes out."""
    call = as_call(fn, args, kwargs)
    if not (dimensions := _dimensions(call)):
        raise UsageError(f"{name_of(fn)} has no argument with a dimension to empty.")

    def measure(dimension: str, length: int | None) -> Result:
        axes, given = dimensions[dimension]
        return try_size(call, name_of(fn), axes, given if length is None else length)

    return Explorer(
        measure,
        dimension=ipywidgets.Dropdown(options=list(dimensions), description="dimension"),
        length=slider({"0": 0, "1": 1, "2": 2, AS_GIVEN: None}, 0, "length"),
    )


def overlap(
    foreground: Callable[[], object], background: Callable[[int], object], caps: Iterable[int], *, device: str = "auto"
) -> Explorer:
    """Choose the background's cap, and watch the timeline."""

    def measure(cap: int) -> Result:
        return measure_overlap(foreground, background, [cap], device=device, max_seconds=OVERLAP_SECONDS)

    return Explorer(measure, cap=ipywidgets.Dropdown(options=parse_counts(caps, "caps"), description="cap"))
