"""The inputs that expose a kernel, made from one example."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import permutations

import torch

from kernelscope.call import transformers
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dtype_name, is_inexact
from kernelscope.checks.layouts.catalogue import CONTIGUOUS, LAYOUTS
from kernelscope.engine.dimensions.finder import Dimension, Dimensions
from kernelscope.engine.dimensions.resizing import Axis, Cut
from kernelscope.engine.observation import Observation
from kernelscope.quantities import some
from kernelscope.rewrite.matching import Match, is_constant
from kernelscope.rewrite.side import OTHER_FACTOR, Side
from kernelscope.rewrite.values import (
    BEYOND_THE_RANGE,
    BOTH_SIGNS,
    CHANGES,
    FIRST_ID,
    IGNORED,
    MASKED,
    UNEVEN,
    ZEROS,
    hides_nothing,
)

# 1, primes, and each side of the usual tiles. A large call gets fewer.
SIZES, FEW_SIZES = (1, 2, 3, 7, 16, 31, 33, 64, 67), (1, 7, 33)

# Several tiles of any size, each tried only if the one before it was quick.
LONG_SIZES = (129, 257, 1031, 4099)

# All free dimensions get one of these at once, so that each ends in a partial tile and no two are equal.
PRIMES = (37, 19, 5, 11, 3, 13)

# A call that is not small is cut to these sizes, and the other inputs are made from that.
SHORT, SHORT_BATCH = 64, 4

# No input grows beyond this many elements, or twice its own size if that is more.
MAX_ELEMENTS = 2**21

# Up to this many arguments are also varied one at a time, since the reference may not accept a change to all.
MAX_VARIED_SINGLY = 4

OF_ARGUMENTS = ("channels_last", "transposed", "stepped", "cropped", "unaligned")
OF_INCOMING, EXPANDED = ("transposed", "stepped"), ("expanded first", "expanded last")

# Where a call has none of these ops and no floats, its whole numbers are data.
INDEXING = re.compile(r"index|gather|scatter|embedding|take|put|bincount|one_hot|shift|repeat|_local_scalar")

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def positions(subject: Subject) -> tuple[str, ...]:
    """The paths of the arguments that count up, and may go on counting. An index could leave its table."""
    has_indices = any(INDEXING.search(name) or name.startswith("nll_loss") for name in subject.behavior.op_names)
    whole = (each for each in subject.arguments if each.values.dtype in (torch.int32, torch.int64) and each.values.ndim)
    counting = (each for each in whole if each.values.shape[-1] > 1 and (each.values.diff() == 1).all())
    return tuple(each.path for each in counting if "pos" in each.name.lower() or not has_indices)


def attention_masks(subject: Subject) -> list[str]:
    """The paths of the arguments that mark the padding for a model of transformers."""
    if not any(map(transformers.takes_a_batch, subject.reached.modules)):
        return []
    named = (each for each in subject.arguments if transformers.MASK in each.name or each.name == "mask")
    masks = (each for each in named if not any(word in each.name for word in transformers.NO_PADDING_MASKS))
    return [each.path for each in masks if each.values.ndim == 2 and ((each.values == 0) | (each.values == 1)).all()]


def _with_its_mask(dimensions: Dimensions[Side], dimension: Dimension) -> Dimension:
    """A model may run with a mask of another shape than its tokens, and then gives nonsense."""
    if not dimensions.usual.terms.padding or not dimension.other:
        return dimension
    axes = set(dimension.axes)
    for mask in dimensions.usual.terms.padding.values():
        alike = [each.path for each in dimensions.subject.arguments if each.values.shape[:2] == mask.shape]
        for together in ({Axis(path, dim) for path in alike} for dim in (0, 1)):
            axes |= together if axes & together else set()
    tied = tuple(sorted(axes))
    return Dimension(tied, dimension.size, None if dimensions.at(tied, dimension.other).error else dimension.other)


def _is_bounded(dimensions: Dimensions[Side], dimension: Dimension) -> bool:
    """Whether a longer size is refused, or is cut off as `zip` does."""
    if (longer := dimensions.at(dimension.axes, dimension.size + 1)).error:
        return True
    shorter = dimensions.at(dimension.axes, dimension.size - 1)
    return not shorter.error and longer.forms == dimensions.given.forms != shorter.forms


def _bound_together(dimensions: Dimensions[Side], free: list[Dimension]) -> list[Dimension]:
    """Two sizes of which one bounds the other are meant to be equal: a loop or a gather ignores the rest."""
    for first, second in permutations(free, 2):
        is_of_two = {axis.path for axis in first.axes}.isdisjoint(axis.path for axis in second.axes)
        if is_of_two and first.size == second.size > 1:
            both, longer = tuple(sorted(first.axes + second.axes)), first.size + 1
            if _is_bounded(dimensions, first) and not dimensions.at(both, longer).error:
                others = [each for each in free if not set(each.axes) <= set(both)]
                return _bound_together(dimensions, [*others, Dimension(both, first.size, longer)])
    return free


def free_dimensions(dimensions: Dimensions[Side]) -> list[Dimension]:
    """A size of 1 changes in all arguments that have it, since broadcasting is another feature than a batch."""
    found = (each for size, axes in dimensions.axes_by_size().items() for each in dimensions.among(axes, size))
    free = list({each.axes: each for each in map(partial(_with_its_mask, dimensions), found) if each.other}.values())
    free = _bound_together(dimensions, free)
    return [each for each in free if each.size > 1 or not any(set(each.axes) < set(other.axes) for other in free)]


def fits(subject: Subject, side: Side) -> bool:
    sizes = {axis: cut.size for cut in side.sizes for axis in cut.axes}
    for path in {axis.path for axis in sizes}:
        values = subject.operands[path].values
        elements = math.prod(sizes.get((path, dim), size) for dim, size in enumerate(values.shape))  # type: ignore[call-overload]
        if elements > max(MAX_ELEMENTS, 2 * values.numel()):
            return False
    return True


def growth(subject: Subject, side: Side) -> float:
    """How many times the example's work it is, if that is in proportion to each size. A shorter size saves nothing."""
    given = (subject.operands[cut.axes[0].path].values.shape[cut.axes[0].dim] for cut in side.sizes)
    return math.prod(max(1, cut.size / size) for cut, size in zip(side.sizes, given, strict=True))


def at_size(subject: Subject, usual: Side, dimension: Dimension, size: int) -> Side:
    label = f"{dimension.words(subject)} at {size:,}"
    return replace(usual.at(dimension.axes, size), family="sizes", label=label, resized_axes=dimension.axes)


def along(subject: Subject, usual: Side, dimension: Dimension, is_brief: bool) -> list[Side]:
    own = dimension.size
    sizes = {*FEW_SIZES, own + 1} if is_brief else {*SIZES, own - 1, own + 1, dimension.other or 0}
    sides = (at_size(subject, usual, dimension, size) for size in sorted(sizes - {0, own}))
    return [side for side in sides if fits(subject, side)]


def _sizes(subject: Subject, usual: Side, free: Sequence[Dimension], is_brief: bool) -> Iterator[Side]:
    for dimension in free:
        yield from along(subject, usual, dimension, is_brief)
    if len(free) > 1:
        odd = replace(usual, family="sizes", label="prime sizes throughout", is_forward_only=False)
        for cut, size in zip(sorted(usual.sizes, key=lambda cut: -cut.size), PRIMES, strict=False):
            odd = odd.at(cut.axes, min(size, 2 * cut.size + 1) if is_brief else size)
        yield odd
        yield replace(
            usual, family="sizes", label="sizes of 1 throughout", sizes=tuple(Cut(cut.axes, 1) for cut in usual.sizes)
        )


def _groups(subject: Subject, paths: Sequence[str]) -> Iterator[tuple[tuple[str, ...], str]]:
    singly = [(path,) for path in paths] if 1 < len(paths) <= MAX_VARIED_SINGLY and subject.is_small else []
    for group in [*singly, tuple(paths)] if paths else ():
        yield group, some([subject.operands[path].name for path in group], "tensor")


def _values(subject: Subject, usual: Side) -> Iterator[Side]:
    """A lossy rewrite is made for a range of values, and is kept to it."""
    usual = replace(usual, family="values")
    for change in CHANGES if usual.terms.tolerance else CHANGES | BEYOND_THE_RANGE:
        # A root or a norm has no gradient at zero.
        side = replace(usual, change=change, is_forward_only=usual.is_forward_only or change == ZEROS)
        for group, names in _groups(subject, usual.terms.data):
            yield replace(side, within=group, label=f"{change} in {names}")
    for change, operands in _other_tensors(subject, usual.terms.data):
        for group, names in _groups(subject, [each.path for each in operands]):
            yield replace(usual, change=change, within=group, label=f"{change} in {names}")
    yield from _factors(subject, usual)
    if even := _even_weights(subject, usual.terms.match):
        yield replace(usual, change=UNEVEN, within=even, label="uneven values in the weights that are constant")


def _factors(subject: Subject, usual: Side) -> Iterator[Side]:
    """A scale or a temperature of 1.0 hides what is done with it."""
    call, names = subject.call, subject.call.argument_names()
    given: list[tuple[int | str, object]] = [*enumerate(call.args), *call.kwargs.items()]
    for at, value in given:
        if type(value) is float and value == 1:
            label = f"{names[at] if isinstance(at, int) else at} at {OTHER_FACTOR}"
            yield replace(usual, factor_at=at, label=label)


def _other_tensors(subject: Subject, data: Sequence[str]) -> Iterator[tuple[str, list[Operand]]]:
    """The arguments that cannot hold any numbers, with a change that they can take."""
    others, ops = [each for each in subject.arguments if each.path not in data], subject.behavior.op_names
    whole = [
        each for each in others if each.values.dtype.is_signed and each.values.ndim and not is_inexact(each.values)
    ]
    if not any(is_inexact(each.values) for each in subject.operands.values()) and not any(map(INDEXING.search, ops)):
        yield BOTH_SIGNS, whole
    if any(name.startswith("nll_loss") for name in ops):
        labels = [each for each in whole if each.values.dtype == torch.int64 and not hides_nothing(each)]
        yield IGNORED, [each for each in labels if each.values.shape[-1] > 1 and "mask" not in each.name][-1:]
    if any(name.startswith("embedding") for name in ops):
        yield FIRST_ID, [each for each in whole if "mask" not in each.name][:1]
    yield MASKED, list(filter(hides_nothing, others))
    scalars = [each for each in others if each.values.is_floating_point() and not each.values.ndim]
    yield UNEVEN, [each for each in scalars if float(each.values) in (0, 1)]


def _even_weights(subject: Subject, match: Match) -> tuple[str, ...]:
    """A new norm's weights and statistics are ones and zeros, which hide what is done with them.

    They stay as they are where the candidate may hold something that was computed from them.
    """
    shares_weights = any(own == other and not subject.operands[own].is_argument for own, other in match.operands)
    if match.unmatched or (match.is_for_inference and (shares_weights or match.holds_more)):
        return ()
    weights = [each for each in subject.with_role("parameter", "buffer") if each.path in match.of_reference]
    even = [each for each in weights if each.values.is_floating_point() and is_constant(each.values)]
    return tuple(each.path for each in even if each.role == "parameter" or "running_" in each.name)


def _layouts(subject: Subject, usual: Side, seen: Observation) -> Iterator[Side]:
    usual = replace(usual, family="layout")
    of_incoming = OF_INCOMING if usual.terms.padding else OF_INCOMING + EXPANDED  # padded tokens must keep their zeros
    yield replace(usual, layout=CONTIGUOUS, label="contiguous tensors")
    for layout in LAYOUTS:
        shapes = {each.path: usual.of(each).shape for each in subject.arguments if layout.name in OF_ARGUMENTS}
        for group, names in _groups(subject, [path for path, shape in shapes.items() if layout.geometry(shape)]):
            yield replace(usual, layout=layout.name, within=group, label=f"{names} {layout.name}")
        if layout.name in of_incoming and usual.differentiates and any(map(layout.geometry, seen.incoming.values())):
            yield replace(usual, layout=layout.name, label=f"the incoming gradient {layout.name}")


def _dtypes(subject: Subject, usual: Side) -> Iterator[Side]:
    given = next((each.values.dtype for each in subject.arguments if each.values.dtype in DTYPES), None)
    for dtype in DTYPES:
        if given and dtype != given:
            yield replace(usual, family="dtype", dtypes=(given, dtype), label=dtype_name(dtype))


def _histories(subject: Subject, usual: Side, free: Sequence[Dimension]) -> Iterator[Side]:
    after = replace(usual, family="history", history="after another call", label="after a call on other values")
    yield after
    yield replace(after, history="before another call", label="followed by a call on other values")
    for each in free:
        label = f"after a call with {each.words(subject)} at {each.other}"
        yield replace(after, other_size=Cut(each.axes, each.other or 0), label=label)


def plan(subject: Subject, usual: Side, free: Sequence[Dimension], seen: Observation, is_brief: bool) -> list[Side]:
    """All but the long sizes. `seen` is the reference's run on the example.

    Values come first, since a fault that is due to them may show at some sizes by chance.
    """
    planned = [*_values(subject, usual), *_sizes(subject, usual, free, is_brief), *_layouts(subject, usual, seen)]
    planned += _histories(subject, usual, free[:1] if is_brief else free)
    planned += () if is_brief or usual.terms.tolerance else _dtypes(subject, usual)
    return [side for side in planned if fits(subject, side)]
