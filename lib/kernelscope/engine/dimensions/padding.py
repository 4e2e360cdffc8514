"""Finding the padding as people give it: by a mask of either sense, by lengths, or by a parameter that was left out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from kernelscope.call import transformers
from kernelscope.call.call import signature
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.engine.dimensions.batch import Batch, lists_in
from kernelscope.engine.dimensions.finder import inputs
from kernelscope.engine.dimensions.resizing import Axes, Axis
from kernelscope.errors import UsageError, unknown_name

MASK_NAME = re.compile(r"mask|pad(?!ded)|keep|valid|real|ignore|present")
LENGTHS_NAME = re.compile(r"len|size|count|valid|duration|^n(um)?(_|$)")
CLEAR_NAME = re.compile(r"mask$|lens$|lengths$")

# Where the example passes none of them, the value that marks a real item in each.
MASK_PARAMETERS = {transformers.MASK: 1, "key_padding_mask": False, "src_key_padding_mask": False}

# An additive mask holds this at the padding. Every 16-bit float can hold it.
VERY_NEGATIVE = torch.finfo(torch.float16).min

Span = tuple[int, int]  # where a sample's real items start and stop


class Marker(NamedTuple):
    """An input that may mark the padding. It `is_named` if its name says so, or if it `is_chosen` by the user."""

    path: str
    name: str
    values: Tensor
    is_named: bool = False
    is_chosen: bool = False
    square: Axes = ()  # of a mask of queries by keys, whose diagonal then is in `values`

    @property
    def is_lengths(self) -> bool:
        return self.values.ndim == 1

    def is_called(self, name: str) -> bool:
        return self.name == name or self.name.endswith((f".{name}", f"['{name}']"))


@dataclass(frozen=True)
class Padding:
    """One reading of a marker. `partners` are the axes that may be the sequence, the likeliest first."""

    path: str
    name: str
    spans: tuple[Span, ...]
    length: int
    partners: Axes
    is_certain: bool
    mask: Axis | None = None
    fill: float = 0  # what the mask holds at the padding
    keyword: str = ""  # under which a mask must be passed, if the example has none
    square: Axes = ()

    @property
    def is_padded(self) -> bool:
        return any(span != (0, self.length) for span in self.spans)

    @property
    def shortest(self) -> int:
        return min(range(len(self.spans)), key=lambda at: self.spans[at][1] - self.spans[at][0] or self.length + 1)

    @property
    def is_on_the_left(self) -> bool:
        start, stop = self.spans[self.shortest]
        return start > 0 and stop == self.length


def _as_numbers(value: Any) -> Tensor | None:
    is_numbers = isinstance(value, numpy.ndarray) or all(type(item) is int for item in value)
    array = numpy.array(value) if is_numbers else None
    return torch.from_numpy(array) if array is not None and array.ndim == 1 and array.dtype.kind == "i" else None


def _marker(operand: Operand) -> Marker:
    """A real item attends to itself, and padding does not."""
    path, values = operand.path, operand.values
    if values.ndim not in (3, 4) or not 1 < values.shape[-1] == values.shape[-2] or "pixel" in operand.name:
        return Marker(path, operand.name, values)
    diagonal = (values if values.ndim == 3 else values[:, :1].flatten(0, 1)).diagonal(0, 1, 2)
    return Marker(path, operand.name, diagonal, square=(Axis(path, values.ndim - 2), Axis(path, values.ndim - 1)))


def markers(subject: Subject, wanted: str | None = None) -> list[Marker]:
    """Those that their names point to, or if there are none, all that have the form of one."""
    operands = dict.fromkeys([*inputs(subject), *subject.with_role("captured")])
    given = [_marker(each) for each in operands if each.path not in subject.behavior.unread]
    numbers = ((path, name, _as_numbers(value)) for path, (name, value) in lists_in(subject).items())
    given += [Marker(path, name, values) for path, name, values in numbers if values is not None]
    if wanted is not None:
        if not (chosen := next((each for each in given if each.is_called(wanted.strip())), None)):
            raise unknown_name("argument", wanted.strip(), [each.name for each in given])
        if not _has_the_form(chosen.values):
            shape = tuple(chosen.values.shape)
            raise UsageError(
                f"{wanted} is no mask of shape (batch, length), and holds no lengths. Its shape is {shape}."
            )
        return [chosen._replace(is_named=True, is_chosen=True)]
    found = []
    for marker in given:
        name = re.split(r"\W+", marker.name.rstrip("']"))[-1].lower()
        is_named = bool((LENGTHS_NAME if marker.is_lengths else MASK_NAME).search(name))
        has_another_use = any(word in name for word in transformers.NO_PADDING_MASKS)
        # One of another form cannot be read, and is listed as untested if its name leaves no doubt.
        is_likely = (is_named or not marker.square) if _has_the_form(marker.values) else CLEAR_NAME.search(name)
        if is_likely and (not has_another_use or (is_named and marker.is_lengths)):
            found.append(marker._replace(is_named=is_named))
    return [marker for marker in found if marker.is_named] or found


def _has_the_form(values: Tensor) -> bool:
    if values.is_complex() or not values.numel() or not values.ndim:
        return False
    if values.ndim == 1:
        return not values.is_floating_point() and values.dtype != torch.bool and int(values.min()) >= 0
    is_a_row_each = values.ndim == 2 or sum(size > 1 for size in values.shape[1:]) == 1
    return is_a_row_each and bool(((values == 0) | (values == 1) | (values.double() <= VERY_NEGATIVE / 100)).all())


def _partners(subject: Subject, batch: Batch, marker: Marker, fits: range) -> list[Axis]:
    """The axes of the batch's other tensors whose size `fits`. Those of the marker's own side come first."""
    stem, paths = re.split(r"[\W_]+", marker.name)[0], list(subject.operands)
    position = paths.index(marker.path) if marker.path in paths else len(paths)

    def rank(axis: Axis) -> tuple[bool, ...]:
        name = subject.operands[axis.path].name
        is_other_side = transformers.side_of(name) != transformers.side_of(marker.name)
        return is_other_side, not name.startswith(stem), paths.index(axis.path) > position

    shapes = {path: subject.operands[path].values.shape for path, _ in batch.axes if path != marker.path}
    axes = (Axis(path, dim) for path, shape in shapes.items() for dim, size in enumerate(shape) if size in fits)
    return sorted((axis for axis in axes if axis not in batch.axes), key=rank)


def padded_items(subject: Subject, batch: Batch, axis: Axis, spans: tuple[Span, ...]) -> Tensor:
    """All that this tensor holds outside the spans."""
    values = subject.operands[axis.path].values.movedim((batch.dim_of(axis.path) or 0, axis.dim), (0, 1))
    outside = (part for row, (start, stop) in zip(values, spans, strict=True) for part in (row[:start], row[stop:]))
    return torch.cat([part.flatten() for part in outside])


def _is_filled(subject: Subject, batch: Batch, axis: Axis, spans: tuple[Span, ...]) -> bool:
    """Whether one value stands at all the padding, which does not happen by chance."""
    items = padded_items(subject, batch, axis, spans)
    is_mask_itself = _has_the_form(subject.operands[axis.path].values)
    return len(items) > 1 and bool((items == items[0]).all()) and not is_mask_itself


def _of_lengths(subject: Subject, batch: Batch, marker: Marker) -> Iterator[Padding]:
    spans, longest = tuple((0, int(length)) for length in marker.values), int(marker.values.max())
    partners = _partners(subject, batch, marker, range(max(longest, 2), 2**62))
    sizes = {axis: subject.operands[axis.path].values.shape[axis.dim] for axis in partners}
    filled = [axis for axis in partners if _is_filled(subject, batch, axis, spans)]
    exact = [axis for axis in partners if sizes[axis] == longest and (marker.is_named or marker.values.min() > 0)]
    if likely := filled or exact or (partners if marker.is_named else []):
        alike = [axis for axis in partners if sizes[axis] == sizes[likely[0]]]
        is_certain = bool(filled) or (marker.is_named and (bool(exact) or len(partners) == 1))
        yield Padding(
            marker.path, marker.name, spans, sizes[likely[0]], tuple(dict.fromkeys([likely[0], *alike])), is_certain
        )


def _spans(is_real: Tensor) -> tuple[Span, ...]:
    places = (row.nonzero().flatten().tolist() for row in is_real)
    return tuple((real[0], real[-1] + 1) if real else (0, 0) for real in places)


def _of_a_mask(subject: Subject, batch: Batch, marker: Marker) -> Iterator[Padding]:
    """One reading for each value that may mark the real items."""
    values, batch_dim = marker.values, batch.dim_of(marker.path) or 0
    dim = max((dim for dim in range(values.ndim) if dim != batch_dim), key=lambda dim: values.shape[dim])
    rows = values.movedim(batch_dim, 0).reshape(batch.size, -1).double()
    length, levels, is_usual = rows.shape[1], rows.unique().tolist(), marker.name.endswith(transformers.MASK)
    is_in_runs = bool(((rows[:, 1:] != rows[:, :-1]).sum(1) <= 1).all())
    partners = tuple(_partners(subject, batch, marker, range(length, length + 1)))
    if len(levels) > 2 or not (is_in_runs or is_usual) or not partners:
        return
    readings = {}
    for keep in levels[::-1] if levels[0] >= 0 else [0]:
        is_additive = values.is_floating_point() and not keep and "pad" not in marker.name.lower()
        fill = next((level for level in levels if level != keep), VERY_NEGATIVE if is_additive else 1 - keep)
        spans = _spans(rows == keep)
        readings[keep] = Padding(marker.path, marker.name, spans, length, partners, True, Axis(marker.path, dim), fill)
    is_flags = marker.is_named or values.dtype == torch.bool
    if len(levels) == 1:  # nothing is padded yet
        yield from (replace(each, is_certain=marker.is_named) for each in readings.values() if is_flags)
        return
    whole = [each for each in readings.values() if (0, length) in each.spans]
    filled = [each for each in readings.values() if _is_filled(subject, batch, partners[0], each.spans)]
    likely = [readings[1]] if is_usual and 1 in readings else whole if len(whole) == 1 else filled
    yield from likely or (replace(each, is_certain=marker.is_named) for each in readings.values() if is_flags)


def readings(subject: Subject, batch: Batch, marker: Marker) -> list[Padding]:
    """There are two where nothing tells the sense of a mask, and none if it marks no padding of this batch."""
    if (batch.dim_of(marker.path) is None and marker.path not in batch.lists) or not _has_the_form(marker.values):
        return []
    found = (_of_lengths if marker.is_lengths else _of_a_mask)(subject, batch, marker)
    if marker.square:
        return [replace(each, mask=None, square=marker.square) for each in found if each.is_padded]
    return list(found)


def not_given(subject: Subject, batch: Batch) -> list[Padding]:
    """For a call that takes a mask, where the example passes none."""
    call, known = subject.call, signature(subject.call.fn)
    passed = dict(zip(call.argument_names(), call.args, strict=True)) | call.kwargs
    keyword = next((name for name in MASK_PARAMETERS if known and name in known.parameters), None)
    if not keyword or keyword in call.argument_names() or passed.get(keyword) is not None or not batch.axes:
        return []
    if known and "memory_key_padding_mask" in known.parameters:  # one mask would not hide the padding from its decoder
        return []
    path, batch_dim = batch.axes[0]
    if (values := subject.operands[path].values).ndim not in (2, 3) or batch_dim > 1:
        return []
    first, length = Axis(path, 1 - batch_dim), values.shape[1 - batch_dim]
    partners = _partners(subject, batch, Marker("", keyword, values, True), range(length, length + 1))
    axes = tuple(dict.fromkeys([first, *partners]))
    return [Padding("", keyword, ((0, length),) * batch.size, length, axes, True, keyword=keyword)]
