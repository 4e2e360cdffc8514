"""What the guard must notice, and what must not cost a plan its calls."""

import copy
import functools
import gc
import os
import threading
import types

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn, randn

import kernelscope as ks
from kernelscope.plans import edits, steps
from kernelscope.plans.plan import Step
from kernelscope.results.values import Named
from planning import BY_TWO, FOLD, MODEL, network, proved, result_with, runs_the_plan

X = randn(5, 3, 6, 6)

CENTRES = False
model = step_count = anneal_count = None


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


def test_a_flag_is_noticed_wherever_the_code_reads_it(monkeypatch):
    options, local, listed = types.SimpleNamespace(use_mean=False), threading.local(), [False]
    local.centres = False

    def centred(x, kind="mean"):
        flags = CENTRES, Settings.centres, getattr(options, f"use_{kind}"), local.centres, listed[0]
        return x - x.mean(0) if any(flags) or os.environ.get("CENTRES") else x.exp()

    planned = ks.apply(proved(centred, (X,), BY_TWO), centred)
    setters = [
        functools.partial(setattr, *place)
        for place in ((Settings, "centres"), (options, "use_mean"), (local, "centres"))
    ]
    setters += [functools.partial(globals().__setitem__, "CENTRES"), functools.partial(listed.__setitem__, 0)]
    setters.append(lambda value: monkeypatch.setenv("CENTRES", "1") if value else monkeypatch.delenv("CENTRES"))
    for put in setters:
        for value in (True, False):
            put(value)
            assert runs_the_plan(planned, X) != value


def test_a_flag_in_a_tensor_is_noticed():
    model, flag = network(), torch.tensor(False)
    planned = ks.apply(result_with(fn := lambda x: model(x) + bool(flag), (X,), FOLD), fn)
    assert [runs_the_plan(planned, X), flag.fill_(True) and runs_the_plan(planned, X)] == [True, False]


@pytest.mark.parametrize("switch", [lambda strength: strength > 0, lambda strength: strength.item() > 1000])
@pytest.mark.parametrize(("other", "splits"), [(lambda x: x - x.mean(0), False), (torch.sin, True)])
def test_a_branch_on_a_buffer_rules_a_split_out_if_its_other_side_mixes_the_samples(switch, other, splits):
    strength = torch.zeros(())
    assert bool(proved(lambda x: other(x) if switch(strength) else x.exp(), (X,), BY_TWO).details["plan"]) == splits


def test_a_patched_class_of_torchs_is_noticed(monkeypatch):
    planned = ks.apply(result_with(model := network(), (X,), FOLD), model)
    planned(X)
    monkeypatch.setattr(nn.BatchNorm2d, "forward", lambda self, input: input)
    assert not runs_the_plan(planned, X)


def test_writes_through_a_view_that_dlpack_has_lent_are_noticed():
    planned = ks.apply(result_with(model := network(), (X,), FOLD), model)
    planned(X)
    view = torch.from_dlpack(model[0].weight.detach())
    for _ in range(3):
        planned(X), planned(X)
        view += 1
        assert not runs_the_plan(planned, X)


def test_a_plan_that_is_dropped_leaves_no_mark_on_the_weights():
    ks.apply(result_with(model := network(), (X,), FOLD), model)(X)
    gc.collect()
    assert not torch._C._is_cow_tensor(model[0].weight)


def test_weights_that_a_call_swaps_and_puts_back_are_not_copied():
    model = network()
    average = model[0].weight.clone()

    def predict(x):
        kept = model[0].weight.clone()
        model[0].weight.data.copy_(average)
        output = model(x)
        model[0].weight.data.copy_(kept)
        return output

    assert proved(predict, (X,), FOLD).details["plan"] is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "act",
    [
        lambda model, ids: model.save_pretrained("saved"),
        lambda model, ids: model(ids, output_hidden_states=True),
        lambda model, ids: model(ids, labels=ids),
        lambda model, ids: model.requires_grad_(False),
    ],
)
def test_ordinary_use_of_a_transformers_model_does_not_stop_its_plan(act):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model, ids = (
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=50, **sizes)).eval(),
        torch.randint(50, (4, 5)),
    )
    planned = ks.apply(proved(model, (ids,), BY_TWO), model)
    act(model, ids)
    assert runs_the_plan(planned, ids), planned.plan_usage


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


class Decay:
    def __init__(self, trainer):
        self.trainer = trainer

    def after_step(self):
        if self.trainer.steps == 3:
            self.trainer.optimizer.param_groups[0]["lr"] /= 10


class Counting(torch.optim.Adam):
    count = 0

    def step(self):
        self.count += 1
        return super().step()


class Trainer:
    """At some steps only, it logs, lowers its rate, and keeps a copy of its model."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 6), nn.Tanh()))
        self.optimizer = Counting(self.model.parameters(), 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.epoch, self.steps, self.losses, self.callbacks, self.kept = 0, 0, [], [Decay(self)], None

    def step(self, x):
        self.optimizer.zero_grad()
        (loss := self.model(x).square().mean()).backward()
        self.optimizer.step()
        self.steps += 1
        self.callbacks[0].after_step()
        if self.steps % 2 == 0:
            self.losses.append(loss.item() + self.epoch)
        if self.steps == 5:
            self.kept = copy.deepcopy(self.model)


@torch.enable_grad()
def test_what_a_trainer_does_at_some_steps_only_happens_as_without_the_plan():
    bare, trainer = Trainer(), Trainer()
    plan = (
        Step(edits.checkpoint, model=Named("self.model"), names=["1"]),
        Step(edits.with_optimizer, optimizer=Named("self.optimizer"), kind="fused"),
    )
    planned, seen = ks.apply(proved(trainer.step, (X,), *plan), trainer.step), []
    for own, step in ((bare, bare.step), (trainer, planned)):
        for own.epoch in range(7):
            step(X)
            own.scheduler.step()
        seen.append((own.losses, own.model(X), own.kept(X), own.optimizer.count, own.optimizer.param_groups[0]["lr"]))
    torch.testing.assert_close(*seen)
    assert (planned.plan_usage.planned, type(trainer.kept)) == (7, nn.Sequential)


def counting(x):
    global step_count
    step_count += 1
    return model(x)


def annealed(x):
    global anneal_count
    anneal_count += 1
    return model(x) * (rate() if anneal_count > 100 else 1)


def rate():
    return 100 / anneal_count


@pytest.mark.slow
def test_a_call_that_counts_gets_only_plans_that_suit_any_branch_and_keep_its_count(monkeypatch):
    for name, value in (("model", network()), ("step_count", 0), ("anneal_count", 0)):
        monkeypatch.setitem(globals(), name, value)
    checkpoint = Step(edits.checkpoint, model=MODEL, names=["1"])
    planned = ks.apply(proved(counting, (X,), checkpoint), counting)
    assert ([runs_the_plan(planned, X) for _ in range(2)], globals()["step_count"]) == ([True, True], 4)
    refused = (annealed, checkpoint), (counting, BY_TWO), (counting, FOLD), (counting, Step(steps.without_autograd))
    assert [proved(fn, (X,), step).details["plan"] for fn, step in refused] == [None] * 4


def test_a_hook_that_files_outputs_under_its_module_finds_them_there():
    model, seen = network(), {}
    model.register_forward_hook(lambda module, args, output: seen.update({module: output}))
    planned = ks.apply(result_with(model, (X,), FOLD), model)
    assert (planned(X) is seen[model], planned.plan_usage.planned) == (True, 1)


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
