"""Which inputs hold a sequence, which outputs follow it, and a call on other tokens of it."""

import operator
import re
from collections.abc import Callable, Iterator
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
BOUNDARIES_NAME = re.compile(r"cu_?seq|cu_?len|offsets|boundaries")
KEYS_NAME = re.compile(r"(k|v|kv|keys?|values?)(_states)?")

# Where the sequence may lie, the likeliest first, by whether a tensor holds floats and by its number of dimensions.
LIKELY_DIMS = {
    (False, 2): (1, 0),
    (False, 3): (2, 1),
    (True, 2): (1, 0),
    (True, 3): (1, 2, 0),
    (True, 4): (2, 1, 3),
    (True, 5): (2, 1),
}

# Of a call's inputs, so many are tried as the context of the others.
MAX_CONTEXTS = 3

# The range of the values that a weight of zeros is given, as some training would.
WOKEN = 0.2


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
    boundaries: tuple[str, ...] = ()  # where each document starts, as `cu_seqlens` has it
    lengths: str = ""
    mask: str = ""
    keep: int = 1  # what the mask holds at a real token
    real: tuple[Span, ...] = ()  # of each sample, if any is padded
    outputs: tuple[Followed, ...] = ()

    @property
    def step(self) -> int:
        return max((output.step for output in self.outputs), default=1)

    @property
    def squares(self) -> set[str]:
        """The masks of queries by keys."""
        return {path for path, dim in self.axes if dict(self.axes)[path] != dim}

    def can_grow(self, subject: Subject) -> bool:
        """A square can be made larger only if it depends on nothing but the distance between two tokens."""
        squares = (subject.operands[path].values for path in self.squares)
        return all(
            each.shape[-2:] == (self.length,) * 2 and _by_distance(each, self.length).equal(each) for each in squares
        )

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
        padded: Tensor = (at < starts) | (at >= stops)
        sizes = [size if each in (batch_dim, dim) else 1 for each, size in enumerate(shape)]
        return (padded if dim else padded.T).reshape(sizes)

    def packed(self, subject: Subject) -> list[tuple[int, Span]]:
        """Each document with its row, in the rows that hold several."""
        rows: list[list[Span]] = []
        if self.boundaries:
            edges = subject.operands[self.boundaries[0]].values.unique().tolist()
            rows = [list(pairwise(edges if edges[-1] == self.length else [*edges, self.length]))]
        elif path := self.documents or self.positions:
            marks = subject.operands[path].values.movedim(dict(self.axes)[path], -1).reshape(-1, self.length)
            for number, row in enumerate(marks.tolist()):
                start, stop = self.real[number] if len(self.real) == len(marks) else (0, self.length)
                spans = (_numbered if self.documents else _counted)(row[start:stop]) if start < stop else []
                rows.append([(start + first, start + last) for first, last in spans])
        documents = [(row, span) for row, spans in enumerate(rows) if len(spans) > 1 for span in spans]
        return [(row, (start, stop)) for row, (start, stop) in documents if stop - start > 1]


def _runs(marks: list[int], goes_on: Callable[[int, int], bool]) -> list[Span]:
    starts = (at for at, pair in enumerate(pairwise(marks), 1) if not goes_on(*pair))
    return list(pairwise([0, *starts, len(marks)]))


def _numbered(numbers: list[int]) -> list[Span]:
    """A number below 0 marks padding, as does a 0 that follows documents which are counted from 1."""
    runs = _runs(numbers, operator.eq)
    return [(start, stop) for start, stop in runs if numbers[start] >= (1 if start and numbers[0] == 1 else 0)]


def _counted(positions: list[int]) -> list[Span]:
    """Only a return to the lowest position starts a document. The branches of a tree of drafts go back less far."""
    runs = [(start, stop) for start, stop in _runs(positions, operator.lt) if stop - start > 1 or not start]
    return [(start, stop) for start, stop in runs if not start or positions[start] == min(positions)]


def _places(values: Tensor, dim: int) -> Tensor:
    return torch.arange(values.shape[dim], device="cpu").view(-1, *[1] * (values.ndim - dim - 1))


def _by_distance(square: Tensor, size: int) -> Tensor:
    """One of this size, with the first row and column continued along the diagonals."""
    at, last = torch.arange(size, device=square.device), square.shape[-1] - 1
    back = at[:, None] - at
    return square[..., back.clamp(0, last), (-back).clamp(0, last)]


def _noise(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(like.shape, dtype=torch.float32, generator=generator, device="cpu").to(like)


def _other_values(values: Tensor, dim: int, is_padding: Tensor | None) -> Tensor:
    """Each differs from what stood there. A token is replaced by another of the user's own, which is surely valid."""
    if values.is_floating_point() or values.is_complex():
        size = float(values.abs().nan_to_num(0, 0, 0).mean()) or 1
        return 0.6 * values.roll(1, dim) + 0.4 * size * _noise(values)
    real = values if is_padding is None else values.masked_select(~is_padding.to(values.device))
    if len(known := real[real >= 0].unique()) < 2:
        return torch.where(values > 0, values - 1, 1)
    return torch.take(known, torch.searchsorted(known, values.contiguous(), right=True) % len(known))


@dataclass(frozen=True)
class Tokens(Samples):
    """The call on a `span` of the sequence, which may reach past its end, with the tokens in `changed` replaced.

    If it `is_one_document`, tokens take the place of the padding, and nothing is packed. If it `is_widened`, 16-bit
    floats are float32. If it `is_renumbered`, the last two documents swap their numbers. If it `ends_in_padding`, the
    mask hides the last token. The weights in `woken`, which are all zeros, hold small random values.
    """

    batch: Batch = Batch((), 0)  # noqa: RUF009
    samples: tuple[int, ...] = ()
    sequence: Sequence = Sequence()
    span: Span = (0, 0)
    changed: Span = (0, 0)
    is_one_document: bool = False
    is_widened: bool = False
    is_renumbered: bool = False
    ends_in_padding: bool = False
    woken: tuple[str, ...] = ()

    def _content(self, values: Tensor, dim: int) -> Tensor:
        """Made as long as the span needs."""
        is_padding, at = self.sequence.is_padding(tuple(values.shape), dim), _places(values, dim)
        if (values == values.narrow(dim, 0, 1)).all():  # where all tokens are alike, it cannot matter which are seen
            is_other = (at * at // 3 % 2).bool().to(values.device)
            values = torch.where(is_other, _other_values(values, dim, is_padding), values)
        replaced = (at >= self.changed[0]) & (at < self.changed[1])
        if is_padding is not None:
            replaced = replaced | is_padding if self.is_one_document else replaced & ~is_padding
        if self.is_one_document and not values.is_floating_point():  # labels that are ignored
            replaced = replaced | (values.cpu() < 0)
        values = torch.where(replaced.to(values.device), _other_values(values, dim, is_padding), values)
        values = resized(values, dim, self.span[1])
        at = _places(values, dim).to(values.device)
        is_new_and_changed = (at >= max(self.changed[0], self.sequence.length)) & (at < self.changed[1])
        return torch.where(is_new_and_changed, _other_values(values, dim, None), values)

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        sequence, (start, stop) = self.sequence, self.span
        if self.is_widened and values.dtype in (torch.float16, torch.bfloat16):
            values = values.float()
        if ref.path in self.woken:
            return WOKEN * (_noise(values) - 0.5)
        if ref.path in sequence.boundaries:
            is_inside = (values > start) & (values < stop) & (not self.is_one_document)
            end = [stop - start] if values[-1] == sequence.length else []
            return torch.cat([values.new_zeros(1), values[is_inside] - start, values.new_tensor(end)])
        if ref.path == sequence.documents and self.is_one_document:
            values = torch.full_like(values, int(values.max()))
        if ref.path == sequence.documents and self.is_renumbered:
            second, last = values.unique()[-2:]
            values = torch.where(values >= second, second + last - values, values)
        if ref.path == sequence.lengths:
            return (values - start).clamp(stop - start if self.is_one_document else 1, stop - start)
        if ref.path == sequence.mask and self.is_one_document:
            values = torch.full_like(values, sequence.keep)
        if ref.path in sequence.squares and stop > sequence.length:
            values = _by_distance(values, stop)
        for dim in (dim for path, dim in sequence.axes if path == ref.path):
            values = self._content(values, dim) if ref.path in sequence.contents else resized(values, dim, stop)
            if ref.path == sequence.mask and self.ends_in_padding:
                values = values.index_fill(dim, torch.tensor([stop - 1], device=values.device), 1 - sequence.keep)
            if ref.path == sequence.positions and self.is_one_document:
                values = torch.empty_like(values).copy_(_places(values, dim))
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


def is_read_by_the_decoder(model: Any, operand: Operand) -> bool:
    return any(re.search(rf"\b{name}\b", operand.name) for name in transformers.token_names(model))


def tokens_in(subject: Subject) -> list[Operand]:
    """The inputs that may be the sequence. Of an encoder-decoder it is the decoder's, if their names tell."""
    operands = [each for each in inputs(subject) if each.values.ndim and each.values.numel() and not marks(each)]
    if decoder := transformers.decoder_in(subject.reached):
        named = [each for each in operands if is_read_by_the_decoder(decoder[1], each)]
        if named:
            return [min(named, key=lambda each: "labels" in each.name)]
    return [each for each in operands if transformers.side_of(each.name) == "target"][:1] or operands


def _are_boundaries(operand: Operand, length: int) -> bool:
    edges = operand.values.tolist() if operand.values.ndim == 1 and _is_called(operand, BOUNDARIES_NAME) else []
    return edges[:1] == [0] and edges == sorted(edges) and 0 < edges[-1] <= length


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
    return _with_pad_tokens(subject, sequence)


def _with_pad_tokens(subject: Subject, sequence: Sequence) -> Sequence:
    """A model may make its mask from these. On the left they then see nothing, and their outputs mean nothing."""
    path, dim = sequence.axes[0]
    ids, is_marked = subject.operands[path].values, sequence.positions or sequence.documents or sequence.boundaries
    if ids.is_floating_point() or ids.ndim != 2 or is_marked:
        return sequence
    starts = (ids.movedim(dim, 1) == transformers.pad_token(subject.reached)).cumprod(1).sum(1).tolist()
    is_padded = 1 < max(starts) < sequence.length  # a single one may be any token
    return replace(sequence, real=tuple((start, sequence.length) for start in starts)) if is_padded else sequence


def _guesses(subject: Subject, first: Axis, context: list[Operand]) -> Iterator[Sequence]:
    tokens = subject.operands[first.path]
    length, side = tokens.values.shape[first.dim], transformers.side_of(tokens.name)
    side = "target" if "labels" in tokens.name else side
    left_out = {each.path for each in (tokens, *context)}
    others = [each for each in subject.with_role("argument", "captured") if each.path not in left_out]
    others = [each for each in others if transformers.side_of(each.name) == side or "label" in each.name]
    whole = [each for each in others if not each.values.is_floating_point() and each.values.dtype != torch.bool]

    def marker(name: re.Pattern[str]) -> str:
        return next((each.path for each in whole if length in each.values.shape and _is_called(each, name)), "")

    boundaries = tuple(each.path for each in whole if _are_boundaries(each, length))
    marked = Sequence((first,), length, (), marker(POSITIONS_NAME), marker(DOCUMENTS_NAME), boundaries)
    marked = _with_padding(subject, marked, others)
    certain = []
    for each in (each for each in others if marks(each) and each.path not in boundaries):
        dims = [dim for dim, size in enumerate(each.values.shape) if size == length]
        is_square = _is_called(each, MASK_NAME) and each.path != marked.mask and len(dims) > 1
        certain += [Axis(each.path, dim) for dim in dims[-2 if is_square else -1 :]] if each.is_argument else []
    free = {each.path: each for each in others if each.path not in (*dict(certain), *boundaries, marked.lengths)}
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


def _likely_dims(values: Tensor) -> tuple[int, ...]:
    return LIKELY_DIMS.get((values.is_floating_point(), values.ndim), (min(1, values.ndim - 1),))


def _shapes(dimensions: Dimensions[Resized], variant: Tokens) -> dict[str, tuple[int, ...]]:
    return {ref.path: form.shape for ref, form in dimensions.run(variant).forms.items() if ref.kind == "output"}


def _along(dimensions: Dimensions[Resized], usual: Tokens, axis: Axis, context: list[Operand]) -> tuple[Tokens, bool]:
    """The whole call with this axis as its sequence, and whether the call takes another length there."""
    length, shapes = dimensions.subject.operands[axis.path].values.shape[axis.dim], _shapes(dimensions, usual)
    guessed = list(dict.fromkeys(_guesses(dimensions.subject, axis, context)))
    sizes = [size for size in dict.fromkeys((length // 2, length - 1)) if size > 1] or [2 * length]
    cuts = (replace(usual, sequence=sequence, span=(0, size)) for size in sizes for sequence in guessed)
    found: list[Followed | None]
    if cut := next((each for each in cuts if not dimensions.run(each).error), None):
        sequence, seen, less = cut.sequence, _shapes(dimensions, cut), length - cut.span[1]
        found = [_followed(sequence, path, shapes[path], seen[path], less) for path in shapes if path in seen]
    else:
        sequence = guessed[0]
        places = {path: [at for at, size in enumerate(shape) if size == length] for path, shape in shapes.items()}
        found = [
            Followed(path, (axis.dim if axis.dim in at else at[-1],), shapes[path]) for path, at in places.items() if at
        ]
    sequence = replace(sequence, outputs=tuple(filter(None, found)))
    return replace(usual, sequence=sequence, span=(0, length)), cut is not None


def _is_context(dimensions: Dimensions[Resized], usual: Tokens, operand: Operand, others: list[Operand]) -> bool:
    """Whether it is what a decoder attends to, and rightly sees whole: its length is its own, and no output's."""
    if KEYS_NAME.fullmatch(operand.name) or operand.values.ndim < 2:
        return False
    alone = (_along(dimensions, usual, Axis(operand.path, dim), others) for dim in _likely_dims(operand.values))
    return any(can_cut and not whole.sequence.outputs for whole, can_cut in alone)


def candidates(dimensions: Dimensions[Resized]) -> Iterator[tuple[Tokens, bool]]:
    """The whole call for each dimension that may be the sequence, and whether the call takes another length there."""
    operands, usual = tokens_in(dimensions.subject), Tokens(evaluated=tuple(training_modules(dimensions.subject)))
    context = [
        each
        for each in (operands[:MAX_CONTEXTS] if operands[1:] else ())
        if _is_context(dimensions, usual, each, [other for other in operands if other is not each])
    ]
    tokens = next((each for each in operands if not any(each is other for other in context)), operands[0])
    for dim in _likely_dims(tokens.values):
        yield _along(dimensions, usual, Axis(tokens.path, dim), context)
