"""Planted faults of every kind, which outlive torch's own bugs."""

import ctypes
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from kernelscope.worker import runner
from support import kinds, replayed, scrambles


def as_if_contiguous(x):
    """What a kernel sees when it trusts the shape and ignores the strides of a dense tensor."""
    return x.as_strided(x.shape, torch.empty(x.shape).stride()) if x.ndim == 2 and x.T.is_contiguous() else x


class CarelessBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return as_if_contiguous(gradient) * 2


def check(fn, *args, **kwargs):
    """The only error or warning, once its repro has been seen to fail too."""
    result = ks.check_layouts(fn, args, kwargs, timing=False)
    (finding,) = (finding for finding in result.findings if finding.severity != "note")
    assert replayed(finding, fn, args, kwargs) == finding.kind
    assert result.ok == (finding.severity != "error")
    return finding


@pytest.mark.slow
def test_a_wrong_output_among_nested_tensors():
    finding = check(lambda d, *, by: {"y": [by[0] * as_if_contiguous(d["x"])]}, {"x": randn(3, 4)}, by=[randn(4)])
    assert (finding.kind, finding.data["where"]) == ("wrong", "output['y'][0]")
    assert finding.data["strides"] == {"args[0]['x']": [1, 3]}


def test_a_gradient_that_is_wrong_for_the_incoming_layout():
    finding = check(CarelessBackward.apply, randn(3, 4))
    assert (finding.data["where"], finding.data["tensors"]) == ("the gradient of args[0]", "the gradient into output")


def test_a_fault_that_needs_batch_one_and_the_unsqueezed_strides():
    finding = check(lambda x: x * (1 + (x.stride(0) == x.shape[1] and x.stride(1) == 1)), randn(2, 3, 4, 5))
    assert (finding.data["layout"], finding.data["batch_one"]) == ("unsqueezed", True)


@pytest.mark.slow
@pytest.mark.parametrize("mask", [-1e9, torch.finfo().min])
def test_a_mask_does_not_hide_a_wrong_value(mask):
    hidden = torch.ones(3, 4).triu().bool()
    assert check(lambda x: as_if_contiguous(x).detach().masked_fill(hidden, mask), randn(3, 4)).kind == "wrong"


@pytest.mark.slow
def test_an_activation_as_input_and_an_object_as_output():
    activation = nn.Linear(2, 4)(randn(3, 2))
    assert check(lambda x: SimpleNamespace(y=as_if_contiguous(x)), activation).data["where"] == "output.y"


@pytest.mark.slow
def test_a_call_that_raises_only_in_the_layout_it_was_given():
    assert check(lambda x: x.view(-1), randn(3, 4).T).data["layout"] == "as given"


@pytest.mark.slow
def test_a_write_that_misses_its_argument():
    finding = check(lambda x: x.reshape(-1).add_(1).sum(), randn(3, 4))
    assert (finding.kind, finding.data["where"]) == ("wrong", "args[0]")


def test_an_out_tensor_that_is_wrong_in_float32_alone():
    def double(x, *, out):
        (as_if_contiguous(out) if x.dtype == torch.float32 else out).copy_(2 * x)

    finding = check(double, randn(3, 4), out=torch.zeros(3, 4))
    assert "copy_ the result" in finding.advice  # a clone of out= would keep the result from the caller
    assert (finding.kind, finding.data["tensors"]) == ("wrong", "kwargs['out']")


@pytest.mark.slow
def test_a_function_that_rejects_float64_is_judged_by_the_size_of_the_difference():
    weight = randn(4, 4)
    assert check(lambda x: as_if_contiguous(x) @ weight, randn(3, 4)).kind == "wrong"


@pytest.mark.slow
def test_lost_precision_is_a_warning():
    def lossy(x):
        return x + 0 if x.is_contiguous() or x.dtype == torch.float64 else x + 40_000 - 40_000

    finding = check(lossy, torch.rand(8, 8) + 1)
    assert (finding.kind, finding.severity) == ("imprecise", "warning")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "trigger"),
    [
        ("offset", lambda x: x.storage_offset() > 1),
        ("unaligned", lambda x: x.storage_offset() == 1),
        ("expanded first", lambda x: x.stride(0) == 0),
        ("channels_last", lambda x: x.stride() == (48, 1, 24, 6, 2)),
    ],
)
def test_each_kind_of_layout_is_tried(layout, trigger):
    x = randn(2, 2, 2, 4, 3) if layout == "channels_last" else randn(5)
    assert check(lambda x: x + trigger(x), x).data["layout"] == layout


@pytest.mark.slow
def test_an_exception_is_one_finding_however_many_layouts_raise_it():
    finding = check(lambda x: x.view(-1), randn(3, 4))
    assert finding.kind == "raises"
    assert {"transposed", "cropped"} <= set(finding.data["layouts"])


@pytest.mark.parametrize("start", [-8, 48])
def test_a_write_beside_a_tensor(start):
    def scribble(x):
        if x.T.is_contiguous() and x.dtype == torch.float32 and len(x) > 1:
            ctypes.memset(x.data_ptr() + start, 0, 8)
        return x + 1

    finding = check(scribble, randn(3, 4))
    assert finding.kind == "overrun"
    assert "2 elements outside x" in finding.summary


def test_a_segfault():
    assert check(lambda x: x + 1 if x.is_contiguous() else ctypes.string_at(0), randn(5)).kind == "crash"


@pytest.mark.slow
def test_an_endless_loop(monkeypatch):
    monkeypatch.setattr(runner, "PATIENCE_SECONDS", 0.5)
    assert check(lambda x: time.sleep(999) if x.stride(0) == 2 else x + 1, torch.arange(5)).kind == "hang"


@pytest.mark.slow
def test_one_of_hundreds_of_parameters_is_found_by_bisection():
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(randn(2, 3) for _ in range(200))

        def forward(self):
            return torch.stack(list(self.weights)).sum(0) + as_if_contiguous(self.weights[137])

    result = ks.check_layouts(Many(), (), timing=False)
    assert [finding.data["tensors"] for finding in result.findings] == ["weights.137"]
    assert len(result.table) < 40


def test_refusing_to_write_to_overlapping_memory_is_a_note():
    result = ks.check_layouts(lambda x: x.mul_(2), (randn(5),), timing=False)
    assert (kinds(result), result.findings[0].severity, result.ok) == (["refuses"], "note", True)


@pytest.mark.slow
def test_the_live_batch_norm_fault_if_this_torch_has_it():
    def batch_norm(x):
        return functional.batch_norm(x, None, None, training=True)

    image, incoming = randn(6, 5, 4).permute(2, 0, 1)[None], randn(1, 4, 6, 5)
    leaves = [x.detach().requires_grad_() for x in (image, image.contiguous())]
    if torch.allclose(*(torch.autograd.grad(batch_norm(x), x, incoming)[0] for x in leaves), atol=1e-3):
        pytest.skip("this torch has no such fault")
    assert check(batch_norm, randn(2, 4, 6, 5)).data["where"] == "the gradient of args[0]"


@pytest.mark.slow
def test_the_advice_names_every_tensor_that_leads_to_the_fault():
    result = ks.check_layouts(lambda x, w: torch.kron(x, w), (torch.randn(2, 4), torch.randn(3, 5)), timing=False)
    assert "Make x and w contiguous" in result.findings[0].advice


@pytest.mark.slow
def test_the_advice_is_for_the_users_own_line_where_the_op_is_theirs():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: scrambles(gradient) * 2)

    def advice(fn):
        return ks.check_layouts(fn, (randn(3, 4),), timing=False).findings[0].advice

    assert advice(lambda x: x.view(-1)).startswith("Write reshape in place of view (test_faults.py:")
    assert advice(Doubling.apply).startswith("In Doubling.backward (test_faults.py:")


@pytest.mark.slow
def test_a_weight_that_is_contiguous_is_to_be_kept_so_and_not_made_so():
    weight = nn.Parameter(randn(4, 4))
    finding = ks.check(lambda x: x @ scrambles(weight), (randn(3, 4),), only="layouts").findings[0]
    assert finding.advice == "Keep weight in the present layout, and not transposed."
