"""The judge for 16-bit floats, where a large error may be mere rounding."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kernelscope.checks.precision.mishaps import GRADIENT_OFF, Mishap, diagnose
from kernelscope.checks.precision.variants import Precision
from kernelscope.engine.compare import Errors
from kernelscope.engine.judge import FEW_JITTER_RUNS, GROSS, NARROW, RANDOM, WIDE, Judge, differences_of
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import Difference, Verdict

MAX_DIAGNOSED = 6  # values

NOT_FINITE = "has NaN or infinity"
RESHAPED = "its result has another shape, as when rounding moves a value across a threshold."
NAN_ANYWAY = "its result has NaN in float32 too, in other places."
CHOICES = "integers in the result differ, which rounding might explain. Check the floats that they come from."


def _is_noise(difference: Difference, reference: Reference[Precision]) -> bool:
    """As the gradient of a bias before a batch norm is, which should be 0, and so that bias's update too."""
    if difference.ref.kind == "output" or difference.is_whole or not math.isfinite(difference.error):
        return False
    scale = reference.expected.scale(difference.ref)
    is_in_the_last_digit = scale.unit < WIDE.at_once * scale.eps * scale.size
    return is_in_the_last_digit or reference.moved.get(difference.ref, 0) > GROSS * scale.unit


@dataclass
class HalfJudge(Judge[Precision]):
    max_jitter_runs: int = FEW_JITTER_RUNS
    causes: dict[Precision, Mishap | Place | None] = field(default_factory=dict)

    def _is_of_gradients(self, ref: Ref) -> bool:
        """An optimizer's state and its update are as rough as the gradients that they are made of."""
        if ref.kind in ("tensor", "stored") and self.subject.habits.accumulates:
            return ref.kind == "stored" or self.subject.operands[ref.path].role in ("parameter", "state")
        return ref.is_gradient

    def _reshaped(self, variant: Precision, reference: Reference[Precision]) -> set[Ref]:
        compared = self.compared(reference, variant, Options())
        ours, theirs = compared.seen.forms if isinstance(compared, Compared) else {}, reference.seen.forms
        return {ref for ref in ours.keys() & theirs.keys() if ours[ref].shape != theirs[ref].shape}

    def _suspects(self, errors: Errors, reference: Reference[Precision]) -> list[Difference]:
        """Forward comes first, and then what is not finite. Left out is what is noise even in float32."""
        differences = differences_of(self.beyond_jitter(errors, reference), reference)
        meaningful = (each for each in differences if not _is_noise(each, reference))
        large = [each for each in meaningful if each.share > GRADIENT_OFF or not self._is_of_gradients(each.ref)]
        return sorted(large, key=lambda each: (each.ref.is_gradient, math.isfinite(each.error)))

    def _is_explained(self, difference: Difference, variant: Precision, reference: Reference[Precision]) -> bool:
        """Whether float32 moves as far, once its inputs are moved as this dtype's rounding moves them."""
        for seed in range(2 * FEW_JITTER_RUNS):
            options = Options(jitter=seed, jitter_eps=torch.finfo(variant.dtype).eps)
            moved = self.compared(reference, reference.variant, options)
            if isinstance(moved, Compared) and difference.error <= NARROW.sensitivity * moved.errors.get(
                difference.ref, 0
            ):
                return True
        return False

    def closer_look(self, variant: Precision, errors: Errors) -> Verdict:
        reference, habits = self.reference(variant.reference()), self.subject.habits
        assert isinstance(reference, Reference)
        if habits.draws and not habits.replays:
            return Verdict("untested", RANDOM)
        if not (suspects := self._suspects(errors, reference)):
            return Verdict("ok")
        reshaped = set() if all(math.isfinite(each.error) for each in suspects) else self._reshaped(variant, reference)
        suspects = [
            each
            if math.isfinite(each.error) or each.is_whole or each.ref in reshaped
            else replace(each, how=NOT_FINITE)
            for each in suspects
        ]
        # One recording explains all gradients alike, and all that was written. Each output has its own way back.
        chosen = {each.ref if each.ref.kind == "output" else each.ref.kind: each for each in reversed(suspects)}
        # An update that stalls is off by all of itself, and may do so in one weight only, such as a norm's ones.
        updates = sorted((each for each in suspects if each.is_update), key=lambda each: abs(each.share - 1))
        errors_of = [(each.ref, each.error) for each in suspects if each in (*chosen.values(), *updates[:2])]
        probe = partial(diagnose, self.subject, variant, errors_of[:MAX_DIAGNOSED])
        outcome = self.runner.run(probe, runs=4 * WATCHED_RUNS)
        ref, cause = outcome.value or (suspects[0].ref, None)
        self.causes[variant] = cause
        first = next(each for each in suspects if each.ref == ref)
        if reshaped and not (isinstance(cause, Mishap) and cause.why in ("overflow", "NaN")):
            return Verdict("untested", RESHAPED)
        if isinstance(cause, Mishap):
            alike = [each for each in suspects if each is not first and each.ref.is_gradient == first.ref.is_gradient]
            return Verdict("wrong", differences=(first, *alike))
        if not_finite := [each for each in suspects if each.how]:
            self.causes[variant] = None
            if reference.expected.with_nan:
                return Verdict("untested", NAN_ANYWAY)
            return Verdict("wrong", differences=tuple(not_finite[:1]))
        if outcome.status != "done":
            return Verdict("untested", f"its error could not be traced: {outcome.message}")
        outputs = [each for each in suspects if each.ref.kind == "output" and not each.is_whole and each.share > GROSS]
        if outputs and not self._is_explained(outputs[0], variant, reference):
            return Verdict("imprecise", differences=tuple(outputs))
        return Verdict("untested", CHOICES) if any(each.is_whole for each in suspects) else Verdict("ok")
