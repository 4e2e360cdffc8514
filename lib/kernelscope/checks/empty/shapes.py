"""The shapes that an empty input should give, by the trend at other sizes and by fake tensors."""

from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property, partial

from kernelscope.checks.empty import fakes
from kernelscope.checks.empty.variants import Emptied, Sizes, wrong
from kernelscope.engine.dimensions.finder import Dimension
from kernelscope.engine.observation import Observation
from kernelscope.engine.outputs import NUMBERS_IN
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Verdict, not_judged
from kernelscope.results.ledger import Reason

Shape = tuple[int, ...]
Trend = tuple[int | None, ...]  # None where a length follows no straight line

# Fake tensors run a model op by op in Python.
FAKE_RUNS = 100


def _at_zero(lengths: Mapping[int, int]) -> int | None:
    (size, length), *others = lengths.items()
    slopes = {Fraction(other_length - length, other - size) for other, other_length in others}
    if len(slopes) != 1:
        return None
    start = length - slopes.pop() * size
    return int(start) if start >= 0 and start.denominator == 1 else None


def _wrong(ref: Ref, got: Shape, expected: Trend, source: str) -> Verdict:
    text = str(expected).replace("None", "any")
    return wrong(ref, f"has shape {got}, where {source} {text}", "shape", expected)


class _Shapes:
    """`samples` has the runs at other sizes, by size."""

    def __init__(self, sizes: Sizes, dimension: Dimension, seen: Observation) -> None:
        self.sizes, self.dimension, self.seen = sizes, dimension, seen
        self.empty = sizes.usual.at(dimension.axes, 0)
        self.samples = {dimension.size: sizes.given}

    def sample(self, *tries: int | None) -> None:
        for size in tries if self.dimension.other else ():
            if size and size not in self.samples and not (run := self.sizes.at(self.dimension.axes, size)).error:
                self.samples[size] = run

    def trend(self, ref: Ref) -> Trend | None:
        """None for an output that some sizes lack, or whose rank varies. A size of 1 may be squeezed away."""
        if any(ref not in run.forms for run in self.samples.values()):
            return None
        shapes = {size: run.forms[ref].shape for size, run in self.samples.items()}
        ranks = {len(shape) for size, shape in shapes.items() if size > 1}
        shapes = {size: shape for size, shape in shapes.items() if len(shape) in ranks}
        if len(ranks) != 1 or len(shapes) < 2:
            return None
        return tuple(_at_zero({size: shape[dim] for size, shape in shapes.items()}) for dim in range(ranks.pop()))

    def _fake(self, variant: Emptied) -> Observation:
        probe = partial(fakes.fake_run, self.sizes.subject, variant)
        return self.sizes.runner.run(probe, runs=FAKE_RUNS, seconds=10, confirm=False).value or Observation()

    @cached_property
    def fake_empty(self) -> Observation:
        return self._fake(self.empty)

    @cached_property
    def fake_given(self) -> Observation:
        return self._fake(self.sizes.usual)

    def _on_one(self, ref: Ref) -> Shape | None:
        return self.samples[1].forms[ref].shape if 1 in self.samples else None

    def _departs(self, ref: Ref, trend: Trend, *, by_values: bool) -> bool:
        """Whether the shape leaves the trend by more than `x[:1]` does, which has one row until there is none."""
        shape, on_one = self.seen.forms[ref].shape, self._on_one(ref) or ()
        if len(shape) != len(trend):
            return True
        off = [dim for dim, expected in enumerate(trend) if expected is not None and shape[dim] != expected]
        if by_values:  # only what an empty result says of its other lengths can be held against it
            return 0 in shape and any(shape[dim] for dim in off)
        return any(shape[dim] or on_one[dim : dim + 1] > (1,) for dim in off)

    def structure(self) -> Verdict | None:
        """An output that is missing or has another dtype."""
        given, seen, samples = self.sizes.given, self.seen, self.samples.values()
        # The number of outputs may go with the size, as that of `unbind` does, and so may the length of any list.
        count_varies = any(sample.forms.keys() != given.forms.keys() for sample in samples)
        for ref, form in given.forms.items() if len(samples) > 1 else ():
            if any(ref not in sample.forms or sample.forms[ref].dtype != form.dtype for sample in samples):
                continue
            if given.is_plain(ref) and (form.shape or ref.path.startswith(NUMBERS_IN)):
                continue
            if ref not in seen.forms:
                if not count_varies and not f"{ref.path}[".startswith(tuple(f"{items}[" for items in seen.lists)):
                    return wrong(ref, "is missing, though every other size gives it", "missing")
            elif form.shape and seen.forms[ref].shape and seen.forms[ref].dtype != form.dtype:
                detail = f"is {seen.forms[ref].dtype}, where every other size gives {form.dtype}"
                return wrong(ref, detail, "dtype", str(form.dtype))
        return None

    def doubtful(self, ref: Ref) -> Verdict | None:
        """For an output whose shape is off the first trend. None if it is right after all."""
        got, trend = self.seen.forms[ref].shape, self.trend(ref)
        if trend == got:
            return None
        faked = self.fake_empty.forms[ref].shape if ref in self.fake_empty.forms else None
        if faked == got:
            return self._following_an_early_return(ref, trend)
        if faked is not None and self._fakes_know_better(ref, faked, trend):
            return _wrong(ref, got, faked, "fake tensors give")
        on_one = self._on_one(ref) if trend is not None else None
        if trend is not None and on_one is not None and len(trend) != len(got) == len(on_one):
            return None  # the output has another rank below some size, and 0 only goes the way that 1 does
        if trend is not None and self._departs(ref, trend, by_values=self._depends_on_values):
            return _wrong(ref, got, trend, "the other sizes imply")
        if 0 in got:
            return None
        name = ref.name(self.sizes.subject)
        return not_judged(
            Reason.UNSUPPORTED, f"neither fake tensors nor other sizes tell what shape {name} should have."
        )

    @property
    def _depends_on_values(self) -> bool:
        return self.fake_given.error.startswith(fakes.NEEDS_VALUES)

    def _fakes_know_better(self, ref: Ref, faked: Shape, trend: Trend | None) -> bool:
        """Not if they are wrong about the call as given, nor if they alone expect values to come out of nothing."""
        if trend is None and 0 in self.seen.forms[ref].shape and 0 not in faked:
            return False
        return self.fake_given.forms.get(ref) in (None, self.sizes.given.forms.get(ref))

    def _following_an_early_return(self, ref: Ref, trend: Trend | None) -> Verdict | None:
        """Fake tensors agree, which proves nothing where Python code treats the empty input apart."""
        if trend is None or not self._departs(ref, trend, by_values=False):
            return None
        if not self._departs(ref, trend, by_values=self._depends_on_values):
            return None
        probe = partial(fakes.takes_another_path, self.sizes.subject, self.sizes.usual, self.empty)
        if not self.sizes.runner.run(probe, runs=FAKE_RUNS, confirm=False).value:
            return None
        return _wrong(ref, self.seen.forms[ref].shape, trend, "the other sizes imply")


def judge_shapes(sizes: Sizes, dimension: Dimension, seen: Observation) -> Verdict:
    shapes = _Shapes(sizes, dimension, seen)
    shapes.sample(dimension.other, 1)
    lists = {ref for ref, kind in seen.kinds.items() if kind != "array"}  # their length is their own affair
    doubtful = [ref for ref, form in seen.forms.items() if shapes.trend(ref) != form.shape and ref not in lists]
    if doubtful or shapes.structure():
        shapes.sample(2 * dimension.size, 3 * dimension.size)
    verdicts = [verdict for verdict in (*map(shapes.doubtful, doubtful), shapes.structure()) if verdict]
    return min(verdicts, key=lambda verdict: verdict.status != "wrong", default=Verdict("ok"))
