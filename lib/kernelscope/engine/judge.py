"""The one rule for wrong against rounded. docs/verdicts.md gives it in outline."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from kernelscope.call.dispatch import FLOAT64_EPS, TF32_EPS
from kernelscope.engine.compare import Errors
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import FILLS, Options
from kernelscope.engine.references import Compared, Reference, References
from kernelscope.engine.ties import find_ties
from kernelscope.engine.variant import Ref, V
from kernelscope.engine.verdict import Difference, Status, Verdict, not_judged
from kernelscope.results.ledger import Reason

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

# A gradient this far below the largest should be zero, as that of a bias before a batch norm, and is all rounding.
NOISE = 1e-4

RANDOM = "it draws random numbers where they cannot be replayed: in compiled code, a custom op or another thread."
SENSITIVE = "the results differ widely, but so do two runs on inputs that differ by rounding."
TIES = "the values have ties, which may be broken either way."
UNSTABLE = "the values have ties, or are just as sensitive to rounding."


@dataclass(frozen=True)
class Tolerance:
    """What a precision excuses, in units in the last place and in multiples of what jitter does."""

    at_once: float
    rounding: float  # also how many times less accurate one run may be than the other
    sensitivity: float


# 16-bit floats have so few digits that the factors of wider ones would excuse an error of half the value.
WIDE, NARROW = Tolerance(8, 100, 30), Tolerance(0.5, 4, 4)


def tolerance_of(eps: float) -> Tolerance:
    return WIDE if eps <= FLOAT32_EPS else NARROW


def slight(eps: float) -> float:
    """The share of a value by which two ways of computing it may differ, in this precision, without a second look."""
    return max(SLIGHT, tolerance_of(eps).rounding * eps)


@dataclass
class Judge(References[V]):
    """`unrepeatable` are the values that differ between two runs of one variant. They are left out of every verdict."""

    unrepeatable: set[Ref] = field(default_factory=set)
    seen: dict[V, Observation] = field(default_factory=dict)  # each variant's first run, without its values
    output_errors: dict[V, float] = field(default_factory=dict)  # the largest of each variant, as a share of its value
    suspects: set[V] = field(default_factory=set)  # they differ, and there has been no time for the verdict
    _cleared: set[tuple[V, tuple[tuple[Ref, float], ...]]] = field(default_factory=set)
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
        for each in differences_of(again.errors, reference):
            scale = reference.expected.scale(each.ref)
            if each.error > (slight(scale.eps) * scale.unit if scale.eps else 0) and not is_noise(each, reference):
                differing.add(each.ref)
        # A clock's reading hardly moves for its size, so plain numbers count if they move while no tensor does.
        return differing | again.errors.keys() if all(map(reference.seen.is_plain, again.errors)) else differing

    def first_reference(self, variant: V) -> Reference[V] | Verdict:
        """It is run twice, to find what does not repeat."""
        reference = self.reference(variant)
        if isinstance(reference, Verdict):
            return reference
        differing = self._not_repeating(reference) - self.unrepeatable
        if self.runner.has_worker and self.runner.processes.can_fork and _has_results(differing, reference.seen):
            # State that cannot be put back, such as an iterator's, is the same in every new fork.
            self.runner = self.runner.apart()
            self.made.clear()
            return self.first_reference(variant)
        self.unrepeatable |= differing
        return reference

    def cannot_judge(self, reference: Reference[V]) -> bool:
        """Whether what does not repeat is the call's result, and not merely something beside it, such as its time."""
        return _has_results({ref for ref in self.unrepeatable if ref.kind != "stored"}, reference.seen)

    def eps_of(self, ref: Ref, reference: Reference[V]) -> float:
        """Of the narrowest float that went into this value. It takes a watched run to know, in a call that has two."""
        behavior, own = self.subject.behavior, reference.expected.scale(ref).eps
        narrowest = max(behavior.eps if behavior.eps < 0.1 else 0, TF32_EPS * behavior.uses_tf32)
        if narrowest <= max(own, FLOAT32_EPS):
            return max(own, narrowest)
        watched = self.reference(reference.variant, Options(eager=True))
        rounding = watched.seen.rounding.get(ref, narrowest) if isinstance(watched, Reference) else narrowest
        return max(own, min(narrowest, rounding))

    def _again(self, variant: V, reference: Reference[V]) -> Verdict | Errors:
        """The first of its repeats that differs at all."""
        for attempt in range(1, 1 + variant.repeats):
            compared = self.compared(reference, variant, Options(fill=FILLS[attempt % 2]))
            if isinstance(compared, Verdict) or compared.errors:
                return compared if isinstance(compared, Verdict) else compared.errors
        self.output_errors[variant] = 0
        return Verdict("ok")

    def screen(self, variant: V) -> Verdict | Errors:
        """One run. It gives the errors that need a closer look, or the verdict if none does."""
        reference = self.reference(variant.reference())
        if isinstance(reference, Verdict):
            failure = f"the run that it is compared with fails: {reference.detail or 'it writes outside a tensor'}"
            return reference if reference.status == "untested" else not_judged(Reason.REFERENCE_FAILS, failure)
        if variant.repeats:
            return self._again(variant, reference)
        compared = self.compared(reference, variant, Options())
        if isinstance(compared, Verdict):
            return compared
        self.seen.setdefault(variant, compared.seen)
        outputs = [d.share for d in differences_of(compared.errors, reference) if d.ref.kind == "output"]
        self.output_errors[variant] = max(outputs, default=0)
        errors = {}
        for ref, error in compared.errors.items():
            scale = reference.expected.scale(ref)
            tolerated = variant.tolerance * scale.unit if scale.eps else 0
            if error > max(tolerated, scale.limit(tolerance_of(scale.eps).at_once)):
                errors[ref] = error
        return errors or self._by_sharing(variant, reference)

    def agrees_at_once(self, variant: V) -> bool:
        """At first sight, as two runs do that compute the same."""
        screened = self.screen(variant)
        return isinstance(screened, Verdict) and screened.status == "ok"

    def _by_sharing(self, variant: V, reference: Reference[V]) -> Verdict:
        """For a variant whose values agree."""
        shared = self.seen[variant].shared if variant in self.seen else reference.seen.shared
        for path, other in sorted(
            shared ^ reference.seen.shared, key=lambda pair: (pair[1].startswith("output"), pair)
        ):
            when = "in this run only" if (path, other) in shared else "in the other run only"
            difference = Difference(Ref("output", path), math.inf, sharing=f"{other} {when}")
            return Verdict("wrong", differences=(difference,), why="shared memory")
        return Verdict("ok")

    def verdict(self, variant: V) -> Verdict:
        errors = self.screen(variant)
        if isinstance(errors, Verdict):
            return errors
        reference = self.reference(variant.reference())
        assert isinstance(reference, Reference)
        # Many variants reach the same kernels and give the same bits.
        if (key := (reference.variant, tuple(errors.items()))) not in self._cleared:
            self.suspects.add(variant)
            verdict = self._closer_look(variant, errors, reference)
            self.suspects.remove(variant)
            if verdict.status != "ok":
                return verdict
            self._cleared.add(key)
        return self._by_sharing(variant, reference)

    def _closer_look(self, variant: V, errors: Errors, reference: Reference[V]) -> Verdict:
        behavior = self.subject.behavior
        if variant.is_strict:
            return Verdict("wrong", differences=differences_of(errors, reference))
        if variant.repeats:
            beyond = differences_of(self.beyond_rounding(errors, reference), reference)
            if beyond := tuple(each for each in beyond if not is_noise(each, reference)):
                return Verdict("wrong", differences=beyond)
            return Verdict("imprecise", differences=differences_of(errors, reference), is_rounding=True)
        if behavior.draws and not behavior.replays:
            return not_judged(Reason.RANDOM, RANDOM)
        if own_verdict := variant.closer_look(self, errors):
            return own_verdict
        if self.subject.is_large:
            errors = self.beyond_jitter(self.beyond_rounding(errors, reference), reference, like_jitter=True)
            if not errors:
                return Verdict("ok")
            known = differences_of({ref: errors[ref] for ref in self._convicted & errors.keys()}, reference)
            if any(difference.share > GROSS for difference in known):
                return Verdict("wrong", differences=known, shows_in_float64=True)
        exact, verdict = self.arbiter(variant), None
        if exact and not (self.subject.is_compiled or variant.is_compiled):
            verdict = self._in_float64(variant, errors, reference, exact)
        if verdict is None or verdict.status == "ok":
            verdict = self._as_it_runs(variant, errors, reference, exact, agrees_in_float64=verdict is not None)
        return self.unless_tied(variant, verdict) if verdict.status != "untested" and verdict.differences else verdict

    def arbiter(self, variant: V) -> Reference[V] | None:
        """The reference in float64. If the call rejects that and is compiled, the reference in eager torch."""
        tries = [Options(in_float64=True, eager=True), *[Options(eager=True)] * self.subject.is_compiled]
        runs = (self.reference(variant.reference(), options) for options in tries)
        return next((run for run in runs if isinstance(run, Reference)), None)

    def beyond_rounding(self, errors: Errors, reference: Reference[V]) -> Errors:
        beyond = {}
        for ref, error in errors.items():
            scale, eps = reference.expected.scale(ref), self.eps_of(ref, reference)
            # Where a value is exactly 0 it has no scale of its own, and only what is tiny beside 1 passes.
            scale = scale if scale.size else replace(scale, unit=1)
            if error > scale.limit(tolerance_of(eps).rounding, eps):
                beyond[ref] = error
        return beyond

    def beyond_jitter(
        self, errors: Errors, reference: Reference[V], *, like_jitter: bool = False, is_brief: bool = False
    ) -> Errors:
        """Those errors that jittering the reference's inputs does not come near. Each run is made once."""
        is_wide = reference.options.in_float64
        is_brief = is_brief or like_jitter or (is_wide and not self.subject.is_small)
        runs = FEW_JITTER_RUNS if is_brief else JITTER_RUNS

        def is_explained(ref: Ref, error: float) -> bool:
            scale, moved = reference.expected.scale(ref), reference.moved.get(ref, 0)
            if like_jitter:  # whole numbers that jump, and values that jitter turns to NaN, are left to float64
                return bool(scale.eps) and math.isfinite(error) and error <= LIKE_JITTER * moved
            if not math.isfinite(error):
                return ref in reference.broken
            if not moved:
                return False
            eps = (
                min(reference.seen.eps, reference.seen.rounding.get(ref, 1)) if is_wide else self.eps_of(ref, reference)
            )
            return error <= moved * (tolerance_of(eps) if scale.eps or not is_wide else NARROW).sensitivity

        while (errors := {r: e for r, e in errors.items() if not is_explained(r, e)}) and reference.jitter_runs < runs:
            self.jitter(reference)
        return errors

    def jitter(self, reference: Reference[V]) -> None:
        """One more run on inputs that differ by rounding. The reference keeps how far its values have moved."""
        is_wide = reference.options.in_float64
        jitter_eps = reference.seen.eps if is_wide else TF32_EPS * self.subject.behavior.uses_tf32
        options = Options(in_float64=is_wide, jitter=reference.jitter_runs, jitter_eps=jitter_eps)
        jittered = self.compared(reference, reference.variant, options)
        reference.jitter_runs += 1
        for ref, moved in jittered.errors.items() if isinstance(jittered, Compared) else ():
            if math.isfinite(moved):
                reference.moved[ref] = max(moved, reference.moved.get(ref, 0))
            else:
                reference.broken.add(ref)

    def _in_float64(self, variant: V, errors: Errors, reference: Reference[V], exact: Reference[V]) -> Verdict | None:
        """Rounding shrinks with the precision, and a fault does not. None if the variant cannot run in float64."""
        wide = self.compared(exact, variant, Options(in_float64=True))
        if isinstance(wide, Verdict):
            return None
        remaining, is_pure = {}, {}
        for ref in wide.errors.keys() & errors.keys():
            scale = reference.expected.scale(ref)
            eps = max(min(exact.seen.eps, exact.seen.rounding.get(ref, 1)), exact.expected.scale(ref).eps, FLOAT64_EPS)
            share = FLOAT64_TOLERANCE if eps == FLOAT64_EPS else slight(eps)
            if wide.errors[ref] > (share * (scale.unit or 1) if scale.eps else 0):
                remaining[ref] = wide.errors[ref]
                is_pure[ref] = not scale.eps or (exact.seen.eps == FLOAT64_EPS < self.subject.behavior.eps)
        if wrong := self.beyond_jitter(remaining, exact):
            self._convicted |= wrong.keys()
            differences = differences_of({ref: errors[ref] for ref in wrong}, reference)
            return Verdict("wrong", differences=differences, shows_in_float64=True)
        # In a call that narrows inside, a gradient that should be zero stays noise. Nothing else may jump like that.
        return not_judged(Reason.ROUNDING, UNSTABLE) if any(is_pure.values()) else Verdict("ok")

    def _as_it_runs(
        self, variant: V, errors: Errors, reference: Reference[V], exact: Reference[V] | None, agrees_in_float64: bool
    ) -> Verdict:
        """In the call's own precision, where a kernel may be wrong although its float64 twin is right."""
        beyond_rounding = self.beyond_rounding(errors, reference)
        differences = differences_of(self.beyond_jitter(beyond_rounding, reference), reference)
        if differences and exact:
            differences = self._arbitrated(variant, differences, reference, exact)
        if not differences:
            excused = [each for each in differences_of(beyond_rounding, reference) if not is_noise(each, reference)]
            is_wide_open = any(each.is_whole or each.share > GROSS for each in excused) and not agrees_in_float64
            return not_judged(Reason.ROUNDING, SENSITIVE) if is_wide_open else Verdict("ok")

        def is_gross(difference: Difference) -> bool:
            is_narrow = tolerance_of(self.eps_of(difference.ref, reference)) is NARROW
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
            if difference.error > tolerance_of(self.eps_of(difference.ref, reference)).rounding * min(own, other):
                lopsided.append(replace(difference, reference_error=own, variant_error=other))
            elif difference.share > GROSS:  # the arbiter is far from both, so it has nothing to say
                lopsided.append(difference)
        return tuple(lopsided)

    def unless_tied(self, variant: V, verdict: Verdict) -> Verdict:
        only_positions = all(difference.is_whole for difference in verdict.differences)
        if not (only_positions or variant.repeats_indices):
            return verdict
        ties = self.runner.run(
            partial(find_ties, partial(self.observe, self.subject, variant.reference())), runs=4
        ).value
        if ties and ((only_positions and ties.picks_among_equals) or (variant.repeats_indices and ties.scatters)):
            return not_judged(Reason.ROUNDING, TIES)
        return verdict


def _has_results(refs: set[Ref], seen: Observation) -> bool:
    tensors = {ref for ref in seen.forms if not seen.is_plain(ref)}
    return bool(refs & (tensors or seen.forms.keys()))


def is_noise(difference: Difference, reference: Reference[V]) -> bool:
    """Whether it is in a gradient that should be zero, or in what an optimizer makes of such a gradient."""
    ref, scales = difference.ref, reference.expected.scales
    gradients = {each.path: scale for each, scale in scales.items() if each.is_gradient}
    if ref.kind == "output" or ref not in scales or not gradients:
        return False
    tiny = NOISE * max(scale.size for scale in gradients.values())
    is_in_a_weight = ref.kind == "tensor" and ref.path in gradients and math.isfinite(difference.error)
    return gradients[ref.path].size < tiny if is_in_a_weight else max(scales[ref].size, difference.error) < tiny


def differences_of(errors: Errors, reference: Reference[V]) -> tuple[Difference, ...]:
    """Outputs, then gradients, then what was written, and within each the order in which they were observed."""
    order = {ref: index for index, ref in enumerate(reference.seen.forms)}
    differences = []
    for ref in sorted(errors, key=lambda ref: (ref.kind != "output", not ref.is_gradient, order.get(ref, -1))):
        scale = reference.expected.scale(ref)
        is_whole = not scale.eps and ref in order
        how = "is another text" if reference.seen.kinds.get(ref) == "text" else ""
        differences.append(Difference(ref, errors[ref], scale.unit, is_whole, scale.unit < scale.size, how=how))
    return tuple(differences)
