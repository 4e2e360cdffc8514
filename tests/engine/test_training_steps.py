"""A training step is judged whole: its loss, gradients, weights, buffers and optimizer state."""

import copy
import random

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from support import alarms, errors, replayed, scrambles


class Careless(torch.autograd.Function):
    """Its gradient is wrong when its input was transposed."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * scrambles(ctx.saved_tensors[0]).cos()


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return Careless.apply(x * self.scale)


class Momentum(torch.optim.Optimizer):
    """`read` and `keep` stand for what its kernel makes of the gradient's strides and of its state's."""

    def __init__(self, parameters, lr, read=torch.clone, keep=torch.clone):
        super().__init__(parameters, {"lr": lr})
        self.read, self.keep = read, keep

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros(weight.shape))
            velocity.copy_(0.9 * self.keep(velocity) + self.read(weight.grad))
            weight.sub_(velocity, alpha=self.param_groups[0]["lr"])


def training(model, optimizer):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss

    return step


def only_error(step, x):
    (finding,) = errors(ks.check(step, (x,), only="layouts"))
    assert replayed(finding, step, (x,)) == finding.kind
    return finding


@pytest.mark.slow
def test_a_wrong_gradient_behind_dropout_that_the_step_clears_and_does_not_yet_use():
    model = nn.Sequential(Wave(), nn.Dropout(0.3), nn.Linear(4, 2))
    finding = only_error(training(model, torch.optim.Adam(model.parameters(), lr=0)), randn(4, 6).T)
    assert finding.summary.startswith("Wrong gradient with your inputs as they are: model.0.scale.grad")
    assert finding.cause == "layouts:wrong:Careless:model.0"


@pytest.mark.slow
@pytest.mark.parametrize("careless", ["read", "keep"])
def test_an_optimizer_that_ignores_the_strides_of_a_gradient_or_of_its_state(careless):
    model = nn.Linear(4, 3, bias=False)
    step = training(model, Momentum(model.parameters(), 1e-4, **{careless: scrambles}))
    step(randn(5, 4))
    assert only_error(step, randn(5, 4)).summary.startswith("Wrong")


@pytest.mark.slow
def test_a_wrong_running_statistic():
    class Tracker(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            self.mean = self.mean.lerp(scrambles(x).mean(0), 0.1)
            return super().forward(x)

    model = Tracker()
    assert "model.mean is off" in only_error(training(model, torch.optim.SGD(model.parameters())), randn(5, 4)).summary


@pytest.mark.slow
@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda weights: torch.optim.SGD(weights, 0.1, 0.9, foreach=True)])
def test_a_healthy_step_passes_and_nothing_of_it_changes(make):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)).share_memory()
    optimizer = make(model.parameters())
    step = training(model, optimizer)
    step(randn(6, 4))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]))
    result = ks.check(step, (randn(6, 4),), skip="compile")
    assert (result.ok, [item.what for item in result.untested]) == (True, ["other batches"]), result
    assert alarms(result) == []  # the first bias has a gradient of 0, so its update is noise in any precision
    after = model.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[0]["lr"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_step_that_updates_only_every_other_call_is_the_same_in_every_run():
    model, calls = nn.Linear(4, 2), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        nonlocal calls
        calls += 1
        model(x).sum().backward()
        if calls % 2 == 0:
            optimizer.step()

    step(randn(3, 4))
    result = ks.check(step, (randn(3, 4),), only="layouts")
    assert (result.ok, result.untested) == (True, []), result


@pytest.mark.slow
def test_a_step_that_takes_its_batch_from_an_iterator_is_judged():
    model, batches = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), iter(randn(999, 3, 4))
    step = training(model, torch.optim.Adam(model.parameters()))
    result = ks.check(lambda shift: step(next(batches) + shift).item(), (randn(3, 4),), only="layouts")
    assert (result.ok, result.untested) == (True, []), result


@pytest.mark.slow
def test_a_step_whose_data_no_run_can_repeat_is_no_pass():
    model = nn.Linear(4, 4)
    step = training(model, torch.optim.Adam(model.parameters()))
    result = ks.check(lambda x: step(x * random.SystemRandom().random()).item(), (randn(3, 4),), only="layouts")
    assert (result.ok, result.findings) == (False, [])


@pytest.mark.slow
def test_a_worker_that_cannot_be_forked_gives_the_same_verdicts(no_forks):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

    def step(x):
        model(x.as_strided(x.shape, (4, 1)) if x.T.is_contiguous() else x).square().sum().backward()

    result = ks.check_layouts(step, (randn(3, 4),), timing=False)
    assert ([finding.cause for finding in result.findings], result.untested) == (["layouts:wrong:as_strided"], [])


@pytest.mark.slow
def test_a_fused_optimizer_is_not_blamed_for_layouts_that_autograd_never_gives_it():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 4))
    step = training(model, torch.optim.AdamW(model.parameters(), fused=True))
    step(ids := torch.randint(9, (3, 5)))
    assert alarms(ks.check(step, (ids,), only="layouts")) == []


@pytest.mark.slow
def test_over_several_steps_the_optimizer_is_blamed_and_not_the_next_op_to_read_its_weight():
    model = nn.Conv2d(3, 4, 3)
    step = training(model, torch.optim.AdamW(model.parameters(), 0.1, fused=True))
    step(x := randn(2, 3, 6, 6))
    model.to(memory_format=torch.channels_last)
    finding = ks.check(lambda x: (step(x), model(x).detach())[1], (x,), only="layouts").findings[0]
    assert (finding.data["as_given"], finding.data["op"]) == (True, "_fused_adamw_")


@pytest.mark.slow
def test_several_steps_in_one_call_each_see_the_new_weights_under_autocast():
    model = nn.Linear(4, 3)
    step = training(model, torch.optim.SGD(model.parameters(), 0.3))
    assert alarms(ks.check(lambda x: [step(x), step(x), model(x).detach()], (randn(5, 4),), only="precision")) == []


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_step_that_makes_weights_nan_is_an_error_whichever_check_runs(optimizer):
    model = nn.Linear(4, 3)
    step = training(lambda x: model(x).log(), optimizer(model.parameters()))
    (finding,) = errors(
        ks.check(lambda x: (step(x), model(x).sqrt().sum().backward(), step(x)), (randn(9, 4),), only="empty")
    )
    assert (finding.kind, finding.data["as_given"], finding.data["op"]) == ("nan", True, "log")
