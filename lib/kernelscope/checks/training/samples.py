"""Which arguments hold a step's samples, each one's weight in the update, and the op at which they meet."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import memory_of
from kernelscope.checks.training.variants import Step
from kernelscope.engine.dimensions.batch import Batch, guessed_batches, sequence_first_modules
from kernelscope.engine.judge import slight
from kernelscope.engine.observe import FORWARD, observe
from kernelscope.engine.recording import Recording, Value
from kernelscope.engine.trail import Event
from kernelscope.worker import child

MAX_GUESSES = 4

# Of each gradient, about so many elements go into the weights of the samples.
ELEMENTS = 4096

# A sample with less than this share of the largest weight has none: bfloat16 leaves about so much.
NO_WEIGHT = 0.005

# The weights are why two orders differ if they leave less than this share of that difference. A small auxiliary
# loss shifts them slightly too, so a slight shift must explain nearly all.
UNEXPLAINED, UNEXPLAINED_IF_SLIGHT = 0.5, 0.01
SLIGHT_SHIFT = 0.02


def _samples_in_micro_batches(value: Any, count: int) -> int:
    """0 unless it is a list of so many, which are alike but for their sizes."""
    if not isinstance(value, list | tuple) or len(value) != count or count < 2:
        return 0
    items = [pytree.tree_flatten(item) for item in value]
    if not all(isinstance(leaf, Tensor) and leaf.ndim for leaves, _ in items for leaf in leaves):
        return 0
    forms = [(spec, [leaf.shape[1:] for leaf in leaves]) for leaves, spec in items]
    sizes = [{len(leaf) for leaf in leaves} for leaves, _ in items]
    is_alike = all(form == forms[0] for form in forms) and all(len(size) == 1 for size in sizes)
    return sum(size.pop() for size in sizes) if is_alike else 0


def come_as_a_list(subject: Subject, micro_batches: int) -> bool:
    """Whether an argument has an item for each micro-batch, all with tensors of the same kinds and several samples."""

    def form(item: Any) -> Any:
        return [(leaf.ndim, leaf.dtype) for leaf in memory_of(item)]

    given = (*subject.call.args, *subject.call.kwargs.values())
    lists = [each for each in given if isinstance(each, list | tuple) and len(each) == micro_batches]
    lists = [each for each in lists if any(leaf.ndim > 1 and len(leaf) > 1 for leaf in memory_of(each))]
    return any(all(form(item) == form(each[0]) for item in each) for each in lists)


def readings(subject: Subject, step: Step, micro_batches: int) -> Iterator[Step]:
    """The step as given, for each guess at what holds its samples. The likeliest comes first."""
    sizes = {at: _samples_in_micro_batches(each, micro_batches) for at, each in enumerate(subject.call.args)}
    if size := max(sizes.values(), default=0):
        lists = tuple(at for at in sizes if sizes[at] == size)
        yield replace(step, batch=Batch((), size), samples=tuple(range(size)), lists=lists)
    for dim in (0, 1) if sequence_first_modules(subject) else (0,):
        batches = [each for each in dict.fromkeys(guessed_batches(subject, dim, ())) if each.size > 1]
        # A list of two may as well be an input and its label, unless there are two micro-batches.
        batches = [each for each in batches if each.axes or each.size == micro_batches or each.size > 2]
        batches.sort(key=lambda each: not each.axes and each.size != micro_batches)
        yield from (replace(step, batch=each, samples=tuple(range(each.size))) for each in islice(batches, MAX_GUESSES))


def other_orders(given: Step) -> list[Step]:
    """Between them they part neighbours, and samples that a stride puts together."""
    first, *middle, last = given.samples
    orders = {(last, *middle, first): "with the first and last sample swapped"}
    orders[(*middle, last, first)] = "with each sample one place earlier"
    return [given.with_samples(order, label) for order, label in orders.items()]


def _gradient(subject: Subject, step: Step) -> dict[str, Tensor]:
    child.heartbeat(0)
    seen = observe(subject, step, FORWARD)
    flat = {ref.path: value.flatten() for ref, value in seen.values.items() if step.observes(ref) and not seen.error}
    return {path: value[:: 1 + len(value) // ELEMENTS].real.double() for path, value in flat.items()}


def growth_at_half_the_scale(subject: Subject, step: Step) -> float:
    """By how much the gradient that the optimizer gets grows at half of a GradScaler's scale. NaN if it gets none."""
    scale_up = torch.amp.GradScaler.scale

    def run(forced: float | None) -> tuple[float, float]:
        """The size of the gradient, and the scale at which it was made."""
        scales = [math.nan]

        def scaling(scaler: torch.amp.GradScaler, loss: Any) -> Any:
            if forced and not scales[1:]:
                scale_up(scaler, loss)  # which makes its scale
                scaler.update(forced)
            scales.append(scaler.get_scale())
            return scale_up(scaler, loss)

        with mock.patch.object(torch.amp.GradScaler, "scale", scaling):
            gradients = _gradient(subject, replace(step, batch=Batch((), 0)))
        return math.hypot(*(float(each.norm()) for each in gradients.values())), scales[-1]

    given, scale = run(None)
    halved = run(scale / 2)[0] if given and math.isfinite(scale) else 0
    return halved / given if halved else math.nan


@dataclass(frozen=True)
class Weights:
    """`shares` has each sample's share of the gradient in each of the `orders`, if that is a sum over them."""

    orders: Sequence[Step]
    shares: list[list[float]]
    idle: frozenset[int] = frozenset()  # these samples have no gradient of their own, as without labels
    explain_the_difference: bool = False  # between the orders

    def ignored(self) -> list[set[int]]:
        """For each order, the places of the samples that have a gradient of their own and no part in the update."""
        return [
            {
                place
                for place, sample in enumerate(order.samples)
                if sample not in self.idle and abs(shares[sample]) < NO_WEIGHT * max(map(abs, shares))
            }
            for order, shares in zip(self.orders, self.shares, strict=False)
        ]

    def go_by_place(self) -> bool:
        """Whether each place has its own weight, whichever sample is in it."""
        by_place = [
            [shares[at] for at in order.samples] for order, shares in zip(self.orders, self.shares, strict=True)
        ]
        return all(max(each) - min(each) < NO_WEIGHT * max(by_place[0]) for each in zip(*by_place, strict=True))

    def ignored_places(self) -> list[int]:
        """Those at which no sample counts. There are none if the loss picks its samples by their values."""
        ignored = self.ignored()
        places = set[int]().union(*ignored)
        for order, own in zip(self.orders, ignored, strict=False):
            if any(order.samples[place] not in self.idle for place in places - own):
                return []
        return sorted(places)


def weights(subject: Subject, orders: Sequence[Step]) -> Weights | None:
    """None if the gradient cannot show them. The first of the `orders` is the one given.

    A sample's own gradient is that of a batch which holds nothing else, so the step runs at its usual size.
    """
    count = len(orders[0].samples)
    alone = [orders[0].with_samples([at] * count) for at in range(count)]
    runs = [_gradient(subject, replace(step, is_raw=True)) for step in (*orders, *alone)]
    if not runs[0]:
        return None
    columns = [torch.cat([run.get(path, torch.zeros_like(like)) for path, like in runs[0].items()]) for run in runs]
    totals, own = torch.stack(columns, 1).split([len(orders), count], 1)
    own = own.nan_to_num(0, 0, 0)  # the mean over a sample that has no labels
    if len(own) <= count + 1 or not totals.isfinite().all():
        return None
    shares = torch.linalg.lstsq(own, totals, driver="gelsd").solution
    left = own @ shares - totals
    if (left.norm(dim=0) >= slight(subject.behavior.eps) * totals.norm(dim=0)).any():
        return Weights(orders, [])
    shift = (shares - shares[:, :1]).abs().max() / shares.abs().max()
    allowed = UNEXPLAINED if shift > SLIGHT_SHIFT else UNEXPLAINED_IF_SLIGHT
    explains = bool((left - left[:, :1]).norm() < allowed * (totals - totals[:, :1]).norm())
    return Weights(orders, shares.T.tolist(), frozenset(at for at in range(count) if not own[:, at].any()), explains)


def _changed(own: Tensor, other: Tensor) -> Tensor:
    """A row for each item of dimension 0."""
    return ((own != other) & ~own.isnan()).reshape(len(own), -1)


def _before_the_update(subject: Subject, step: Step) -> dict[object, Event[Value]]:
    events = list(Recording(subject).run(step, FORWARD).events.items())
    last = max((at for at, (_, event) in enumerate(events) if event.place.backward), default=len(events))
    return dict(events[:last])


def where_samples_meet(subject: Subject, given: Step) -> Site | None:
    """The first op that spreads a change in one sample to the rows of others. For a probe's own process."""
    other = given.with_samples((given.samples[-1], *given.samples[1:]))
    ours, theirs = (_before_the_update(subject, step) for step in (given, other))
    has_differentiated = False  # until then, the data may be mixed, and from then on it is the gradients that are
    for key, event in ours.items():
        twin = theirs.get(key)
        has_differentiated |= event.place.backward
        if not twin or event.place.backward or not (event.inputs and event.outputs and twin.outputs):
            continue
        pairs = list(zip([event.outputs[0], *event.inputs], [twin.outputs[0], *twin.inputs], strict=False))
        is_data = event.outputs[0].tensor.is_floating_point() and not has_differentiated
        if any(a.tensor.shape != b.tensor.shape for a, b in pairs) or not (event.outputs[0].requires_grad or is_data):
            continue
        if event.outputs[0].tensor.ndim and all(a.tensor.numel() for a, _ in pairs):
            output, *inputs = (_changed(*torch.atleast_1d(a.tensor, b.tensor)) for a, b in pairs)
            alike = [each for each in inputs if len(each) == len(output) and each.any()]
            if any(output.any(1).sum() > each.any(1).sum() and output.sum() > each.sum() for each in alike):
                return event.place.site
    return None


def where_it_is_no_sum(subject: Subject, given: Step) -> Site | None:
    """The first op at which a change in two neighbours is not the sum of their own. For a probe's own process."""
    first, second, *rest = given.samples
    if not rest:
        return None
    pairs = [(first, second), (rest[-1], second), (first, rest[-1]), (rest[-1], rest[-1])]
    runs = [_before_the_update(subject, given.with_samples((*pair, *rest))) for pair in pairs]
    for key, event in runs[0].items():
        outputs = [run[key].outputs[0].tensor for run in runs if key in run and run[key].outputs]
        if event.place.backward or len(outputs) < len(runs) or len({each.shape for each in outputs}) > 1:
            continue
        if event.outputs[0].requires_grad and outputs[0].is_floating_point():
            neither, one, other, both = (each.double() for each in outputs)
            together = (both - one - other + neither).norm()
            if together > slight(subject.behavior.eps) * ((one - neither).norm() + (other - neither).norm()):
                return event.place.site
    return None
