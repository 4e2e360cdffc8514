"""Where along the sequence two runs differ, and which outputs depend on which tokens. For a probe's own process."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact
from kernelscope.checks.sequence.variants import Decoded, Reading
from kernelscope.engine.compare import distance, magnitude
from kernelscope.engine.judge import tolerance_of
from kernelscope.engine.observe import FORWARD, observe
from kernelscope.engine.variant import Ref
from kernelscope.worker import child

# For each position, how far it is off, as a share of the output's largest value. It is 0 where that is rounding.
Profile = dict[int, float]

# An error below this share of the worst along the sequence is taken for the rounding of a deep model.
FAINT = 0.01


def _profile(variant: Reading, ref: Ref, ours: Tensor, theirs: Tensor) -> Profile:
    if not (output := variant.followed(ref)) or ours.shape != theirs.shape or not ours.numel():
        return {}
    first = variant.prompt - 1 if isinstance(variant, Decoded) else variant.kept[0] if variant.kept else 0
    size = magnitude(theirs) if is_inexact(theirs) else 0
    eps = torch.finfo(theirs.dtype).eps if size else 0
    profile: Profile = {}
    for at, (own, other) in enumerate(zip(ours.unbind(output.dims[0]), theirs.unbind(output.dims[0]), strict=True)):
        position, share = first + at * output.step // output.repeat, distance(own, other, size) / (size or 1)
        profile[position] = max(profile.get(position, 0), share if share > tolerance_of(eps).rounding * eps else 0)
    return profile


def along(subject: Subject, variant: Reading, ref: Ref) -> Profile:
    ours, theirs = (observe(subject, each, FORWARD).values.get(ref) for each in (variant, variant.reference()))
    return {} if ours is None or theirs is None else _profile(variant, ref, ours, theirs)


def first_off(profile: Profile) -> int | None:
    worst = min(1, max(profile.values(), default=0))
    return next((position for position, share in profile.items() if share > FAINT * worst), None)


@dataclass(frozen=True)
class Dependence:
    """For each token that was changed, how far each position's output moved."""

    moved: dict[int, Profile]
    step: int = 1

    def _offsets(self) -> list[tuple[int, int]]:
        pairs = ((token, position) for token, each in self.moved.items() for position, share in each.items() if share)
        return [(token, token // self.step - position // self.step) for token, position in pairs]

    @property
    def ahead(self) -> int:
        return max([0, *(offset for _, offset in self._offsets())])

    @property
    def back(self) -> int:
        return max([0, *(-offset for _, offset in self._offsets())])

    @property
    def mixes(self) -> bool:
        return bool(self.ahead or self.back)

    @property
    def is_mostly_backward(self) -> bool:
        """An encoder sees as far ahead as it sees back."""
        return self.back > 2 * self.ahead

    def cells(self) -> list[tuple[int, int, float]]:
        """For a map with a row for each changed token, which stands for the positions up to the next of them."""
        tokens, cells = sorted(self.moved), dict[tuple[int, int], float]()
        for token, profile in self.moved.items():
            for position, share in profile.items():
                cell = token, tokens[bisect_right(tokens, position + self.step - 1) - 1]
                cells[cell] = max(share, cells.get(cell, 0))
        return [(*cell, share) for cell, share in cells.items()]

    @property
    def first_leaked(self) -> int | None:
        """The first token that an earlier position sees."""
        return next((token for token, offset in self._offsets() if offset > 0), None)


def dependence(subject: Subject, whole: Reading, tokens: Sequence[int]) -> Dependence:
    whole = replace(whole, kept=whole.span)
    theirs, moved = observe(subject, whole, FORWARD).values, {}
    for token in tokens:
        child.heartbeat(0)
        ours = observe(subject, replace(whole, changed=(token, token + 1)), FORWARD).values
        profiles = [_profile(whole, ref, ours[ref], theirs[ref]) for ref in ours.keys() & theirs.keys()]
        positions = sorted({position for profile in profiles for position in profile})
        moved[token] = {at: max(profile.get(at, 0) for profile in profiles) for at in positions}
    return Dependence(moved, whole.sequence.step)
