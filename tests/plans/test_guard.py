"""What the guard must notice, and what must not cost a plan its calls."""

import functools
import types

import pytest
import safetensors.torch
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.plans import edits, steps
from kernelscope.plans.plan import Step
from kernelscope.results.values import Named
from planning import BY_TWO, FOLD, MODEL, network, proved, result_with, runs_the_plan

X = randn(5, 3, 6, 6)

CENTRES = False
model = step_count = None


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def mapped(model):
    safetensors.torch.save_file(model.state_dict(), "weights.safetensors")
    model.load_state_dict(safetensors.torch.load_file("weights.safetensors"), assign=True)


def overwritten_on_disk(model):
    with open("weights.safetensors", "r+b") as file:
        file.seek(-model[0].weight.nbytes, 2)
        file.write(bytes(8))


@pytest.mark.parametrize(
    ("store", "write"),
    [
        (mapped, lambda model: model[0].weight.data[100:101].neg_()),
        (mapped, overwritten_on_disk),
        (nn.Module.share_memory, lambda model: model[0].weight.data[100:101].neg_()),
        (lambda model: vars(model).update(view=model[0].weight.detach().numpy()), lambda model: model.view[9].fill(1)),
        (lambda model: None, lambda model: model[0].weight.data.copy_(model[0].weight.flip(0))),
    ],
    ids=["in a mapped file", "to the file", "in shared memory", "by an older NumPy view", "a permutation"],
)
def test_a_write_to_copied_weights_is_noticed_and_the_plan_then_runs_again(store, write):
    store(model := network(256))
    planned, before = ks.apply(result_with(model, (X,), FOLD), model), model(X)
    assert runs_the_plan(planned, X)
    write(model)
    assert not torch.allclose(model(X), before)
    assert [runs_the_plan(planned, X) for _ in range(2)] == [False, True]


def test_a_write_that_one_plan_has_seen_is_still_seen_by_another():
    result = result_with(model := network(), (X,), FOLD)
    plans = [ks.apply(result, model) for _ in range(2)]
    assert all(runs_the_plan(planned, X) for planned in plans)
    model[0].weight.data[-1] += 1
    assert [runs_the_plan(planned, X) for planned in plans for _ in range(2)] == [False, True] * 2


def test_weights_that_were_only_read_are_not_copied_again():
    planned = ks.apply(result_with(model := network(), (X,), FOLD), model)
    planned(X)
    model[0].weight.data_ptr()
    assert runs_the_plan(planned, X)


def test_statistics_that_a_plan_has_copied_can_still_grow_in_place():
    planned = ks.apply(result_with(model := network(), (X,), FOLD), model)
    planned(X)
    assert model[1].running_mean.resize_(100).fill_(1).sum() == 100


class Settings:
    centres = False


def test_a_flag_is_noticed_wherever_the_code_reads_it():
    options, flag, listed = types.SimpleNamespace(centres=False), torch.tensor(False), [False]

    def centred(x):
        return x - x.mean(0) if CENTRES or Settings.centres or options.centres or flag or listed[0] else x.exp()

    planned = ks.apply(proved(centred, (X,), BY_TWO), centred)
    setters = [functools.partial(setattr, holder, "centres") for holder in (Settings, options)]
    setters += [functools.partial(globals().__setitem__, "CENTRES"), functools.partial(listed.__setitem__, 0)]
    for put in (*setters, flag.fill_):
        for value in (True, False):
            put(value)
            assert runs_the_plan(planned, X) != value


def test_a_function_that_was_edited_since_its_proof_runs_as_it_is():
    functions = [lambda x: x.exp(), lambda x: x - x.mean(0)]
    result = proved(functions[0], (X,), BY_TWO)
    assert [runs_the_plan(ks.apply(result, fn), X) for fn in functions] == [True, False]


def test_arguments_may_come_by_name_and_a_default_may_be_spelt_out():
    def scaled(x, by=None, mix=0.0):
        return (x + mix * x.exp()) * (1 if by is None else by)

    planned = ks.apply(proved(scaled, (X,), BY_TWO), scaled)
    assert [runs_the_plan(planned, x=X), runs_the_plan(planned, X, None)] == [True, True]
    assert [runs_the_plan(planned, X, by=X), runs_the_plan(planned, X, mix=0.5)] == [False, False]


class Trainer:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 6), nn.Tanh()))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.epoch, self.steps, self.losses = 0, 0, []

    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.model(x).square().mean()).backward()
        self.optimizer.step()
        self.steps += 1
        self.losses.append(loss.item())


@torch.enable_grad()
def test_a_trainers_counters_logs_and_schedule_do_not_stop_its_plan():
    trainer = Trainer()
    result = proved(trainer.step, (X,), Step(edits.checkpoint, model=Named("self.model"), names=["1"]))
    planned = ks.apply(result, trainer.step)
    for trainer.epoch in range(3):
        planned(X)
        trainer.scheduler.step()
    assert (planned.plan_usage.planned, trainer.steps, len(trainer.losses)) == (3, 3, 3)


def counting(x):
    global step_count
    step_count += 1
    return model(x)


def annealed(x):
    global step_count
    step_count += 1
    return model(x) * rate()


def rate():
    return 1 if step_count < 100 else 0.5


def test_a_global_that_the_call_assigns_is_kept_up_and_one_that_others_would_miss_rules_clones_out(monkeypatch):
    monkeypatch.setitem(globals(), "model", network())
    monkeypatch.setitem(globals(), "step_count", 0)
    planned = ks.apply(proved(counting, (X,), FOLD), counting)
    assert ([runs_the_plan(planned, X) for _ in range(2)], step_count) == ([True, True], 4)
    assert proved(annealed, (X,), FOLD).details["plan"] is None
    assert proved(counting, (X,), BY_TWO).details["plan"] is None  # it would count each piece


def test_a_hook_that_files_outputs_under_its_module_rules_clones_out():
    model, seen = network(), {}
    model.register_forward_hook(lambda module, args, output: seen.update({module: output}))
    assert proved(model, (X,), FOLD).details["plan"] is None


def test_the_users_own_modules_are_not_touched_even_during_a_call():
    model, seen = network(), []
    model.append(nn.Tanh())[2].register_forward_hook(lambda *_: seen.append(any("forward" in vars(m) for m in model)))
    layout = Step(edits.with_weights, model=MODEL, names=["0.weight"], layout="channels_last")
    model[2].register_forward_hook(lambda *_: seen.append(not model[0].weight.is_contiguous()))
    assert runs_the_plan(ks.apply(result_with(model, (X,), layout, FOLD), model), X)
    assert not any(seen)


@pytest.mark.slow
def test_a_branch_that_was_never_judged_is_not_compiled():
    def either(x):
        return x.exp().sin() if x.sum() > 0 else x.cos().abs()

    planned = ks.apply(proved(either, (X.abs(),), Step(steps.compiled)), either)
    assert runs_the_plan(planned, X.abs())
    known = set(steps.COMPILED_GRAPHS)
    assert (runs_the_plan(planned, -X.abs()), steps.COMPILED_GRAPHS) == (False, known)
