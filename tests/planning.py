"""Plans with chosen steps, so that no test rests on which change wins a race."""

import torch
from torch import nn

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.optimize.late_proof import prove
from kernelscope.optimize.proved_plan import Proof
from kernelscope.plans import edits, pieces
from kernelscope.plans.plan import Step
from kernelscope.plans.signature import Reads
from kernelscope.profile.changed_call import Change, Changed
from kernelscope.results.values import Named

MODEL = Named("model")
BY_TWO = Step(pieces.split, size=2, inputs={"args[0]": 0}, outputs=[0])
FOLD = Step(edits.folding_norms, model=MODEL, pairs={"0": "1"})


def network(channels=4):
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.BatchNorm2d(channels)).eval()
    model[1].running_mean.normal_()
    return model


def result_with(fn, args, *plan):
    """Unproved, and for this call alone."""
    call = Call(fn, args, {})
    details = Proof(Subject.walked(call), Changed((Change("plan", steps=plan),)), [], Reads()).details(call)
    return ks.Result(investigation="fit", subject="s", summary="", decided=True, machine={}, details=details)


def proved(fn, args, *plan, budget=None):
    return prove(plan, Call(fn, args, {}), budget)


def runs_the_plan(planned, *args, **kwargs):
    """It also holds the answer against the bare model's."""
    before = planned.plan_usage.planned
    torch.testing.assert_close(planned(*args, **kwargs), planned.__wrapped__(*args, **kwargs))
    return planned.plan_usage.planned > before
