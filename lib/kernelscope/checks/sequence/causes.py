"""The op at which two readings of a sequence part. For a probe's own process.

Their ops cannot all be paired: one run may be many calls, and a cache has its own length. So the search begins at the
first layer whose result differs, which has an item for each token in both, and goes back from there. It looks
behind a tensor that cannot be aligned, such as a padded one, and names an op only if what that was given agrees.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, takewhile
from typing import cast

import torch
from torch import Tensor, nn

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact, same
from kernelscope.call.walk import outermost
from kernelscope.checks.sequence.variants import Decoded, Reading
from kernelscope.engine.cause import Cause
from kernelscope.engine.compare import share_off
from kernelscope.engine.judge import tolerance_of
from kernelscope.engine.observe import FORWARD
from kernelscope.engine.recording import Recording, Value
from kernelscope.engine.trail import Event, Place
from kernelscope.engine.variant import Pair, Variant

# Later layers may magnify an error. An op is at fault from this share of the output's error on.
BEFORE_MAGNIFYING = 0.02

# These pad, cut, copy or rearrange, and compute nothing. What they make of values that agree counts as agreeing.
MOVES = {
    *("pad", "cat", "concat", "stack", "getitem", "narrow", "chunk", "split", "unfold", "expand", "repeat"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "T", "mT"),
    *("contiguous", "clone", "detach", "to", "float", "type_as"),
}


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
        """Two that cannot be aligned keep their different shapes."""
        if own.ndim == other.ndim == 2 and (len(own), len(other)) == tuple(self.rows * n for n in self.lengths):
            own, other = (each.unflatten(0, (self.rows, -1)) for each in (own, other))
        if not (dims := self.token_dims(own, other)):
            return own, other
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
    models = outermost([node.name for node in modules])
    for event in reversed(recording.events.values()):
        site = event.place.site
        # `decode` may call a layer from another line, and is no call of the model itself.
        site = replace(site, source=None) if site.module in of_torch else site
        site = replace(site, module=None) if site.module in models else site
        counts[site] += 1
        event.key = site, counts[site]
    recording.events = {event.key: event for event in recording.events.values()}
    return recording


def _is_a_layer(event: Event[Value]) -> bool:
    """An expert is given only some tokens, in an order of its own."""
    site = event.place.site
    return site.op in ("linear", "addmm", "embedding", "layer_norm") and "expert" not in (site.module or "")


def _around(events: list[Event[Value]]) -> Place | None:
    """The innermost module that holds all these ops, with their line if they share one."""
    sites = [event.place.site for event in events]
    levels = zip(*((site.module or "").split(".") for site in sites), strict=False)
    module = ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    lines = {(site.source, site.library) for site in sites}
    return Place(Site("", module, *(lines.pop() if len(lines) == 1 else ()))) if module else None


@dataclass
class _Walk:
    """Back through our run, from an op whose result differs. The output is off by this `share`."""

    pair: Overlap
    ours: Recording
    theirs: Recording
    share: float

    def _off(self, own: Tensor, other: Tensor) -> float | None:
        """0 if they agree, and None if that is not known. Positions and masks may rightly differ."""
        own, other = self.pair.aligned(own, other)
        if own.shape != other.shape:
            return None
        if not (is_inexact(own) and is_inexact(other)):
            return 0 if same(own, other) else None
        eps, off = torch.finfo(other.dtype).eps, share_off(own, other)
        return off if off > max(tolerance_of(eps).rounding * eps, BEFORE_MAGNIFYING * min(self.share, 1)) else 0

    def _result_off(self, event: Event[Value], position: int) -> float | None:
        twin = self.theirs.events.get(event.key)
        if not twin or position >= len(twin.outputs):
            return None
        return self._off(event.outputs[position].tensor, twin.outputs[position].tensor)

    def _input_off(self, event: Event[Value], position: int) -> float | None:
        """An op that only our run makes is judged by the ops that feed it."""
        value, twin = event.inputs[position], self.theirs.events.get(event.key)
        if twin and position < len(twin.inputs):
            return self._off(value.tensor, twin.inputs[position].tensor)
        if value.maker and value in value.maker.outputs:
            return self._result_off(value.maker, value.maker.outputs.index(value))
        return None

    def differs(self, event: Event[Value]) -> bool:
        return event.of_output is None and any(self._result_off(event, at) for at in range(len(event.outputs)))

    def _is_of_an_earlier_call(self, event: Event[Value]) -> bool:
        """Then the last call has made that op again."""
        site, _ = cast(tuple[Site, int], event.key)
        return event.key not in self.theirs.events and (site, 1) in self.theirs.events

    def _behind(self, last: Event[Value]) -> tuple[list[Event[Value]], Value | None]:
        """This op with those that feed it what cannot be compared, and the furthest off of all that they are given."""
        stretch, wrong = [last], dict[Value, float]()
        for event in stretch:
            for position, value in enumerate(() if self._is_of_an_earlier_call(event) else event.inputs):
                if off := self._input_off(event, position):
                    wrong[value] = off
                elif off is None and value.maker and value.maker not in stretch:
                    stretch.append(value.maker)
        return stretch, max(wrong, key=wrong.__getitem__, default=None)

    def _suspects(self, stretch: list[Event[Value]]) -> list[Event[Value]]:
        """Those that compute on the tokens' features. The rest move them, or make masks and positions."""
        members, on_features = set(stretch), list[Event[Value]]()
        for event in filter(members.__contains__, self.ours.events.values()):
            given = (value for value in event.inputs if value.maker not in members and is_inexact(value.tensor))
            if any(given) or any(value.maker in on_features for value in event.inputs):
                on_features.append(event)
        return [each for each in on_features if each.place.site.op not in MOVES or self._is_of_an_earlier_call(each)]

    def place(self, start: Event[Value]) -> Place | None:
        """One op if no other can be at fault, and otherwise the module that holds them all."""
        way = [start]
        stretch, wrong = self._behind(start)
        while wrong and wrong.maker and wrong.maker not in way:
            way.append(wrong.maker)
            stretch, wrong = self._behind(wrong.maker)
        last = way[-1]
        others = [each for each in self._suspects(stretch) if each is not last]
        if wrong or others or self._is_of_an_earlier_call(last):
            return _around([last, *others])
        return last.place


def cause_of(subject: Subject, variant: Reading, position: int, share: float, can_cut: bool) -> Cause | None:
    """`position` is the first that is off, by this `share`."""
    path, dim = variant.sequence.axes[0]
    pair = _pair(variant, position, len(subject.operands[path].values) if dim else 1, can_cut)
    ours, theirs = (_recorded(subject, each) for each in (pair.ours, pair.theirs))  # type: ignore[arg-type]
    walk, events = _Walk(pair, ours, theirs, share), list(ours.events.values())
    start = next(filter(walk.differs, [*filter(_is_a_layer, events), *reversed(events)]), None)
    place = walk.place(start) if start else None
    return Cause(place, pair) if place else None


def writer_of(subject: Subject, path: str) -> Place | None:
    """The first op that writes to this argument itself, and not through a view."""
    for event in Recording(subject).run(Variant(), FORWARD).events.values():
        given = [each for each in event.inputs if not each.maker and same(each.tensor, subject.operands[path].values)]
        if any(made.variable == each.variable and made is not each for each in given for made in event.outputs):
            return event.place
    return None
