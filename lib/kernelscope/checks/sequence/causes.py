"""The op at which two readings of a sequence part. For a probe's own process.

Their ops cannot all be paired: one run may be many calls, and a cache has its own length. So the search begins at the
first layer whose result differs, which has an item for each token in both, and goes back from there in the usual way.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import same
from kernelscope.checks.sequence.variants import Decoded, Reading
from kernelscope.engine.cause import Cause, way_back, worst
from kernelscope.engine.compare import share_off
from kernelscope.engine.judge import tolerance_of
from kernelscope.engine.observe import FORWARD
from kernelscope.engine.recording import Recording, Value
from kernelscope.engine.trail import Event, Place
from kernelscope.engine.variant import Pair, Variant

# Later layers may magnify an error. An op is at fault from this share of the output's error on.
BEFORE_MAGNIFYING = 0.02


@dataclass(frozen=True)
class Overlap(Pair):
    """The two runs' last calls have these `lengths`. From these `starts` on, `count` tokens should be alike."""

    lengths: tuple[int, int] = (0, 0)
    starts: tuple[int, int] = (0, 0)
    count: int = 0
    rows: int = 1
    row: int | None = None  # the only one that should be alike

    def token_dims(self, own: Tensor, other: Tensor) -> list[int]:
        """None at all, if they differ in another dimension too."""
        if own.ndim != other.ndim:
            return []
        sizes = list(zip(own.shape, other.shape, strict=True))
        dims = [dim for dim, pair in enumerate(sizes) if pair == self.lengths]
        return dims if all(a == b or dim in dims for dim, (a, b) in enumerate(sizes)) else []

    def aligned(self, own: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Two that cannot be aligned count as equal."""
        if own.ndim == other.ndim == 2 and (len(own), len(other)) == tuple(self.rows * n for n in self.lengths):
            own, other = (each.unflatten(0, (self.rows, -1)) for each in (own, other))
        if not (dims := self.token_dims(own, other)):
            return own, other if own.shape == other.shape else own
        for dim in dims:
            own, other = own.narrow(dim, self.starts[0], self.count), other.narrow(dim, self.starts[1], self.count)
        return (own[self.row], other[self.row]) if self.row is not None and len(own) == self.rows else (own, other)


def _pair(variant: Reading, position: int, rows: int, can_cut: bool) -> Overlap:
    if isinstance(variant, Decoded):  # it ends with the piece that first goes wrong
        ends = [end for end in accumulate(variant.pieces) if end <= position]
        pieces = variant.pieces[: len(ends) + 1]
        stop, last = sum(pieces), pieces[-1]
        cut = replace(variant, pieces=pieces, span=(0, stop), after=stop if variant.after else 0, kept=None)
        padding = 0 if ends else variant.padding
        return Overlap(cut, cut.reference(), (last + padding, stop), (padding, stop - last), last, rows)
    ours, theirs, (start, stop) = variant, variant.reference(), variant.kept or variant.span
    if can_cut and variant.changed[0]:  # two lengths tell which dimensions are the tokens'
        theirs = replace(theirs, span=(0, stop))
    lengths = ours.span[1] - ours.span[0], theirs.span[1] - theirs.span[0]
    starts = start - ours.span[0], start - theirs.span[0]
    return Overlap(ours, theirs, lengths, starts, stop - start, rows, variant.row)


def _recorded(subject: Subject, variant: Reading) -> Recording:
    """Its ops are numbered from the end, so that a last piece pairs with one whole pass."""
    recording, counts = Recording(subject).run(variant, FORWARD), Counter[object]()
    modules = subject.reached.of_type(nn.Module)
    of_torch = {node.name for node in modules if type(node.value).__module__.startswith("torch.")}
    for event in reversed(recording.events.values()):
        site = event.place.site
        # `decode` may call a layer from another line, and is no call of the model itself.
        site = replace(site, source=None) if site.module in of_torch else site
        site = site if "." in (site.module or "") else replace(site, module=None)
        counts[site] += 1
        event.key = site, counts[site]
    recording.events = {event.key: event for event in recording.events.values()}
    return recording


def _is_a_layer(event: Event[Value], pair: Overlap) -> bool:
    """An expert is given only some tokens, in an order of its own. A convolution may give more items than tokens."""
    site = event.place.site
    if site.op in ("conv1d", "conv_transpose1d"):
        return all(each.tensor.shape[-1] == pair.lengths[0] for each in event.outputs)
    return site.op in ("linear", "addmm", "embedding", "layer_norm") and "expert" not in (site.module or "")


def cause_of(subject: Subject, variant: Reading, position: int, share: float, can_cut: bool) -> Cause | None:
    """`position` is the first that is off, by this `share`."""
    path, dim = variant.sequence.axes[0]
    pair = _pair(variant, position, len(subject.operands[path].values) if dim else 1, can_cut)
    ours, theirs = (_recorded(subject, each) for each in (pair.ours, pair.theirs))  # type: ignore[arg-type]

    def badness(own: Tensor, other: Tensor) -> float:
        if not (own.is_floating_point() and other.is_floating_point()):
            return 0
        eps, off = torch.finfo(other.dtype).eps, share_off(*pair.aligned(own, other))
        return off if off > max(tolerance_of(eps).rounding * eps, BEFORE_MAGNIFYING * min(share, 1)) else 0

    def differs(event: Event[Value]) -> bool:
        other = theirs.events.get(event.key) if event.of_output is None else None
        return other is not None and worst(event.outputs, other.outputs, badness) is not None

    events = list(ours.events.values())
    layers = [event for event in events if _is_a_layer(event, pair)]
    start = next(filter(differs, [*layers, *reversed(events)]), None)
    return Cause(way_back(start, theirs, badness)[-1].place, pair) if start else None


def writer_of(subject: Subject, path: str) -> Place | None:
    """The first op that writes to this argument itself, and not through a view."""
    for event in Recording(subject).run(Variant(), FORWARD).events.values():
        given = [each for each in event.inputs if not each.maker and same(each.tensor, subject.operands[path].values)]
        if any(made.variable == each.variable and made is not each for each in given for made in event.outputs):
            return event.place
    return None
