import builtins
import dis
import json
import random
import threading
from pathlib import Path

import pytest
import torch
from torch import nn, randn
from torch.nn.attention import SDPBackend

import kernelscope as ks
from kernelscope.calls.call import Call
from kernelscope.plans import steps
from kernelscope.plans.applying import plan_details
from kernelscope.plans.plan import KINDS, Step
from kernelscope.results.values import Named
from support import HOSTILE, ROOT, pasted, python

MODEL = Named("model")
BY_TWO = Step(steps.split, size=2, inputs={"args[0]": 0}, outputs=[0])
FOLD = Step(steps.folding_norms, model=MODEL, pairs={"0": "1"})


def network(channels=4):
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.BatchNorm2d(channels)).eval()
    model[1].running_mean.normal_()
    return model


def result_with(fn, args, *plan):
    details = plan_details(plan, Call(fn, args, {}))
    return ks.Result(investigation="fit", subject="s", summary="", decided=True, machine={}, details=details)


@pytest.fixture
def x():
    return randn(5, 3, 6, 6)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (network(8), "is a Sequential of 3 modules and 240 parameters"),
        (network().train(), "another mode"),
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


def test_a_split_that_was_proved_in_eval_mode_does_not_run_in_training(x):
    fitted = ks.apply(result_with(model := network(), (x,), BY_TWO), model)
    torch.testing.assert_close(fitted(input=x), model(x))
    model.train()
    with pytest.raises(ks.KernelscopeError, match="another mode"):
        fitted(x)


def test_a_split_is_refused_for_arguments_that_it_was_not_proved_on(x):
    def scaled(x, by=None, centre=False):
        return (x - x.mean(0) * centre) * (1 if by is None else by)

    fitted = ks.apply(result_with(scaled, (x,), BY_TWO), scaled)
    for kwargs in ({"by": x}, {"centre": True}):
        with pytest.raises(ks.KernelscopeError, match=r"checked when kwargs.* was not given"):
            fitted(x, **kwargs)
    with pytest.raises(ks.KernelscopeError, match="for scaled, not for relu"):
        ks.apply(result_with(scaled, (x,), BY_TWO), torch.relu)


def test_a_copy_of_the_weights_follows_them_and_gives_way_to_autograd(x):
    fast = ks.apply(result_with(model := network(), (x,), FOLD), model)
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x))
        model.load_state_dict(network().state_dict())
    fast(x).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())


def step_fused(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        step_fused,
        lambda model: model.__setitem__(0, network()[0]),
        lambda model: model[0].register_forward_hook(lambda module, args, output: output.relu()),
    ],
    ids=["a fused optimizer", "another module", "a hook"],
)
@torch.no_grad()
def test_a_copy_of_the_weights_follows_changes_that_leave_their_versions_alone(x, change):
    fast = ks.apply(result_with(model := network(), (x,), FOLD), model)
    fast(x)
    change(model)
    torch.testing.assert_close(fast(x), model(x))


def test_a_split_that_was_checked_with_a_weight_of_zero_takes_no_other(x):
    def mixed(x, share):
        return x + share * x.flip(0)

    with pytest.raises(ks.KernelscopeError, match=r"when args\[1\] was 0\.0"):
        ks.apply(result_with(mixed, (x, 0.0), BY_TWO), mixed)(x, 0.3)
    assert torch.equal(ks.apply(result_with(mixed, (x, 0.3), BY_TWO), mixed)(x, 0.0), x)


class Moody(nn.Linear):
    """It draws from Python's generator, and uses a running mean that it has just moved."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mean", torch.ones(()))

    def forward(self, x):
        self.mean.lerp_(x.detach().abs().mean(), 0.5)
        return (super().forward(x) * random.random() / self.mean.clone()).tanh()


def test_a_checkpoints_second_run_is_the_same_as_its_first(x):
    seen = []
    for wrap in (lambda module: module, steps.recomputed):
        torch.manual_seed(0)
        random.seed(0)
        wrap(module := Moody())(x).sum().backward()
        seen.append((module.weight.grad, module.mean, random.random()))
    torch.testing.assert_close(*seen)


@torch.no_grad()
def test_calls_from_several_threads_leave_the_model_as_it_was(x):
    model = network()
    layout = Step(steps.with_weights, model=MODEL, names=["0.weight"], layout="channels_last")
    fast = ks.apply(result_with(model, (x,), layout), model)
    threads = [threading.Thread(target=lambda: [fast(x) for _ in range(100)]) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert model[0].weight.is_contiguous()


@torch.no_grad()
def test_one_plan_can_be_applied_on_top_of_another(x):
    model = network()
    both = ks.apply(result_with(model, (x,), BY_TWO), ks.apply(result_with(model, (x,), FOLD), model))
    torch.testing.assert_close(both(x), model(x))


def test_pieces_that_do_not_join_are_run_whole():
    def longest(x):
        return x[:, : int(x.count_nonzero(1).max())]

    x = torch.ones(4, 4).tril()
    assert torch.equal(ks.apply(result_with(longest, (x,), BY_TWO), longest)(x), x)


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


def test_each_step_is_pasted_with_all_that_it_uses():
    for function in KINDS.values():
        code = result_with(torch.relu, (), Step(function)).code.rpartition("\n# This needs")[0]
        exec(code, names := {})
        waiting = [value.__code__ for value in names.values() if getattr(value, "__globals__", None) is names]
        while waiting:
            inner = waiting.pop()
            waiting += [each for each in inner.co_consts if hasattr(each, "co_names")]
            used = {each.argval for each in dis.get_instructions(inner) if each.opname == "LOAD_GLOBAL"}
            assert used <= {*names, *dir(builtins)}, function


def test_a_result_without_a_plan_is_refused():
    with pytest.raises(ks.KernelscopeError, match="has no plan"):
        ks.apply(ks.Result(investigation="check", subject="s", summary="", decided=True, machine={}), torch.relu)
    with pytest.raises(ks.KernelscopeError, match="a result and then the function"):
        ks.apply(torch.relu, None)


def test_flushing_reaches_every_thread_and_is_undone():
    tiny = torch.full((1_000_000,), 1e-39)
    assert steps.flushing_denormals(lambda: (tiny * 1.5).view(torch.int32).count_nonzero())() == 0
    assert (tiny * 1.5).view(torch.int32).count_nonzero() == len(tiny)


def first_attention_kernel():
    """The one that torch runs on a GPU, for inputs that every kernel takes."""
    enabled = {
        SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled(),
        SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled(),
    }
    return next(each.name for each in map(SDPBackend, torch._C._get_sdp_priority_order()) if enabled.get(each))


@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_the_chosen_attention_kernel_comes_first_and_only_during_the_call(backend):
    before = first_attention_kernel()
    assert steps.with_attention(first_attention_kernel, backend)() == backend
    assert first_attention_kernel() == before


def test_inputs_that_the_chosen_attention_kernel_does_not_take_still_run():
    attend, x = nn.functional.scaled_dot_product_attention, randn(1, 2, 5, 8)
    torch.testing.assert_close(steps.with_attention(attend, "CUDNN_ATTENTION")(x, x, x), attend(x, x, x))


def trained(device):
    """An optimizer that has taken one plain step."""
    weight = torch.linspace(1, 2, 4, device=device).requires_grad_()
    weight.grad = torch.linspace(-1, 1, 4, device=device)
    optimizer = torch.optim.AdamW([weight], 0.1)
    optimizer.step()
    return weight, optimizer


def test_a_fused_plan_finds_its_step_count_on_the_weights_device_after_a_checkpoint_is_loaded():
    weight, optimizer = trained("meta")  # as on a GPU, the weight is on one device and the count on another
    planned = steps.with_optimizer(lambda: optimizer.state[weight]["step"].device, optimizer, "fused")
    assert planned() == weight.device
    optimizer.load_state_dict(trained("cpu")[1].state_dict())
    assert optimizer.state[weight]["step"].is_cpu
    assert planned() == weight.device


def test_a_fused_plan_goes_on_from_a_checkpoint_as_the_plain_optimizer_does():
    (weight, optimizer), (expected, plain) = trained("cpu"), trained("cpu")
    optimizer.load_state_dict(trained("cpu")[1].state_dict())
    steps.with_optimizer(optimizer.step, optimizer, "fused")()
    plain.step()
    torch.testing.assert_close(weight, expected)
    assert not optimizer.param_groups[0]["fused"]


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
    torch.testing.assert_close(ks.apply(result, model)(x), model(x))
for name in ("check", "check_layouts", "speed_up", "tuner"):
    with pytest.raises(UsageError, match="WSL"):
        getattr(ks, name)(model, (x,))
with pytest.raises(KernelError, match="WSL"):
    ks.kernels.resize(torch.ones(3, 8, 8, dtype=torch.uint8), (4, 4))
"""


@pytest.mark.slow
def test_on_windows_a_saved_plan_applies_and_a_check_is_refused(x):
    result_with(network(), (x,), BY_TWO, FOLD).save("plan.json")
    done = python(WITHOUT_POSIX)
    assert done.returncode == 0, done.stderr


def nearest(queries, points, rows=32, columns=256):
    blocks = [[torch.cdist(q, p).amin(1) for p in points.split(columns)] for q in queries.split(rows)]
    return torch.cat([torch.stack(block).amin(0) for block in blocks])


def perceptron():
    return nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)).eval()


def stem():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers).eval()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "make", "shapes"),
    [
        ("tune", lambda: nearest, [(256, 16), (2048, 16)]),
        ("fit", perceptron, [(16, 128, 64)]),
        ("speed_up", stem, [(4, 3, 96, 96)]),
    ],
)
def test_a_plan_that_an_earlier_version_saved_still_applies(name, make, shapes):
    result, fn, args = ks.load(ROOT / f"tests/results/saved/{name}.json"), make(), list(map(torch.randn, shapes))
    assert result.code
    with torch.no_grad():
        torch.testing.assert_close(ks.apply(result, fn)(*args), fn(*args))
