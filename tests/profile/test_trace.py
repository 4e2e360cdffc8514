import inspect

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import kernelscope as ks
from support import kinds


def rows(result, event):
    return [row for row in result.rows if row["event"] == event]


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.resize = nn.Upsample(24, mode="bilinear")

    def forward(self, hwc):
        image = hwc.permute(2, 0, 1)[None]
        return self.resize(image).relu()


def test_it_names_where_strides_turn_ambiguous_and_where_the_format_is_lost():
    model, hwc = Pipeline(), randn(16, 16, 8)
    if not model(hwc).is_contiguous():
        pytest.skip("this torch keeps the format")
    result, first = ks.trace_model(model, (hwc,)), inspect.getsourcelines(Pipeline.forward)[1]
    (origin,), (lost,) = rows(result, "ambiguous_strides"), rows(result, "format_lost")
    assert origin["source"] == f"test_trace.py:{first + 1}"
    assert (lost["op"], lost["module"], lost["source"]) == ("interpolate", "model.resize", f"test_trace.py:{first + 2}")
    assert lost["bytes"] == 8 * 24 * 24 * 4
    assert "format_lost" in kinds(result)


def test_weights_in_another_format_than_the_input_are_copied_in_each_call():
    model = nn.Sequential(nn.Conv2d(128, 128, 3), nn.Conv2d(128, 128, 1), nn.Conv2d(128, 256, 3))
    x = randn(2, 128, 6, 6).to(memory_format=torch.channels_last)
    (finding,) = ks.trace_model(model, (x,)).findings
    assert (finding.kind, finding.data["weights"]) == ("hidden_copy", ["model.0.weight", "model.2.weight"])
    assert finding.data["bytes"] == (128 + 256) * 128 * 9 * 4
    assert kinds(ks.trace_model(model.to(memory_format=torch.channels_last), (x,))) == []


def test_a_copy_that_every_layout_makes_is_listed_and_is_no_finding():
    result = ks.trace_model(lambda x: x.transpose(0, 1).reshape(-1).exp(), (randn(8, 16, 32),))
    assert [(row["bytes"], row["avoidable"]) for row in rows(result, "hidden_copy")] == [(8 * 16 * 32 * 4, False)]
    assert (result.ok, result.findings) == (True, [])


def test_the_model_and_its_arguments_are_left_alone():
    norm, x = nn.BatchNorm1d(4), randn(3, 4)
    before, state = x.clone(), torch.get_rng_state()
    assert ks.trace_model(lambda x: functional.dropout(norm(x.add_(1))), (x,)).ok
    assert (x.equal(before), int(norm.num_batches_tracked), state.equal(torch.get_rng_state())) == (True, 0, True)


def test_a_model_that_fails_as_given_says_so():
    with pytest.raises(ks.KernelscopeError, match="fails on its own arguments"):
        ks.trace_model(nn.Linear(3, 3), (randn(4),))


def test_an_exception_in_another_layout_is_an_error():
    result = ks.trace_model(*views_its_weight())
    assert [(finding.severity, finding.cause) for finding in result.findings] == [("error", "layouts:raises:view")]


def views_its_weight():
    conv = nn.Conv2d(16, 16, 3)
    return lambda x: conv(x).transpose(0, 1).reshape(-1) + conv.weight.view(-1)[0], (randn(2, 16, 8, 8),)


@pytest.mark.slow
def test_within_an_investigation_it_is_a_warning_as_in_the_check():
    parts = {part.investigation: part for part in ks.investigate(*views_its_weight(), max_seconds=30).parts}
    for name in ("check_layouts", "trace_model"):
        assert [each.severity for each in parts[name].findings if each.kind == "raises"] == ["warning"]


@pytest.mark.slow
def test_a_copy_that_takes_under_a_hundredth_of_the_time_is_no_finding():
    conv, large = nn.Conv2d(16, 16, 3), randn(1200, 1200)
    x = randn(1, 16, 8, 8).to(memory_format=torch.channels_last)
    result = ks.trace_model(lambda x: (conv(x), large @ large @ large), (x,))
    assert ([row["avoidable"] for row in rows(result, "hidden_copy")], result.findings) == ([True], [])


def test_ops_under_vmap_are_traced():
    result = ks.trace_model(torch.vmap(lambda row: (row * 2).sin().sum()), (randn(4, 5),))
    assert {"mul", "sin", "sum"} <= {row["op"] for row in rows(result, "op")}
