"""Are the values that an empty input gives written, and right where they are defined? For a probe's own process."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, same, widened
from kernelscope.checks.empty.variants import WORKS_ON_ONE, Emptied, wrong
from kernelscope.engine.compare import distance, magnitude
from kernelscope.engine.dimensions.finder import Dimension, inputs, results
from kernelscope.engine.judge import slight
from kernelscope.engine.observation import Observation, has_nan, is_finite
from kernelscope.engine.observe import BACKWARD, FILLS, FORWARD, observe
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Difference, Verdict, not_judged
from kernelscope.results.ledger import Reason

# The values that a sum, a norm or a product is not changed by.
NEUTRAL = (0, 1)

# Multiples of a slight difference: two results are surely the same below the one, and clearly differ above the other.
SURELY, CLEARLY = 0.1, 10

Values = Mapping[Ref, Tensor]


def _close(a: Tensor | None, b: Tensor | None, like: Tensor, factor: float = 1) -> bool:
    """On the scale of `like`. Whatever is missing or not finite is close to nothing."""
    if a is None or b is None or not a.shape == b.shape == like.shape or not (is_finite(a) and is_finite(b)):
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
    def __init__(self, subject: Subject, usual: Emptied, dimension: Dimension, backward: bool) -> None:
        self.subject, self.usual, self.dimension = subject, usual, dimension
        self.options = replace(BACKWARD if backward else FORWARD, fill=FILLS[1])
        self.empty = usual.at(dimension.axes, 0)
        self._runs: dict[Emptied, Observation] = {}

    def run(self, variant: Emptied) -> Observation:
        """Of a model's weights and state, only what is not finite is kept."""
        if variant not in self._runs:
            seen = observe(self.subject, variant, self.options)
            returned = results(self.subject, seen)
            kept = {ref: value for ref, value in seen.values.items() if ref in returned or not is_finite(value)}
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

    def marked(self, variant: Emptied) -> Values:
        """A run in which new memory holds something else."""
        return observe(
            self.subject, variant, replace(self.options, fill=FILLS[0], around=_torch_fills_new_memory)
        ).values

    def unwritten(self, seen: Observation, refs: Sequence[Ref]) -> Verdict | None:
        other = self.marked(self.empty)
        refs = [ref for ref in refs if ref in other and not _agree(seen.values[ref], other[ref])]
        if not refs:
            return None
        usual = self.marked(self.usual)
        for ref in refs:
            if ref in usual and ref in self.given and _agree(self.given[ref], usual[ref]):
                return wrong(ref, "holds memory that was never written", "unwritten")
        name = refs[0].name(self.subject)
        return not_judged(
            Reason.DOES_NOT_REPEAT, f"{name} differs between two runs at any size, so its values prove nothing."
        )

    def passes_through(self, value: Tensor) -> bool:
        """With no indices, nothing is addressed, and an argument may rightly come back as it was."""
        indexed = any(not is_inexact(self.subject.operands[axis.path].values) for axis in self.dimension.axes)
        return indexed and any(same(value, self.empty.of(operand)) for operand in inputs(self.subject))

    def against_neutral(self, ref: Ref, value: Tensor) -> Verdict | None:
        """If rows of zeros change nothing while more rows do, then no rows must give what zeros alone give."""
        if not self.dimension.other:
            return None
        if ref.is_gradient and _close(value, self.uniform(0, appended=False).get(ref), value):
            return None
        usual = self.given.get(ref)
        if usual is None or usual.shape != value.shape or not is_finite(usual) or not usual.any():
            return None
        if self.passes_through(value):
            return None
        if ref not in self.doubled or _close(usual, self.doubled[ref], usual, CLEARLY):
            return None  # a mean or a maximum, which nothing has
        for neutral in NEUTRAL:
            expected = self.uniform(neutral, appended=False).get(ref)
            if expected is None or expected.shape != value.shape or not is_finite(expected):
                continue
            if not _close(usual, self.uniform(neutral, appended=True).get(ref), usual, SURELY):
                continue
            if _close(value, expected, expected, CLEARLY) or _close(value, expected, usual, SURELY):
                return None
            if not _close(expected, self.uniform(neutral, appended=False, times=2).get(ref), expected):
                continue  # such rows do count, and the given ones merely drowned them out
            if ref.is_gradient and _close(usual, 0 * usual, expected):
                continue  # a gradient that has vanished, as behind a saturated softmax, shows nothing
            if not is_finite(value):
                return wrong(ref, "is not finite, though an empty sum or product is finite", "nan")
            error = distance(widened(value), widened(expected), 0)
            return wrong(ref, f"is off by {error:.2g} from an empty sum or product", "value", neutral)
        if not is_finite(value) and _close(2 * widened(usual), self.doubled[ref], usual, SURELY):
            return wrong(ref, "is not finite, though it is a sum, and an empty sum is 0", "nan")
        return None

    def gradient(self, seen: Observation, ref: Ref) -> Verdict | None:
        outputs = [Ref("output", source.path) for source in seen.incoming]
        value, sources = seen.values[ref], [seen.values[each] for each in outputs if each in seen.values]
        if not any(source.numel() for source in sources):
            if not value.any():
                return None
            if not is_finite(value):
                return wrong(ref, "is not finite, though an empty output makes it 0", "nan")
            return wrong(ref, "is not 0, though the output is empty", "value")
        if not all(map(is_finite, sources)):
            return None
        # A square root has no derivative at 0, whether that is a sum of zeros or of nothing.
        if not is_finite(value) and self.dimension.other:
            others = (self.given, self.uniform(0, appended=False))
            if all(is_finite(other.get(ref, value)) for other in others):
                return wrong(ref, "is not finite, though the output is finite", "nan")
        return self.against_neutral(ref, value)

    def undefined(self, seen: Observation, refs: Sequence[Ref]) -> Verdict:
        """NaN that no rule forbids is still worth a word, if one item gives a number."""
        nan = [ref for ref in refs if has_nan(seen.values[ref])]
        if nan and self.dimension.other:
            on_one = self.run(self.usual.at(self.dimension.axes, 1))
            for ref in nan:
                if ref in on_one.forms and not (ref in on_one.values and has_nan(on_one.values[ref])):
                    return Verdict("undefined", "is NaN", (Difference(ref, torch.nan, how="is NaN"),), why=WORKS_ON_ONE)
        return Verdict("ok" if all(is_finite(seen.values[ref]) for ref in refs) else "undefined")


def judge_values(subject: Subject, usual: Emptied, dimension: Dimension, backward: bool) -> Verdict:
    """Of the outputs and what was written, or with `backward` of the gradients."""
    values = _Values(subject, usual, dimension, backward)
    seen = values.run(values.empty)
    if seen.error:
        return not_judged(Reason.DOES_NOT_REPEAT, f"it raised in one run out of two: {seen.error}")
    refs = [ref for ref, value in seen.values.items() if value.numel() and (ref.kind == "gradient") == backward]
    returned = [ref for ref in results(subject, seen) if ref in refs and seen.kinds.get(ref) not in ("text", "bytes")]
    tensors = [ref for ref in returned if not seen.is_plain(ref)]
    if tensors and (verdict := values.unwritten(seen, tensors)):
        return verdict
    for ref in returned:
        verdict = values.gradient(seen, ref) if backward else values.against_neutral(ref, seen.values[ref])
        if verdict:
            return verdict
    return values.undefined(seen, refs)
