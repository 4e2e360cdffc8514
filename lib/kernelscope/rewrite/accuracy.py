"""Whether two implementations differ by more than rounding. It needs no run of the candidate in float64."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from kernelscope.engine import judge as judging
from kernelscope.engine.compare import Errors
from kernelscope.engine.judge import (
    FEW_JITTER_RUNS,
    FLOAT32_EPS,
    GROSS,
    JITTER_RUNS,
    NARROW,
    Judge,
    differences_of,
    slight,
    tolerance_of,
)
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Verdict, not_judged
from kernelscope.results.ledger import Reason
from kernelscope.rewrite.values import BEYOND_THE_RANGE

if TYPE_CHECKING:
    from kernelscope.rewrite.side import Side

# Another order of the same sums is within this factor of the reference's own error, or of what jitter does.
AS_ACCURATE = 4

# Further jitter runs are made only for an error within this factor of what the first have shown.
WITHIN_REACH = 300

# In a dtype that the user has not asked for, each step of a plain formula may round. So many units pass there.
ULPS_IN_ANOTHER_DTYPE = 16

# A 16-bit example hides errors of a few percent, which show once it is widened. A kernel may still round to 16 bits
# where no op is seen, so this many units of those pass.
ULPS_IN_A_WIDER_DTYPE = 1

# A backward pass that computes a saturated softmax again, as torch's fused attention does, loses this share on values
# far beyond the example's. A mistake that only such values show, such as a cap that was left out, is far larger.
GRADIENT_ON_EXTREMES = 0.01

# Among very many equal values, one nudge may leave two equal.
NUDGES = 2

SATURATED = "on such values the gradients lose their digits in this dtype. In float64 they agree."
RANDOM = "the reference draws random numbers, and the candidate not the same. Use eval mode, or pass the noise in."


def _narrows(judge: Judge["Side"], side: "Side") -> bool:
    """Whether one of its ops makes 16-bit floats from wider ones."""
    watched = judge.reference(side, Options(eager=True))
    return not isinstance(watched, Reference) or watched.seen.eps > FLOAT32_EPS


def allowed(judge: Judge["Side"], side: "Side", reference: Reference["Side"], ref: Ref) -> float:
    """The error that passes whatever explains it. A value that cancels keeps the scale that it has in the example."""
    scale, share = reference.expected.scale(ref), side.terms.tolerance
    if not scale.eps:
        return share
    unit, eps = next(((unit, eps) for own, unit, eps in side.terms.example if own == ref), (0, 0))
    own_eps = judge.eps_of(ref, reference)
    eps, ulps = max(own_eps, eps), tolerance_of(max(own_eps, eps)).rounding
    if own_eps < eps and ulps == NARROW.rounding and not _narrows(judge, side):
        ulps = ULPS_IN_A_WIDER_DTYPE
    if side.dtypes:
        share = max(share, ULPS_IN_ANOTHER_DTYPE * torch.finfo(side.dtypes[1]).eps, judging.SLIGHT)
    if ref.is_gradient and side.change in BEYOND_THE_RANGE:
        share = max(share, GRADIENT_ON_EXTREMES)
    if scale.size <= ulps * eps * unit:  # it should be zero, and is rounding that a norm has scaled up
        share = max(share, slight(eps))
    scale = replace(scale, unit=max(scale.unit, unit) or 1)
    return max(share * scale.unit, scale.limit(ulps, eps))


def against_float64(judge: Judge["Side"], side: "Side") -> tuple[Errors, Errors] | None:
    """The errors of the candidate and of the reference, if the reference runs in float64."""
    if not (exact := judge.arbiter(side)) or not exact.options.in_float64:
        return None
    ours, theirs = (judge.compared(exact, each, Options()) for each in (side, side.reference()))
    return (ours.errors, theirs.errors) if isinstance(ours, Compared) and isinstance(theirs, Compared) else None


def _is_as_accurate(ours: float, theirs: float, unit: float) -> bool:
    """A float64 run that is far from both sides may itself be wrong, and has nothing to say."""
    return ours <= (AS_ACCURATE * theirs if theirs <= GROSS * unit else min(theirs / AS_ACCURATE, GROSS * unit))


def _beyond_jitter(judge: Judge["Side"], reference: Reference["Side"], errors: Errors) -> Errors:
    def beyond(factor: float) -> Errors:
        return {ref: error for ref, error in errors.items() if error > factor * reference.moved.get(ref, 0)}

    while beyond(AS_ACCURATE / 2) and reference.jitter_runs < JITTER_RUNS:
        if reference.jitter_runs >= FEW_JITTER_RUNS and beyond(WITHIN_REACH) == beyond(AS_ACCURATE / 2):
            break
        judge.jitter(reference)
    return beyond(AS_ACCURATE / 2)


def moved(judge: Judge["Side"], reference: Reference["Side"], other: "Side") -> Errors:
    compared = judge.compared(reference, other, Options())
    return compared.errors if isinstance(compared, Compared) else {}


def _at_a_kink(judge: Judge["Side"], side: "Side", reference: Reference["Side"], errors: Errors) -> set[Ref]:
    """The values in which the reference jumps as far when its inputs are nudged, and in which the two then agree."""
    if side.nudge or side.terms.is_recorded or not side.terms.data or not any(map(math.isfinite, errors.values())):
        return set()
    jumps = [moved(judge, reference, replace(reference.variant, nudge=direction)) for direction in (1, -1)]
    jumping = {ref for ref, error in errors.items() if error <= 2 * max(each.get(ref, 0) for each in jumps) < math.inf}
    differing = set(jumping)
    for nudge in range(1, 1 + NUDGES):
        if differing and (beside := judge.verdict(replace(side, nudge=nudge))).status in ("ok", "wrong"):
            differing &= {difference.ref for difference in beside.differences}
    return jumping - differing


def _is_saturated(judge: Judge["Side"], side: "Side", errors: Errors) -> bool:
    """Whether only gradients differ, on values far beyond the example's, and by nothing but lost digits."""
    if side.change not in BEYOND_THE_RANGE or not all(ref.is_gradient and math.isfinite(errors[ref]) for ref in errors):
        return False
    exact = judge.arbiter(side)
    wide = exact and exact.options.in_float64 and judge.compared(exact, side, Options(in_float64=True))
    return isinstance(wide, Compared) and all(wide.errors.get(ref, 0) < judging.SLIGHT * errors[ref] for ref in errors)


def verdict(judge: Judge["Side"], side: "Side", errors: Errors) -> Verdict:
    reference = judge.reference(side.reference())
    assert isinstance(reference, Reference)
    errors = {ref: error for ref, error in errors.items() if error > allowed(judge, side, reference, ref)}
    if not errors:
        return Verdict("ok")
    ours, theirs = against_float64(judge, side) or ({}, {})
    seen = judge.seen[side]
    for each in differences_of(errors, reference):
        own, other = ours.get(each.ref, 0), theirs.get(each.ref, 0)
        has_its_form = seen.forms.get(each.ref) == reference.seen.forms.get(each.ref)
        # A float64 run is no arbiter of itself, where one side has a step in float32, as a softmax often is.
        is_wide = reference.expected.scale(each.ref).eps < FLOAT32_EPS <= judge.subject.behavior.eps
        is_noise = judging.is_noise(each, reference) and (is_wide or other >= GROSS * each.scale)
        if is_noise or (other and has_its_form and _is_as_accurate(own, other, each.scale)):
            del errors[each.ref]
    wrong = _beyond_jitter(judge, reference, errors)
    excused = [each for each in differences_of(errors, reference) if each.ref not in wrong]
    if wrong and judge.subject.behavior.draws:
        random = moved(judge, reference, replace(reference.variant, seed=1))
        if all(ref in random and math.isfinite(error) for ref, error in wrong.items()):
            return not_judged(Reason.RANDOM, RANDOM)
    if wrong and _is_saturated(judge, side, wrong):
        return not_judged(Reason.ROUNDING, SATURATED)
    if wrong := {ref: wrong[ref] for ref in wrong.keys() - _at_a_kink(judge, side, reference, wrong)}:
        differences = tuple(
            replace(each, variant_error=ours.get(each.ref), reference_error=theirs.get(each.ref))
            for each in differences_of(wrong, reference)
        )
        return judge.unless_tied(side, Verdict("wrong", differences=differences))
    # Positions among equal values may differ. An answer that rounding can change altogether has not been judged.
    is_open = any(
        each.share > GROSS and not each.is_whole and not judging.is_noise(each, reference) for each in excused
    )
    return not_judged(Reason.ROUNDING, judging.SENSITIVE) if is_open else Verdict("ok")
