import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from support import alarms, kinds, only_error, run_script

MASK = (torch.arange(9) < torch.tensor([[5], [9], [7]])).long()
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


def masked_mean(x, keep):
    return (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [MASK, MASK.flip(1), torch.ones_like(MASK)], ids=["right", "left", "unpadded"])
def test_padding_under_a_mask(mask):
    x = randn(3, 9, 4) * mask[..., None]
    assert ks.check_batch(masked_mean, (x, mask), mask="keep").ok
    finding = only_error(ks.check_batch(lambda x, attention_mask: x.mean(1), (x, mask)))
    assert (finding.data["why"], finding.data["op"]) == ("mask ignored", "mean")


def test_a_mask_that_marks_the_padding():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    result = ks.check_batch(layer, (randn(3, 9, 4),), {"src_key_padding_mask": MASK == 0}, mask="src_key_padding_mask")
    assert result.ok
    assert "with the shortest sample's 4 items of padding" in result.table["variant"].tolist()


def test_a_misspelt_mask_is_refused_with_the_nearest_name():
    with pytest.raises(ks.KernelscopeError, match="Did you mean 'keep'"):
        ks.check_batch(masked_mean, (randn(3, 9, 4), MASK), mask="kep")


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
def test_inside_check_it_is_a_warning():
    result = ks.check(lambda x: x - x.mean(0), (randn(4, 3),), only="layouts, batch")
    assert (result.ok, [finding.severity for finding in result.findings]) == (True, ["warning"])
    assert result.summary.endswith("variants: other layouts. It goes wrong with other batches: 1 warning.")


@pytest.mark.slow
def test_a_dimension_that_an_op_squeezes_inside_is_not_called_mixing():
    finding = only_error(ks.check_batch(torch.cov, (randn(3, 5),)))
    assert finding.data["why"] == "dimension squeezed away"


def test_an_argument_that_was_taken_for_a_weight_is_named_as_untested():
    result = ks.check_batch(lambda guess, target: (guess - target).square().mean(1), (randn(4, 1), randn(4)))
    assert [item.what for item in result.untested] == ["target as part of the batch"]


def test_a_list_with_an_item_for_each_sample_is_untested_and_no_fault():
    result = ks.check_batch(lambda x: (x.softmax(-1), x.argmax(-1).tolist(), list(x)), (randn(5, 7),))
    assert (alarms(result), [item.what for item in result.untested]) == ([], ["output[1] and output[2]"])


def test_a_mask_of_another_name_is_not_passed_over_in_silence():
    result = ks.check_batch(lambda x, mask: x.mean(1), (randn(3, 10), torch.ones(3, 10)))
    assert "mask='mask'" in result.untested[0].reason
