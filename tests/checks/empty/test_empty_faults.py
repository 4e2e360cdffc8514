"""Planted faults of every kind, which outlive torch's own bugs."""

import ctypes
import time
from dataclasses import dataclass

import pytest
import torch
from torch import Tensor, nn, randn

import kernelscope as ks
from kernelscope.worker import runner
from support import kinds, replayed


def only_error(fn, *args, **kwargs):
    """The only error, once its repro has been seen to fail too."""
    result = ks.check_empty(fn, args, kwargs)
    (finding,) = (finding for finding in result.findings if finding.severity == "error")
    assert replayed(finding, fn, args, kwargs) == finding.kind
    assert not result.ok
    return finding


def custom(name, kernel, fake=None):
    def body(x: Tensor) -> Tensor:
        return kernel(x)

    op = torch.library.custom_op(f"empty_tests::{name}", body, mutates_args=())
    if fake:
        op.register_fake(fake)
    return op


def internal_error(x):
    if not len(x):
        raise RuntimeError("invalid configuration argument")
    return x.sum(0)


def column_sums(x):
    return x.new_empty(x.shape[1:])


def linear_with(weight_gradient):
    """A linear layer whose weight's gradient, on an empty batch, comes from this function."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient @ weight.T, x.T @ gradient if len(x) else weight_gradient(weight)

    return Linear.apply


def test_a_kernel_whose_shape_is_not_that_of_its_fake():
    op = custom("widen", lambda x: x.repeat(1, 2) if len(x) else x.clone(), lambda x: x.repeat(1, 2))
    finding = only_error(op, randn(3, 4))
    assert (finding.kind, finding.data["fault"]) == ("wrong", "shape")
    assert "(0, 4), where fake tensors give (0, 8)" in finding.summary


@pytest.mark.parametrize("early", [lambda x: x, lambda x: x.new_empty(0), lambda x: x.new_empty(0, 0)])
def test_an_early_return_with_the_wrong_shape_which_fake_tensors_follow(early):
    weight = randn(4, 7)
    assert "(0, 7)" in only_error(lambda x: x @ weight if len(x) else early(x), randn(3, 4)).summary


def test_no_op_is_blamed_for_an_input_that_is_returned_early():
    weight = randn(4, 7)
    finding = only_error(lambda x: x @ weight if len(x) else x, randn(3, 4))
    assert (finding.data["op"], "Cause" in finding.summary) == (None, False)


def test_no_op_is_blamed_for_a_nan_that_torch_did_not_make():
    nan = torch.tensor(float("nan"))
    finding = only_error(lambda x: x.sum() if len(x) else nan, randn(3))
    assert (finding.data["fault"], finding.data["op"]) == ("nan", None)


def test_a_wrong_shape_from_a_kernel_that_has_no_fake():
    op = custom("pairs", lambda x: torch.stack([x, x], -1) if len(x) else x.clone())
    assert "(0, 4, 2)" in only_error(op, randn(3, 4)).summary


def test_a_wrong_shape_beside_an_op_that_needs_values():
    def keep(boxes, *, scores):
        return {"kept": (boxes[scores > 0] if len(boxes) else boxes.new_empty(0),)}

    finding = only_error(keep, randn(5, 4), scores=randn(5))
    assert finding.data["where"] == "output['kept'][0]"
    assert finding.data["axes"] == [["args[0]", 0], ["kwargs['scores']", 0]]


@pytest.mark.parametrize(("fault", "early"), [("missing", None), ("dtype", torch.empty(0))])
def test_an_output_that_is_none_or_of_another_dtype(fault, early):
    assert only_error(lambda x: x.argsort() if len(x) else early, randn(3)).data["fault"] == fault


def test_an_empty_sum_that_is_never_written():
    op = custom("lazy_sum", lambda x: x.sum(0) if len(x) else column_sums(x), column_sums)
    assert only_error(op, randn(3, 5)).data["fault"] == "unwritten"


def test_an_empty_sum_that_leaves_out_as_it_was():
    def total(x, *, out):
        return out.copy_(x.sum(0).view(out.shape)) if len(x) else out

    assert only_error(total, randn(3, 5), out=randn(5)).data["fault"] == "value"


@pytest.mark.slow
@pytest.mark.parametrize("total", [lambda x: x.mean(0) * len(x), lambda x: x.exp().mean(0) * len(x)])
def test_nan_for_an_empty_sum(total):
    assert only_error(total, randn(3, 5)).data["fault"] == "nan"


def test_an_empty_product_that_is_zero():
    assert only_error(lambda x: x.prod(0) * bool(len(x)), randn(3, 5)).data["fault"] == "value"


@pytest.mark.parametrize(
    ("fault", "gradient"),
    [
        ("unwritten", torch.empty_like),
        ("nan", lambda weight: weight * 0 / 0),
        ("value", torch.ones_like),
        ("shape", lambda weight: weight.new_zeros(0)),
    ],
)
def test_a_weights_gradient_on_an_empty_batch(fault, gradient):
    finding = only_error(linear_with(gradient), randn(4, 4), randn(4, 4))
    assert (finding.data["fault"], finding.data["backward"]) == (fault, True)
    assert finding.data["axes"] == [["args[0]", 0]]


def test_a_parameter_that_an_empty_batch_turns_to_nan():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return x * (self.weight / x.square().mean(0).sqrt())

    assert only_error(Norm(), randn(3, 4)).data["where"] == "the gradient of weight"


def test_an_exception_that_fake_tensors_do_not_share():
    finding = only_error(custom("launch", internal_error, column_sums), randn(3, 4))
    assert (finding.kind, finding.data["op"]) == ("raises", "launch.default")


def test_an_exception_after_an_op_that_needs_values():
    op = custom("late_launch", internal_error, column_sums)
    assert only_error(lambda x: op(x * x.sum().item()), randn(3, 4)).kind == "raises"


def test_an_exception_from_a_kernel_that_has_no_fake_contradicts_nothing():
    result = ks.check_empty(custom("opaque", internal_error), (randn(3, 4),))
    assert [(finding.kind, finding.severity) for finding in result.findings] == [("refuses", "warning")]


def test_a_crash_only_when_nested_arguments_that_share_a_dimension_are_all_empty():
    @dataclass
    class Batch:
        labels: Tensor

    def loss(inputs, batch):
        picked = nn.functional.cross_entropy(inputs["logits"], batch.labels, reduction="none")
        return picked if len(picked) else ctypes.string_at(0)

    finding = only_error(loss, {"logits": randn(4, 4)}, Batch(torch.arange(4)))
    assert (finding.kind, finding.data["axes"]) == ("crash", [["args[0]['logits']", 0], ["args[1].labels", 0]])


def test_a_crash_in_the_backward_pass():
    finding = only_error(linear_with(lambda weight: ctypes.string_at(0)), randn(3, 4), randn(4, 5))
    assert (finding.kind, finding.data["backward"]) == ("crash", True)


@pytest.mark.slow
def test_an_endless_loop(monkeypatch):
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(runner, "RETRY_FACTOR", 2)
    assert only_error(lambda x: x + 1 if len(x) else time.sleep(999), torch.arange(5)).kind == "hang"


def test_a_call_that_crashes_as_given():
    assert kinds(ks.check_empty(lambda x: ctypes.string_at(0), (randn(3),))) == ["crash"]


@pytest.mark.slow
def test_the_live_pixel_unshuffle_fault_is_one_finding_if_this_torch_has_it():
    if torch.pixel_unshuffle(randn(0, 3, 4, 4), 2).shape == (0, 12, 2, 2):
        pytest.skip("this torch has no such fault")
    assert only_error(lambda x: torch.pixel_unshuffle(x, 2), randn(2, 3, 4, 4)).kind == "wrong"


def test_a_batch_is_emptied_whole_although_its_mask_alone_may_have_any_size():
    def pooled(ids, mask):
        kept = ids * mask[: len(ids)] if len(mask) else ids
        return kept.float().view(len(ids), -1)

    result = ks.check_empty(pooled, (torch.ones(2, 7).long(), torch.ones(2, 7).long()))
    assert "dim 0 of ids and dim 0 of mask" in result.findings[0].summary
