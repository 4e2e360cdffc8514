"""What looks like a fault and is none."""

import ctypes
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from support import kinds


def check(fn, *args, **kwargs):
    return ks.check_layouts(fn, args, kwargs, timing=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        lambda: (nn.Linear(64, 32), randn(16, 64)),
        lambda: (torch.linalg.inv, randn(4, 4)),
        lambda: (functional.cross_entropy, randn(4, 3), torch.tensor([0, 2, 1, 1]), torch.rand(3)),
        lambda: (lambda x: x.sum(), randn(40, 50).bfloat16()),
        lambda: (lambda x: (x.half().sum(0) * 7).to(x.dtype), randn(300, 5)),
        lambda: (lambda x: x.exp().conj(), randn(5, dtype=torch.complex64)),
        lambda: (torch.no_grad()(lambda x: x.contiguous()), randn(3, 4)),
        lambda: (lambda x: 100 * x.cumsum(0).sum(1) + torch.tensor([-1e9, 0, 0, -1e9]), randn(4, 50)),
    ],
    ids=[
        "rounding",
        "singular when expanded",
        "not differentiable",
        "bfloat16",
        "half inside",
        "complex",
        "alias",
        "mask",
    ],
)
def test_healthy_calls_pass_with_nothing_untested(case):
    result = check(*case())
    assert (result.findings, result.untested, result.ok) == ([], [], True)


def test_an_amplified_rounding_error_is_only_sensitivity():
    def chaotic(x):
        y = x if x.is_contiguous() else x * (1 + torch.finfo(x.dtype).eps)
        return (y * 1e4).sin()

    assert check(chaotic, torch.rand(50) + 1).findings == []


@torch.random.fork_rng()
def seeded_noise(x):
    torch.manual_seed(0)
    return torch.rand_like(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        seeded_noise,
        lambda x: torch.empty_like(x).normal_(generator=torch.Generator()),
        lambda x, g=torch.Generator(): torch.empty_like(x).normal_(generator=g),  # noqa: B008
        nn.Dropout(),
        nn.RReLU(),
        lambda x: functional.gumbel_softmax(x) + x.sigmoid().bernoulli() + x.softmax(1).multinomial(1),
        lambda x: x * random.random() + numpy.random.rand(),
        lambda x, steps=itertools.count(1): x * next(steps),  # noqa: B008
    ],
)
def test_random_numbers_and_iterators_are_the_same_in_every_layout(fn):
    result = check(fn, randn(3, 4))
    assert (result.findings, result.untested, result.ok) == ([], [], True)


@torch.library.custom_op("healthy::noise_like", mutates_args=())
def noise_like(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "x", "reason"),
    [
        (lambda x: noise_like(x.detach()), randn(3, 4), "random numbers"),
        (lambda x: ThreadPoolExecutor(1).submit(torch.rand_like, x).result(), randn(3, 4), "random numbers"),
        (torch.empty_like, randn(3, 4), "two runs"),
        (lambda x: x.argmax() if x.is_contiguous() else 3 - x.flip(0).argmax(), torch.tensor([1, 5, 5, 2]), "ties"),
        (lambda x: x.detach() * 0, randn(5), "zeros"),
    ],
)
def test_values_that_prove_nothing_are_untested(fn, x, reason):
    result = check(fn, x)
    assert result.findings == []
    assert any(reason in item.reason for item in result.untested)


def test_an_out_tensor_may_be_resized():
    assert check(torch.neg, randn(5), out=torch.empty(0)).ok
    assert check(torch.ones, (5, 4), out=torch.zeros(5, 4)).ok  # once it is cut to batch 1


def test_copies_of_an_element_may_share_its_gradient_in_any_way():
    assert check(torch.msort, randn(20)).findings == []


def test_indices_past_a_batch_of_one_are_no_overrun():
    def unchecked_fill(x, row):
        ctypes.c_float.from_address(x.data_ptr() + 4 * int(row) * x.stride(0)).value = 7

    assert check(torch.no_grad()(unchecked_fill), randn(4, 3), torch.tensor(2)).ok


@pytest.mark.slow
def test_the_callers_state_is_untouched():
    module, x = nn.BatchNorm1d(3), randn(4, 3)
    before = x.clone(), torch.get_rng_state(), module.weight.data_ptr()
    check(module.forward, x)
    assert (module.num_batches_tracked, module.weight.grad, module.weight.data_ptr()) == (0, None, before[2])
    assert all(map(torch.equal, before[:2], (x, torch.get_rng_state())))


def test_a_call_with_no_tensor_is_no_pass():
    result = check(abs, -1)
    assert not result.ok
    assert "no argument" in result.untested[0].reason


def test_what_the_allowance_leaves_out_is_untested():
    result = ks.check_layouts(torch.neg, (randn(3, 4),), timing=False, max_seconds=1e-3)
    assert not result.ok
    assert "max_seconds" in result.untested[0].reason


def test_a_call_that_fails_as_given():
    with pytest.raises(ks.KernelscopeError, match="fails on its own arguments"):
        check(torch.mm, randn(2, 3), randn(2, 3))
    with pytest.raises(ks.KernelscopeError, match="needs a comma"):
        ks.check_layouts(torch.neg, randn(2))
    assert kinds(check(lambda x: ctypes.string_at(0), randn(2))) == ["crash"]


@pytest.mark.slow
def test_a_call_that_needs_the_layout_it_was_given_is_judged_by_that():
    result = check(lambda x: x.T.view(-1) * 2, randn(3, 4).T)
    assert kinds(result) == ["raises"]
    assert "contiguous" in result.findings[0].data["layouts"]


def test_text_that_differs_is_wrong_and_text_that_agrees_is_a_pass():
    x = randn(6, 4)
    blind = check(lambda x: (x.sum(1), str(x.as_strided((6, 4), (4, 1)).argmax(1).tolist())), x)
    assert (blind.findings[0].kind, blind.findings[0].data["where"]) == ("wrong", "output[1]")
    sound = check(lambda x: [str(index) for index in x.argmax(1).tolist()], x)
    assert (sound.ok, sound.findings, sound.untested) == (True, [], [])


def test_the_batch_sizes_of_a_packed_sequence_are_left_alone():
    packed = nn.utils.rnn.pack_sequence([randn(3, 2), randn(2, 2)])
    result = check(nn.RNN(2, 3).requires_grad_(False), packed)
    assert (result.ok, result.findings) == (True, [])
    assert "batch_sizes" not in str(result.rows)
