"""The check of gradients: each hand-written backward pass against its own forward pass."""

from functools import partial

from kernelscope.call.functions import Backward
from kernelscope.call.sites import Site
from kernelscope.call.subject import Subject
from kernelscope.checks.gradients.uses import MAX_FORMS, Recorder
from kernelscope.checks.gradients.variants import Evidence, OneBackward, verdict_on
from kernelscope.engine.cause import Cause
from kernelscope.engine.checking import Checking
from kernelscope.engine.findings import briefly, what_differs
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import Variant
from kernelscope.engine.verdict import OF_VALUES, Verdict, of_lost_probe
from kernelscope.results.ledger import Fault, Reason, When

# About so many runs of the call go into the verdict on one Function.
RUNS = 400

NONE_USED = "no gradient goes through a Function in Python, or an op with a backward pass of its own."
NOT_GIVEN = "it gives none, and your call asks for none. If it should, pass a tensor that requires a gradient."


def _used(subject: Subject) -> tuple[dict[Backward, int], str]:
    """Each with the number of forms that its arguments take, and the exception if there is one."""
    recorder = Recorder()
    error = recorder.run(subject)
    return {backward: len(forms) for backward, forms in recorder.used.items()}, error


def _advice(evidence: Evidence) -> str:
    if evidence.purpose:
        return "If that is what you mean, there is nothing to do."
    if evidence.advice:
        return evidence.advice
    if evidence.needs_other_values:
        return "Look for a clamp, a threshold or a mask that only one of the two passes has."
    if evidence.is_missing:
        return "Return that gradient, or detach the argument if it is not meant to learn."
    if evidence.needs_even_incoming:
        return "It is right if the incoming gradient is all ones. Multiply by that gradient, element by element."
    if evidence.ratio is not None:
        return "Look for a sign or a constant factor, such as the count in a mean."
    return "Write the forward pass in plain torch, and compare the two with ks.same to see which elements are off."


class GradientsCheck(Checking[OneBackward]):
    """Hold each hand-written backward pass that the call uses against the slope of its own forward pass.

    That is each `autograd.Function` other than torch's own, and each op of `torch.ops` with a backward pass from
    `register_autograd` or in C++. It gets the arguments that the call gives it, and uneven incoming gradients. It needs
    no float64.

    A gradient is `wrong`, or if it is slightly off `imprecise`. The warning `surrogate` is for one that seems to differ
    on purpose, as a straight-through estimator does. `data` has the Function as `op`, its line as `source`, and the
    argument as `where`.

    >>> import torch, kernelscope as ks
    >>> class Square(torch.autograd.Function):
    ...     forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x) or x * x)
    ...     backward = staticmethod(lambda ctx, incoming: incoming * ctx.saved_tensors[0])
    >>> ks.check_gradients(Square.apply, (torch.randn(3),)).findings[0].cause
    'gradients:wrong:Square'
    """

    name, title, noun = "gradients", "hand-written gradients", "Function"
    is_silent_if_unused = True

    @staticmethod
    def why_not(subject: Subject) -> str:
        return "" if subject.behavior.has_functions or subject.behavior.has_custom_ops else NONE_USED

    def explore(self) -> None:
        self.learn_gradients(Variant())
        outcome = self.runner.run(partial(_used, self.subject), runs=10)
        used, error = outcome.value or ({}, of_lost_probe(outcome).detail)
        has_failed = any(entry.code == Reason.REFERENCE_FAILS for entry in self.ledger.entries)
        if error:
            self.leave_out(self.title, Reason.RUN_FAILED, f"with gradients, the call fails: {briefly(error)}.")
        elif not used and not (has_failed and self.subject.behavior.has_functions):
            self.ledger.entries.clear()
            self.ledger.not_judged(self.title, Reason.DOES_NOT_APPLY, NONE_USED)
        for backward in (backward for backward, forms in used.items() if forms > MAX_FORMS):
            detail = f"only its first {MAX_FORMS} shapes and settings were tried."
            self.ledger.not_judged(f"further uses of {backward.name}", Reason.CUT_DOWN, detail)
        self.search.run(map(OneBackward, used))
        for tried in (each for each in self.search.tried if each.verdict.status == "ok" and each.verdict.detail):
            self.ledger.not_judged(f"{tried.verdict.detail} in {tried.variant.name}", Reason.NOT_ASKED_FOR, NOT_GIVEN)

    def verdict(self, variant: OneBackward) -> Verdict:
        """A kernel may crash on floats that it was not written for, which is no fault."""
        probe = partial(verdict_on, self.subject, variant.backward)
        outcome = self.runner.run(partial(probe, True), runs=RUNS, confirm=False)
        outcome = outcome if outcome.value else self.runner.run(partial(probe, False), runs=RUNS, confirm=False)
        detail = of_lost_probe(outcome).detail
        return outcome.value or Verdict("untested", f"run by itself, it fails: {detail}", why=Reason.RUN_FAILED)

    def replayed(self, variant: OneBackward, gradients: bool) -> Verdict:
        """The edit that mends a Function may move its line."""
        self.explore()
        verdicts = [each.verdict for each in self.search.tried if each.variant.name == variant.name]
        unused = Verdict("skipped", f"the call does not use {variant.name}.")
        return max(verdicts, key=lambda verdict: verdict.status != "ok", default=unused)

    def causes(self, tried: Tried[OneBackward]) -> list[Cause]:
        assert tried.variant.backward
        name, source = tried.variant.backward
        return [Cause(Place(Site(name, source=source), backward=True, is_own_backward=True))]

    def may_share_a_cause(self, group: Group[OneBackward], tried: Tried[OneBackward]) -> bool:
        return False

    def _fault(self, group: Group[OneBackward]) -> Fault:
        verdict = group.smallest.verdict
        assert verdict.status in OF_VALUES
        evidence: Evidence = verdict.evidence
        differs = what_differs(self.subject, verdict)
        if evidence.purpose:
            kind, when = "surrogate", When.DOUBTFUL
            summary = f"A backward pass departs from its forward pass, as in {evidence.purpose}: {differs}."
        else:
            is_certain = verdict.status == "wrong" and not evidence.needs_other_values
            kind, when = verdict.status, When.AS_GIVEN if is_certain else When.DOUBTFUL
            summary = f"{kind.capitalize()} gradient against its own forward pass: {differs}."
        script = Script(why_not="the fault is in your own Function")
        return self.fault(group, when, kind=kind, summary=summary, advice=_advice(evidence), script=script)

    def faults(self) -> list[Fault]:
        return [self._fault(group) for group in self.search.groups]
