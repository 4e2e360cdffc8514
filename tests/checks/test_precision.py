import pytest
import torch
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import kernelscope as ks
from support import alarms, errors, only_error, run_script

OTHERS = "layouts, empty, batch, compile, repeat"


class Norm(nn.Module):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def running_total(x):
    total = torch.zeros_like(x[0])
    for row in x:
        total = total + row
    return total


def angles(positions):
    return (positions.float()[:, None] @ torch.tensor([[1.0, 0.37]])).cos()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "x", "dtype", "why", "op"),
    [
        (lambda x: x.exp().log(), torch.tensor([1.5, 20.5]), "float16", "overflow", "exp"),
        (lambda x: x.masked_fill(x < 0, -1e9).softmax(-1), randn(3, 9), "float16", "overflow", "masked_fill"),
        (lambda x: x * 1e-5 * 1e-4 * 1e4 * 1e4, randn(8), "float16", "underflow", "mul"),
        (lambda x: x / x.square().sum().sqrt(), torch.linspace(-1e-5, 1e-6, 64), "float16", "underflow", "square"),
        (nn.functional.normalize, torch.eye(3)[:, :2] * 0.3, "float16", "underflow", "normalize"),
        (lambda p: (1 - p).log(), torch.tensor([0.5, 0.9999]), "bfloat16", "NaN", "log"),
        (running_total, torch.rand(600, 2), "bfloat16", "stalled accumulation", "add"),
        (angles, torch.arange(2048), "bfloat16", "whole numbers rounded", "matmul"),
    ],
)
def test_each_numeric_fault_is_named_at_its_first_op_with_a_script(fn, x, dtype, why, op):
    finding = only_error(ks.check_precision(fn, (x,), dtypes=dtype))
    assert (finding.data["why"], finding.data["op"]) == (why, op)
    assert finding.script, finding.data


@pytest.mark.slow
def test_an_overflow_that_leaves_no_nan_names_the_module_to_keep_in_float32():
    model, x = nn.Sequential(nn.Linear(16, 16), Norm(), nn.Linear(16, 4)), 900 * randn(8, 16)
    finding = only_error(ks.check_precision(model, (x,)))
    assert (finding.data["op"], finding.data["keep_in_float32"]) == ("square", ["model.1"])
    assert "AssertionError" in run_script(finding).stderr
    assert model[0].weight.dtype == torch.float32
    assert "forward" not in vars(model[1])


@pytest.mark.slow
def test_a_gradient_that_overflows():
    finding = only_error(ks.check_precision(torch.reciprocal, (torch.tensor([0.5, 1e-3]),)))
    assert (finding.data["why"], finding.data["backward"], finding.data["dtype"]) == ("overflow", True, "float16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (randn(2, 5, 16),)),
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()), (randn(2, 3, 8, 8),)),
        (lambda x: (x * 300).cos(), (randn(64),)),
        (lambda x, keep: (x + (1 - keep) * -1e9).softmax(-1), (randn(3, 5), torch.ones(3, 5).tril())),
    ],
    ids=["attention with dropout", "batch norm", "far off by rounding alone", "a mask that becomes infinite"],
)
def test_what_the_dtype_explains_is_no_finding(fn, args):
    result = ks.check_precision(fn, args)
    assert (result.ok, alarms(result)) == (True, [])


@pytest.mark.slow
def test_a_large_error_from_rounding_alone_is_a_note():
    result = ks.check(lambda x: (x * 300).cos(), (randn(64),), skip=OTHERS)
    (note,) = result.findings
    assert (result.ok, note.kind, note.severity, note.data["difference"] > 0.1) == (True, "rounding", "note", True)


def test_the_table_has_each_layers_largest_value():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), 50 * randn(3, 4)
    rows = [row for row in ks.check_precision(model, (x,)).rows if row["check"] == "range" and not row["backward"]]
    expected = {"model.0": model[0](x).abs().max().item(), "model.1": model(x).abs().max().item()}
    assert {row["layer"]: row["largest"] for row in rows} == pytest.approx(expected)


def test_an_op_with_no_half_kernel_is_untested_and_the_others_go_on():
    result = ks.check_precision(torch.linalg.det, (randn(3, 3),))
    assert not errors(result)
    assert any("cast to float16" in item.what and "Half" in item.reason for item in result.untested)
    assert "ok" in result.table["status"].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_inside_check_it_is_an_error_only_if_the_call_runs_so(how):
    model, x = nn.Sequential(nn.Linear(16, 16), Norm()), 900 * randn(8, 16)
    assert [each.severity for each in alarms(ks.check(model, (x,), skip=OTHERS))] == ["warning"]
    fn, x = (model.half(), x.half()) if how == "cast" else (torch.autocast("cpu", torch.float16)(model.forward), x)
    assert only_error(ks.check(fn, (x,), skip=OTHERS)).data["as_given"]


@pytest.mark.parametrize("dtypes", ["bf16", torch.bfloat16, [" BFloat16"], "torch.bfloat16"])
def test_dtypes_as_people_type_them(dtypes):
    assert ks.check_precision(torch.exp, (torch.tensor([20.5]),), dtypes=dtypes).ok


def test_another_dtype_is_refused():
    with pytest.raises(ks.KernelscopeError, match="Unknown 16-bit dtype 'float64'"):
        ks.check_precision(torch.exp, (randn(2),), dtypes=[torch.float64])


@pytest.mark.parametrize("seed", [0, 9])
def test_the_update_of_a_bias_before_a_batch_norm_is_noise_and_no_fault(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=True)

    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(randn(6, 4))
    assert alarms(ks.check(step, (randn(6, 4),), only="precision")) == []


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda scores: scores[scores > 0.5] * 2, torch.linspace(0.49, 0.51, 400)),
        (lambda x: x.unique(), torch.linspace(1, 1.01, 400)),
        (lambda x: (-x) ** (x + 1e-3), torch.tensor([2.0, 3.0, -1.5])),
    ],
)
def test_another_count_or_a_nan_that_float32_has_is_not_called_a_nan_of_half_precision(fn, x):
    result = ks.check_precision(fn, (x,), dtypes="bfloat16")
    assert [each.cause for each in alarms(result) if not each.cause.startswith("values:nan")] == []
    assert "cast to bfloat16" in [item.what for item in result.untested]


def test_a_complex_result_is_compared():
    result = ks.check_precision(torch.view_as_complex, (randn(5, 2),), dtypes="float16")
    assert (result.ok, result.findings) == (True, [])


@pytest.mark.slow
def test_an_overflow_beside_a_mask_has_a_script():
    x = torch.tensor([1.5, 20.5, torch.inf])
    assert only_error(ks.check_precision(torch.exp, (x,), dtypes="float16")).script


@pytest.mark.slow
def test_an_update_that_stalls_in_one_weight_only():
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    assert torch.tensor(1 - 1e-3).bfloat16() == 1
    finding = only_error(ks.check_precision(step, (randn(16, 32),), dtypes="bfloat16"))
    assert (finding.data["why"], finding.data["op"]) == ("stalled accumulation", "addcdiv_")


@pytest.mark.slow
def test_a_gradient_that_is_nan_in_float32_is_not_blamed_on_a_16_bit_float():
    weight = nn.Parameter(torch.tensor([0.0, 1.5, -2.5]))
    result = ks.check_precision(lambda x: torch.where(weight > 0, weight.sqrt(), 0) * x, (randn(4, 3),))
    assert [(each.kind, each.data["where"], each.data["op"]) for each in alarms(result)] == [
        ("nan", "weight.grad", "sqrt")
    ]


@pytest.mark.slow
def test_another_dtype_is_advised_only_where_it_is_close():
    def coarse(x):
        return (x * 60).sin() + 0 * (x * 1e5).square().rsqrt().reciprocal()

    advice = only_error(ks.check_precision(coarse, (torch.rand(64) + 1,))).data["instead"]
    assert advice != "cast to bfloat16"


@pytest.mark.slow
def test_checkpointing_under_the_users_own_autocast():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    result = ks.check_precision(forward, (randn(4, 8),), dtypes="bfloat16")
    assert (result.ok, result.untested) == (True, [])


@pytest.mark.slow
def test_a_mask_value_beyond_float16_is_mended_by_the_lowest_value():
    def attend(scores):
        return scores.masked_fill(torch.arange(6) > 3, -1e9).softmax(-1)

    assert only_error(ks.check_precision(attend, (randn(4, 6),), dtypes="float16")).data["clamped"]


@pytest.mark.slow
def test_a_step_that_a_grad_scaler_skips_is_no_fault():
    model, scaler = nn.Linear(6, 3), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    result = ks.check(step, (randn(4, 6), 10 * randn(4, 3)))
    assert (result.ok, alarms(result)) == (True, [])


@pytest.mark.slow
def test_a_script_lays_out_no_tensor_whose_layout_does_not_matter():
    args = randn(4, 6), torch.arange(4) > 1
    result = ks.check_precision(lambda x, mask: x.T.masked_fill(mask, -1e9).softmax(-1), args)
    assert "lay(" not in only_error(result).script
    assert only_error(result).advice.startswith("In masked_fill, replace")
