"""Proving given steps on a call, for a plan that was saved without a signature."""

from collections.abc import Sequence
from typing import Any

from kernelscope.call.call import Call, name_of
from kernelscope.engine.examination import Examination, allowance_of
from kernelscope.optimize.fit.fit import DEFAULT_MAX_SECONDS, on_an_input_that_runs
from kernelscope.optimize.splits import why_not_split
from kernelscope.optimize.trials import Trials
from kernelscope.plans.plan import Step
from kernelscope.profile.changed_call import Change, Changed
from kernelscope.results.result import Result


def _proved(changed: Changed, budget: int | None, full: Examination, small: Examination) -> Result:
    trials, details = Trials(small), dict[str, Any]()
    with trials.running():
        proofs = trials.proofs
        objection = proofs.objection(proofs.verdict(changed)) or why_not_split(small, changed)
        if not objection:
            details = proofs.proof(changed, is_unlimited=bool(budget)).details(full.subject.call, budget=budget)
    objection = "there was no time to judge it" if trials.was_cut_short else objection
    return full.result("apply", objection, decided=True, details={"plan": None} | details)


def prove(plan: Sequence[Step], call: Call, budget: int | None = None) -> Result:
    """It has the plan with its signature, or its summary says why not."""
    changed = Changed((Change("the plan", steps=tuple(plan), is_lossy=any(step.loses_precision for step in plan)),))
    allowance = allowance_of(DEFAULT_MAX_SECONDS)
    return on_an_input_that_runs(call, name_of(call.fn), allowance, lambda *both: _proved(changed, budget, *both))
