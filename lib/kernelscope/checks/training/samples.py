"""Which arguments hold a step's samples, each one's weight in the update, and the op at which they meet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.checks.training.variants import Step
from kernelscope.engine.dimensions.batch import Batch, guessed_batches, sequence_first_modules
from kernelscope.engine.judge import slight
from kernelscope.engine.observe import FORWARD, observe
from kernelscope.engine.recording import Recording
from kernelscope.worker import child

MAX_GUESSES = 4

# Of each gradient, about so many elements go into the weights of the samples.
ELEMENTS = 4096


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
    seen = observe(subject, replace(step, is_raw=True), FORWARD)
    flat = {ref.path: value.flatten() for ref, value in seen.values.items() if step.observes(ref) and not seen.error}
    return {path: value[:: 1 + len(value) // ELEMENTS].real.double() for path, value in flat.items()}


def weights(subject: Subject, steps: Sequence[Step]) -> list[list[float]] | None:
    """For each step, the share that each sample has in its gradient. None unless that is a sum over the samples.

    A sample's own gradient is that of a batch which holds nothing else, so the step runs at its usual size.
    """
    count = len(steps[0].samples)
    runs = [
        _gradient(subject, step) for step in (*steps, *(steps[0].with_samples([at] * count) for at in range(count)))
    ]
    if not runs[0]:
        return None
    columns = [torch.cat([run.get(path, torch.zeros_like(like)) for path, like in runs[0].items()]) for run in runs]
    totals, own = torch.stack(columns, 1).split([len(steps), count], 1)
    own = own.nan_to_num(0, 0, 0)  # the mean over a sample that has no labels
    if len(own) <= count + 1 or not totals.isfinite().all():
        return None
    shares = torch.linalg.lstsq(own, totals, driver="gelsd").solution
    is_a_sum = (own @ shares - totals).norm(dim=0) < slight(subject.behavior.eps) * totals.norm(dim=0)
    return shares.T.tolist() if is_a_sum.all() else None


def _changed(own: Tensor, other: Tensor) -> Tensor:
    """A row for each item of dimension 0."""
    return ((own != other) & ~own.isnan()).reshape(len(own), -1)


def where_samples_meet(subject: Subject, given: Step) -> Site | None:
    """The first op that spreads a change in one sample to the rows of others. For a probe's own process."""
    other = given.with_samples((*given.samples[:-1], given.samples[0]))
    ours, theirs = (Recording(subject).run(step, FORWARD) for step in (given, other))
    for key, event in ours.events.items():
        twin = theirs.events.get(key)
        if not twin or event.place.backward or not (event.inputs and event.outputs and twin.outputs):
            continue
        pairs = list(zip([event.outputs[0], *event.inputs], [twin.outputs[0], *twin.inputs], strict=False))
        if any(a.tensor.shape != b.tensor.shape for a, b in pairs) or not pairs[0][0].requires_grad:
            continue
        if event.outputs[0].tensor.ndim and all(a.tensor.numel() for a, _ in pairs):
            output, *inputs = (_changed(*torch.atleast_1d(a.tensor, b.tensor)) for a, b in pairs)
            alike = [each for each in inputs if len(each) == len(output) and each.any()]
            if any(output.any(1).sum() > each.any(1).sum() and output.sum() > each.sum() for each in alike):
                return event.place.site
    return None
