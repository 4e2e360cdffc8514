"""Are the values that an empty input gives written, and right where they are defined? For a probe's own process."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor

from kernelscope.measure.heap import fill_new_memory
from kernelscope.probes.empty.dimensions import Dimension
from kernelscope.probes.empty.trial import Seen, Subject, Tensors, observe, same
from kernelscope.probes.empty.verdict import Verdict
from kernelscope.probes.layouts.trial import GRADIENT, is_inexact, widened

# What new memory holds in two runs. As floats these are about 3e38 and 0.75, so no sum hides the difference.
FILLS = (0x7F, 0x3F)

# Two results are the same within this share of their size, and clearly differ from ten times that.
TOLERANCE = 1e-3
HALF_TOLERANCE = 2e-2

# The values that a sum, a norm or a product is not changed by.
NEUTRAL = (0, 1)


def can_see_unwritten(device: torch.device) -> bool:
    fill_new_memory(FILLS[0])
    try:
        return bool((torch.empty(4096, dtype=torch.uint8, device=device) == FILLS[0]).all())
    finally:
        fill_new_memory(None)


def _finite(tensor: Tensor) -> bool:
    return bool(widened(tensor).isfinite().all())


def _close(a: Tensor | None, b: Tensor | None, like: Tensor, factor: float = 1) -> bool:
    """On the scale of `like`. Whatever is missing or not finite is close to nothing."""
    if a is None or b is None or not a.shape == b.shape == like.shape:
        return False
    share = 0 if not is_inexact(like) else TOLERANCE if like.element_size() > 2 else HALF_TOLERANCE
    return bool((widened(a) - widened(b)).abs().max() <= factor * share * widened(like).abs().max())


def _agree(a: Tensor, b: Tensor) -> bool:
    return same(a, b) or _close(a, b, a)


class _Judge:
    def __init__(self, subject: Subject, dimension: Dimension, backward: bool) -> None:
        self.subject, self.dimension, self.backward = subject, dimension, backward
        self.empty = subject.tensors(dimension.axes)
        self._uniform: dict[tuple[int, bool, int], Tensors] = {}

    def observe(self, tensors: Tensors, fill: int = FILLS[1]) -> Seen:
        fill_new_memory(fill)
        try:
            return observe(self.subject, tensors, self.backward)
        finally:
            fill_new_memory(None)

    @cached_property
    def given(self) -> Tensors:
        return self.observe(self.subject.tensors()).values

    @cached_property
    def doubled(self) -> Tensors:
        return self.observe(self.subject.tensors(self.dimension.axes, 2 * self.dimension.size)).values

    def uniform(self, value: int, *, appended: bool, times: int = 1) -> Tensors:
        """The results when every row holds this value, or when such rows follow the given ones."""
        if (value, appended, times) not in self._uniform:
            size, axes = self.dimension.size, self.dimension.axes
            tensors = self.subject.tensors(axes, size * (times + appended))
            # Integers beside floats are indices or labels, and stay as they are.
            for name, dim in [axis for axis in axes if is_inexact(tensors[axis.slot])] or axes:
                tensors[name] = tensors[name].clone()
                tensors[name].narrow(dim, size * appended, size * times).fill_(value)
            self._uniform[value, appended, times] = self.observe(tensors).values
        return self._uniform[value, appended, times]

    def marked(self, tensors: Tensors) -> Tensors:
        """A run in which new memory holds something else. torch fills the small blocks that glibc may miss."""
        before = torch.are_deterministic_algorithms_enabled()
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        try:
            return self.observe(tensors, FILLS[0]).values
        finally:
            torch._C._set_deterministic_algorithms(before, warn_only=True)

    def unwritten(self, seen: Seen, names: Iterable[str]) -> Verdict | None:
        other = self.marked(self.empty)
        if not (names := [name for name in names if name in other and not _agree(seen.values[name], other[name])]):
            return None
        usual = self.marked(self.subject.tensors())
        for name in names:
            if name in usual and name in self.given and _agree(self.given[name], usual[name]):
                return Verdict("wrong", "holds memory that was never written", "unwritten", name)
        return Verdict("untested", f"{names[0]} differs between two runs at any size, so its values prove nothing.")

    def passes_through(self, value: Tensor) -> bool:
        """With no indices, nothing is addressed, and an argument may rightly come back as it was."""
        indexed = any(not is_inexact(self.empty[axis.slot]) for axis in self.dimension.axes)
        return indexed and any(same(value, argument) for argument in self.empty.values())

    def against_neutral(self, name: str, value: Tensor) -> Verdict | None:
        """If rows of zeros change nothing while more rows do, then no rows must give what zeros alone give."""
        if name.startswith(GRADIENT) and _close(value, self.uniform(0, appended=False).get(name), value):
            return None
        usual = self.given.get(name)
        if usual is None or usual.shape != value.shape or not _finite(usual) or not usual.any():
            return None
        if self.passes_through(value):
            return None
        if name not in self.doubled or _close(usual, self.doubled[name], usual, 10):
            return None  # a mean or a maximum, which nothing has
        for neutral in NEUTRAL:
            expected = self.uniform(neutral, appended=False).get(name)
            if expected is None or expected.shape != value.shape or not _finite(expected):
                continue
            if _close(usual, self.uniform(neutral, appended=True).get(name), usual, 0.1):
                if _close(value, expected, expected, 10) or _close(value, expected, usual, 0.1):
                    return None
                if not _close(expected, self.uniform(neutral, appended=False, times=2).get(name), expected):
                    continue  # such rows do count, and the given ones merely drowned them out
                if name.startswith(GRADIENT) and _close(usual, 0 * usual, expected):
                    continue  # a gradient that has vanished, as behind a saturated softmax, shows nothing
                if _finite(value):
                    detail = f"is off by {float((widened(value) - widened(expected)).abs().max()):.2g}"
                    return Verdict("wrong", f"{detail} from that of an empty sum or product", "value", name, neutral)
                return Verdict("wrong", "is not finite, though an empty sum or product is", "nan", name)
        if not _finite(value) and _close(2 * widened(usual), self.doubled[name], usual, 0.1):
            return Verdict("wrong", "is not finite, though it is a sum, and an empty sum is 0", "nan", name)
        return None

    def gradient(self, seen: Seen, name: str) -> Verdict | None:
        value, sources = seen.values[name], [seen.values[source] for source in seen.sources]
        if not any(source.numel() for source in sources):
            if not _finite(value):
                return Verdict("wrong", "is not finite, though an empty output makes it 0", "nan", name)
            return Verdict("wrong", "is not 0, though the output is empty", "value", name) if value.any() else None
        if not all(map(_finite, sources)):
            return None
        # A square root has no derivative at 0, whether that is a sum of zeros or of nothing.
        if not _finite(value) and self.dimension.other:
            others = (self.given, self.uniform(0, appended=False))
            if all(_finite(other.get(name, value)) for other in others):
                return Verdict("wrong", "is not finite, though the output is", "nan", name)
        return self.output(seen, name)

    def output(self, seen: Seen, name: str) -> Verdict | None:
        return self.against_neutral(name, seen.values[name]) if self.dimension.other else None


def judge_values(subject: Subject, dimension: Dimension, backward: bool) -> Verdict:
    """Of the outputs, or with `backward` of the gradients."""
    judge = _Judge(subject, dimension, backward)
    seen = judge.observe(judge.empty)
    if seen.error:
        return Verdict("raises", seen.error)
    names = [name for name, value in seen.values.items() if value.numel() and name.startswith(GRADIENT) == backward]
    if names and (verdict := judge.unwritten(seen, names)):
        return verdict
    for name in names:
        if verdict := (judge.gradient if backward else judge.output)(seen, name):
            return verdict
    return Verdict("ok" if all(_finite(seen.values[name]) for name in names) else "undefined")
