"""The reference or the candidate on one input, as a variant."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelscope.call.call import Call, Sides
from kernelscope.call.dispatch import Allocations
from kernelscope.call.subject import Subject
from kernelscope.checks.layouts.catalogue import AS_GIVEN, CONTIGUOUS, LAYOUTS
from kernelscope.engine.compare import Errors
from kernelscope.engine.dimensions.resizing import Axes, Cut, Resized, resized
from kernelscope.engine.judge import Judge
from kernelscope.engine.observation import Observation, workable
from kernelscope.engine.observe import folded
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Verdict
from kernelscope.errors import describe_exception
from kernelscope.rewrite import accuracy
from kernelscope.rewrite.matching import Match
from kernelscope.rewrite.values import changed, drawn_like, generator_for, nudged

# A recording keeps a weight's gradient, and each module's output, as this many sums. The number is a prime.
RECORDED_SUMS = 2039

# In the place of a 1.0. It is a valid scale, temperature and probability.
OTHER_FACTOR = 0.75

Family = Literal["example", "sizes", "values", "layout", "dtype", "history", "probe"]
History = Literal["", "after another call", "before another call"]

T = TypeVar("T")


@dataclass(frozen=True)
class Terms:
    """What holds for every variant of one comparison."""

    match: Match = Match()  # noqa: RUF009
    data: tuple[str, ...] = ()  # the arguments that may hold any numbers
    arguments: tuple[str, ...] = ()
    tolerance: float = 0
    positions: tuple[str, ...] = ()  # the arguments that count up
    in_runs: tuple[str, ...] = ()  # the masks of padding, in which repeating a row would make holes
    is_recorded: bool = False
    padding: Mapping[str, Tensor] = field(default_factory=dict, compare=False)  # each attention mask, by its path
    example: tuple[tuple[Ref, float, float], ...] = ()  # each value's unit and eps on the user's own inputs


@dataclass(frozen=True)
class Side(Resized):
    """`change` and `layout` apply to the tensors at the paths `within`, and a layout without any to incoming gradients.

    A `probe` only finds out which sizes the reference takes, and a `nudge` or a `seed` what a difference means.
    """

    terms: Terms = field(default=Terms(), repr=False)
    is_candidate: bool = False
    family: Family = "example"
    label: str = AS_GIVEN
    is_shrunk: bool = False
    sizes: tuple[Cut, ...] = ()  # of every dimension that is free
    resized_axes: Axes = ()  # the dimension that this variant is about
    change: str = ""
    layout: str = ""
    within: tuple[str, ...] = ()
    dtypes: tuple[torch.dtype, torch.dtype] | None = None  # the example's, and the one that takes its place
    factor_at: int | str | None = (
        None  # the place or the keyword of a 1.0 among the arguments, which gets another value
    )
    history: History = ""
    other_size: Cut | None = None  # of that other call, which otherwise has other values
    is_forward_only: bool = False
    nudge: int = 0
    seed: int = 0

    @property
    def name(self) -> str:
        return f"{self.label}, shrunk" if self.is_shrunk else self.label

    @property
    def is_example(self) -> bool:
        return self.family == "example" and not self.is_shrunk

    @property
    def differentiates(self) -> bool:
        return not self.is_forward_only

    @property
    def observes_sharing(self) -> bool:  # type: ignore[override]
        """Whether `reshape` or `contiguous` copies depends on the strides, so it counts only in the example."""
        return self.is_example

    @property
    def repeats_indices(self) -> bool:
        """Whole numbers are repeated to fill a longer tensor."""
        return self.family == "sizes"

    def settings(self) -> AbstractContextManager[Any]:
        """torch's fused attention reads beyond keys and values whose lengths differ, where its plain one raises."""
        return sdpa_kernel(SDPBackend.MATH) if self.family == "probe" else nullcontext()

    def reference(self) -> Self:
        return replace(self, is_candidate=False)

    def at(self, axes: Axes, size: int) -> Self:
        others = (Cut(tuple(axis for axis in cut.axes if axis not in axes), cut.size) for cut in self.sizes)
        return replace(self, sizes=tuple(sorted([*(cut for cut in others if cut.axes), Cut(axes, size)], key=repr)))

    def simpler(self) -> Iterator[Self]:
        shrunk = replace(self, is_shrunk=True)
        for cut in self.sizes:
            steps = (cut.size - (cut.size >> halvings) for halvings in range(1, cut.size.bit_length()))
            yield from (shrunk.at(cut.axes, size) for size in dict.fromkeys([1, 2, *steps]) if size < cut.size)

    def _resized(self, path: str, values: Tensor) -> Tensor:
        sizes = {dim: cut.size for cut in self.sizes for own, dim in cut.axes if own == path}
        shape = [sizes.get(dim, size) for dim, size in enumerate(values.shape)]
        if path in self.terms.data and any(size > values.shape[dim] for dim, size in sizes.items()):
            return drawn_like(values, shape, generator_for(f"the size of {path}"))
        if path in self.terms.in_runs and shape[-1] > values.shape[-1]:
            values = values[..., torch.arange(shape[-1], device=values.device).clamp(max=values.shape[-1] - 1)]
        for dim, size in sizes.items():
            values = values if size == values.shape[dim] else resized(values, dim, size)
        if sizes and path in self.terms.positions:
            return values[..., :1] + torch.arange(shape[-1], dtype=values.dtype, device=values.device)
        return values

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        path = self.terms.match.to_reference.get(ref.path, ref.path)
        if ref.kind == "incoming":  # two outputs of one shape must not get the same
            noise = torch.randn(values.shape, dtype=values.dtype, device="cpu", generator=generator_for(path))
            return self.without_padding(noise)
        values = self._resized(path, values)
        if self.change and path in self.within:
            values = changed(values, self.change, generator_for(path))
        if self.dtypes and values.dtype == self.dtypes[0]:
            values = values.to(self.dtypes[1])
        if self.nudge and path in self.terms.data:
            return nudged(values, self.nudge > 0, generator_for(f"nudge {abs(self.nudge)} to {path}"))
        return values

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry | None:
        """Between guard bands, which show a read or a write beyond a tensor's end."""
        if self.family == "example" or (ref.kind == "tensor" and ref.path not in self.terms.arguments):
            return None
        is_laid_out = ref.path in self.within if self.within else ref.kind == "incoming"
        if is_laid_out and self.layout not in ("", CONTIGUOUS):
            return next(each for each in LAYOUTS if each.name == self.layout).geometry(shape) or contiguous(shape)
        return contiguous(shape)

    def guards_new_memory(self, subject: Subject) -> bool:
        """A store without its mask writes beyond the kernel's own output. Guarded memory cannot grow."""
        names = subject.behavior.op_names
        allocates = any(map(Allocations.NAMES.match, names)) and not any("resize" in name for name in names)
        return allocates and self.is_candidate and self.family == "sizes" and not subject.is_compiled

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        sides = call.fn
        assert isinstance(sides, Sides)
        fn = sides.candidate if self.is_candidate or sides.reference is None else sides.reference
        for own, other in self.terms.match.operands if self.is_candidate and self.terms.match.lends_weights else ():
            if own != other:  # the run's end gives it back its own memory
                subject.operands[own].holder.data = subject.operands[other].holder.data.clone()
        call = replace(call, fn=fn).with_values({} if self.factor_at is None else {self.factor_at: OTHER_FACTOR})
        if self.seed:
            return partial(call.seeded, self.seed)
        if self.history == "before another call":
            return partial(_before_another, call)
        if self.other_size:
            dims = {(self.of(subject.operands[path]).shape, dim) for path, dim in self.other_size.axes}
            return partial(_after_another_size, call, dims, self.other_size.size)
        return partial(_after_other_values, call) if self.history else call

    def without_padding(self, value: Tensor) -> Tensor:
        """With zeros for the features of padded tokens, which each kind of attention fills in its own way."""
        masks = (self.values(Ref("tensor", path), mask) for path, mask in self.terms.padding.items())
        fitting = [mask.to(value.device) == 0 for mask in masks if value.ndim == 3 and mask.shape == value.shape[:2]]
        return value.masked_fill(torch.stack(fitting).all(0)[..., None], 0) if fitting else value

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        value = self.without_padding(value) if ref.kind == "output" else value
        if self.terms.is_recorded and ref.kind != "output" and ref.path not in self.terms.arguments:
            return folded(value, RECORDED_SUMS)
        return loosened(value) if self.terms.tolerance else value

    def translated(self, seen: Observation) -> Observation:
        match = self.terms.match

        def renamed(known: dict[Ref, T]) -> dict[Ref, T]:
            kept = ((ref, each) for ref, each in known.items() if not seen.is_in_a_cache(ref))
            return {new: each for ref, each in kept if (new := match.translated(ref, self.is_candidate))}

        shared = {(match.to_reference.get(a, a), match.to_reference.get(b, b)) for a, b in seen.shared}
        fields: dict[str, Any] = {
            name: renamed(getattr(seen, name)) for name in ("values", "forms", "kinds", "steps", "rounding", "incoming")
        }
        return replace(seen, shared=frozenset(shared), rounds_bytes=False, **fields)

    def closer_look(self, judge: Judge[Any], errors: Errors) -> Verdict:
        return accuracy.verdict(judge, self, errors)


def loosened(value: Tensor) -> Tensor:
    """For a lossy rewrite, which may return a narrower float, or an image that is a level off."""
    return value.float() if value.dtype in (torch.uint8, torch.int8) else workable(value)


class OtherCallFails(Exception):
    """The call that only prepares or follows the one that is judged has refused its input."""


def _make_other(call: Call) -> None:
    try:
        call()
    except Exception as error:
        raise OtherCallFails(describe_exception(error)) from None


def _other_values(call: Call) -> Callable[[Tensor], Tensor]:
    """Whole numbers change places only where there is nothing else to change, since their order may matter."""
    has_floats = any(tensor.is_floating_point() for tensor in call.tensors())

    def other(tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        return tensor.roll(1) / 2 if tensor.is_floating_point() else tensor.clone() if has_floats else tensor.roll(1)

    return other


def _before_another(call: Call) -> Any:
    """The later call may overwrite the result, or what was kept for the backward pass."""
    later, output = call.map_tensors(_other_values(call)), call()
    _make_other(later)
    return output


def _after_other_values(call: Call) -> Any:
    """In the same memory, as in a loop that fills one buffer, so that a cache keyed by the address is found out."""
    tensors, other = call.tensors(), _other_values(call)
    before = [tensor.detach().clone() for tensor in tensors]
    with torch.no_grad():
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(other(values))
        _make_other(call)
        for tensor, values in zip(tensors, before, strict=True):
            tensor.copy_(values)
    return call()


def _after_another_size(call: Call, dims: set[tuple[torch.Size, int]], size: int) -> Any:
    def other(tensor: Tensor) -> Tensor:
        values = tensor.detach().clone()
        for dim in (dim for shape, dim in dims if shape == tensor.shape):
            values = resized(values, dim, size)
        return values

    with torch.no_grad():
        _make_other(call.map_tensors(other))
    return call()
