"""A sequence read in another way, and which positions of its answer must agree with the plain way's."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from kernelscope.call import transformers
from kernelscope.call.call import Call, Decode
from kernelscope.call.keywords import position_in
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import held_tensors
from kernelscope.engine.dimensions.padding import Span
from kernelscope.engine.dimensions.resizing import resized
from kernelscope.engine.dimensions.sequence import Followed, Tokens
from kernelscope.engine.variant import Ref


class Way(StrEnum):
    CAUSAL = "causal"
    STEPS = "token by token"
    PIECES = "in pieces"
    GENERATE = "generate"
    STATIC = "static cache"
    PADDED = "left padding"
    LONG = "long"
    PACKED = "packed"
    STATE = "between calls"


class BadDecode(Exception):
    """It does not return an output and a state."""


class GivesOnlyTheLast(Exception):
    """`decode` returns one item for a piece of several tokens, as code that generates often does."""


class Packing(NamedTuple):
    """The names of the arguments that are told of two documents, and where the second starts."""

    positions: str
    documents: str
    start: int


def arguments_of(call: Call) -> dict[str, Any]:
    bound = call.fn.keywords if isinstance(call.fn, partial) else {}
    return bound | dict(zip(call.argument_names(), call.args, strict=True)) | call.kwargs


def is_called_directly(fn: Any, model: nn.Module) -> bool:
    if isinstance(fn, partial):
        return is_called_directly(fn.func, model)
    fn = fn.__self__ if inspect.ismethod(fn) and fn.__name__ == "forward" else fn
    return getattr(fn, "_orig_mod", fn) is model


def _with_argument(call: Call, name: str, value: Any) -> Call:
    at = position_in(call, name)
    return call.with_keywords(**{name: value}) if at is None else call.with_values({at: value})


def _tensor_at(subject: Subject, call: Call, path: str) -> Tensor:
    """As this run's call has it."""
    given = held_tensors(call.args, "args") | held_tensors(call.kwargs, "kwargs")
    return given.get(path, subject.operands[path].holder)


@dataclass(frozen=True)
class Reading(Tokens):
    """The `kept` positions of one `row`, or of all, must be as they are when the call is given the span `against`."""

    # Another length brings other kernels, which round in another order.
    tolerance: ClassVar[float] = 2e-5

    way: Way = Way.CAUSAL
    label: str = "as given"
    against: Span | None = None
    kept: Span | None = None  # with None, all of every output must agree
    row: int | None = None
    arguments: tuple[tuple[str, Any], ...] = ()  # these take the place of the user's
    packing: Packing | None = None
    seed: int = 0
    after: int = 0  # the length of a call that is made before it

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        for name, value in self.arguments:
            call = _with_argument(call, name, value)
        if self.packing:
            rows = len(subject.operands[self.sequence.axes[0].path].values)
            at = torch.arange(*self.span, device=subject.device).repeat(rows, 1)
            is_second = (at >= self.packing.start).long()
            marks = {self.packing.positions: at - self.packing.start * is_second, self.packing.documents: 1 + is_second}
            for name in filter(None, marks):
                call = _with_argument(call, name, marks[name])
        if self.after:
            self._call_before(subject, call)
        return super().run(subject, Call(call.seeded, (self.seed,), {}) if self.seed else call)

    def _call_before(self, subject: Subject, call: Call) -> None:
        sequence = self.sequence
        longer = replace(self, span=(0, self.after), changed=(0, self.after), is_one_document=True)
        paths = {*dict(sequence.axes), sequence.lengths, *sequence.boundaries} - {""}
        tensors = {path: _tensor_at(subject, call, path) for path in paths}
        own = {path: tensor.data for path, tensor in tensors.items()}
        try:
            for path, tensor in tensors.items():
                tensor.data = longer.values(Ref("tensor", path), own[path])
            super().run(subject, call)()
        finally:
            for path, tensor in tensors.items():
                tensor.data = own[path]

    def followed(self, ref: Ref) -> Followed | None:
        return next((output for output in self.sequence.outputs if output.path == ref.path), None)

    def observes(self, ref: Ref) -> bool:
        return ref.kind == "output" and (self.kept is None or bool(self.followed(ref)))

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        if not (self.kept and (output := self.followed(ref))):
            return value
        sequence, (start, stop) = self.sequence, self.span
        if value.ndim != len(output.shape):
            return value
        is_padding = None if self.is_one_document else sequence.is_padding(output.shape, output.dims[0])
        if is_padding is not None:
            value = value.masked_fill(is_padding.narrow(output.dims[0], start, stop - start), 0)
        first, last, skipped = (sequence.items(output, tokens) for tokens in (*self.kept, start))
        for dim in output.dims:
            value = value[(slice(None),) * dim + (slice(first - skipped, last - skipped),)]
        return value if self.row is None else value.narrow(0 if output.dims[0] else 1, self.row, 1)

    def reference(self) -> Self:
        plain = replace(self, way=Way.CAUSAL, label="as given", changed=(0, 0), after=0, seed=0, is_renumbered=False)
        return replace(plain, span=self.against or self.span, against=None)

    @property
    def name(self) -> str:
        return self.label


@dataclass(frozen=True)
class Decoded(Reading):
    """The tokens in `pieces` of these lengths, against one pass, which has none.

    They go to the transformers `model` of that name, or to the user's `decode`. With a `cache` they go to `generate`,
    whose prompt is the first piece, after so much `padding`. If it `counts`, the model is told the positions.
    With `ends`, only the tokens before these are compared, which are the last of each piece.
    """

    pieces: tuple[int, ...] = ()
    model: str = ""
    cache: str = ""
    padding: int = 0
    counts: bool = False
    prompt: int = 1
    ends: tuple[int, ...] = ()

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        contents = [_tensor_at(subject, call, path) for path in self.sequence.contents]
        run: Callable[[], Any]
        if self.model:
            model = next(node.value for node in subject.reached.of_type(nn.Module) if node.name == self.model)
            given = {} if is_called_directly(call.fn, model) else self._given_to(model, subject, call)
            named = (given[name] for name in transformers.token_names(model) if given.get(name) is not None)
            tokens = resized(next(named, contents[0]), 1, self.span[1])
            context = transformers.context_in(model, given or arguments_of(call))
            run = partial(self._by_transformers, model, tokens, context)
        else:
            run = partial(self._by_decode, call, contents)
        return super().run(subject, Call(run, (), {}))

    def _given_to(self, model: Any, subject: Subject, call: Call) -> dict[str, Any]:
        return transformers.arguments_given(model, super().run(subject, call))

    def _by_transformers(self, model: Any, tokens: Tensor, context: dict[str, Any]) -> Tensor:
        if not self.pieces:
            scores = transformers.in_one_pass(model, tokens, context)[:, self.prompt - 1 :]
            return scores.float() if self.cache else scores  # as `generate` gives them
        if self.cache:
            return transformers.generated(model, tokens, context, self.prompt, self.padding, self.cache)
        return torch.cat([*transformers.in_pieces(model, tokens.split(self.pieces, 1), context, counts=self.counts)], 1)

    def _decode_each(self, decode: Decode, contents: list[Tensor]) -> Iterator[list[Tensor]]:
        dims, outputs, state = dict(self.sequence.axes), self.sequence.outputs, None
        split = (
            each.split(self.pieces, dims[path]) for path, each in zip(self.sequence.contents, contents, strict=True)
        )
        for length, *pieces in zip(self.pieces, *split, strict=True):
            copies = tuple(piece.clone(memory_format=torch.contiguous_format) for piece in pieces)
            returned = decode(copies if len(copies) > 1 else copies[0], state)
            if not (isinstance(returned, tuple | list) and len(returned) == 2):
                raise BadDecode(f"decode must return (output, state), not a {type(returned).__name__}")
            tensors, state = held_tensors(returned[0]), returned[1]
            has_the_paths = all(output.path in tensors for output in outputs)
            ours = [tensors[output.path] for output in outputs] if has_the_paths else list(tensors.values())
            yield [self._for_each_token(each, of, length) for each, of in zip(ours, outputs, strict=False)]

    def _for_each_token(self, value: Tensor, output: Followed, length: int) -> Tensor:
        dim = output.dims[0]
        value = value if value.ndim == len(output.shape) else value.unsqueeze(dim)
        if value.shape[dim] > 1 or length == 1 or output.step > 1:
            return value
        if not self.ends:
            raise GivesOnlyTheLast(f"decode returns one item for {length} tokens")
        return value.repeat_interleave(length, dim)

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        value = super().comparable(ref, value)
        if not (self.ends and (output := self.followed(ref))):
            return value
        others = [at for at in range(value.shape[output.dims[0]]) if at + 1 not in self.ends]
        return value.index_fill(output.dims[0], torch.tensor(others, dtype=torch.long, device=value.device), 0)

    def _by_decode(self, call: Call, contents: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        outputs = self.sequence.outputs
        if self.pieces:
            assert call.decode is not None
            # An output may be a view of a buffer that the next piece overwrites.
            steps = [[each.clone() for each in step] for step in self._decode_each(call.decode, contents)]
            joined = [torch.cat(parts, of.dims[0]) for *parts, of in zip(*steps, outputs, strict=False)]
        else:
            tensors = held_tensors(call())
            joined = [tensors[output.path] for output in outputs]
        return joined[0] if len(joined) == 1 else tuple(joined)

    def followed(self, ref: Ref) -> Followed | None:
        if self.model:
            return Followed(ref.path, (1,), ())
        return self.sequence.outputs[int(ref.path[len("output[") : -1] or 0)]

    def reference(self) -> Self:
        return replace(super().reference(), pieces=(), padding=0, counts=False, cache=self.cache and "dynamic")
