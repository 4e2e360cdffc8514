"""Plans that the first release saved. They have no signature, so they are proved on the calls that they meet."""

import json

import pytest
import torch
import transformers
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from planning import runs_the_plan
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*may need")]


def nearest(queries, points, rows=32, columns=256):
    blocks = [[torch.cdist(q, p).amin(1) for p in points.split(columns)] for q in queries.split(rows)]
    return torch.cat([torch.stack(block).amin(0) for block in blocks])


def perceptron():
    return nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)).eval()


def stem():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize(
    ("name", "make", "shapes"),
    [
        ("tune", lambda: nearest, [(256, 16), (2048, 16)]),
        ("fit", perceptron, [(16, 128, 64)]),
        ("speed_up", stem, [(4, 3, 96, 96)]),
    ],
)
@torch.no_grad()
def test_a_saved_result_runs_its_plan(name, make, shapes):
    result, fn, args = ks.load(ROOT / f"tests/results/saved/{name}.json"), make(), list(map(randn, shapes))
    assert result.code
    assert runs_the_plan(ks.apply(result, fn), *args)


def earlier(name, fn):
    """Each was written by that release's `plan_details`, for the function of this file that its test uses."""
    plan = json.loads((ROOT / "tests/plans/saved/plans.json").read_text())[name]
    return ks.apply(ks.Result(investigation="fit", subject="", summary="", decided=True, machine={}, details=plan), fn)


def normed():
    stem, convolution, norm = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8)

    def net(x):
        hidden = functional.max_pool2d(stem(x), 3, 4)
        return functional.max_pool2d(hidden + norm(convolution(hidden)), 2)

    return net, convolution.weight


@pytest.mark.parametrize("batches", [(4, 1), (1, 4)])
def test_channels_last_is_kept_from_the_batch_of_one_where_torch_has_wrong_gradients(batches):
    net, weight = normed()
    planned = earlier("channels_last", net)
    for x in (randn(batch, 3, 32, 32) for batch in batches):
        gradients = [torch.autograd.grad(fn(x).square().sum(), weight)[0] for fn in (planned, net)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert planned.plan_usage.planned == 1


def scaled(x):
    return (x / 255 if x.max() > 1 else x).exp()


def test_a_split_across_a_branch_on_the_whole_batch_is_not_run():
    assert not runs_the_plan(earlier("split", scaled), torch.rand(8, 4) * 255)


def bert():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, attn_implementation="eager", **sizes)).eval()

    def encode(ids, attention_mask):
        return model(ids, attention_mask).last_hidden_state

    return encode, (torch.randint(1, 50, (4, 9)), (torch.arange(9) < torch.tensor([[9], [2], [3], [4]])).long())


@torch.no_grad()
@pytest.mark.parametrize(("name", "runs"), [("sdpa", True), ("sorted", False)])
def test_another_attention_runs_and_trimming_that_changes_padded_outputs_does_not(name, runs):
    encode, args = bert()
    assert runs_the_plan(earlier(name, encode), *args) == runs


@torch.no_grad()
def test_frozen_code_is_judged_and_then_runs():
    assert runs_the_plan(earlier("frozen", perceptron()), randn(4, 64))


def total(x, block):
    return x[: len(x) // block * block].sum(0)


def test_a_keyword_without_a_default_is_still_given_and_still_refused_where_it_was_seen_to_fail():
    planned, x = earlier("keyword", total), randn(32, 2)
    torch.testing.assert_close(planned(x), x.sum(0))
    with pytest.raises(ValueError, match="shapes"):
        planned(x[:31])
