"""Single steps, without a guard."""

import copy
import random
import sys
import threading
import types

import pytest
import torch
from torch import nn, randn

from kernelscope.plans import edits, steps
from kernelscope.plans.clones import clone_of, on_clones


def in_a_new_thread(look):
    seen = []
    (thread := threading.Thread(target=lambda: seen.append(look()))).start()
    thread.join()
    return seen[0]


class Moody(nn.Linear):
    """It draws random numbers, and uses a running mean and a count that it has just moved."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("mean", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.detach().abs().mean(), 0.5)
        return (super().forward(x) * random.random() * torch.rand(6) * self.calls / self.mean.clone()).tanh()


def test_a_checkpoints_second_run_is_the_same_as_its_first():
    seen, x = [], randn(5, 6)
    for wrap in (lambda module: module, lambda module: on_clones(module, edits.checkpoint(module, [""]))):
        torch.manual_seed(0)
        random.seed(0)
        wrap(module := Moody())(x).sum().backward()
        seen.append((module.weight.grad, module.mean, module.calls, random.random(), torch.rand(1)))
    torch.testing.assert_close(*seen)


def test_flushing_reaches_every_thread_and_is_undone():
    tiny = torch.full((1_000_000,), 1e-39)
    assert steps.flushing_denormals(lambda: (tiny * 1.5).view(torch.int32).count_nonzero())() == 0
    assert (tiny * 1.5).view(torch.int32).count_nonzero() == len(tiny)


def test_a_thread_that_starts_during_a_call_does_not_flush():
    assert steps.flushing_denormals(lambda: in_a_new_thread(lambda: sys.float_info.min / 2 > 0))()


def test_a_thread_count_holds_for_the_call_and_for_no_other_thread():
    torch.set_num_threads(2)
    counts = steps.with_threads(lambda: (torch.get_num_threads(), in_a_new_thread(torch.get_num_threads)), 1)()
    assert (counts, torch.get_num_threads()) == ((1, 2), 2)


def attention_kernels(attend):
    with torch.profiler.profile() as profile:
        output = attend()
    return output, {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 2}, {"attn_mask": torch.eye(5).flip(0).bool()}])
def test_the_chosen_attention_kernel_runs_and_no_switch_is_set_for_it(options):
    x = randn(1, 2, 5, 8)

    def attend():
        assert torch.backends.cuda.flash_sdp_enabled()
        return nn.functional.scaled_dot_product_attention(x, x, value=x, **options)

    (output, kernels), (expected, usual) = map(attention_kernels, (steps.with_attention(attend, "MATH"), attend))
    assert kernels == {"aten::_scaled_dot_product_attention_math"} != usual
    torch.testing.assert_close(output, expected)


def test_inputs_that_the_chosen_attention_kernel_does_not_take_still_run():
    attend, x = nn.functional.scaled_dot_product_attention, randn(1, 2, 5, 8)
    torch.testing.assert_close(steps.with_attention(attend, "CUDNN_ATTENTION")(x, x, x), attend(x, x, x))


def trained(make=torch.optim.AdamW):
    """Two weights, and an optimizer that has taken one plain step with the first."""
    weights = [torch.linspace(1, 2, 24).view(2, 3, 2, 2).clone().requires_grad_() for _ in range(2)]
    weights[0].grad = torch.linspace(-1, 1, 24).view(2, 3, 2, 2)
    optimizer = make(weights, 0.1)
    optimizer.step()
    return weights, optimizer


def loaded(weights, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def laid_out_anew(weights, optimizer):
    for tensor in (weights[0], weights[0].grad):
        tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)


def unfrozen(weights, optimizer):
    weights[1].grad = torch.ones_like(weights[1])


@pytest.mark.parametrize("change", [loaded, laid_out_anew, unfrozen])
@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda *args: torch.optim.SGD(*args, momentum=0.9)])
def test_a_fused_optimizer_goes_on_as_the_plain_one_does_and_is_never_saved_as_fused(make, change):
    seen = []
    for is_fused in (False, True):
        weights, optimizer = trained(make)
        change(weights, optimizer)

        def step(optimizer=optimizer):
            optimizer.step()
            return optimizer.state_dict()["param_groups"][0]["fused"]

        assert not (on_clones(step, edits.with_optimizer(optimizer, "fused")) if is_fused else step)()
        seen.append(weights)
    torch.testing.assert_close(*seen)


def test_a_fused_step_is_fused_and_a_scheduler_follows_it(recwarn):
    _, optimizer = trained()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    step = on_clones(lambda: (optimizer.step(), scheduler.step()), edits.with_optimizer(optimizer, "fused"))
    with torch.profiler.profile() as profile:
        step()
    assert "aten::_fused_adamw_" in {event.name for event in profile.events()}
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert not [warning for warning in recwarn if "lr_scheduler" in str(warning.message)]


class Logging(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.log, self.options = [], types.SimpleNamespace(scale=2)

    def forward(self, x):
        self.log.append(len(x))
        return (super().forward(x) * self.options.scale).tanh()


def test_a_checkpoints_second_run_sees_the_module_as_its_first_did():
    seen, x, weights = [], randn(5, 6), {"weight": randn(6, 6).requires_grad_(), "bias": randn(6)}
    for wrap in (lambda module: module, lambda module: on_clones(module, edits.checkpoint(module, [""]))):
        run = wrap(module := Logging())
        with torch.nn.utils.stateless._reparametrize_module(module, weights):
            output = run(x)
        module.options.scale = 3
        seen.append((torch.autograd.grad(output.sum(), weights["weight"]), module.log))
    torch.testing.assert_close(*seen)


def test_a_checkpoint_sets_no_generator_back_that_the_call_does_not_draw_from():
    model, draws = nn.Sequential(nn.Linear(6, 6), nn.Tanh()), []
    model[0].register_forward_hook(lambda *_: draws.append(in_a_new_thread(random.random)))
    on_clones(model, edits.checkpoint(model, [""], draws=["torch"]))(randn(5, 6)).sum().backward()
    assert len(set(draws)) == 2


def test_a_registry_of_subclasses_does_not_hear_of_a_clone():
    registry = []

    class Registered(nn.Tanh):
        def __init_subclass__(cls):
            registry.append(cls)

    assert (isinstance(clone_of(Registered()), Registered), registry) == (True, [])
