"""The shapes that an empty input should give, by fake tensors and by the trend at other sizes."""

from collections.abc import Mapping
from fractions import Fraction
from functools import partial

from kernelscope.probes.empty.dimensions import Dimension
from kernelscope.probes.empty.exceptions import ask_fakes
from kernelscope.probes.empty.fakes import takes_another_path
from kernelscope.probes.empty.runner import Runner
from kernelscope.probes.empty.trial import Form, Seen
from kernelscope.probes.empty.verdict import Verdict

Trend = tuple[int | None, ...]  # None where a length follows no straight line
Samples = Mapping[int, Seen]


def _at_zero(lengths: Mapping[int, int]) -> int | None:
    (size, length), *others = lengths.items()
    slopes = {Fraction(other_length - length, other - size) for other, other_length in others}
    if len(slopes) != 1:
        return None
    start = length - slopes.pop() * size
    return int(start) if start >= 0 and start.denominator == 1 else None


def _trend(samples: Samples, name: str) -> Trend | None:
    """None for an output that some sizes lack, or whose rank varies. A size of 1 may be squeezed away."""
    if any(name not in seen.forms for seen in samples.values()):
        return None
    shapes = {size: seen.forms[name].shape for size, seen in samples.items()}
    ranks = {len(shape) for size, shape in shapes.items() if size > 1}
    if len(ranks) != 1 or len(shapes := {n: shape for n, shape in shapes.items() if len(shape) in ranks}) < 2:
        return None
    return tuple(_at_zero({size: shape[dim] for size, shape in shapes.items()}) for dim in range(ranks.pop()))


def _samples(runner: Runner, dimension: Dimension, *more: int) -> Samples:
    sizes = {dimension.other, 1, *more} - {dimension.size} if dimension.other else set()
    runs = {size: runner.at(dimension.axes, size) for size in sizes if size}
    return {dimension.size: runner.given} | {size: seen for size, seen in runs.items() if not seen.error}


def _text(shape: Trend) -> str:
    return f"({', '.join('any' if length is None else str(length) for length in shape)}{',' * (len(shape) == 1)})"


def _wrong(name: str, got: Form, expected: Trend, source: str) -> Verdict:
    return Verdict("wrong", f"has shape {got.shape}, where {source} {_text(expected)}", "shape", name, expected)


def _departs(shape: tuple[int, ...], trend: Trend, samples: Samples, name: str, by_values: bool) -> bool:
    """Whether the shape leaves the trend by more than taking the first few of nothing would."""
    if len(shape) != len(trend):
        return True
    for dim, (length, expected) in enumerate(zip(shape, trend, strict=True)):
        if expected is None or length == expected:
            continue
        if by_values:  # only what an empty result says of its other lengths can be held against it
            if length and 0 in shape:
                return True
        elif length or (1 in samples and samples[1].forms[name].shape[dim : dim + 1] > (1,)):
            return True
    return False


def _structure(runner: Runner, seen: Seen, samples: Samples) -> Verdict | None:
    # The number of outputs may go with the size, as that of `unbind` does, and so may the length of any list.
    counted = any(sample.forms.keys() != runner.given.forms.keys() for sample in samples.values())
    for name, form in runner.given.forms.items():
        if any(name not in s.forms or s.forms[name].dtype != form.dtype for s in samples.values()):
            continue
        if name not in seen.forms:
            if not counted and not name.startswith(tuple(f"{items}[" for items in seen.lists)):
                return Verdict("wrong", "is missing, though every other size gives it", "missing", name)
        elif form.shape and seen.forms[name].shape and seen.forms[name].dtype != form.dtype:
            detail = f"is {seen.forms[name].dtype}, where every other size gives {form.dtype}"
            return Verdict("wrong", detail, "dtype", name, form.dtype)
    return None


def judge_shapes(runner: Runner, dimension: Dimension, seen: Seen) -> Verdict:
    samples = _samples(runner, dimension)
    doubtful = [name for name, form in seen.forms.items() if _trend(samples, name) != form.shape]
    if doubtful or _structure(runner, seen, samples):
        samples = _samples(runner, dimension, 2 * dimension.size, 3 * dimension.size)
    verdict = _judge_doubtful(runner, dimension, seen, samples, doubtful) if doubtful else Verdict("ok")
    return (verdict.status != "wrong" and len(samples) > 1 and _structure(runner, seen, samples)) or verdict


def _judge_doubtful(runner: Runner, dimension: Dimension, seen: Seen, samples: Samples, names: list[str]) -> Verdict:
    verdict, (_, fake) = Verdict("ok"), ask_fakes(runner, dimension.axes)
    usual_opinion, usual = None, Seen()
    for name in names:
        got, trend, faked = seen.forms[name], _trend(samples, name), fake.forms.get(name)
        agreed = faked is not None and faked.shape == got.shape
        if trend == got.shape or (agreed and (trend is None or not _departs(got.shape, trend, samples, name, False))):
            continue
        if not faked and trend and 1 in samples and len(trend) != len(got.shape) == len(samples[1].forms[name].shape):
            continue  # the output has another rank below some size, and 0 only goes the way that 1 does
        if usual_opinion is None:
            usual_opinion, usual = ask_fakes(runner, ())
        # Fake tensors that are wrong about the call as given are no authority on the empty one.
        if faked and not agreed and usual.forms.get(name) in (None, runner.given.forms.get(name)):
            return _wrong(name, got, faked.shape, "fake tensors give")
        if trend is not None and _departs(got.shape, trend, samples, name, usual_opinion == "needs values"):
            if not agreed or runner.once(partial(takes_another_path, runner.subject, dimension.axes), 2).value:
                return _wrong(name, got, trend, "the other sizes lead to")
        elif not agreed and 0 not in got.shape:
            verdict = Verdict("untested", f"neither fake tensors nor other sizes tell what shape {name} should have.")
    return verdict
