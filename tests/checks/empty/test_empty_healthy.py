"""Healthy functions raise no alarm, and a check leaves everything as it was."""

import copy
import time

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from support import kinds

HEALTHY = {
    "linear": lambda: (functional.linear, (randn(4, 4), randn(4, 4), randn(4))),
    "conv": lambda: (nn.Conv2d(3, 8, 3, padding=1), (randn(2, 3, 8, 8),)),
    "cat": lambda: (torch.cat, ([randn(2, 3), randn(4, 3)],)),
    "softmax": lambda: (torch.softmax, (randn(3, 4),), {"dim": -1}),
    "sum into out": lambda: (torch.sum, (randn(3, 4), 0), {"out": torch.zeros(4)}),
    "layer_norm": lambda: (nn.LayerNorm(4), (randn(3, 4),)),
    "matmul": lambda: (torch.matmul, (randn(2, 3, 4), randn(4, 5))),
    "mean": lambda: (lambda x: x.sum(0) / len(x), (randn(3, 4),)),
    "a sum plus a mean": lambda: (lambda x: x.sum() + x.mean(), (randn(3),)),
    "a count with a floor": lambda: (lambda x: (x * x).sum().clamp(min=1), (randn(9) + 2,)),
    "the first few": lambda: (lambda x: (x[:1], x[:2], x[1:], x.unbind(), list(x.split(99))), (randn(5),)),
    "needs values": lambda: (lambda x: (x[x > 0], x.long().unique(), x.long().abs().bincount()), (3 * randn(9),)),
    "a guarded pick": lambda: (lambda x: x[x.argmax()][None] if len(x) else x, (randn(5),)),
    "embedding": lambda: (functional.embedding, (torch.tensor([0, 0]), randn(3, 4))),
    "random": lambda: (lambda x: functional.dropout(x).sum(0) + torch.rand(()), (randn(6),)),
    "no index leaves its input": lambda: (
        lambda x, index, rows: x.index_reduce(0, index, rows, "prod", include_self=False),
        (randn(2), torch.tensor([0, 1, 1]), randn(3)),
    ),
    "a saturated softmax": lambda: (lambda x: torch.cat([x, x.new_zeros(1)]).softmax(0)[-1] * 1e9, (randn(3) + 20,)),
    "a status code": lambda: (lambda x: torch.linalg.lu_factor_ex(x.detach()).info, (randn(3, 5),)),
    "a limit that size 1 meets too": lambda: (torch.scatter, (randn(9, 2), 1, torch.zeros(5, 1).long(), randn(5, 1))),
    "refused with more emptied": lambda: (lambda x, y: (x.median(1).values, y * 2), (randn(3, 3), randn(3))),
    "in place": lambda: (lambda x, y: x.add_(y), (randn(3), randn(3))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEALTHY)
def test_no_error_and_nothing_untested(name):
    result = ks.check_empty(*HEALTHY[name]())
    assert (result.ok, result.untested) == (True, []), result


def deliberate(x):
    if not len(x):
        raise ValueError("needs at least one row")
    return x


@pytest.mark.parametrize(
    "fn", [lambda x: x.amax(0), torch.max, deliberate, lambda x: deliberate(x[x > 0]), lambda x: x.reshape(len(x), -1)]
)
def test_a_refusal_is_no_error(fn):
    result = ks.check_empty(fn, (randn(4).abs(),))
    assert (kinds(result), result.ok, result.untested) == (["refuses"], True, [])


def test_sizes_that_agree_by_accident_come_apart():
    table = ks.check_empty(torch.mm, (randn(3, 3), randn(3, 3))).table
    assert list(table[~table.backward].dimension)[:3] == [
        "dim 0 of args[0]",
        "dim 1 of args[1]",
        "dim 1 of args[0] and dim 0 of args[1]",
    ]


def test_a_dimension_that_dozens_of_tensors_share():
    table = ks.check_empty(lambda xs: torch.stack(xs).long(), ([randn(3, 3) for _ in range(30)],)).table
    assert list(table.dimension)[:2] == [f"dim {dim} of args[0][0] and 29 others" for dim in (0, 1)]


def test_unwritten_memory_at_every_size_is_undecided():
    result = ks.check_empty(lambda x: x.new_empty(5), (randn(3),))
    assert (kinds(result), result.ok, result.untested[0].code) == ([], False, "does not repeat")


def test_the_callers_tensors_module_and_generator_are_left_alone():
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(inplace=True)), randn(4, 3)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with torch.inference_mode():
        assert ks.check_empty(model, (x,)).table.backward.any()
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model[0].weight.grad is None


def test_what_max_seconds_cuts_off_is_untested_and_no_hang():
    result = ks.check_empty(lambda x: x + 1 if len(x) else time.sleep(999), (randn(3, 4),), max_seconds=0.5)
    assert (kinds(result), result.ok) == ([], False)
    assert "max_seconds" in result.untested[0].reason


def test_nothing_to_empty_is_no_pass():
    assert not ks.check_empty(torch.exp, (torch.tensor(1.0),)).ok


def test_a_call_that_fails_as_given_is_the_users_error():
    with pytest.raises(ks.KernelscopeError, match="fails on its own arguments"):
        ks.check_empty(torch.mm, (randn(2, 3), randn(2, 3)))


def test_the_figure_has_a_cell_for_each_direction():
    figure = ks.check_empty(lambda x: x.amax(0), (randn(4, 5),)).plot()
    assert [text.get_text() for text in figure.axes[0].texts] == ["refuses", "–", "right", "right"]


def test_the_mean_of_nothing_is_neither_an_error_nor_counted_as_right():
    result = ks.check_empty(lambda x: x.mean(0), (randn(3, 4),))
    assert (kinds(result), result.ok) == (["undefined"], True)
    assert [row["status"] for row in result.rows if not row["backward"]] == ["undefined", "ok"]


def test_a_graph_left_by_one_size_does_not_spoil_the_next():
    def keeps_its_graph(x, y):
        output = x + y
        vars(torch).setdefault("graphs_kept_by_a_test", []).append(output.grad_fn)
        return output

    result = ks.check_empty(keeps_its_graph, (torch.randn(4, 3), torch.randn(3)))
    assert (result.findings, result.untested) == ([], [])


def test_a_pass_counts_the_inputs_that_gave_no_answer_too():
    result = ks.check(lambda x: x.mean(0), (torch.randn(4, 5),), skip="layouts, batch, precision, repeat")
    (part,) = (part for part in result.parts if part.investigation == "check_empty")
    assert "In 1 more it gives NaN or infinity." in part.summary
