"""Which inputs hold the batch, which outputs follow it, and a batch put together from the user's samples."""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from kernelscope.call import transformers
from kernelscope.call.call import Call
from kernelscope.call.sites import intercepted, op_name
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, leaves
from kernelscope.engine.dimensions.finder import Dimensions, guesses, inputs
from kernelscope.engine.dimensions.resizing import Axes, Axis, Resized
from kernelscope.engine.variant import Ref, Variant

# Two other sizes must run. A call may crash at one, and that is for the check to find.
MAX_SIZES_TRIED = 4

# Their first dimension is a batch, or their second with `batch_first=False`.
BATCHED_MODULES = (nn.modules.conv._ConvNd, nn.MultiheadAttention, nn.RNNBase)

# These drop values inside one op, whose only float argument is the rate.
WITH_A_DROPOUT_RATE = ("multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu")


def _index_in(outer: str, path: str) -> int | None:
    match = re.match(rf"{re.escape(outer)}\[(\d+)\]", path)
    return int(match[1]) if match else None


def _length(outer: str, paths: Collection[str]) -> int:
    return len({_index_in(outer, path) for path in paths} - {None})


@dataclass(frozen=True)
class Batch:
    """The `axes` of tensors and the `lists` that hold it, and the dimensions of each output that follow it.

    Samples are numbered. Those from `size` on are made up, from the user's own.
    """

    axes: Axes
    size: int
    lists: tuple[str, ...] = ()  # the paths of lists and arrays with an item for each sample
    outputs: tuple[tuple[str, tuple[int, ...], int], ...] = ()  # path, dimensions, and how many it has in all
    output_lists: tuple[str, ...] = ()  # the paths of those with an item for each sample

    def dim_of(self, path: str) -> int | None:
        return dict(self.axes).get(path)

    def place_in_a_list(self, path: str) -> int | None:
        """The position of the sample that this output belongs to."""
        places = (_index_in(each, path) for each in self.output_lists)
        return next((place for place in places if place is not None), None)

    def names(self, subject: Subject) -> list[str]:
        of_lists = (name for path, (name, _) in lists_in(subject).items() if path in self.lists)
        return [*(subject.operands[path].name for path, _ in self.axes), *of_lists]

    def _sample(self, values: Tensor, dim: int, number: int) -> Tensor:
        turn, own = divmod(number, self.size)
        sample = values.select(dim, own)
        if not turn or (not values.is_complex() and len(values.unique()) <= 2):  # a mask stays as it is
            return sample
        if is_inexact(sample) and not bool((sample.real == sample.real.round()).all()):
            return sample * (0.5 + 0.4 / (1 + turn))  # which keeps it positive, or below 1, or symmetric
        if sample.ndim > 1 and (
            sample.is_floating_point() or sample.dtype == torch.uint8
        ):  # an image, which gets darker
            return (sample // (1 + turn)).roll(turn, -1)
        return sample.roll(turn, -1) if sample.ndim else sample

    def tensor(self, path: str, values: Tensor, samples: Collection[int]) -> Tensor:
        dim = self.dim_of(path)
        return values if dim is None else torch.stack([self._sample(values, dim, each) for each in samples], dim)

    def with_lists(self, call: Call, samples: Collection[int]) -> Call:
        """The call with the items of these samples in each of the lists."""
        return Call(call.fn, self._picked(call.args, "args", samples), self._picked(call.kwargs, "kwargs", samples))

    def _picked(self, value: Any, path: str, samples: Collection[int]) -> Any:
        if path in self.lists:
            picks = [number % self.size for number in samples]
            return value[picks] if isinstance(value, numpy.ndarray) else [value[pick] for pick in picks]
        if not any(each.startswith(f"{path}[") for each in self.lists):
            return value
        if isinstance(value, Mapping):
            changed: Any = copy.copy(value)
            for key, item in value.items():
                changed[key] = self._picked(item, f"{path}[{key!r}]", samples)
            return changed
        items = [self._picked(item, f"{path}[{index}]", samples) for index, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)


def training_modules(subject: Subject) -> dict[str, nn.Module]:
    return {node.name: node.value for node in subject.reached.of_type(nn.Module) if node.value.training}


def _in_eval_mode(modules: Sequence[nn.Module], run: Callable[[], Any]) -> Any:
    try:
        for module in modules:
            module.training = False
        return run()
    finally:
        for module in modules:
            module.training = True


def without_dropout(op: Call) -> Any:
    name = op_name(op)
    if "dropout" in name and name != "native_dropout":
        return op.args[0] if op.args else op.kwargs["input"]
    if name == "scaled_dot_product_attention":
        return op.fn(*op.args[:4], 0.0, *op.args[5:], **op.kwargs) if op.args[4:] else op.with_keywords(dropout_p=0.0)()
    if name in WITH_A_DROPOUT_RATE:
        return op.fn(*(0.0 if isinstance(each, float) else each for each in op.args), **op.kwargs)
    return op()


@dataclass(frozen=True)
class Samples(Variant):
    """The call on these samples, with the `evaluated` modules in eval mode, and no dropout to hide a fault."""

    batch: Batch
    samples: tuple[int, ...]
    evaluated: tuple[str, ...] = ()

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        return self.batch.tensor(ref.path, values, self.samples) if ref.kind == "tensor" else values

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        call = self.batch.with_lists(call, self.samples)
        modules = [module for name, module in training_modules(subject).items() if name in self.evaluated]
        drops = subject.behavior.draws and not subject.is_compiled
        return partial(_in_eval_mode, modules, intercepted(without_dropout)(call) if drops else call)


def lists_in(subject: Subject) -> dict[str, tuple[str, Any]]:
    """The outermost lists and arrays among the arguments, each by its path and with its name."""
    call, found = subject.call, dict[str, tuple[str, Any]]()
    positional = ((f"args[{at}]", *pair) for at, pair in enumerate(zip(call.argument_names(), call.args, strict=True)))
    for root, name, argument in (*positional, *((f"kwargs[{key!r}]", key, each) for key, each in call.kwargs.items())):
        for rest, value, _ in leaves(argument, "", _items):
            if (isinstance(value, list) or (isinstance(value, numpy.ndarray) and value.ndim)) and len(value):
                found[root + rest] = name + rest, value
    return found


def _items(value: Any) -> list[tuple[str, Any]] | None:
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple) else None
    return items and [(f"[{key!r}]", item) for key, item in items]  # type: ignore[return-value]


def has_signs_of_a_batch(subject: Subject) -> bool:
    """Without one, the rows may be a graph's nodes or a sequence, which rightly affect each other."""
    modules = subject.reached.modules
    has_module = any(isinstance(each, BATCHED_MODULES) or transformers.takes_a_batch(each) for each in modules)
    return has_module or "convolution" in subject.behavior.op_names


def sequence_first_modules(subject: Subject) -> list[str]:
    modules = subject.reached.of_type((nn.RNNBase, nn.MultiheadAttention))
    return [node.name for node in modules if not node.value.batch_first]


def sizes_in(subject: Subject) -> set[int]:
    return {size for operand in inputs(subject) for size in operand.values.shape}


def guessed_batches(subject: Subject, dim: int, markers: Collection[str]) -> Iterator[Batch]:
    """For each length in turn. `markers` are the paths of masks and lengths, whose first dimension is the batch."""
    operands = [each for each in inputs(subject) if each.values.numel() and each.role != "out"]
    firsts = [Axis(each.path, 0) for each in operands if each.path in markers]
    firsts += [Axis(each.path, dim) for each in operands if each.values.ndim > dim]
    by_size: dict[int, Axis | None] = {}
    for axis in firsts:
        by_size.setdefault(subject.operands[axis.path].values.shape[axis.dim], axis)
    lists = {path: value for path, (_, value) in lists_in(subject).items()}
    for size, first in ({len(value): None for value in lists.values()} | by_size).items():
        # A list of tensors that each hold the batch, such as the levels of a pyramid, has its length by chance.
        alike = tuple(
            path
            for path, value in lists.items()
            if len(value) == size and not all(isinstance(each, Tensor) and each.shape[:1] == (size,) for each in value)
        )
        is_marked = first is not None and first.path in markers
        likely = list(guesses(subject, first, may_leave_it_out=not is_marked)) if first else [()]
        # Lengths are no batch by themselves, even where the call runs on fewer of them than it has samples.
        for axes in sorted(likely, key=lambda axes: is_marked and all(axis.path in markers for axis in axes)):
            outside = tuple(axis for axis in axes if not axis.path.startswith(alike))
            yield from (each for each in (Batch(outside, size, alike), Batch(axes, size)) if each.axes or each.lists)


@dataclass
class BatchFinder:
    dimensions: Dimensions[Resized]
    markers: Collection[str]
    refusal: str = ""  # why the likeliest guess did not run
    lost: Samples | None = None  # a size at which the likeliest guess crashed or hung
    has_run: bool = False

    def _with_outputs(self, guess: Batch) -> Batch | None:
        """By two runs, at sizes that no dimension of the inputs has."""
        subject, runs = self.dimensions.subject, {}
        sizes = (size for size in count(2) if size not in sizes_in(subject) - {guess.size})
        for size in islice(sizes, MAX_SIZES_TRIED):
            variant = Samples(guess, tuple(range(size)), tuple(training_modules(subject)))
            if not (seen := self.dimensions.run(variant)).error:
                runs[size] = {ref.path: form.shape for ref, form in seen.forms.items() if ref.kind == "output"}
            elif not (self.refusal or self.has_run):
                self.refusal = f"at batch {size} it {'' if seen.is_lost else 'raises '}{seen.error}"
                self.lost = variant if seen.is_lost else None
            if len(runs) == 2:
                break
        else:
            return None
        self.has_run = True
        (small, few), (large, many) = runs.items()
        outputs = []
        for path, shape in few.items():
            pairs = enumerate(zip(shape, many.get(path, ()), strict=False))
            dims = tuple(dim for dim, sizes in pairs if sizes == (small, large))
            if dims and len(shape) == len(many[path]):
                outputs.append((path, dims, len(shape)))
        lists = tuple(outer for outer in seen.lists if (_length(outer, few), _length(outer, many)) == (small, large))
        outputs = [each for each in outputs if all(_index_in(outer, each[0]) is None for outer in lists)]
        return replace(guess, outputs=tuple(outputs), output_lists=lists) if outputs or lists else None

    def candidates(self, dim: int) -> Iterator[Batch]:
        """Those that give a result with the batch in the same place, or failing that, anywhere."""
        elsewhere, has_found = [], False
        for batch in filter(None, map(self._with_outputs, dict.fromkeys(self._in_order(dim)))):
            is_marked = any(axis.path in self.markers for axis in batch.axes)
            if is_marked or batch.output_lists or any(dim in dims for _, dims, _ in batch.outputs):
                has_found = True
                yield batch
            else:
                elsewhere.append(batch)
        yield from () if has_found else elsewhere[:1]

    def _in_order(self, dim: int) -> list[Batch]:
        """A list by itself comes last, since it may as well hold sizes or options."""
        return sorted(guessed_batches(self.dimensions.subject, dim, self.markers), key=lambda batch: not batch.axes)
