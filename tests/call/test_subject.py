"""A run on a fresh subject leaves nothing of the user's changed, even in their own process."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.call.call import Call
from kernelscope.call.subject import Subject


def chunked_backward(hidden, chunk_size):
    sum(part.square().sum() for part in hidden.split(chunk_size)).backward()


@pytest.mark.parametrize(
    "holding",
    [
        lambda hidden: (chunked_backward, (hidden,)),
        lambda hidden: (partial(chunked_backward, hidden), ()),
        lambda hidden: (lambda chunk_size: chunked_backward(hidden, chunk_size), ()),
        lambda hidden: (lambda chunk_size, held=(hidden,): chunked_backward(held[0], chunk_size), ()),
        lambda hidden: (lambda box, chunk_size: chunked_backward(box.h, chunk_size), (SimpleNamespace(h=hidden),)),
        lambda hidden: (hidden.retain_grad() or chunked_backward, (hidden,)),
    ],
    ids=["argument", "partial", "closure", "default", "attribute", "retained"],
)
def test_tuning_does_not_reach_the_graph_behind_an_activation(holding):
    weight = torch.full((64, 4), 3.0, requires_grad=True)
    ks.tuner.ChunkSizeTuner(budget="8MiB").run(*holding(weight * weight))
    assert weight.grad.eq(4 * 3**3).all()


def test_a_pending_graph_of_the_users_survives_the_tuning_of_a_step():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    x = randn(8, 3, requires_grad=True)
    pending = model(x).sum()

    def step(x, chunk_size):
        for part in x.split(chunk_size):
            model(part).sum().backward()
        optimizer.step()

    ks.tune_chunks(step, (x,), max_chunk_size=8)
    pending.backward()
    assert (model.bias.grad.item(), x.grad.equal(model.weight.expand(8, 3))) == (8, True)


def test_a_pending_graph_does_not_stop_an_argument_from_being_cut_or_emptied():
    x = randn(4, 3, requires_grad=True)
    pending = x.exp()
    result = ks.check(torch.sin, (x,), skip="compile")
    assert (result.ok, result.untested, result.findings, pending.grad_fn is not None) == (True, [], [], True)


NORM = nn.BatchNorm1d(4)


def normalised(part):
    return NORM(part)


def test_a_global_module_behind_a_helper_in_a_comprehension_is_left_alone():
    with torch.no_grad():
        ks.tune_chunks(lambda x, chunk_size: [normalised(p) for p in x.split(chunk_size)], (randn(8, 4, 5),))
    assert NORM.num_batches_tracked == 0


def test_an_argument_is_not_named_after_another_overload():
    """torch lists this function without running statistics, and so has `training` where the mean stands here."""
    args = randn(2, 3), *(torch.ones(3) for _ in range(4)), True, 0.1, 1e-5
    assert Call(torch._native_batch_norm_legit, args, {}).argument_names()[:4] == [
        "input",
        "input1",
        "input2",
        "input3",
    ]
    assert Call(torch._native_batch_norm_legit, args[:3] + args[5:], {}).argument_names()[3] == "training"


def test_tensors_are_named_as_the_code_names_them():
    encoder, mask = nn.Sequential(nn.Linear(2, 2, bias=False)), torch.ones(2)
    optimizer = torch.optim.SGD(encoder.parameters(), 0.1, 0.9)

    def step(batch, *extras, scale):
        (encoder(batch["x"]) * mask * scale * extras[0]).sum().backward()
        optimizer.step()

    call = Call(step, ({"x": randn(1, 2)}, randn(2)), {"scale": randn(2)})
    call()
    subject = Subject.of(call)
    assert {operand.name: operand.role for operand in subject.operands.values()} == {
        "batch['x']": "argument",
        "extras[0]": "argument",
        "scale": "argument",
        "mask": "captured",
        "encoder.0.weight": "parameter",
        "encoder.0.weight.grad": "gradient",
        "optimizer.state[encoder.0.weight]['momentum_buffer']": "state",
    }
    for path, operand in subject.operands.items():
        assert eval(path, {"fn": step, "args": call.args, "kwargs": call.kwargs}) is operand.holder


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        lambda: (nn.LazyLinear(2), randn(3, 4)),
        lambda: (torch.jit.script(nn.Linear(4, 2)), randn(3, 4)),
        lambda: (nn.utils.weight_norm(nn.Linear(4, 2)), randn(3, 4)),
        lambda: (torch.mm, torch.eye(3).to_sparse(), randn(3, 4)),
        lambda: (lambda x: torch.autograd.grad(x.sin().sum(), x)[0], randn(4, 6, requires_grad=True) * 2),
        lambda: (torch.inference_mode()(nn.Linear(4, 2)), torch.inference_mode()(randn)(3, 4)),
        lambda: (torch.func.grad(lambda x: x.sin().sum()), randn(3, 4)),
    ],
    ids=["lazy", "script", "weight_norm", "sparse", "differentiated", "inference", "functorch"],
)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_unusual_calls_are_judged(case):
    fn, *args = case()
    result = ks.check_layouts(fn, args, timing=False)
    assert (result.ok, result.findings) == (True, []), result


def test_a_tensors_attributes_reach_the_call():
    x = randn(4, 6)
    x.scale = 2.0
    assert ks.check(lambda x: x.mul_(x.scale), (x,), skip="compile").ok
