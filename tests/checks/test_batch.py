import os
import random

import numpy
import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.results.ledger import Reason, When
from support import alarms, errors, kinds, only_error, run_script

OTHERS = "layouts, empty, precision, repeat"  # so that this check runs by itself, and is not named
TABLE = randn(64, 5)


class Layer(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "op"),
    [
        (lambda x: x - 1e-3 * x.mean(0), "mean"),
        (lambda x: x / x.abs().max(), "max"),
        (lambda x: x + x.roll(1, 0), "roll"),
        (lambda x: x + TABLE[: len(x)], "getitem"),
        (lambda x: x.reshape(5, -1).t(), "reshape"),
    ],
)
def test_mixed_samples_are_traced_to_the_op_and_its_module(fault, op):
    model = nn.Sequential(nn.Linear(6, 5), Layer(fault), nn.Tanh(), nn.Linear(5, 2)).eval()
    finding = only_error(ks.check_batch(model, (randn(4, 6),)))
    assert (finding.data["why"], finding.data["op"], finding.data["module"]) == ("samples mixed", op, "model.1")
    assert finding.script, finding.data


@pytest.mark.slow
def test_a_fault_at_the_size_of_another_dimension():
    finding = only_error(ks.check_batch(lambda a, b: torch.cross(a, b), (randn(4, 3), randn(4, 3))))
    assert (finding.data["variants"], finding.advice) == (["at batch 3"], "Name the dimension there: cross(dim=-1).")
    assert "AssertionError" in run_script(finding).stderr


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 4])
def test_a_squeezed_batch_gets_the_dimension_to_name(size):
    finding = only_error(ks.check_batch(lambda x: x.sum(-1).squeeze(), (randn(size, 1, 5),)))
    assert (finding.data["why"], finding.data["op"]) == ("dimension squeezed away", "squeeze")
    assert "squeeze(dim=1)" in finding.advice


@pytest.mark.slow
def test_a_forgotten_eval_is_one_finding_and_leaves_the_model_training():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    (finding,) = alarms(ks.check_batch(model, (randn(5, 6),)))
    assert (finding.severity, finding.data["module"]) == ("error", "model.1")
    assert "model.eval()" in finding.advice
    assert model.training
    assert ks.check_batch(model.eval(), (randn(5, 6),)).ok


@pytest.mark.slow
def test_dropout_is_named_and_hides_no_other_fault():
    assert kinds(ks.check_batch(nn.Dropout(), (randn(4, 6),))) == ["training_mode"]
    model = nn.Sequential(nn.Dropout(), Layer(lambda x: x - x.mean(0)))
    assert only_error(ks.check_batch(model, (randn(4, 6),))).data["op"] == "mean"


@pytest.mark.slow
def test_token_ids_are_mixed_too():
    embedding = nn.Embedding(20, 6)
    assert not ks.check_batch(lambda ids: embedding(ids).softmax(0), (torch.randint(20, (3, 5)),)).ok
    assert ks.check_batch(lambda ids: embedding(ids).softmax(1), (torch.randint(20, (3, 5)),)).ok


@pytest.mark.parametrize(
    ("fn", "args", "batch"),
    [
        (lambda x, w: x @ w, (randn(4, 4), randn(4, 4)), ["x"]),
        (lambda w, x: x @ w.T, (randn(16, 8), randn(4, 8)), ["x"]),
        (lambda x, codes: torch.cdist(x, codes).amin(1), (randn(4, 8), randn(4, 8)), ["x"]),
        (lambda x, bias: x + bias, (randn(4, 4), randn(4)), ["x"]),
        (lambda x, y: (x * y).sum(1), (randn(4, 5), randn(4, 5)), ["x", "y"]),
    ],
)
def test_the_arguments_that_carry_the_batch_are_found(fn, args, batch):
    result = ks.check_batch(fn, args)
    assert (result.ok, alarms(result), result.details["batch"]) == (True, [], batch)


@pytest.mark.slow
def test_a_sequence_first_module_has_its_batch_second():
    result = ks.check_batch(nn.LSTM(4, 5).eval(), (randn(7, 3, 4),))
    assert (result.ok, alarms(result), result.details["dim"]) == (True, [], 1)


def test_rounding_is_a_note_with_its_size():
    result = ks.check_batch(lambda x: x * (1 + (len(x) == 1) * 2**-22), (torch.full((4, 3), 1.5),))
    assert (result.ok, kinds(result)) == (True, ["rounding"])
    assert result.findings[0].data["difference"] == pytest.approx(2**-22, rel=0.01)


def test_a_call_with_no_answer_for_one_sample_is_no_pass():
    result = ks.check_batch(lambda x: x.sum(), (randn(4, 3),))
    assert (result.ok, result.summary, result.findings) == (False, "It does not apply.", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "x", "unnamed", "as_given"),
    [
        (Layer(lambda x: x - x.mean(0)).eval(), randn(4, 3), "warning", False),
        (nn.Sequential(nn.Conv1d(3, 3, 1), Layer(lambda x: x - x.mean(0))).eval(), randn(4, 3, 5), "error", True),
        (nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3)), randn(4, 3, 5), "warning", False),
        (Layer(lambda x: torch.cross(x, x.exp())).eval(), randn(4, 3), "error", False),
        (Layer(lambda x: x.squeeze()).eval(), randn(4, 3), "error", False),
        (Layer(lambda x: os.abort() if len(x) == 2 else x).eval(), randn(4, 3), "error", False),
        (Layer(lambda x: x if len(x) == 4 else os.abort()).eval(), randn(4, 3), "error", False),
    ],
    ids=[
        "no sign of a batch",
        "a sign",
        "a norm in training",
        "at one size",
        "squeezed",
        "crash",
        "crash at all sizes",
    ],
)
def test_the_severity_goes_by_what_shows_that_it_is_a_batch(model, x, unnamed, as_given):
    (finding,) = alarms(ks.check(model, (x,), skip=OTHERS))
    assert (finding.severity, finding.data["as_given"]) == (unnamed, as_given)
    assert errors(ks.check(model, (x,), only="batch"))


@pytest.mark.slow
def test_a_dimension_that_an_op_squeezes_inside_is_not_called_mixing():
    finding = only_error(ks.check_batch(torch.cov, (randn(3, 5),)))
    assert finding.data["why"] == "dimension squeezed away"


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda guess, target: (guess - target).square().mean(1), (randn(4, 1), randn(4))),
        (lambda x, step: x * step[0], (randn(4, 3), torch.rand(4))),
        (lambda x, condition: x + condition.mean(0), (randn(4, 3), randn(4, 3))),
    ],
)
def test_no_argument_is_dropped_from_the_batch_without_a_word(fn, args):
    (finding,) = alarms(ks.check_batch(fn, args))
    assert (finding.severity, finding.data["why"]) == ("warning", "samples mixed")


@pytest.mark.slow
def test_a_forgotten_batch_first_is_a_warning_in_a_model_of_torchs_own_classes_too():
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.0)).eval()
    assert [finding.kind for finding in alarms(ks.check(model, (randn(3, 5, 4),), skip=OTHERS))] == ["sequence_first"]


def test_lists_of_numbers_follow_the_batch_and_so_do_lists_of_tensors():
    result = ks.check_batch(lambda x: (x.argmax(-1).tolist(), list(x)), (randn(5, 7),))
    states = {entry.what: entry.state for entry in result.ledger if entry.is_value}
    assert (alarms(result), states["output[0]"], states["output[1][0]"]) == ([], "agreed", "agreed")
    assert errors(ks.check_batch(lambda x: [f"class {i}" for i in (x - x.mean(0)).argmax(-1)], (randn(5, 7),)))


@pytest.mark.parametrize("convert", [list, numpy.array])
def test_a_list_with_an_item_for_each_sample_goes_with_the_batch(convert):
    def scaled(x, options):
        return x * torch.tensor(options["scales"])[:, None]

    result = ks.check_batch(scaled, (randn(3, 5), {"scales": convert([2.0, 3.0, 0.5])}))
    assert (result.ok, alarms(result), result.details["batch"]) == (True, [], ["x", "options['scales']"])


def test_a_batch_of_texts():
    def encode(texts, is_careful):
        codes = nn.utils.rnn.pad_sequence([torch.tensor([*text.encode()]).float() for text in texts], batch_first=True)
        return codes.sum(1) / ((codes > 0).sum(1) if is_careful else codes.shape[1])

    assert ks.check_batch(encode, (["a", "few", "short texts"], True)).ok
    assert errors(ks.check_batch(encode, (["a", "few", "short texts"], False)))


def test_a_state_that_has_the_batch_second_goes_with_it():
    result = ks.check_batch(nn.GRU(4, 5, 2, batch_first=True).eval(), (randn(3, 7, 4), randn(2, 3, 5)))
    assert (result.ok, alarms(result), result.details["batch"]) == (True, [], ["input", "hx"])


@pytest.mark.slow
def test_a_graph_gets_one_warning_on_a_condition():
    def spread(nodes, edges):
        return nodes.index_add(0, edges[1], nodes[edges[0]])

    result = ks.check(spread, (randn(5, 3), torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])), skip=OTHERS)
    assert [(each.severity, each.data["when"]) for each in alarms(result)] == [("warning", When.IF_A_BATCH)]


class Drops(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, image):
        x = image.permute(0, 3, 1, 2).float() / 255
        features = self.conv(x - x.mean()).relu().mean((2, 3), keepdim=True)
        features = nn.functional.dropout(features.squeeze(), 0.2)
        return nn.functional.dropout(features, 0.1)


@pytest.mark.slow
def test_each_of_several_faults_gets_its_own_op():
    result = ks.check(Drops().eval(), (torch.randint(256, (4, 6, 6, 3), dtype=torch.uint8),), only="batch, repeat")
    assert sorted(finding.data["op"] for finding in errors(result)) == ["dropout", "dropout", "mean", "squeeze"]
    assert errors(result) == alarms(result)


@pytest.mark.slow
def test_one_image_of_bytes_gets_a_neighbour_that_differs():
    image = torch.randint(256, (1, 3, 6, 6), dtype=torch.uint8)
    assert only_error(ks.check_batch(lambda x: x - x.float().mean(), (image,))).data["op"] == "mean"


@pytest.mark.slow
@pytest.mark.parametrize("dim", [0, 1])
def test_a_list_with_one_ragged_item_for_each_sample(dim):
    result = ks.check_batch(lambda x: [{"kept": row[row > 0.1]} for row in x.softmax(dim)], (randn(5, 7),))
    assert (result.ok, [finding.data["op"] for finding in alarms(result)]) == (dim == 1, ["softmax"] * (dim == 0))


def flips(x):
    return torch.stack([row.flip(0) if random.random() < 0.5 else row for row in x])


def time_first(x, lengths, model=nn.GRU(6, 5)):  # noqa: B008
    return model(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))[1][0]


def contrasts(u, v):
    return nn.functional.cross_entropy(u @ v.T, torch.arange(len(u)), reduction="none")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (flips, (randn(4, 6),)),
        (time_first, (randn(7, 4, 6), torch.tensor([7, 4, 5, 2]))),
        (contrasts, (randn(5, 3), randn(5, 3))),
    ],
)
def test_healthy_code_that_only_looks_as_if_it_mixed_samples(fn, args):
    assert errors(ks.check_batch(fn, args)) == []


@pytest.mark.parametrize(
    "make",
    [lambda: torch.Generator().manual_seed(3), random.Random, numpy.random.default_rng, numpy.random.RandomState],
)
def test_noise_from_a_generator_of_the_calls_own_is_not_taken_for_a_fault_of_the_batch(make):
    generator = make()

    def noisy(x):
        if isinstance(generator, torch.Generator):
            return x + torch.rand(len(x), 1, generator=generator)
        return x + torch.tensor([[generator.random()] for _ in x])

    result = ks.check_batch(noisy, (torch.randn(4, 5),))
    assert (errors(result), Reason.RANDOM in [item.code for item in result.untested]) == ([], True)


@pytest.mark.slow
def test_a_summary_gives_the_largest_difference_too():
    x = 10 + torch.randn(5, 8)
    (finding,) = ks.check_batch(lambda x: x + x.sum(0), (x,)).findings
    assert "The largest difference is" in finding.summary
