"""Are the values that an empty input gives written, and right where they are defined? For a probe's own process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact, same, widened
from kernelscope.checks.empty.dimensions import Dimension
from kernelscope.checks.empty.sizes import BACKWARD, FORWARD, Resized, inputs, results
from kernelscope.checks.empty.verdict import EmptyVerdict
from kernelscope.engine.compare import distance, magnitude
from kernelscope.engine.judge import slight
from kernelscope.engine.observation import Observation, workable
from kernelscope.engine.observe import FILLS, observe
from kernelscope.engine.variant import Ref
from kernelscope.measure.devices import CPU
from kernelscope.measure.heap import fill_new_memory

# The values that a sum, a norm or a product is not changed by.
NEUTRAL = (0, 1)

# Multiples of a slight difference: two results are surely the same below the one, and clearly differ above the other.
SURELY, CLEARLY = 0.1, 10

Values = Mapping[Ref, Tensor]


def can_see_unwritten(device: torch.device) -> bool:
    fill_new_memory(FILLS[0])
    try:
        return device == CPU and bool((torch.empty(4096, dtype=torch.uint8, device=CPU) == FILLS[0]).all())
    finally:
        fill_new_memory(None)


def _finite(tensor: Tensor) -> bool:
    return bool(workable(tensor).isfinite().all())


def _has_nan(tensor: Tensor) -> bool:
    return is_inexact(tensor) and bool(workable(tensor).isnan().any())


def _close(a: Tensor | None, b: Tensor | None, like: Tensor, factor: float = 1) -> bool:
    """On the scale of `like`. Whatever is missing or not finite is close to nothing."""
    if a is None or b is None or not a.shape == b.shape == like.shape or not (_finite(a) and _finite(b)):
        return False
    share = factor * slight(torch.finfo(like.dtype).eps) if is_inexact(like) else 0
    return distance(widened(a), widened(b), 0) <= share * magnitude(widened(like))


def _agree(a: Tensor, b: Tensor) -> bool:
    return same(a, b) or _close(a, b, a)


@contextmanager
def _torch_fills_new_memory() -> Iterator[None]:
    """It reaches the small blocks that glibc may miss."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])


class _Values:
    def __init__(self, subject: Subject, usual: Resized, dimension: Dimension, backward: bool) -> None:
        self.subject, self.usual, self.dimension = subject, usual, dimension
        self.options = replace(BACKWARD if backward else FORWARD, fill=FILLS[1])
        self.empty = usual.at(dimension.axes, 0)
        self._runs: dict[Resized, Observation] = {}

    def run(self, variant: Resized) -> Observation:
        """Of a model's weights and state, only what is not finite is kept."""
        if variant not in self._runs:
            seen = observe(self.subject, variant, self.options)
            returned = results(self.subject, seen)
            kept = {ref: value for ref, value in seen.values.items() if ref in returned or not _finite(value)}
            self._runs[variant] = replace(seen, values=kept)
        return self._runs[variant]

    @cached_property
    def given(self) -> Values:
        return self.run(self.usual).values

    @cached_property
    def doubled(self) -> Values:
        return self.run(self.usual.at(self.dimension.axes, 2 * self.dimension.size)).values

    def uniform(self, value: int, *, appended: bool, times: int = 1) -> Values:
        """The results when every row holds this value, or when such rows follow the given ones."""
        size, axes = self.dimension.size, self.dimension.axes
        # Integers beside floats are indices or labels, and stay as they are.
        filled = tuple(axis for axis in axes if is_inexact(self.subject.operands[axis.path].values)) or axes
        start = size if appended else 0
        return self.run(
            replace(self.usual.at(axes, start + size * times), filled=filled, fill=value, fill_from=start)
        ).values

    def marked(self, variant: Resized) -> Values:
        """A run in which new memory holds something else."""
        return observe(
            self.subject, variant, replace(self.options, fill=FILLS[0], around=_torch_fills_new_memory)
        ).values

    def unwritten(self, seen: Observation, refs: Sequence[Ref]) -> EmptyVerdict | None:
        other = self.marked(self.empty)
        refs = [ref for ref in refs if ref in other and not _agree(seen.values[ref], other[ref])]
        if not refs:
            return None
        usual = self.marked(self.usual)
        for ref in refs:
            if ref in usual and ref in self.given and _agree(self.given[ref], usual[ref]):
                return EmptyVerdict("wrong", "holds memory that was never written", "unwritten", ref)
        name = refs[0].name(self.subject)
        return EmptyVerdict("untested", f"{name} differs between two runs at any size, so its values prove nothing.")

    def passes_through(self, value: Tensor) -> bool:
        """With no indices, nothing is addressed, and an argument may rightly come back as it was."""
        indexed = any(not is_inexact(self.subject.operands[axis.path].values) for axis in self.dimension.axes)
        return indexed and any(same(value, self.empty.of(operand)) for operand in inputs(self.subject))

    def against_neutral(self, ref: Ref, value: Tensor) -> EmptyVerdict | None:
        """If rows of zeros change nothing while more rows do, then no rows must give what zeros alone give."""
        if not self.dimension.other:
            return None
        if ref.is_gradient and _close(value, self.uniform(0, appended=False).get(ref), value):
            return None
        usual = self.given.get(ref)
        if usual is None or usual.shape != value.shape or not _finite(usual) or not usual.any():
            return None
        if self.passes_through(value):
            return None
        if ref not in self.doubled or _close(usual, self.doubled[ref], usual, CLEARLY):
            return None  # a mean or a maximum, which nothing has
        for neutral in NEUTRAL:
            expected = self.uniform(neutral, appended=False).get(ref)
            if expected is None or expected.shape != value.shape or not _finite(expected):
                continue
            if not _close(usual, self.uniform(neutral, appended=True).get(ref), usual, SURELY):
                continue
            if _close(value, expected, expected, CLEARLY) or _close(value, expected, usual, SURELY):
                return None
            if not _close(expected, self.uniform(neutral, appended=False, times=2).get(ref), expected):
                continue  # such rows do count, and the given ones merely drowned them out
            if ref.is_gradient and _close(usual, 0 * usual, expected):
                continue  # a gradient that has vanished, as behind a saturated softmax, shows nothing
            if not _finite(value):
                return EmptyVerdict("wrong", "is not finite, though an empty sum or product is finite", "nan", ref)
            error = distance(widened(value), widened(expected), 0)
            return EmptyVerdict("wrong", f"is off by {error:.2g} from an empty sum or product", "value", ref, neutral)
        if not _finite(value) and _close(2 * widened(usual), self.doubled[ref], usual, SURELY):
            return EmptyVerdict("wrong", "is not finite, though it is a sum, and an empty sum is 0", "nan", ref)
        return None

    def gradient(self, seen: Observation, ref: Ref) -> EmptyVerdict | None:
        value, sources = seen.values[ref], [seen.values[Ref("output", source.path)] for source in seen.incoming]
        if not any(source.numel() for source in sources):
            if not value.any():
                return None
            if not _finite(value):
                return EmptyVerdict("wrong", "is not finite, though an empty output makes it 0", "nan", ref)
            return EmptyVerdict("wrong", "is not 0, though the output is empty", "value", ref)
        if not all(map(_finite, sources)):
            return None
        # A square root has no derivative at 0, whether that is a sum of zeros or of nothing.
        if not _finite(value) and self.dimension.other:
            others = (self.given, self.uniform(0, appended=False))
            if all(_finite(other.get(ref, value)) for other in others):
                return EmptyVerdict("wrong", "is not finite, though the output is finite", "nan", ref)
        return self.against_neutral(ref, value)

    def undefined(self, seen: Observation, refs: Sequence[Ref]) -> EmptyVerdict:
        """NaN that no rule forbids is still worth a word, if one item gives a number."""
        nan = [ref for ref in refs if _has_nan(seen.values[ref])]
        if nan and self.dimension.other:
            on_one = self.run(self.usual.at(self.dimension.axes, 1))
            for ref in nan:
                if ref in on_one.forms and not (ref in on_one.values and _has_nan(on_one.values[ref])):
                    return EmptyVerdict("undefined", "is NaN", where=ref, works_on_one=True)
        return EmptyVerdict("ok" if all(_finite(seen.values[ref]) for ref in refs) else "undefined")


def judge_values(subject: Subject, usual: Resized, dimension: Dimension, backward: bool) -> EmptyVerdict:
    """Of the outputs and what was written, or with `backward` of the gradients."""
    values = _Values(subject, usual, dimension, backward)
    seen = values.run(values.empty)
    if seen.error:
        return EmptyVerdict("untested", f"it raised in one run out of two: {seen.error}")
    refs = [ref for ref, value in seen.values.items() if value.numel() and (ref.kind == "gradient") == backward]
    returned = [ref for ref in results(subject, seen) if ref in refs]
    tensors = [ref for ref in returned if ref not in seen.numbers]
    if tensors and (verdict := values.unwritten(seen, tensors)):
        return verdict
    for ref in returned:
        verdict = values.gradient(seen, ref) if backward else values.against_neutral(ref, seen.values[ref])
        if verdict:
            return verdict
    return values.undefined(seen, refs)
