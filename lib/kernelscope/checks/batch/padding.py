"""One sample with less and more padding or other values under it, and the whole batch with more padding."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from kernelscope.call import transformers
from kernelscope.call.subject import Subject
from kernelscope.checks.batch.variants import Padded, Rebatched
from kernelscope.engine.dimensions.finder import Dimensions, fewest_first
from kernelscope.engine.dimensions.padding import Padding, padded_items
from kernelscope.engine.dimensions.resizing import Axis, Resized

# More padding is this share of the length, so that it outlasts a strided convolution, and at least a few items.
EXTRA_SHARE = 0.25
MIN_EXTRA = 3


def _fill(subject: Subject, base: Rebatched, padding: Padding, axis: Axis) -> float:
    """The value that the user pads this tensor with, or would."""
    operand = subject.operands[axis.path]
    if len(items := padded_items(subject, base.batch, axis, padding.spans)):
        return float(items[0].real)
    if "label" in operand.name:
        return transformers.IGNORED_LABEL
    is_tokens = axis == padding.partners[0] and not (operand.values.is_floating_point() or operand.values.is_complex())
    return transformers.pad_token(subject.reached) if is_tokens else 0


def _real_share(size: int, real: int, padding: Padding) -> int:
    """How much of an output's dimension is compared, where `real` items of the input are no padding."""
    return max(1, size * real // padding.length)


class _Planner:
    def __init__(self, dimensions: Dimensions[Resized], base: Rebatched, padding: Padding) -> None:
        self.dimensions, self.subject, self.padding, self.base = dimensions, dimensions.subject, padding, base
        self.sample = sample = padding.shortest
        self.start, self.stop = padding.spans[sample]
        self.start = self.start if padding.is_on_the_left else 0
        self.given = padding.length - (self.stop - self.start)
        doubt = "" if padding.is_certain else f"{padding.name} marks the padding"
        self.alone = replace(base, samples=(sample,), kept=(sample,), purpose="padding", doubt=doubt)
        self.alone = replace(self.alone, on_the_left=padding.is_on_the_left)

    def _padded(self, axes: tuple[Axis, ...], stop: int, extra: int) -> Padded:
        fills = [(axis, _fill(self.subject, self.base, self.padding, axis)) for axis in axes]
        fills += [(axis, self.padding.fill) for axis in (self.padding.mask, *self.padding.square) if axis]
        return Padded(tuple(fills), self.start, stop, extra, self.padding.is_on_the_left, self.padding.keyword)

    def _runs(self, padded: Padded | None) -> bool:
        return not self.dimensions.run(replace(self.alone, padded=padded)).error

    def _first_that_runs(self, stop: int, extra: int) -> Padded | None:
        """A decoder's tokens may have the mask's length by chance, so as few tensors change as the call needs."""
        choices = (
            self._padded(axes, stop, extra) for axes in fewest_first([(each,) for each in self.padding.partners])
        )
        return next(filter(self._runs, choices), None)

    def _against(self, unpadded: Padded, padded: Padded | None, label: str) -> Rebatched:
        seen = self.dimensions.run(replace(self.alone, padded=unpadded))
        real = tuple((ref.path, form.shape) for ref, form in seen.forms.items() if ref.kind == "output")
        variant = replace(self.alone, padded=padded, unpadded=unpadded, real=real, label=label)
        if padded is None and not self._runs(None):  # much code takes the longest sample to fill the batch
            longest = max(range(len(self.padding.spans)), key=lambda at: self.padding.spans[at][1])
            return replace(variant, samples=(self.sample, longest), against=(self.sample,))
        return variant

    def _other_values(self, stop: int) -> Iterator[Rebatched]:
        """For a call that takes one length only. Of each output only as much is compared as the real items fill."""
        padding, real = self.padding, stop - self.start
        usual = self._padded(padding.partners[:1], stop, padding.length - real)
        if padding.keyword or not (padding.mask or self.given) or not self._runs(usual):
            return
        other = replace(usual, fills=((padding.partners[0], None), *usual.fills[1:]))
        variant = self._against(usual, other, "with other values under the padding")
        shapes = tuple((path, tuple(_real_share(n, real, padding) for n in shape)) for path, shape in variant.real)
        items = padded_items(self.subject, self.base.batch, padding.partners[0], padding.spans)
        is_read = padding.path not in self.subject.behavior.never_read
        may_rely_on_it = is_read and (not len(items) or bool((items == items[0]).all()))
        doubt = "the padding may hold any value" if may_rely_on_it else ""
        yield replace(variant, real=shapes, doubt=variant.doubt or doubt)

    def variants(self) -> Iterator[Rebatched]:
        extra, stop = max(MIN_EXTRA, int(EXTRA_SHARE * self.padding.length)), self.stop
        if stop == self.start:
            return
        if self.given and (none := self._first_that_runs(stop, 0)):
            yield self._against(none, None, f"with the {self.given:,} items of padding of sample {self.sample}")
            # A query that may attend to nothing gives NaN, so a square mask gets no further padding.
            if not self.padding.square and self._runs(more := replace(none, extra=self.given + extra)):
                yield self._against(none, more, f"with {more.extra:,} items of padding")
            return
        if not self.given:
            longer = self._first_that_runs(stop, extra)
            # A model may take nothing longer. Its last items then become padding, which lengths cannot be told.
            if not longer and (self.padding.mask or self.padding.keyword) and stop > 1:
                extra, stop = stop - max(1, stop - extra), max(1, stop - extra)
                shorter = self._first_that_runs(stop, 0)
                longer = shorter and replace(shorter, extra=extra)
            if longer:
                yield self._against(replace(longer, extra=0), longer, f"with {extra:,} items of padding")
                return
        yield from () if self.padding.square else self._other_values(stop)


def variants(dimensions: Dimensions[Resized], base: Rebatched, padding: Padding) -> list[Rebatched]:
    """The shortest sample padded as it was and then further, each against itself with no padding."""
    return list(_Planner(dimensions, base, padding).variants())


def in_a_batch(
    dimensions: Dimensions[Resized], base: Rebatched, padding: Padding, agreed: Collection[Rebatched]
) -> Iterator[Rebatched]:
    """The batch as given against itself with more padding, if a sample alone `agreed` with that much."""
    start, stop = padding.spans[padding.shortest]
    samples = tuple(dict.fromkeys([*base.samples, padding.shortest]))
    spans = {number: padding.spans[number % len(padding.spans)] for number in samples}
    kept = tuple(number for number, span in spans.items() if span[0] <= start and span[1] >= stop)
    for alone in variants(dimensions, base, padding):
        padded = alone.padded
        if alone not in agreed or not padded or (extra := padded.real + padded.extra - padding.length) <= 0:
            continue
        given = replace(padded, start=0, stop=padding.length, extra=0)
        label = f"with {extra:,} more items of padding for the whole batch"
        variant = replace(alone, samples=samples, kept=kept, padded=replace(given, extra=extra), unpadded=given)
        short, long = (dimensions.run(replace(variant, padded=each)).forms for each in (given, variant.padded))
        real = []
        for ref in (ref for ref in short if ref.kind == "output" and ref in long):
            sizes = zip(short[ref].shape, long[ref].shape, strict=False)
            shape = (size if size == longer else _real_share(size, stop - start, padding) for size, longer in sizes)
            real.append((ref.path, tuple(shape)))
        yield replace(variant, real=tuple(real), label=label)
