"""Which dimension of a call is its sequence, and which other lengths it takes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kernelscope.call import transformers
from kernelscope.call.subject import Subject
from kernelscope.checks.sequence import plan, positions
from kernelscope.checks.sequence.positions import Dependence
from kernelscope.checks.sequence.variants import Reading
from kernelscope.engine.dimensions import sequence as sequences
from kernelscope.engine.dimensions.finder import Dimensions
from kernelscope.engine.dimensions.resizing import Resized

# Buffers wrap, and tables are made anew, beyond some power of two. A model with a table of positions ends at one.
LONGER_OF_SMALL, LONGER = (260, 128, 64, 32), (70, 32)

# The `decode` of a small model is also run this far, which is past the windows of 512 and 1,024 tokens.
FAR = 1040


@dataclass(frozen=True)
class Located:
    """`whole` is the call as given. It `can_cut` if it takes other lengths."""

    whole: Reading
    widened: Reading  # the same in float32, if it runs so, since rounding in 16 bits would hide a small leak
    can_cut: bool
    dependence: Dependence = field(default_factory=lambda: Dependence({}))


def _asleep(subject: Subject) -> tuple[str, ...]:
    """A weight that starts at zero hides its whole branch until the first update. A bias hides nothing."""
    weights = (each for each in subject.with_role("parameter") if each.requires_grad and "bias" not in each.name)
    return tuple(each.path for each in weights if each.values.is_floating_point() and not each.values.any())


def _examined(dimensions: Dimensions[Resized], whole: Reading, can_cut: bool) -> Located:
    subject = dimensions.subject
    widened = replace(whole, is_widened=True)
    is_narrow = any(each.values.dtype in (torch.float16, torch.bfloat16) for each in subject.operands.values())
    located = Located(whole, widened if is_narrow and not dimensions.run(widened).error else whole, can_cut)
    if not whole.sequence.outputs:
        return located
    tokens = plan.tokens_to_change(subject, whole.span[1])
    probe = partial(positions.dependence, subject, located.widened, tokens)
    return replace(located, dependence=dimensions.runner.run(probe, runs=len(tokens) + 1).value or Dependence({}))


def locate(dimensions: Dimensions[Resized]) -> Located:
    """Along a batch nothing depends on anything, so it would pass for causal. The sequence is where tokens mix.

    They mix along the sides of a video's frames too, so a dimension in which they mix only backward goes first. One
    with a stride does not, since a symmetric kernel then looks like that.
    """
    subject, found, mixing = dimensions.subject, list[Located](), list[Located]()
    woken = _asleep(subject)
    for tokens, can_cut in sequences.candidates(dimensions):
        found.append(located := _examined(dimensions, replace(plan.reading(tokens, Reading), woken=woken), can_cut))
        path, dim = tokens.sequence.axes[0]
        values, seen = subject.operands[path].values, located.dependence
        # Features mix too, but all with all. Only the last dimension of floats is likely to hold them.
        may_be_features = values.is_floating_point() and dim == values.ndim - 1 and any(e.can_cut for e in found[:-1])
        mixes_like_tokens = seen.mixes and (dim == 0 or (can_cut and not may_be_features))
        if seen.is_mostly_backward and not (mixing and (seen.step > 1 or seen.ahead)):
            return located
        if mixes_like_tokens and (can_cut or not found[0].dependence.mixes):
            mixing.append(located)
        if transformers.decoder_in(subject.reached) or (mixing and values.ndim < 4):
            break
    return (mixing or found)[0]


def longer(dimensions: Dimensions[Resized], located: Located) -> Iterator[int]:
    """Lengths beyond the example's that the call takes, the longest first."""
    subject, length, step = dimensions.subject, located.whole.span[1], located.whole.sequence.step
    usual = () if subject.is_large else LONGER_OF_SMALL if subject.is_small else LONGER
    sizes = sorted({size // step * step for size in (*usual, 2 * length, length + step)}, reverse=True)
    return (size for size in sizes if takes_longer(dimensions, located, size))


def takes_longer(dimensions: Dimensions[Resized], located: Located, size: int) -> bool:
    whole = located.whole
    is_longer = located.can_cut and size > whole.span[1] and whole.sequence.can_grow(dimensions.subject)
    return is_longer and not dimensions.run(replace(whole, span=(0, size), is_one_document=True)).error
