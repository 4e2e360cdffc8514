"""Changes to the batch: smaller ones that stay in the cache, and ones of like length that need little padding."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call, signature
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.call.texts import texts_of
from kernelscope.call.transformers import MASK
from kernelscope.engine.dimensions.padding import markers
from kernelscope.engine.dimensions.resizing import resized
from kernelscope.engine.examination import Examination
from kernelscope.optimize.speed_up.module_calls import watch_calls
from kernelscope.optimize.splits import BATCH, CannotSplit, Split, agree, find_batch, output_dims, split_along
from kernelscope.plans import edits, pieces
from kernelscope.plans.models import Part, parts_of
from kernelscope.plans.plan import Step
from kernelscope.plans.steps import FALLBACK
from kernelscope.profile.changed_call import Change, PaddedOutputs
from kernelscope.results.result import Result

# The batch is tried at up to this many sizes, each half of the last.
MAX_SIZES = 4

# A module inside a call on texts is tried with its tokens padded to these lengths.
WIDTHS = (512, 128)

MIN_PADDING_SHARE = 0.1

PADDING_NOTE = "Where the mask is 0, the outputs hold zeros or other values than before."


def _fewest_first(paths: list[str]) -> Iterator[tuple[str, ...]]:
    """Each choice among them that has the first, which is taken to be what the mask is for."""
    for count in range(len(paths) or 1):
        yield from ((*paths[:1], *others) for others in combinations(paths[1:], count))


def _padded_dims(
    subject: Subject, split: Split, mask: str
) -> tuple[dict[str, int | None], tuple[int | None, ...], bool]:
    """Of the inputs that hold the batch, and of the outputs. Also, whether the outputs hold only zeros there."""
    with subject.fresh(exactly=True) as fresh, torch.no_grad():
        given, rebuild = pieces.by_path(fresh.call.args, fresh.call.kwargs)
        length = given[mask].shape[1]
        shapes = {path: given[path].shape[1:] for path, dim in split.inputs if dim is not None}
        alike = {path: 1 + shape.index(length) for path, shape in shapes.items() if length in shape}

        def run(inputs: dict[str, int | None], size: int) -> list[Any]:
            cut = {path: (given[path].narrow(dim, 0, size) if dim else given[path])[:2] for path, dim in inputs.items()}
            args, kwargs = rebuild(cut)
            return list(pytree.tree_leaves(fresh.call.fn(*args, **kwargs)))

        # A decoder's tokens may have the mask's length by chance, so as few inputs are trimmed as the call needs.
        for trimmed in _fewest_first([path for path in alike if path != mask]):
            inputs = {path: alike[path] if path in (mask, *trimmed) else None for path in shapes}
            with suppress(RuntimeError, ValueError, IndexError, AssertionError):
                run(inputs, length - 1)
                break
        outputs = [run(inputs, size) for size in (length, length - 1)]
    dims = output_dims(outputs[0], outputs[1], length, length - 1)
    if any(dim and output.shape[dim] != length for dim, output in zip(dims, outputs[0], strict=True)):
        raise CannotSplit("an output has another length than the mask.")
    with subject.fresh(exactly=True) as fresh, torch.no_grad():
        whole = pytree.tree_leaves(fresh.call())
        blanked = PaddedOutputs(mask, dims).blanked(lambda: whole, fresh.call)
    return inputs, dims, all(one is other or torch.equal(one, other) for one, other in zip(whole, blanked, strict=True))


def _why_not_safe(check: Result) -> str:
    if alarms := [finding for finding in check.findings if finding.severity != "note"]:
        return f"check_batch found this: {alarms[0].summary}"
    passed = [row for row in check.rows if row["varies"] == "padding" and row["status"] == "ok"]
    return "" if passed and check.decided else "check_batch could not show that the padding changes nothing."


def _padding_share(mask: Tensor) -> float:
    return float(((mask != 0).flip(1).cumsum(1) == 0).float().mean())


def _widest(call: Call, padded: PaddedOutputs, inputs: dict[str, int | None]) -> int:
    """The most padding that is seen to change nothing. A model may scale its positions to the batch's length."""
    own = call.kwargs[MASK].shape[1]
    trimming = pieces.sorted_by_length(call.fn, 1, padded.mask, inputs, [*padded.outputs])
    for width in (width for width in WIDTHS if width > own):
        wide = call.map_tensors(partial(lambda width, x: resized(x[:2], 1, width, fill=0), width))
        FALLBACK.reason = ""
        with suppress(RuntimeError, ValueError, IndexError, AssertionError), warnings.catch_warnings(action="ignore"):
            whole, trimmed = (
                padded.blanked(partial(fn, *wide.args, **wide.kwargs), wide) for fn in (call.fn, trimming)
            )
            was_trimmed = not FALLBACK.reason  # a batch that ran whole would agree with itself
            if was_trimmed and all(map(agree, pytree.tree_leaves(trimmed), pytree.tree_leaves(whole))):
                return width
    return int(own)


def _sorted_module(part: Part, call: Call) -> list[Change]:
    mask = call.kwargs.get(MASK)
    if not isinstance(mask, Tensor) or any(each.shape[:2] != mask.shape for each in call.tensors()):
        raise CannotSplit("its tensors are not all of the mask's shape.")
    split = split_along(call, 0)
    if _padding_share(mask) < MIN_PADDING_SHARE or any(split.outputs):
        return []
    outputs = [1 if each is not None and each.shape[:2] == mask.shape else None for each in pytree.tree_leaves(call())]
    padded = PaddedOutputs(f"kwargs[{MASK!r}]", tuple(outputs))
    inputs: dict[str, int | None] = {path: 1 for path, _ in split.inputs}
    how = {"mask": padded.mask, "inputs": inputs, "outputs": outputs, "widest": _widest(call, padded, inputs)}
    step = partial(Step, edits.sorted_modules, model=part.model, names=[part.path], **how)
    return [
        Change(f"batches of {size:,} sorted by length in {part.name}", BATCH, (step(size=size),))
        for size in split.sizes[:MAX_SIZES]
    ]


def _sorted_inside(subject: Subject) -> list[Change]:
    """For the outermost module that is given tokens with their mask. The call must hide what it gives for the padding.

    Labels alone would hide a difference too, so the call must return floats.
    """
    parts = [part for part in parts_of(subject.reached) if MASK in getattr(signature(part.module), "parameters", ())]
    calls = watch_calls(subject, [], parts)
    with subject.fresh(exactly=True) as fresh, torch.no_grad():
        answers = pytree.tree_leaves(fresh.call())
        has_floats = any(isinstance(each, float) or "float" in str(getattr(each, "dtype", "")) for each in answers)
        for part in parts:
            if has_floats and (first := calls[part].first):
                with suppress(CannotSplit):
                    return _sorted_module(part, Call(part.module.forward, *pytree.tree_unflatten(*first)))
    return []


def _sorted_changes(
    examination: Examination, split: Split, mask: Operand, check: Callable[[], Result]
) -> list[Change] | str:
    if (share := _padding_share(mask.values)) < MIN_PADDING_SHARE:
        return f"only {share:.0%} of the batch is padding at the end of a sample."
    if dict(split.inputs).get(mask.path) != 0 or any(split.outputs):
        return "the mask or an output does not have the batch as its first dimension."
    if reason := _why_not_safe(check()):
        return reason
    outcome = examination.runner.run(partial(_padded_dims, examination.subject, split, mask.path), confirm=False)
    if not outcome.value:
        return f"with less padding: {outcome.message}"
    inputs, outputs, are_zeros = outcome.value
    padded = None if are_zeros else PaddedOutputs(mask.path, outputs)
    step = partial(Step, pieces.sorted_by_length, mask=mask.path, inputs=inputs, outputs=list(outputs))
    return [
        Change(f"batches of {size:,} sorted by length", BATCH, (step(size=size),), padded=padded)
        for size in split.sizes[:MAX_SIZES]
    ]


def batch_changes(examination: Examination, check: Callable[[], Result]) -> tuple[list[Change], dict[str, str]]:
    """Also, why those that are left out are. `check` gives the result of `check_batch`."""
    smaller, by_length = "a smaller batch", "sorting by length and trimming the padding"
    subject = examination.subject
    if texts_of(subject.call):
        inside = examination.runner.run(partial(_sorted_inside, subject), runs=8, confirm=False).value or []
        return inside, {} if inside else {by_length: f"no module gets a padded batch of the texts, with its {MASK}."}
    outcome = examination.runner.run(partial(find_batch, subject), runs=5, confirm=False)
    if not isinstance(split := outcome.value or outcome.message, Split):
        return [], {f"{smaller}, or {by_length}": split}
    masks = (each.path for each in markers(subject) if each.is_called(MASK) and each.values.ndim == 2)
    mask = next(map(subject.operands.get, masks), None)
    found = _sorted_changes(examination, split, mask, check) if mask else f"no argument is called {MASK}."
    plain = list(map(split.change, split.sizes[:MAX_SIZES]))
    if isinstance(found, str):
        return plain, {by_length: found}
    return found + (plain if found[0].padded else []), {}
