"""The comparison of a candidate with its reference, in the frame of a check."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy
import torch
from torch.utils import _pytree as pytree

from kernelscope.call.call import name_of
from kernelscope.call.sites import Site
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import FOR_INFERENCE, Checking
from kernelscope.engine.dimensions.finder import Dimension, Dimensions
from kernelscope.engine.entries import CACHE, NO_VALUES
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import briefly
from kernelscope.engine.judge import differences_of, is_noise
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import Options
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Verdict, not_judged
from kernelscope.quantities import some
from kernelscope.results import ledger
from kernelscope.results.ledger import Fault, Reason
from kernelscope.rewrite import accuracy, findings, inputs, modules
from kernelscope.rewrite.matching import Match, is_constant, match
from kernelscope.rewrite.side import OtherCallFails, Side, Terms
from kernelscope.rewrite.values import UNEVEN, holds_data, marks_padding

# A longer size is tried if, at a cost that grows with its square, it would take at most this share of the allowance.
LONG_SHARE = 1 / 40

# One side is the more accurate if the other's error is this many times its own.
CLOSER = 1.5

NO_GRAD = "you called it under no_grad."
NO_GRADIENT = "the candidate gives none, and your example asks for none."
IN_PLACE = "it is written in place, and your example asks for none."
ONLY_TENSORS = "only tensors that are passed as arguments are varied. Pass tensors, or give more examples."
UNMATCHED = "the other side has no weight with the same values."
UNMATCHED_STATE = "the candidate has no tensor of that name, with the same values to start from."
PADDED = "they are no answer, and each kind of attention gives others."
BRIEF = "the call is large, so it got fewer sizes, no other dtype, and gradients on few inputs."
EMPTY = "it has no elements. Use inputs that give some."
CONSTANT = "zeros or one constant would have passed too. Use real weights and inputs, or a smaller tolerance."


class Same(Checking[Side]):
    name, title, noun = "same", "the same answers", "input"
    needs_values = False  # an example may give zeros, as long as some other input does not

    def __init__(self, examination: Examination, *, vary: bool = True, tolerance: float = 0) -> None:
        super().__init__(examination)
        examination.known.was_looked_at = True  # a NaN that both sides give is no difference
        self.vary, subject = vary, self.subject
        # An output buffer of zeros that the call adds to must stay one.
        data = list(filter(holds_data, subject.arguments))
        self.buffers = [each for each in data if each.path in subject.behavior.written and is_constant(each.values)]
        paths = tuple(each.path for each in subject.arguments)
        terms = Terms(self.matched(), tuple(each.path for each in data if each not in self.buffers), paths, tolerance)
        self.example = self.usual = Side(terms=terms, is_candidate=True)
        self.agree_on(padding={path: subject.operands[path].values for path in self.attention_masks()})
        in_runs = tuple(each.path for each in filter(marks_padding, subject.arguments))
        self.agree_on(positions=inputs.positions(subject), in_runs=in_runs)
        self.is_wrong_as_given = True  # until it has been seen to pass
        self.free: list[Dimension] = []
        self.passages: modules.Passages | None = None
        reference = getattr(subject.call.fn, "reference", None)  # a recording has none
        if reference is not None and name_of(reference) not in ("<lambda>", "reference", examination.name):
            self.details["reference"] = name_of(reference)

    @staticmethod
    def why_not(subject: object) -> str:
        return ""

    def matched(self) -> Match:
        return match(self.subject)

    def attention_masks(self) -> list[str]:
        return inputs.attention_masks(self.subject)

    def agree_on(self, **terms: Any) -> None:
        self.example = self.usual = replace(self.example, terms=replace(self.example.terms, **terms))

    def forms_of(self, side: Side, backward: bool = False) -> Observation:
        return self.dimensions.run(side, backward)

    def differentiable(self) -> Sequence[str]:
        self.learn_gradients(self.example.reference())
        return self.subject.behavior.differentiated

    def _choose_gradients(self) -> None:
        """Those that both sides have, and those that the user asks for, whose absence is then a difference."""
        match, subject = self.example.terms.match, self.subject
        if not torch.is_grad_enabled():
            self.ledger.not_judged("gradients", Reason.NOT_ASKED_FOR, NO_GRAD)
            return
        paths = [path for path in self.differentiable() if path in match.of_reference]
        # An in-place kernel leaves autograd with a wrong picture of its argument, which matters only if that learns.
        written = [each for each in subject.arguments if each.path in subject.behavior.written and each.path in paths]
        if in_place := [each for each in written if not each.requires_grad and not subject.behavior.has_functions]:
            what = f"the gradient of {some([each.name for each in in_place], 'tensor')}"
            self.ledger.not_judged(what, Reason.NOT_ASKED_FOR, IN_PLACE)
            paths = [path for path in paths if subject.operands[path] not in in_place]
        if unmatched := [
            subject.operands[path].name for path in match.unmatched if subject.operands[path].requires_grad
        ]:
            what = f"the gradients of {some(list(dict.fromkeys(unmatched)), 'weight')}"
            self.ledger.not_judged(what, Reason.DOES_NOT_APPLY, UNMATCHED)
        self._differentiate(paths)
        ours, theirs = (self.forms_of(side, backward=True) for side in (self.example, self.example.reference()))
        gives_arrays = any(kind == "array" for kind in ours.kinds.values())

        def is_asked_for(path: str) -> bool:
            operand = subject.operands[path]
            return operand.requires_grad and not gives_arrays and (operand.is_argument or not match.is_for_inference)

        missing = [ref.path for ref in theirs.forms if ref.kind == "gradient" and ref not in ours.forms]
        if dropped := [path for path in missing if not (is_asked_for(path) or ours.is_lost)]:
            what = f"the gradient of {some([subject.operands[path].name for path in dropped], 'tensor')}"
            detail = f"the candidate raises {briefly(ours.error)}." if ours.error else NO_GRADIENT
            # A backward pass that somebody wrote is meant to run, unless it says that it is not there.
            is_broken = bool(ours.error) and subject.behavior.has_functions and not gives_arrays
            if is_broken and NotImplementedError.__name__ not in ours.error_classes:
                self.ledger.not_judged(what, Reason.RUN_FAILED, detail + FOR_INFERENCE, essential=True)
            else:
                self.ledger.not_judged(what, Reason.NOT_ASKED_FOR, detail)
        self._differentiate([path for path in paths if path not in dropped and Ref("gradient", path) in theirs.forms])

    def _differentiate(self, paths: Sequence[str]) -> None:
        """These tensors of the reference's, and the candidate's that stand for them."""
        pairs = (pair for pair in self.example.terms.match.operands if pair[1] in paths)
        self.judge.subject = self.subject.knowing(
            differentiated=tuple(dict.fromkeys(p for pair in pairs for p in pair))
        )
        self.dimensions = Dimensions(self.subject, self.runner, self.example.reference())

    def prepare(self) -> None:
        ours, theirs = (self.forms_of(side) for side in (self.example, self.example.reference()))
        self.agree_on(match=self.example.terms.match.with_outputs(ours, theirs))
        for path in theirs.caches:
            self.ledger.not_judged(path, Reason.STATE, CACHE, is_value=True)
        if not all(mask.all() for mask in self.example.terms.padding.values()):
            self.ledger.not_judged("the features of padded tokens", Reason.DOES_NOT_APPLY, PADDED)
        if state := self.example.terms.match.unmatched_state:
            self.ledger.not_judged(f"what is written to {some(state, 'tensor')}", Reason.UNSUPPORTED, UNMATCHED_STATE)
        self._choose_gradients()

    def explore(self) -> None:
        self.prepare()
        if not (main := self.main_reference(self.example.reference())):
            return
        scales = tuple((ref, scale.unit, scale.eps) for ref, scale in main.expected.scales.items())
        self._measure(main)
        self.usual = replace(self.example, terms=replace(self.example.terms, example=scales))
        is_wrong = self.is_wrong_as_given = self.verdict(self.example).status in FAULTS
        if is_wrong and self.vary:  # a failure needs its sizes, to be shrunk by
            self._find_dimensions()
        self.search.run([self.usual if is_wrong else self.example])
        is_random = any(each.verdict.why == Reason.RANDOM for each in self.search.tried)
        if self.vary and not is_random and (self.finds_every_cause or not is_wrong):
            self._vary(main)
        if self.vary and self.search.groups and not self.finds_every_cause:
            self.ledger.not_judged("further inputs", Reason.CUT_DOWN, "the search ends early once it has a fault.")
        self._deny_a_pass_to_a_constant(main)

    def _find_dimensions(self) -> None:
        self.dimensions.usual = replace(self.example.reference(), family="probe")
        self.free = inputs.free_dimensions(self.dimensions)  # type: ignore[arg-type]
        for each in reversed(self.free):
            self.usual = self.usual.at(each.axes, each.size)

    def _vary(self, main: Reference[Side]) -> None:
        self._find_dimensions()
        subject, usual = self.subject, self._cut_down()
        is_brief = subject.is_large and (usual == self.usual or bool(subject.with_role("parameter")))
        if is_brief:
            usual = replace(usual, is_forward_only=True)
            self.ledger.not_judged("further inputs", Reason.CUT_DOWN, BRIEF)
        # Dimensions that can change apart change together only if a side refuses one of them alone.
        joint = [each for each in self.free if any(set(other.axes) < set(each.axes) for other in self.free)]
        free = [each for each in self.free if each not in joint]
        self.search.run(inputs.plan(subject, usual, free, main.seen, is_brief))
        self.search.run(self._with_state_filled(main))
        self._list_matrices_of_zeros()
        leaves = pytree.tree_flatten((subject.call.args, subject.call.kwargs))[0]
        if not subject.arguments or any(isinstance(leaf, numpy.ndarray) for leaf in leaves):
            self.ledger.not_judged("other sizes and values", Reason.UNSUPPORTED, ONLY_TENSORS)
        not_taken = (each.variant for each in self.search.tried if each.verdict.status in ("refuses", "skipped"))
        refused = {axis for side in not_taken for axis in side.resized_axes}
        joint = [each for each in joint if refused.intersection(each.axes)]
        self.search.run(side for each in joint for side in inputs.along(subject, usual, each, is_brief))
        for dimension in () if is_brief else free + joint:
            self._lengthen(usual, dimension)

    def _list_matrices_of_zeros(self) -> None:
        """A new adapter has one, so that any way of merging it gives the same."""
        varied = {path for each in self.search.tried for path in each.variant.within}
        varied |= {own for own, other in self.example.terms.match.operands if other in varied}
        matrices = (each for each in self.subject.with_role("parameter") if each.values.ndim > 1)
        if names := [each.name for each in matrices if each.path not in varied and not each.values.any()]:
            what = f"the effect of {some(list(dict.fromkeys(names)), 'weight')}"
            self.ledger.not_judged(what, Reason.UNSUPPORTED, "zeros hide what is done with it. Give it other values.")

    def _with_state_filled(self, main: Reference[Side]) -> Iterator[Side]:
        """A constant argument that is written is state, such as a momentum, if the reference reads it."""
        for each in self.buffers:
            label = f"{UNEVEN} in {each.name}"
            side = replace(self.usual, family="values", change=UNEVEN, within=(each.path,), label=label)
            if accuracy.moved(self.judge, main, side.reference()):
                yield side

    def _cut_down(self) -> Side:
        """The example with its long dimensions shortened, to make the other inputs from, if it passes like that."""
        smaller = replace(self.usual, family="sizes", label="shorter sizes throughout")
        for cut in () if self.subject.is_small else self.usual.sizes:
            smaller = smaller.at(cut.axes, min(cut.size, inputs.SHORT if cut.axes[0].dim else inputs.SHORT_BATCH))
        if smaller.sizes == self.usual.sizes:
            return self.usual
        self.search.run([smaller])
        return smaller if Tried(smaller, Verdict("ok")) in self.search.tried else self.usual

    def _lengthen(self, usual: Side, dimension: Dimension) -> None:
        last, seconds = inputs.SIZES[-1], 0.0
        for size in inputs.LONG_SIZES:
            side = inputs.at_size(self.subject, usual, dimension, size)
            is_slow = seconds * (size / last) ** 2 > LONG_SHARE * self.runner.allowance.seconds
            if is_slow or not inputs.fits(self.subject, side):
                what = f"{dimension.words(self.subject)} from {size:,}"
                self.ledger.not_judged(what, Reason.CUT_DOWN, "it would take too much time or memory.")
                return
            self.search.run([side])
            if self.search.left or (self.search.groups and not self.finds_every_cause):
                return
            last, seconds = size, self.search.seconds[-1]

    def _measure(self, main: Reference[Side]) -> None:
        """The error on the example, and each side's against float64. Gradients that should be zero are left out."""
        compared = self.judge.compared(main, self.example, Options())
        if not isinstance(compared, Compared):
            return

        def largest(errors: dict[Ref, float]) -> float:
            shares = (each for each in differences_of(errors, main) if not is_noise(each, main))
            return max((each.share if each.scale else each.error for each in shares), default=0)

        self.details |= {"error": largest(compared.errors), "more_accurate": None}
        if compared.errors and (both := accuracy.against_float64(self.judge, self.example)):
            ours, theirs = map(largest, both)
            closer = "candidate" if CLOSER * ours < theirs else "reference" if CLOSER * theirs < ours else None
            self.details |= {"candidate_error": ours, "reference_error": theirs, "more_accurate": closer}
        terms = self.example.terms
        self.details |= {"lent_weights": terms.match.lends_weights, "tolerance": terms.tolerance}
        self.ledger.basis = ledger.with_the_reference(self.details)

    def _deny_a_pass_to_a_constant(self, main: Reference[Side]) -> None:
        """Unless for some value there is no one number that lies within the allowed error on every input."""
        floor, ceiling, count = dict[Ref, float](), dict[Ref, float](), dict[Ref, int]()
        agreed = self.search.agreed
        for side in agreed:
            reference = self.judge.made.get((side.reference(), Options()))
            for ref, form in reference.seen.forms.items() if isinstance(reference, Reference) else ():
                assert isinstance(reference, Reference)
                scale = reference.expected.scale(ref)
                if ref.kind in ("gradient", "stored") or reference.seen.steps.get(ref) == 0 or 0 in form.shape:
                    continue
                if not scale.eps or not math.isfinite(scale.low + scale.high):
                    if not reference.expected.is_vacuous:
                        return
                    continue
                slack = accuracy.allowed(self.judge, side, reference, ref)
                count[ref] = count.get(ref, 0) + math.prod(form.shape)
                floor[ref] = max(floor.get(ref, -math.inf), scale.high - slack)
                ceiling[ref] = min(ceiling.get(ref, math.inf), scale.low + slack)
                # A single number is always a constant, so only zero counts against it.
                if floor[ref] > ceiling[ref] or (
                    len(agreed) == count[ref] == 1 and not floor[ref] <= 0 <= ceiling[ref]
                ):
                    return
        # A value that cannot be compared denies the pass by itself, and no constant would have passed in its place.
        is_opaque = any(not main.seen.is_in_a_cache(Ref("output", path)) for path in main.seen.unknown)
        if agreed and not self.search.groups and not is_opaque:
            has_values = any(math.prod(form.shape) for ref, form in main.seen.forms.items() if not ref.is_gradient)
            detail = CONSTANT if has_values else EMPTY if main.seen.forms else NO_VALUES
            self.ledger.not_judged("the answer", Reason.NO_VALUES, detail, is_value=True)

    def _is_accepted(self, side: Side) -> bool:
        """By the reference, which must run, and give finite values wherever it does on the example."""
        reference = self.judge.reference(side.reference())
        if isinstance(reference, Verdict) or not self.main:
            return isinstance(reference, Verdict) and reference.status == "untested"
        given, scales = self.main.expected, reference.expected.scales.items()
        spoiled = (ref for ref, scale in scales if not math.isfinite(scale.low + scale.high))
        return not any(math.isfinite(given.scale(ref).low + given.scale(ref).high) for ref in spoiled)

    def verdict(self, variant: Side) -> Verdict:
        """A larger input gets more time before it counts as a hang."""
        seconds = self.runner.run_seconds
        self.runner.run_seconds *= inputs.growth(self.subject, variant)
        try:
            return self._verdict(variant)
        finally:
            self.runner.run_seconds = seconds

    def _verdict(self, variant: Side) -> Verdict:
        if not variant.is_example and not self._is_accepted(variant):
            return not_judged(Reason.NOT_AN_INPUT, "the reference does not accept it.")
        verdict = self.judge.verdict(variant)
        if verdict.status == "raises" and variant.family != "history":
            return verdict if variant.is_example else replace(verdict, status="refuses")
        if OtherCallFails.__name__ in verdict.classes:
            return not_judged(Reason.NOT_AN_INPUT, "the candidate refuses the other call.")
        # A fault that is accepted must not hide one that another kind of input shows.
        if verdict.status in OF_VALUES and self.finds_every_cause and not self.is_wrong_as_given:
            return replace(verdict, why=findings.symptom_of(Tried(variant, verdict)))
        return verdict

    def is_common(self, variant: Side) -> bool:
        return variant.is_example or variant in self.search.left

    def may_share_a_cause(self, group: Group[Side], tried: Tried[Side]) -> bool:
        return group.showing[0].variant.family in ("example", tried.variant.family)

    def causes(self, tried: Tried[Side]) -> list[Cause]:
        verdict = tried.verdict
        if verdict.status not in OF_VALUES:
            return super().causes(tried)
        if not self.subject.module_names or verdict.differences[0].sharing:
            return []
        if verdict.differences[0].ref.is_gradient:  # only ops that both sides run can be held together
            found = [] if self.example.terms.is_recorded else super().causes(tried)
            return [cause for cause in found if cause.place.backward][:1]
        probe = partial(modules.first_to_differ, self.subject, tried.variant, self.passages)
        module = self.runner.run(probe, runs=WATCHED_RUNS, confirm=False).value
        is_the_whole = all(
            name == module or name.startswith(f"{module}.") for name in self.subject.module_names.values()
        )
        return [Cause(Place(Site("", module)))] if module and not is_the_whole else []

    def faults(self) -> list[Fault]:
        found = [findings.of_group(self, group) for group in self.search.groups]
        return found + findings.notes(self)

    def row(self, tried: Tried[Side]) -> dict[str, Any]:
        side = tried.variant
        cut = next((cut for cut in side.sizes if cut.axes == side.resized_axes), None)
        dimension = next((each.words(self.subject) for each in self.free if each.axes == side.resized_axes), None)
        own = {"family": side.family, "dimension": dimension, "size": cut and cut.size, "is_shrunk": side.is_shrunk}
        return super().row(tried) | own
