"""The one rule for wrong against rounded. docs/verdicts.md gives it with examples."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kernelscope.calls.dispatch import FLOAT64_EPS
from kernelscope.engine.compare import Errors, Scale
from kernelscope.engine.observe import FILLS, Options
from kernelscope.engine.references import Compared, Reference, References
from kernelscope.engine.ties import find_ties
from kernelscope.engine.variant import Ref, V
from kernelscope.engine.verdict import Difference, Status, Verdict

FLOAT32_EPS = torch.finfo(torch.float32).eps

# As shares of a value: the most that rounding explains in float64, and what two runs of the same code may differ by.
FLOAT64_TOLERANCE = 1e-6
SLIGHT = 1e-3

# From this share an unexplained error is wrong and not merely imprecise. It is less where float64 cannot show that
# both runs compute the same thing.
GROSS = 0.1
GROSS_WITHOUT_FLOAT64 = 0.01

JITTER_RUNS = 12
FEW_JITTER_RUNS = 2  # for a large call's first look, and for float64, where only a tie makes a value jump

# A large call's error within this many times its jitter passes without a float64 run.
LIKE_JITTER = 2

RANDOM = "it draws random numbers where they cannot be replayed: in compiled code, a custom op or another thread."
SENSITIVE = "the results differ widely, but so do two runs on inputs that differ by rounding."
TIES = "the values have ties, which may be broken either way."
UNSTABLE = "the values have ties, or are just as sensitive to rounding."
TEXT = "text in the output differs, which rounding might explain. Check the numbers that it comes from."


@dataclass(frozen=True)
class Leeway:
    """What a precision excuses, in units in the last place and in multiples of what jitter does."""

    at_once: float
    rounding: float  # also how many times less accurate one run may be than the other
    sensitivity: float


# 16-bit floats have so few digits that the factors of wider ones would excuse an error of half the value.
WIDE, NARROW = Leeway(8, 100, 30), Leeway(0.5, 4, 4)


def leeway(eps: float) -> Leeway:
    return WIDE if eps <= FLOAT32_EPS else NARROW


def slight(eps: float) -> float:
    """The share of a value by which two ways of computing it may differ, in this precision, without a second look."""
    return max(SLIGHT, leeway(eps).rounding * eps)


@dataclass
class Judge(References[V]):
    """`unrepeatable` are the values that differ between two runs of one variant. They are left out of every verdict."""

    may_use_float64: bool = True
    max_jitter_runs: int = JITTER_RUNS
    unrepeatable: set[Ref] = field(default_factory=set)
    output_errors: dict[V, float] = field(default_factory=dict)  # the largest of each variant, as a share of its value
    _cleared: set[tuple[V, tuple[tuple[Ref, float], ...]]] = field(default_factory=set)
    _with_other_text: set[V] = field(default_factory=set)
    _convicted: set[Ref] = field(default_factory=set)

    def compared(self, reference: Reference[V], variant: V, options: Options) -> Compared | Verdict:
        compared = self.against(reference, variant, options)
        if isinstance(compared, Verdict):
            return compared
        return replace(compared, errors={ref: e for ref, e in compared.errors.items() if ref not in self.unrepeatable})

    def _not_repeating(self, reference: Reference[V]) -> set[Ref]:
        again = self.against(reference, reference.variant, Options(fill=FILLS[1]))
        if isinstance(again, Verdict):
            return set(reference.seen.forms)
        differing = set()
        for ref, error in again.errors.items():
            scale = reference.expected.scale(ref)
            # A clock's reading hardly moves for its size, so a plain number that moves at all is left out.
            if ref in reference.seen.numbers or error > (slight(scale.eps) * scale.unit if scale.eps else 0):
                differing.add(ref)
        return differing

    def first_reference(self, variant: V) -> Reference[V] | Verdict:
        """It is run twice, to find what does not repeat."""
        reference = self.reference(variant)
        if isinstance(reference, Verdict):
            return reference
        self.unrepeatable = self._not_repeating(reference)
        is_lost = self.cannot_judge(reference) or self.unrepeatable - reference.seen.numbers
        if is_lost and self.runner.has_worker and self.runner.processes.can_fork:
            # State that cannot be put back, such as an iterator's, is the same in every new fork.
            self.runner = self.runner.apart()
            self.made.clear()
            return self.first_reference(variant)
        return reference

    def cannot_judge(self, reference: Reference[V]) -> bool:
        """Whether what does not repeat is the call's result, and not merely something beside it, such as its time."""
        tensors = reference.seen.forms.keys() - reference.seen.numbers
        lost = self.unrepeatable & tensors
        is_much = 2 * len(lost) >= len(tensors)
        return bool(self.unrepeatable) and (is_much or any(ref.kind == "output" for ref in lost))

    def _eps(self, scale: Scale) -> float:
        return max(scale.eps, self.subject.habits.eps) if self.subject.habits.eps < 0.1 else scale.eps

    def screen(self, variant: V) -> Verdict | Errors:
        """One run. It gives the errors that need a closer look, or the verdict if none does."""
        reference = self.reference(variant.reference())
        if isinstance(reference, Verdict):
            return replace(reference, status="untested" if reference.status == "untested" else "skipped")
        compared = self.compared(reference, variant, Options())
        if isinstance(compared, Verdict):
            return compared
        outputs = [d.share for d in differences_of(compared.errors, reference) if d.ref.kind == "output"]
        self.output_errors[variant] = max(outputs, default=0)
        errors = {}
        for ref, error in compared.errors.items():
            scale = reference.expected.scale(ref)
            tolerated = variant.tolerance * scale.unit if scale.eps else 0
            if error > max(tolerated, scale.limit(leeway(scale.eps).at_once)):
                errors[ref] = error
        if compared.seen.texts != reference.seen.texts:
            self._with_other_text.add(variant)
        return errors or Verdict("ok")

    def verdict(self, variant: V) -> Verdict:
        errors = self.screen(variant)
        if isinstance(errors, Verdict):
            verdict = errors
        else:
            # Many variants reach the same kernels and give the same bits.
            key = variant.reference(), tuple(errors.items())
            verdict = Verdict("ok") if key in self._cleared else self.closer_look(variant, errors)
            if verdict.status == "ok":
                self._cleared.add(key)
        return Verdict("untested", TEXT) if verdict.status == "ok" and variant in self._with_other_text else verdict

    def closer_look(self, variant: V, errors: Errors) -> Verdict:
        reference, habits = self.reference(variant.reference()), self.subject.habits
        assert isinstance(reference, Reference)
        if habits.draws and not habits.replays:
            return Verdict("untested", RANDOM)
        if self.subject.is_large:
            errors = self.beyond_jitter(self.beyond_rounding(errors, reference), reference, like_jitter=True)
            if not errors:
                return Verdict("ok")
            known = differences_of({ref: errors[ref] for ref in self._convicted & errors.keys()}, reference)
            if any(difference.share > GROSS for difference in known):
                return Verdict("wrong", differences=known, shows_in_float64=True)
        exact = self._arbiter(variant)
        verdict = (
            exact
            and not (self.subject.is_compiled or variant.is_compiled)
            and self._in_float64(variant, errors, reference, exact)
        )
        if not verdict or verdict.status == "ok":
            verdict = self._as_it_runs(variant, errors, reference, exact, agrees_in_float64=bool(verdict))
        return self._unless_tied(variant, verdict) if verdict.differences else verdict

    def _arbiter(self, variant: V) -> Reference[V] | None:
        """The reference in float64. If the call rejects that and is compiled, the reference in eager torch."""
        tries = [Options(in_float64=True, eager=True)] if self.may_use_float64 else []
        if self.may_use_float64 and self.subject.is_compiled:
            tries.append(Options(eager=True))
        runs = (self.reference(variant.reference(), options) for options in tries)
        return next((run for run in runs if isinstance(run, Reference)), None)

    def beyond_rounding(self, errors: Errors, reference: Reference[V]) -> Errors:
        beyond = {}
        for ref, error in errors.items():
            scale = reference.expected.scale(ref)
            eps = self._eps(scale)
            # Where a value is exactly 0 it has no scale of its own, and only what is tiny beside 1 passes.
            scale = scale if scale.size else replace(scale, unit=1)
            if error > scale.limit(leeway(eps).rounding, eps):
                beyond[ref] = error
        return beyond

    def beyond_jitter(self, errors: Errors, reference: Reference[V], *, like_jitter: bool = False) -> Errors:
        """Those errors that jittering the reference's inputs does not come near. Each run is made once."""
        is_wide = reference.options.in_float64
        runs = FEW_JITTER_RUNS if like_jitter or (is_wide and not self.subject.is_small) else self.max_jitter_runs

        def explained(ref: Ref) -> float:
            scale, moved = reference.expected.scale(ref), reference.moved.get(ref, 0)
            if like_jitter:
                # Whole numbers that jump, and values that jitter turns to NaN, are left to float64.
                return LIKE_JITTER * moved if scale.eps and math.isfinite(moved) else 0
            return moved * leeway(reference.seen.eps if is_wide else self._eps(scale)).sensitivity

        while (errors := {ref: e for ref, e in errors.items() if e > explained(ref)}) and reference.jitter_runs < runs:
            options = Options(in_float64=is_wide, jitter=reference.jitter_runs, jitter_eps=reference.seen.eps)
            jittered = self.compared(reference, reference.variant, options)
            reference.jitter_runs += 1
            for ref, moved in jittered.errors.items() if isinstance(jittered, Compared) else ():
                reference.moved[ref] = max(moved, reference.moved.get(ref, 0))
        return errors

    def _in_float64(self, variant: V, errors: Errors, reference: Reference[V], exact: Reference[V]) -> Verdict | None:
        """Rounding shrinks with the precision, and a fault does not. None if the variant cannot run in float64."""
        wide = self.compared(exact, variant, Options(in_float64=True))
        if isinstance(wide, Verdict):
            return None
        remaining = {}
        for ref, error in wide.errors.items():
            scale = reference.expected.scale(ref)
            eps = max(exact.seen.eps, exact.expected.scale(ref).eps)
            share = FLOAT64_TOLERANCE if eps == FLOAT64_EPS else slight(eps)
            if ref in errors and error > (share * (scale.unit or 1) if scale.eps else 0):
                remaining[ref] = error
        if wrong := self.beyond_jitter(remaining, exact):
            self._convicted |= wrong.keys()
            differences = differences_of({ref: errors[ref] for ref in wrong}, reference)
            return Verdict("wrong", differences=differences, shows_in_float64=True)
        # In a call that narrows inside, a gradient that should be zero stays noise. Nothing else may jump like that.
        is_pure = exact.seen.eps == FLOAT64_EPS and self.subject.habits.eps > FLOAT64_EPS
        if any(is_pure or not reference.expected.scale(ref).eps for ref in remaining):
            return Verdict("untested", UNSTABLE)
        return Verdict("ok")

    def _as_it_runs(
        self, variant: V, errors: Errors, reference: Reference[V], exact: Reference[V] | None, agrees_in_float64: bool
    ) -> Verdict:
        """In the call's own precision, where a kernel may be wrong although its float64 twin is right."""
        beyond_rounding = self.beyond_rounding(errors, reference)
        differences = differences_of(self.beyond_jitter(beyond_rounding, reference), reference)
        if differences and exact:
            differences = self._arbitrated(variant, differences, reference, exact)
        if not differences:
            excused = differences_of(beyond_rounding, reference)
            is_wide_open = any(d.is_whole or (d.ref.kind == "output" and d.share > GROSS) for d in excused)
            return Verdict("untested", SENSITIVE) if is_wide_open and not agrees_in_float64 else Verdict("ok")

        def is_gross(difference: Difference) -> bool:
            is_narrow = leeway(self._eps(reference.expected.scale(difference.ref))) is NARROW
            limit = GROSS if agrees_in_float64 or is_narrow else GROSS_WITHOUT_FLOAT64
            return difference.is_whole or difference.share > limit

        gross = tuple(filter(is_gross, differences))
        status: Status = "wrong" if gross else "imprecise"
        arbiter = ("float64" if exact.options.in_float64 else "eager torch") if exact else ""
        return Verdict(status, differences=gross or differences, arbiter=arbiter)

    def _arbitrated(
        self, variant: V, differences: tuple[Difference, ...], reference: Reference[V], exact: Reference[V]
    ) -> tuple[Difference, ...]:
        """Those in which one run is far less accurate than the other, whichever of the two that is."""
        of_variant, of_reference = (self.compared(exact, each, Options()) for each in (variant, reference.variant))
        if isinstance(of_variant, Verdict) or isinstance(of_reference, Verdict):
            return differences
        lopsided = []
        for difference in differences:
            own, other = of_reference.errors.get(difference.ref, 0), of_variant.errors.get(difference.ref, 0)
            factor = leeway(self._eps(reference.expected.scale(difference.ref))).rounding
            if difference.error > factor * min(own, other):
                lopsided.append(replace(difference, reference_error=own, variant_error=other))
            elif difference.share > GROSS:  # the arbiter is far from both, so it has nothing to say
                lopsided.append(difference)
        return tuple(lopsided)

    def _unless_tied(self, variant: V, verdict: Verdict) -> Verdict:
        only_positions = all(difference.is_whole for difference in verdict.differences)
        if not (only_positions or variant.repeats_indices):
            return verdict
        ties = self.runner.run(
            partial(find_ties, partial(self.observe, self.subject, variant.reference())), runs=4
        ).value
        if ties and ((only_positions and ties.picks_among_equals) or (variant.repeats_indices and ties.scatters)):
            return Verdict("untested", TIES)
        return verdict


def differences_of(errors: Errors, reference: Reference[V]) -> tuple[Difference, ...]:
    """Outputs, then gradients, then what was written, and within each the order in which they were observed."""
    order = {ref: index for index, ref in enumerate(reference.seen.forms)}
    differences = []
    for ref in sorted(errors, key=lambda ref: (ref.kind != "output", not ref.is_gradient, order.get(ref, -1))):
        scale = reference.expected.scale(ref)
        is_whole = not scale.eps and ref in order
        differences.append(Difference(ref, errors[ref], scale.unit, is_whole, is_update=scale.unit < scale.size))
    return tuple(differences)
