"""Where a function or a module looks as if it could run in pieces. This only nominates: the judge decides."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_dense, is_inexact
from kernelscope.engine.compare import distance, magnitude
from kernelscope.engine.dimensions.resizing import resized
from kernelscope.engine.examination import Examination
from kernelscope.engine.judge import slight
from kernelscope.errors import describe_exception
from kernelscope.measure.memory import is_out_of_memory
from kernelscope.optimize.mixing import summing_op
from kernelscope.plans import edits, pieces
from kernelscope.plans.models import Part, parts_of, pattern_of
from kernelscope.plans.plan import IN_PIECES, Step
from kernelscope.profile.changed_call import Bench, Change, Changed
from kernelscope.quantities import plural
from kernelscope.results.values import Named

BATCH = "batch"

# A trial takes this many samples of a batch, and up to this many tokens or rows of pixels.
SAMPLES, ITEMS = 5, 256

# Beyond this share of the items, an output that depends on its neighbours is taken to depend on all.
MAX_OVERLAP_SHARE = 1 / 4


class CannotSplit(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Split:
    """The arguments of `pieces.split`, and the length that was met."""

    inputs: tuple[tuple[str, int | None], ...]
    outputs: tuple[int | None, ...]
    length: int
    overlap: int = 0
    shared: tuple[str, ...] = ()

    @property
    def dim(self) -> int:
        return next(dim for _, dim in self.inputs if dim is not None)

    @property
    def sizes(self) -> list[int]:
        """Powers of two, which keep the pieces in step with any stride, the largest first."""
        powers = [2**power for power in reversed(range((self.length - 1).bit_length()))]
        return [size for size in powers if size >= self.overlap and size + self.overlap < self.length]

    def settings(self, size: int) -> dict[str, Any]:
        optional = {name: value for name, value in (("overlap", self.overlap), ("shared", list(self.shared))) if value}
        return {"size": size, "inputs": dict(self.inputs), "outputs": list(self.outputs), **optional}

    def change(self, size: int) -> Change:
        return Change(f"batches of {size:,}", BATCH, (Step(pieces.split, **self.settings(size)),))


@dataclass(frozen=True)
class ModuleGroup:
    """Modules of one kind that split alike."""

    model: Named
    paths: tuple[str, ...]
    split: Split

    @property
    def names(self) -> list[str]:
        return [f"{self.model.name}.{path}".rstrip(".") for path in self.paths]

    def holds(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{name}.") for name in self.names)

    def change(self, size: int) -> Change:
        what = f"{pattern_of(self.names[0])} ({plural(len(self.paths), 'module')})" if self.paths[1:] else self.names[0]
        step = Step(edits.split_modules, model=self.model, names=list(self.paths), **self.split.settings(size))
        return Change(f"{what} in pieces of {size:,} along dimension {self.split.dim}", self.names[0], (step,))


def output_dims(large: list[Any], small: list[Any], many: int, few: int) -> tuple[int | None, ...]:
    """For each output, the dimension that has grown as the input did. None is for an output that has not grown."""
    dims = []
    for one, other in zip(large, small, strict=True):
        if one is not None and not is_dense(one):
            raise CannotSplit(f"it returns a {type(one).__name__}, whose pieces cannot be joined.")
        pairs = [] if one is None else list(zip(one.shape, other.shape, strict=True))
        grown = [dim for dim, (a, b) in enumerate(pairs) if a != b]
        if grown[1:] or any(pairs[dim][0] % many or pairs[dim][0] * few != pairs[dim][1] * many for dim in grown):
            raise CannotSplit("an output does not grow in step with the input.")
        dims.append(grown[0] if grown else None)
    return tuple(dims)


class _Pieces:
    def __init__(self, call: Call, dim: int, paths: Collection[str], count: int) -> None:
        self.fn, self.dim, self.paths, self.count = call.fn, dim, paths, count
        self.given, self.rebuild = pieces.by_path(call.args, call.kwargs)

    def run(
        self, fn: Callable[..., Any], count: int, on_cut: Callable[[list[Tensor]], None] = lambda cut: None
    ) -> list[Any]:
        cut = {path: resized(self.given[path], self.dim, count) for path in self.paths}
        on_cut(list(cut.values()))
        versions = [tensor._version for tensor in cut.values()]
        args, kwargs = self.rebuild(cut)
        output: list[Any] = pytree.tree_leaves(fn(*args, **kwargs))
        if versions != [tensor._version for tensor in cut.values()]:
            raise CannotSplit("it writes to its input.")
        return output

    def spoil(self, place: int, cut: list[Tensor]) -> None:
        for tensor in filter(is_inexact, cut):
            tensor.select(self.dim, place).fill_(torch.nan)

    def reach(self, whole: list[Any], dims: tuple[int | None, ...]) -> int:
        """How far along the dimension one item is felt. A NaN shows that where the values would hide it."""
        reach = 0
        for place in (self.count // 2 - 1, self.count // 2):
            with suppress(RuntimeError, ValueError, AssertionError):  # it may refuse a NaN
                outputs = self.run(self.fn, self.count, partial(self.spoil, place))
                for spoilt, clean, dim in zip(outputs, whole, dims, strict=True):
                    if dim is not None:
                        is_hit = (spoilt.isnan() & ~clean.isnan()).movedim(dim, 0).reshape(self.count, -1).any(1)
                        reach = max([reach, *(abs(index - place) for index in is_hit.nonzero().flatten().tolist())])
        return reach

    def split(self) -> Split:
        few = self.count // 2
        whole = self.run(self.fn, self.count)
        dims = output_dims(whole, self.run(self.fn, few), self.count, few)
        has_a_fixed_output = any(dim is None and each is not None for dim, each in zip(dims, whole, strict=True))
        if has_a_fixed_output or all(dim is None for dim in dims):
            raise CannotSplit("it returns something that is no answer for one sample, such as a mean loss.")
        reach = self.reach(whole, dims)
        overlap = 2 ** reach.bit_length() if reach else 0
        inputs = [
            (path, self.dim if path in self.paths else None) for path, x in self.given.items() if torch.is_tensor(x)
        ]
        shared = tuple(path for path, _ in inputs if self.given[path].shape[self.dim : self.dim + 1] == (1,))
        split = Split(tuple(inputs), dims, self.given[next(iter(self.paths))].shape[self.dim], overlap, shared)
        if overlap > (MAX_OVERLAP_SHARE * self.count if self.dim else 0) or not all(
            map(agree, self.run(pieces.split(self.fn, **split.settings(few)), self.count), whole)
        ):
            raise CannotSplit("the answer for one item depends on the others, or on random numbers.")
        if site := summing_op(partial(self.run, self.fn), few, self.count, lambda got: all(map(agree, got, whole))):
            raise CannotSplit(f"{site} looks at all items at once, so on other values they may affect each other.")
        return split


def agree(value: Tensor | None, expected: Tensor | None) -> bool:
    if value is None or expected is None:
        return value is expected
    size = magnitude(expected) if is_inexact(expected) else 0
    return distance(value, expected, size) <= (slight(torch.finfo(expected.dtype).eps) * size if size else 0)


def _is_list_of_items(argument: Any, dim: int, length: int) -> bool:
    if isinstance(argument, numpy.ndarray):
        return length in argument.shape[: dim + 1]
    is_as_long = isinstance(argument, list | tuple) and len(argument) == length
    return is_as_long and not all(is_dense(each) and each.shape[dim : dim + 1] == (length,) for each in argument)


def split_along(call: Call, dim: int) -> Split:
    """One argument may have the same length by chance, so the first alone is tried as well."""
    given = pieces.by_path(call.args, call.kwargs)[0]
    lengths = {path: x.shape[dim] for path, x in given.items() if is_dense(x) and x.ndim > dim}
    if (length := next(iter(lengths.values()), 0)) < (4 if dim else 2):
        raise CannotSplit("its first argument is no batch of two or more.")
    if any(_is_list_of_items(argument, dim, length) for argument in (*call.args, *call.kwargs.values())):
        raise CannotSplit("a list or an array has an entry for each item, and only tensors are cut.")
    count = min(2 ** (length.bit_length() - 1), ITEMS) if dim else min(length, SAMPLES)
    paths, reasons = tuple(path for path in lengths if lengths[path] == length), []
    for chosen in dict.fromkeys([paths, paths[:-1] or paths, paths[:1]]):
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):
                return _Pieces(call, dim, chosen, count).split()
        except CannotSplit as reason:
            reasons.append(str(reason))
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reasons.append(f"on fewer items it raises {describe_exception(error)}")
    raise CannotSplit(reasons[0])


def _with_a_second_sample(tensor: Tensor) -> Tensor:
    return torch.cat([tensor, tensor.roll(1, -1)]) if tensor.shape[:1] == (1,) else tensor


def find_batch(subject: Subject, *, of_one: bool = False) -> Split | str:
    """How the whole call splits along dimension 0, or why it does not. A batch `of_one` is first given a second."""
    if subject.behavior.accumulates:
        return "a training step has no answer for one sample."
    with subject.fresh(exactly=True) as fresh:
        try:
            return split_along(fresh.call.map_tensors(_with_a_second_sample) if of_one else fresh.call, 0)
        except CannotSplit as reason:
            return str(reason)


def _splits(call: Call) -> Iterator[Split]:
    leaves = pytree.tree_leaves((call.args, call.kwargs))
    is_plain = all(is_dense(leaf) or isinstance(leaf, int | float | str | None) for leaf in leaves)  # no cache
    for dim in range(next((leaf.ndim for leaf in leaves if is_dense(leaf)), 0) if is_plain else 0):
        with suppress(CannotSplit):
            if (split := split_along(call, dim)).sizes:
                yield split


class _Finder:
    """Tries each module as the call reaches it, unless it lies inside one that splits."""

    def __init__(self) -> None:
        self.found: dict[tuple[Named, str, Split], dict[str, None]] = {}
        self._known: dict[object, Split | None] = {}
        self._is_trying, self._inside = False, list[nn.Module]()

    def before(self, part: Part, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_trying or self._inside:
            return
        call = Call(module.forward, args, kwargs)
        key = part.model, pattern_of(part.path), repr(module), *(tensor.shape for tensor in call.tensors())
        if key not in self._known:
            self._is_trying = True
            try:
                self._known[key] = max(_splits(call), key=lambda s: s.length / (1 + s.overlap), default=None)
            finally:
                self._is_trying = False
        if split := self._known[key]:
            self.found.setdefault((part.model, pattern_of(part.path), split), {})[part.path] = None
            self._inside.append(module)

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._is_trying and self._inside[-1:] == [module]:
            self._inside.pop()


def find_groups(subject: Subject, changed: Changed, known: Collection[str]) -> list[ModuleGroup]:
    """The outermost modules that split, under these changes and besides the `known`. One layer would gain nothing."""
    finder = _Finder()
    with Bench(subject) as bench, ExitStack() as hooks:
        run = bench.prepare(changed)
        for part in parts_of(subject.reached):
            if part.name not in known and any(True for _ in part.module.children()):
                before = partial(finder.before, part)
                hooks.enter_context(part.module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(part.module.register_forward_hook(finder.after))
        run()
    groups, taken = [], set[tuple[Named, str]]()
    for (model, _, split), paths in finder.found.items():  # a module that is called in two ways follows the first
        if own := tuple(path for path in paths if (model, path) not in taken):
            groups.append(ModuleGroup(model, own, split))
            taken |= {(model, path) for path in own}
    return groups


def why_not_split(examination: Examination, changed: Changed) -> str:
    """For a plan that was not found here: whether each of its splits would be."""
    subject, run = examination.subject, examination.runner.run
    for step in changed.plan:
        if step.kind == "split_modules":
            model, names = step.settings["model"], set(step.settings["names"])
            others = [part.name for part in parts_of(subject.reached) if part.model != model or part.path not in names]
            groups = run(partial(find_groups, subject, Changed(), others)).value or []
            if not any(names.intersection(group.paths) for group in groups):
                return "its modules cannot be split"
        elif step.kind in IN_PIECES and not isinstance(found := run(partial(find_batch, subject)).value, Split):
            return found or "the call cannot be split"
    return ""
