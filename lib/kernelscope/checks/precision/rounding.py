"""The rule for 16-bit floats, where a large error may be mere rounding."""

import math
from dataclasses import replace
from functools import partial

import torch

from kernelscope.call.subject import Subject
from kernelscope.checks.precision.numeric_faults import GRADIENT_OFF, NumericFault, diagnose
from kernelscope.engine.compare import Errors
from kernelscope.engine.judge import FEW_JITTER_RUNS, GROSS, NARROW, WIDE, Judge, differences_of
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.variant import Ref, V
from kernelscope.engine.verdict import Difference, Verdict, not_judged
from kernelscope.results.ledger import Reason

MAX_DIAGNOSED = 6  # values

NOT_FINITE = "has NaN or infinity"
RESHAPED = "its result has another shape, as when rounding moves a value across a threshold."
NAN_ANYWAY = "its result has NaN in float32 too, in other places."
CHOICES = "integers or text in the result differ, which rounding might explain. Check the floats that they come from."


def _is_noise(difference: Difference, reference: Reference[V]) -> bool:
    """As the gradient of a bias before a batch norm is, which should be 0, and so that bias's update too."""
    if difference.ref.kind == "output" or difference.is_whole or not math.isfinite(difference.error):
        return False
    scale = reference.expected.scale(difference.ref)
    is_in_the_last_digit = scale.unit < WIDE.at_once * scale.eps * scale.size
    return is_in_the_last_digit or reference.moved.get(difference.ref, 0) > GROSS * scale.unit


def _is_of_gradients(subject: Subject, ref: Ref) -> bool:
    """An optimizer's state and its update are as rough as the gradients that they are made of."""
    if ref.kind in ("tensor", "stored") and subject.behavior.accumulates:
        return ref.kind == "stored" or subject.operands[ref.path].role in ("parameter", "state")
    return ref.is_gradient


def _suspects(judge: Judge[V], errors: Errors, reference: Reference[V]) -> list[Difference]:
    """Forward comes first, and then what is not finite. Left out is what is noise even in float32."""
    large = {
        each.ref: each.error
        for each in differences_of(errors, reference)
        if each.share > GRADIENT_OFF or not _is_of_gradients(judge.subject, each.ref)
    }
    has_only_outputs = all(ref.kind == "output" for ref in large)
    if not (judge.subject.is_large and has_only_outputs):  # there, following them back costs less than jitter
        large = judge.beyond_jitter(large, reference, is_brief=True)
    differences = differences_of(large, reference)
    meaningful = (each for each in differences if not _is_noise(each, reference))
    return sorted(meaningful, key=lambda each: (each.ref.is_gradient, math.isfinite(each.error)))


def _is_explained(judge: Judge[V], difference: Difference, dtype: torch.dtype, reference: Reference[V]) -> bool:
    """Whether float32 moves as far, once its inputs are moved as this dtype's rounding moves them."""
    for seed in range(2 * FEW_JITTER_RUNS):
        run = judge.compared(reference, reference.variant, Options(jitter=seed, jitter_eps=torch.finfo(dtype).eps))
        if isinstance(run, Compared) and difference.error <= NARROW.sensitivity * run.errors.get(difference.ref, 0):
            return True
    return False


def _to_diagnose(suspects: list[Difference]) -> list[tuple[Ref, float]]:
    # One recording explains all gradients alike, and all that was written. Each output has its own way back.
    chosen = {each.ref if each.ref.kind == "output" else each.ref.kind: each for each in reversed(suspects)}
    # An update that stalls is off by all of itself, and may do so in one weight only, such as a norm's ones.
    updates = sorted((each for each in suspects if each.is_update), key=lambda each: abs(each.share - 1))
    return [(each.ref, each.error) for each in suspects if each in (*chosen.values(), *updates[:2])][:MAX_DIAGNOSED]


def verdict(judge: Judge[V], variant: V, dtype: torch.dtype, errors: Errors) -> Verdict:
    """Its `evidence` lists the faults. If there is none, it has the places where rounding begins to tell."""
    reference = judge.reference(variant.reference())
    assert isinstance(reference, Reference)
    nan_anyway = {ref for ref in reference.expected.with_nan if not math.isfinite(errors.get(ref, 0))}
    agreed = not_judged(Reason.NAN, NAN_ANYWAY) if nan_anyway else Verdict("ok")
    if not (suspects := _suspects(judge, {ref: errors[ref] for ref in errors.keys() - nan_anyway}, reference)):
        return agreed
    ours, theirs = judge.seen[variant].forms, reference.seen.forms
    reshaped = {each.ref for each in suspects if each.ref not in ours or each.ref not in theirs}
    reshaped |= {ref for ref in ours.keys() & theirs.keys() if ours[ref].shape != theirs[ref].shape}
    suspects = [
        each if math.isfinite(each.error) or each.is_whole or each.ref in reshaped else replace(each, how=NOT_FINITE)
        for each in suspects
    ]
    outcome = judge.runner.run(
        partial(diagnose, judge.subject, variant, dtype, _to_diagnose(suspects)), runs=4 * WATCHED_RUNS
    )
    found = outcome.value or {}
    faults = {ref: each for ref, each in found.items() if isinstance(each, NumericFault)}
    if reshaped and not any(each.why in ("overflow", "NaN") for each in faults.values()):
        return not_judged(Reason.ROUNDING, RESHAPED)
    if first := next((each for each in suspects if each.ref in faults), None):
        alike = [each for each in suspects if each is not first and each.ref.is_gradient == first.ref.is_gradient]
        # What spoils the forward pass spoils the gradients too.
        evidence = [each for ref, each in faults.items() if ref.is_gradient == first.ref.is_gradient]
        return Verdict("wrong", differences=(first, *alike), evidence=evidence)
    if not_finite := [each for each in suspects if each.how == NOT_FINITE]:
        return agreed if nan_anyway else Verdict("wrong", differences=tuple(not_finite[:1]))
    if outcome.status != "done":
        return not_judged(Reason.UNEXPLAINED, f"its error could not be traced: {outcome.message}")
    if any(each.is_whole for each in suspects):  # the floats that were chosen by them differ too
        return not_judged(Reason.ROUNDING, CHOICES)
    outputs = [each for each in suspects if each.ref.kind == "output" and each.share > GROSS]
    if outputs and not _is_explained(judge, outputs[0], dtype, reference):
        return Verdict("imprecise", differences=tuple(outputs), evidence=list(found.values())[:1])
    return agreed
