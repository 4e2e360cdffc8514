"""The padding mask, and one sample with less and more padding under it."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kernelscope.calls.operands import Operand
from kernelscope.calls.subject import Subject
from kernelscope.checks.batch.carriers import Finder
from kernelscope.checks.batch.variants import Batch, Carriers, Padding
from kernelscope.errors import UsageError, unknown_name

USUAL_NAME = "attention_mask"

# More padding is this share of the length, so that it outlasts a strided convolution, and at least a few items.
EXTRA_SHARE = 0.25
MIN_EXTRA = 3


def _is_called(operand: Operand, name: str) -> bool:
    return operand.name == name or operand.name.endswith((f".{name}", f"['{name}']"))


def find_mask(subject: Subject, name: str | None) -> Operand | None:
    candidates = subject.with_role("argument", "captured")
    wanted = USUAL_NAME if name is None else name.strip()
    mask = next((operand for operand in candidates if _is_called(operand, wanted)), None)
    if name is None:
        return mask if mask and mask.values.ndim == 2 else None
    if not mask:
        raise unknown_name("argument", wanted, [operand.name for operand in candidates])
    if mask.values.ndim != 2:
        raise UsageError(f"The mask {wanted} must have the shape (batch, length), not {tuple(mask.values.shape)}.")
    return mask


def likely_mask(subject: Subject, carriers: Carriers) -> str | None:
    """By its name. It is not tried unasked, since a mask may as well pick out words or labels."""
    operands = (subject.operands[path] for path in carriers.paths)
    return next((each.name for each in operands if "mask" in each.name.lower() and each.values.ndim == 2), None)


def _keep_value(mask: Operand) -> float:
    """What marks a real item. The longest sample has no padding, and otherwise the name must tell."""
    values = mask.values
    whole = values[(values == values[:, :1]).all(1)]
    if len(whole) and len(whole.unique()) == 1:
        return float(whole[0, 0])
    return 0 if "pad" in mask.name.lower() or float(values.double().min()) < 0 else 1


def _fill(operand: Operand, dim: int, sample: int, padded: Tensor, mask: Operand, keep: float) -> float:
    """The value that the user pads with."""
    if len(padded):
        return operand.values[sample].select(dim - 1, int(padded[0])).flatten()[0].item()
    if operand is not mask:
        return 0
    is_additive = mask.values.is_floating_point() and not keep and "pad" not in mask.name.lower()
    return torch.finfo(torch.float16).min if is_additive else 1 - keep


def variants(finder: Finder, base: Batch, carriers: Carriers, mask: Operand) -> Iterator[Batch]:
    """The shortest sample alone, padded as it was and then further, each against itself with no padding."""
    keep = _keep_value(mask)
    is_real, length = mask.values == keep, mask.values.shape[1]
    counts = is_real.sum(1)
    sample = int(counts.masked_fill(counts == 0, length + 1).argmin())
    real = is_real[sample].nonzero().flatten()
    if not len(real):
        return
    start, stop, padded = int(real[0]), int(real[-1]) + 1, (~is_real[sample]).nonzero().flatten()
    on_the_left = start > 0 and stop == length
    dims = []
    for operand in (finder.subject.operands[path] for path in carriers.paths):
        is_of_the_decoder = "decoder" in operand.name and "decoder" not in mask.name
        matching = [dim for dim, size in enumerate(operand.values.shape) if dim and size == length]
        if matching and not is_of_the_decoder:
            dims.append((operand.path, matching[0], _fill(operand, matching[0], sample, padded, mask, keep)))
    none = Padding(tuple(dims), start if on_the_left else 0, stop, on_the_left=on_the_left)
    alone = replace(base, samples=(sample,), kept=(sample,), against=(), purpose="padding")
    seen = finder.shapes(replace(alone, padding=none))
    shapes = tuple((ref.path, form.shape) for ref, form in seen.forms.items() if ref.kind == "output")
    none = replace(none, shapes=shapes)
    given, extra = length - (none.stop - none.start), max(MIN_EXTRA, int(EXTRA_SHARE * length))
    if given:
        whole = replace(none, start=0, stop=length)
        yield replace(
            alone, padding=whole, unpadded=none, label=f"with the shortest sample's {given:,} items of padding"
        )
    more = replace(none, start=0, stop=length, extra=extra)
    yield replace(alone, padding=more, unpadded=none, label=f"with {given + extra:,} items of padding")
