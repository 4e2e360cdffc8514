"""The calls to compile: as given, again and again, with other scalars, at other sizes, and in other layouts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from kernelscope.call.subject import Subject
from kernelscope.checks.compile.variants import ArgumentChange, Compiled, Inputs
from kernelscope.engine.dimensions.finder import guesses
from kernelscope.engine.dimensions.resizing import Axis, Cut
from kernelscope.engine.placement import Geometry
from kernelscope.measure.strides import channels_last_strides, contiguous_strides, dense_strides

# torch may rightly recompile for the second call, which finds state that the first has made.
CALLS_IN_A_ROW = 4
IN_A_ROW = Inputs(f"called {CALLS_IN_A_ROW} times in a row", times=CALLS_IN_A_ROW)

MAX_SCALARS = 3

Runs = Callable[[Inputs], bool]


def _other_scalars(subject: Subject, runs: Runs) -> Iterator[Inputs]:
    """Two more values of each. At the second, torch compiles for any value, and the third meets that code."""
    call = subject.call
    values: dict[int | str, Any] = {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]
    names = [*call.argument_names(), *call.kwargs]
    scalars = [
        (key, name, values[key]) for key, name in zip(values, names, strict=True) if type(values[key]) in (int, float)
    ]
    for key, name, value in scalars[:MAX_SCALARS]:
        others = [value + 1, value + 2, value - 1] if type(value) is int else [value / 2 or 0.5, value / 8 or 0.125]
        choices = (
            Inputs.after(ArgumentChange(name, value, other, words=f"{name}={other:g}"), scalars=((key, other),))
            for other in others
        )
        yield from islice(filter(runs, choices), 2)


def _other_sizes(subject: Subject, runs: Runs) -> Iterator[Inputs]:
    """Likewise for the first dimension, and for the last of the others that can change. A size of 1 is a case apart."""
    first = next((operand for operand in subject.arguments if operand.values.ndim and operand.values.numel()), None)
    if not first:
        return

    def resized(dim: int, size: int) -> Inputs | None:
        words = f"size {size} in dimension {dim} of {first.name}"
        change = ArgumentChange(first.name, first.values.shape[dim], size, dim, words)
        choices = (Inputs.after(change, cut=Cut(axes, size)) for axes in guesses(subject, Axis(first.path, dim)))
        return next(filter(runs, choices), None)

    def at(dim: int) -> list[Inputs]:
        size = first.values.shape[dim]
        # Past a vector's width, with a remainder.
        sizes = [size + 1, size + 2] if subject.is_large else [size + 1, 2 * size + 17]
        return list(filter(None, (resized(dim, each) for each in sizes)))

    yield from at(0)
    yield from next(filter(None, map(at, range(first.values.ndim - 1, 0, -1))), [])
    if len(first.values) > 1 and (single := resized(0, 1)):
        yield single


def _other_layouts(subject: Subject, runs: Runs) -> Iterator[Inputs]:
    def channels_last_or_transposed(shape: tuple[int, ...]) -> Geometry:
        if len(shape) in (4, 5):
            return Geometry(channels_last_strides(shape))
        last = len(shape) - 1
        return Geometry(dense_strides(shape, [last - 1, last, *range(last - 2, -1, -1)]))

    operands = [*subject.with_role("argument"), *(w for w in subject.with_role("parameter") if w.values.ndim > 3)]
    shapes = {each.path: tuple(each.values.shape) for each in operands if each.values.ndim > 1 and each.values.numel()}
    has_images = any(len(shape) in (4, 5) for shape in shapes.values())
    layouts = {
        "with contiguous inputs": {path: Geometry(contiguous_strides(shape)) for path, shape in shapes.items()},
        f"with {'channels_last' if has_images else 'transposed'} inputs": {
            path: channels_last_or_transposed(shape) for path, shape in shapes.items()
        },
    }
    for label, geometries in layouts.items():
        is_new = any(subject.operands[path].values.stride() != each.strides for path, each in geometries.items())
        if is_new and runs(inputs := Inputs(label, geometries=tuple(geometries.items()))):
            yield inputs


def variants(subject: Subject, runs: Runs) -> list[Compiled]:
    """`runs` tells whether eager torch takes such inputs."""
    calls = [Inputs(), *filter(runs, [IN_A_ROW]), *_other_scalars(subject, runs), *_other_sizes(subject, runs)]
    run_of_calls = replace(Compiled(calls[-1]), before=tuple(calls[:-1])).history()
    return [*run_of_calls, *map(Compiled, _other_layouts(subject, runs))]
