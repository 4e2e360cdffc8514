"""Which inputs hold a sequence, which outputs follow it, and a call on other tokens of it."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelscope.call import transformers
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.engine.dimensions import padding as paddings
from kernelscope.engine.dimensions.batch import Batch, Samples, training_modules
from kernelscope.engine.dimensions.finder import Dimensions, guesses, inputs
from kernelscope.engine.dimensions.padding import Span
from kernelscope.engine.dimensions.resizing import Axes, Axis, Resized, resized
from kernelscope.engine.variant import Ref

MASK_NAME = re.compile(r"mask|bias")
POSITIONS_NAME = re.compile(r"(?<![a-z])pos(ition)?s?(?![a-z])")
DOCUMENTS_NAME = re.compile(r"doc|seq(uence)?_?id|segment")
BOUNDARIES_NAME = re.compile(r"cu_?seq|offsets|boundaries")

# Where the sequence may lie, the likeliest first, by whether a tensor holds floats and by its number of dimensions.
LIKELY_DIMS = {(False, 2): (1, 0), (False, 3): (2, 1), (True, 2): (1, 0), (True, 3): (1, 2, 0), (True, 4): (2, 1)}


class Followed(NamedTuple):
    """An output with an item for each `step` tokens, or with `repeat` items for each token, along these `dims`."""

    path: str
    dims: tuple[int, ...]
    shape: tuple[int, ...]
    step: int = 1
    repeat: int = 1


@dataclass(frozen=True)
class Sequence:
    """The first of the `axes` is that of the tokens. The other fields name operands by their paths."""

    axes: Axes = ()
    length: int = 0
    contents: tuple[str, ...] = ()  # the tokens, and whatever else holds values and does not merely mark them
    positions: str = ""
    documents: str = ""  # each token's document, by its number
    boundaries: str = ""  # where each document starts, as `cu_seqlens` has it
    lengths: str = ""
    mask: str = ""
    keep: int = 1  # what the mask holds at a real token
    real: tuple[Span, ...] = ()  # of each sample, if any is padded
    outputs: tuple[Followed, ...] = ()

    @property
    def step(self) -> int:
        return max((output.step for output in self.outputs), default=1)

    @property
    def has_a_square(self) -> bool:
        return len(dict(self.axes)) < len(self.axes)

    def items(self, output: Followed, tokens: int) -> int:
        """How many of its items so many tokens settle. If it is shorter or longer than they, the fewest."""
        missing = -((tokens - self.length) * output.repeat // output.step)
        return max(0, min(output.shape[output.dims[0]] - missing, tokens * output.repeat // output.step))

    def is_padding(self, shape: tuple[int, ...], dim: int) -> Tensor | None:
        """For a tensor whose samples come first, or second if the sequence does."""
        batch_dim = 0 if dim else 1
        if not self.real or len(shape) < 2 or (shape[batch_dim], shape[dim]) != (len(self.real), self.length):
            return None
        (starts, stops), at = (
            torch.tensor(self.real, device="cpu").T[..., None],
            torch.arange(self.length, device="cpu"),
        )
        padded = (at < starts) | (at >= stops)
        sizes = [size if each in (batch_dim, dim) else 1 for each, size in enumerate(shape)]
        return (padded if dim else padded.T).reshape(sizes)

    def packed(self, subject: Subject) -> list[tuple[int, Span]]:
        """Each document with its row, in the rows that hold several."""
        if self.boundaries:
            rows = [subject.operands[self.boundaries].values.tolist()]
        elif path := self.documents or self.positions:
            marks = subject.operands[path].values.movedim(dict(self.axes)[path], -1).reshape(-1, self.length)
            rows = []
            for number, row in enumerate(marks.tolist()):
                start, stop = self.real[number] if len(self.real) == len(marks) else (0, self.length)
                pairs = enumerate(pairwise(row[start:stop]), start + 1)
                starts = [at for at, (last, own) in pairs if (own != last if self.documents else own < last)]
                rows.append([start, *starts, stop])
        else:
            return []
        spans = [(row, span) for row, edges in enumerate(rows) if len(edges) > 2 for span in pairwise(edges)]
        return [(row, (start, stop)) for row, (start, stop) in spans if stop - start > 1]


def _other_values(values: Tensor, dim: int, is_padding: Tensor | None) -> Tensor:
    """Each differs from what stood there. A token is replaced by another of the user's own, which is surely valid."""
    if values.is_floating_point() or values.is_complex():
        return 0.6 * values.roll(1, dim) + 0.2 * values.roll(1, -1) + 0.1 * values.abs().mean()
    real = values if is_padding is None else values.masked_select(~is_padding.to(values.device))
    if len(known := real[real >= 0].unique()) < 2:
        return (values - 1).abs()
    return known[torch.searchsorted(known, values.contiguous(), right=True) % len(known)]


@dataclass(frozen=True)
class Tokens(Samples):
    """The call on a `span` of the sequence, which may reach past its end, with the tokens in `changed` replaced.

    If it `is_unpadded`, tokens take the place of the padding. If it `is_widened`, 16-bit floats are float32.
    """

    batch: Batch = Batch((), 0)  # noqa: RUF009
    samples: tuple[int, ...] = ()
    sequence: Sequence = Sequence()
    span: Span = (0, 0)
    changed: Span = (0, 0)
    is_unpadded: bool = False
    is_widened: bool = False

    def _content(self, values: Tensor, dim: int) -> Tensor:
        is_padding = self.sequence.is_padding(tuple(values.shape), dim)
        at = torch.arange(values.shape[dim], device="cpu").view(-1, *[1] * (values.ndim - dim - 1))
        replaced = (at >= self.changed[0]) & (at < self.changed[1])
        if is_padding is not None:
            replaced = replaced | is_padding if self.is_unpadded else replaced & ~is_padding
        if self.is_unpadded and not values.is_floating_point():  # labels that are ignored
            replaced = replaced | (values.cpu() < 0)
        return torch.where(replaced.to(values.device), _other_values(values, dim, is_padding), values)

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        sequence, (start, stop) = self.sequence, self.span
        if self.is_widened and values.dtype in (torch.float16, torch.bfloat16):
            values = values.float()
        if ref.path == sequence.boundaries:
            return torch.cat([values[:-1] - start, values.new_tensor([stop - start])]).clamp(0, stop - start).unique()
        if ref.path == sequence.lengths:
            return (values - start).clamp(stop - start if self.is_unpadded else 1, stop - start)
        if ref.path == sequence.mask and self.is_unpadded:
            values = torch.full_like(values, sequence.keep)
        for dim in (dim for path, dim in sequence.axes if path == ref.path):
            values = resized(self._content(values, dim) if ref.path in sequence.contents else values, dim, stop)
            if ref.path == sequence.positions and self.is_unpadded:
                counted = torch.arange(stop, device=values.device).view(-1, *[1] * (values.ndim - dim - 1))
                values = torch.empty_like(values).copy_(counted)
            values = values.narrow(dim, start, stop - start).contiguous()
        return values

    def settings(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    @property
    def differentiates(self) -> bool:
        return False


def _is_called(operand: Operand, name: re.Pattern[str]) -> bool:
    return bool(name.search(operand.name.lower()))


def marks(operand: Operand) -> bool:
    names = (MASK_NAME, POSITIONS_NAME, DOCUMENTS_NAME, BOUNDARIES_NAME)
    return operand.values.dtype == torch.bool or any(_is_called(operand, name) for name in names)


def tokens_in(subject: Subject) -> Operand | None:
    """The input that is likeliest to be the sequence. Of an encoder-decoder it is the decoder's."""
    operands = [each for each in inputs(subject) if each.values.ndim and each.values.numel() and not marks(each)]
    if decoder := transformers.decoder_in(subject.reached):
        names = transformers.token_names(decoder[1])
        if named := [each for name in names for each in operands if re.search(rf"\b{name}\b", each.name)]:
            return named[0]
    return next(iter([each for each in operands if transformers.side_of(each.name) == "target"] + operands), None)


def _with_padding(subject: Subject, sequence: Sequence, others: list[Operand]) -> Sequence:
    path, dim = first = sequence.axes[0]
    shape, batch_dim = subject.operands[path].values.shape, 0 if dim else 1
    if len(shape) < 2:
        return sequence
    rows = (Axis(each.path, 0) for each in others if each.values.shape[:1] == (shape[batch_dim],))
    batch = Batch((Axis(path, batch_dim), *rows), shape[batch_dim])
    for marker in paddings.markers(subject):
        is_ours = marker.is_named and any(each.path == marker.path for each in others)
        for padding in paddings.readings(subject, batch, marker) if is_ours else ():
            if first in padding.partners:
                sequence = replace(sequence, real=padding.spans if padding.is_padded else ())
                if padding.mask:
                    return replace(sequence, mask=marker.path, keep=int(not padding.fill))
                return sequence if padding.square else replace(sequence, lengths=marker.path)
    return sequence


def _guesses(subject: Subject, first: Axis) -> Iterator[Sequence]:
    tokens = subject.operands[first.path]
    length, side = tokens.values.shape[first.dim], transformers.side_of(tokens.name)
    side = "target" if "labels" in tokens.name else side
    others = [
        each for each in subject.operands.values() if each.role in ("argument", "captured") and each is not tokens
    ]
    others = [each for each in others if transformers.side_of(each.name) == side or "label" in each.name]
    whole = [each for each in others if not each.values.is_floating_point() and each.values.dtype != torch.bool]

    def marker(name: re.Pattern[str], *, follows: bool = True) -> str:
        fitting = (each for each in whole if (length in each.values.shape if follows else each.values.ndim == 1))
        return next((each.path for each in fitting if _is_called(each, name)), "")

    marked = Sequence((first,), length, (), marker(POSITIONS_NAME), marker(DOCUMENTS_NAME))
    marked = _with_padding(subject, replace(marked, boundaries=marker(BOUNDARIES_NAME, follows=False)), others)
    certain = []
    for each in (each for each in others if marks(each) and each.path != marked.boundaries):
        dims = [dim for dim, size in enumerate(each.values.shape) if size == length]
        is_square = _is_called(each, MASK_NAME) and each.path != marked.mask and len(dims) > 1
        certain += [Axis(each.path, dim) for dim in dims[-2 if is_square else -1 :]] if each.is_argument else []
    free = {each.path: each for each in others if each.path not in (*dict(certain), marked.boundaries, marked.lengths)}
    for guess in guesses(subject, first):
        partners = [axis for axis in guess if axis.path in free]
        floats = (path for path, _ in partners if free[path].values.is_floating_point() and not marks(free[path]))
        yield replace(marked, axes=(first, *partners, *certain), contents=(first.path, *floats))


def _followed(
    sequence: Sequence, path: str, shape: tuple[int, ...], cut: tuple[int, ...], less: int
) -> Followed | None:
    """`cut` is its shape with so many tokens `less`."""
    dims = tuple(dim for dim, (size, other) in enumerate(zip(shape, cut, strict=False)) if size > other)
    if not dims or len(shape) != len(cut):
        return None
    rate = (shape[dims[0]] - cut[dims[0]]) / less
    if rate >= 2 and (dims[0] == 0) != (sequence.axes[0].dim == 0):  # samples and tokens share one dimension
        return None
    return Followed(path, dims, shape, max(1, round(1 / rate)), max(1, round(rate)))


def candidates(dimensions: Dimensions[Resized]) -> Iterator[tuple[Tokens, bool]]:
    """The whole call for each dimension that may be the sequence, and whether the call takes another length there."""
    subject = dimensions.subject
    if not (tokens := tokens_in(subject)):
        return
    values = tokens.values
    for dim in LIKELY_DIMS.get((values.is_floating_point(), values.ndim), (min(1, values.ndim - 1),)):
        length, usual = values.shape[dim], Tokens(evaluated=tuple(training_modules(subject)))
        guessed = dict.fromkeys(_guesses(subject, Axis(tokens.path, dim)))
        wholes = [replace(usual, sequence=sequence, span=(0, length)) for sequence in guessed]
        shapes = {ref.path: form.shape for ref, form in dimensions.run(usual).forms.items() if ref.kind == "output"}
        sizes = [size for size in dict.fromkeys((length // 2, length - 1)) if size > 1] or [2 * length]
        cuts = (replace(whole, span=(0, size)) for size in sizes for whole in wholes)
        if cut := next((each for each in cuts if not dimensions.run(each).error), None):
            seen = {ref.path: form.shape for ref, form in dimensions.run(cut).forms.items() if ref.path in shapes}
            found = (_followed(cut.sequence, path, shapes[path], seen[path], length - cut.span[1]) for path in seen)
            yield (
                replace(cut, sequence=replace(cut.sequence, outputs=tuple(filter(None, found))), span=(0, length)),
                True,
            )
        else:
            places = {path: [at for at, size in enumerate(shape) if size == length] for path, shape in shapes.items()}
            outputs = (
                Followed(path, (dim if dim in at else at[-1],), shapes[path]) for path, at in places.items() if at
            )
            yield replace(wholes[0], sequence=replace(wholes[0].sequence, outputs=tuple(outputs))), False
