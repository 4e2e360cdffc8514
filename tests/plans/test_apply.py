"""What `apply` takes and gives, and the code to paste."""

import builtins
import copy
import dis
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.plans import edits, steps
from kernelscope.plans.clones import codes_in
from kernelscope.plans.plan import KINDS, Step
from planning import BY_TWO, FOLD, MODEL, network, proved, result_with, runs_the_plan
from support import HOSTILE, pasted, python


@pytest.fixture
def x():
    return randn(5, 3, 6, 6)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (network(8), "is a Sequential of 3 modules and 240 parameters"),
        (torch.relu, "for Sequential, not for relu"),
    ],
)
def test_another_model_is_refused(x, other, message):
    with pytest.raises(ks.KernelscopeError, match=message):
        ks.apply(result_with(network(), (x,), BY_TWO), other)


def test_a_plan_for_a_function_is_refused_for_the_model_inside_it(x):
    model = network()

    def classify(x):
        return model(x).flatten(1).softmax(1)

    with pytest.raises(ks.KernelscopeError, match="Pass classify"):
        ks.apply(result_with(classify, (x,), BY_TWO), model)


@torch.no_grad()
def test_a_planned_callable_says_how_many_calls_ran_the_plan_and_why_the_others_did_not(x):
    planned = ks.apply(result_with(model := network(), (x,), BY_TWO), model)
    for args in ((x,), (x,), (x[:1],)):
        planned(*args)
    model.train()
    planned(x), planned(input=x)
    usage = planned.plan_usage
    assert (usage.calls, usage.planned, list(usage.reasons.values())) == (5, 2, [1, 2])
    assert [reason.split()[0] for reason in usage.reasons] == ["args[0]", "model"]


@torch.no_grad()
def test_a_plan_with_a_budget_warns_before_it_runs_a_call_whole_and_only_then(x, recwarn):
    planned = ks.apply(proved(model := network(), (x,), BY_TWO, budget=1000), model)
    assert [runs_the_plan(planned, randn(size, 3, 6, 6)) for size in (1, 3, 500)] == [True] * 3
    assert not recwarn
    with pytest.warns(UserWarning, match="larger"):
        assert runs_the_plan(planned, randn(5, 3, 6, 60))
    with torch.enable_grad(), pytest.warns(UserWarning, match="runs whole"):
        assert not runs_the_plan(planned, x)


@torch.no_grad()
def test_one_plan_can_be_applied_on_top_of_another(x):
    model = network()
    both = ks.apply(result_with(model, (x,), BY_TWO), ks.apply(result_with(model, (x,), FOLD), model))
    torch.testing.assert_close(both(x), model(x))


def test_pieces_that_do_not_join_are_run_whole_and_counted_so():
    def longest(x):
        return x[:, : int(x.count_nonzero(1).max())]

    planned = ks.apply(result_with(longest, (x := torch.ones(4, 4).tril(),), BY_TWO), longest)
    with pytest.warns(UserWarning, match="runs whole"):
        assert not runs_the_plan(planned, x)


@pytest.fixture
def folded(x):
    with torch.no_grad():
        model = network()
        yield model, ks.apply(result_with(model, (x,), FOLD), model)


def test_a_planned_module_saves_and_loads_as_its_model_does_inside_another_module_too(folded, x):
    (model, planned), other = folded, network()
    parent, plain = nn.Sequential(planned, nn.ReLU()), nn.Sequential(other, nn.ReLU())
    assert list(parent.state_dict()) == list(plain.state_dict())
    assert [name for name, _ in planned.named_parameters()] == [name for name, _ in model.named_parameters()]
    parent(x)
    parent.load_state_dict(plain.state_dict())
    torch.testing.assert_close((parent(x), model(x)), (plain(x), other(x)))
    assert runs_the_plan(planned, x)


def test_a_planned_module_passes_on_its_mode_its_dtype_and_its_attributes(folded, x):
    model, planned = folded
    assert (nn.Sequential(planned).train()[0].training, model[1].training) == (True, True)
    assert planned.eval().double() is planned
    assert (model[0].weight.dtype, runs_the_plan(planned, x.double())) == (torch.float64, False)
    assert runs_the_plan(planned.float(), x)
    planned.note, planned[1] = "mine", nn.Tanh()
    assert (model.note, type(model[1]), runs_the_plan(planned, x)) == ("mine", nn.Tanh, False)


def test_a_hook_on_a_planned_module_runs_once_and_leaves_the_plan_and_the_model_alone(folded, x):
    model, planned = folded
    expected = model(x)
    planned.register_forward_hook(lambda module, args, output: output + 1)
    torch.testing.assert_close((planned(x), model(x)), (expected + 1, expected))
    assert planned.plan_usage.planned == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_of_a_planned_module_has_its_own_weights_and_still_runs_the_plan(folded, x, duplicate):
    model, planned = folded
    expected, other = planned(x), duplicate(planned)
    model[0].weight.normal_()
    torch.testing.assert_close(other(x), expected)
    assert other.plan_usage.planned == 1


def test_a_planned_module_has_its_models_own_methods(x):
    class Own(nn.Sequential):
        def eval(self):
            self.was_told = True
            return super().eval()

    planned = ks.apply(result_with(model := Own(*network()), (x,), BY_TWO), model)
    assert (planned.eval() is planned, model.was_told, isinstance(planned, Own), len(planned)) == (True, True, True, 2)
    nn.utils.parametrizations.weight_norm(linear := ks.apply(result_with(own := nn.Linear(6, 2), (x,), BY_TWO), own))
    assert (list(linear.state_dict()), runs_the_plan(linear, x)) == (list(own.state_dict()), False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        torch.jit.trace,
        lambda module, x: torch.jit.script(module),
        lambda module, x: torch.fx.symbolic_trace(module),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: torch.compile(module, backend="eager"),
    ],
    ids=["trace", "script", "fx", "export", "compile"],
)
def test_a_planned_module_converts_as_its_model_does(folded, x, convert):
    model, planned = folded
    planned(x)
    for module in (planned, nn.Sequential(planned)):
        torch.testing.assert_close(convert(module, x)(x), model(x))


def test_a_planned_module_can_be_checked(folded, x):
    _, planned = folded
    assert ks.check(planned, (x,), only="batch").ok


@pytest.mark.parametrize(
    "step",
    [
        {"step": "exec", "settings": {}},
        {"step": "with_attribute", "settings": {"model": {"name": "model"}, "paths": ["__class__.x"], "value": 1}},
        {"step": "with_keyword", "settings": {"name": "x", "value": {"torch": "load"}}},
        {"step": "split"},
    ],
)
def test_a_file_can_name_only_known_steps_and_plain_values(x, step):
    result_with(model := network(), (x,), BY_TWO).save("plan.json")
    document = json.loads(Path("plan.json").read_text())
    document["details"]["plan"]["steps"] = [step]
    Path("plan.json").write_text(json.dumps(document))
    with pytest.raises(ks.KernelscopeError, match="plan"):
        ks.apply(ks.load("plan.json"), model)


def test_the_users_text_stays_text_in_the_code():
    def echo(text=""):
        return text

    for text in (HOSTILE, "a', 'b\n" * 40, "x" * 300):
        assert pasted(result_with(echo, (), Step(steps.with_keyword, name="text", value=text)), echo=echo)() == text


def test_each_step_is_pasted_with_all_that_it_uses_and_takes_none_of_the_users_names():
    for function in KINDS.values():
        exec(result_with(torch.relu, (), Step(function)).code.partition("\nplanned = ")[0], names := {})
        assert set(names) == {"__builtins__", "torch", "make_plan_steps", "plan_steps"}
        steps_of = (dis.get_instructions(code) for code in codes_in(names["make_plan_steps"].__code__))
        used = {each.argval for own in steps_of for each in own if each.opname == "LOAD_GLOBAL"}
        assert used <= {*names, *dir(builtins)}, function


def test_a_result_without_a_plan_is_refused():
    with pytest.raises(ks.KernelscopeError, match="has no plan"):
        ks.apply(ks.Result(investigation="check", subject="s", summary="", decided=True, machine={}), torch.relu)
    with pytest.raises(ks.KernelscopeError, match="a result and then the function"):
        ks.apply(torch.relu, None)


@pytest.mark.filterwarnings("ignore:.*without its plan")
@torch.no_grad()
def test_pasted_code_keeps_to_the_proved_shapes_and_states_its_other_conditions_first(x):
    model, sizes = network(), []
    model[1].register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    layout = Step(edits.with_weights, model=MODEL, names=["0.weight"], layout="channels_last")
    result = result_with(model, (x,), layout, BY_TWO)
    assert result.code.startswith(f"# {result.details['conditions']}")
    planned = pasted(result, model=model)
    for given, pieces in ((x, 3), (x[:4], 1)):
        sizes.clear()
        output, count = planned(given), len(sizes)
        torch.testing.assert_close((output, count), (model(given), pieces))


WITHOUT_POSIX = """
import os, signal, sys
import pandas, psutil, pytest, torch  # these know by themselves that this is not Windows
sys.modules["fcntl"] = sys.modules["resource"] = None
del os.fork, os.register_at_fork, os.sched_getaffinity, signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1
import kernelscope as ks
from kernelscope.errors import KernelError, UsageError

model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
x, result = torch.randn(5, 3, 6, 6), ks.load("plan.json")
with torch.no_grad():
    torch.testing.assert_close((planned := ks.apply(result, model))(x), model(x))
assert planned.plan_usage.planned == 1, planned.plan_usage
for name in ("check", "check_layouts", "speed_up", "tuner"):
    with pytest.raises(UsageError, match="WSL"):
        getattr(ks, name)(model, (x,))
with pytest.raises(KernelError, match="WSL"):
    ks.kernels.resize(torch.ones(3, 8, 8, dtype=torch.uint8), (4, 4))
"""


@pytest.mark.slow
@torch.no_grad()
def test_on_windows_a_saved_plan_applies_and_a_check_is_refused(x):
    result_with(network(), (x,), BY_TWO, FOLD).save("plan.json")
    done = python(WITHOUT_POSIX)
    assert done.returncode == 0, done.stderr
