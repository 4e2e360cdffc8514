import ctypes
import time

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.api import investigate
from support import kinds


@torch.library.custom_op("planted::double", mutates_args=())
def careless_double(x: torch.Tensor) -> torch.Tensor:
    return (x.T.reshape(x.shape) if x.T.is_contiguous() else x).contiguous() * 2


@torch.library.custom_op("planted::fragile", mutates_args=())
def fragile(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if x.numel() else ctypes.string_at(0)


class Around(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, x):
        return self.op(x)


@pytest.fixture
def _checks_only(monkeypatch):
    for step in ("time_ops", "try_changes"):
        monkeypatch.setitem(investigate.STEPS, step, investigate.Stage(step, 1, float("inf")))


@pytest.mark.slow
@pytest.mark.usefixtures("_checks_only")
@pytest.mark.parametrize(("op", "kind", "name"), [(careless_double, "wrong", "double"), (fragile, "crash", "fragile")])
def test_an_error_in_a_model_is_narrowed_to_its_op(op, kind, name):
    with torch.no_grad():
        result = ks.investigate(nn.Sequential(nn.Tanh(), Around(op), nn.Softmax(1)), (randn(3, 4),))
    (finding,) = (finding for finding in result.findings if finding.severity == "error")
    assert (finding.kind, finding.data["module"]) == (kind, "model.1")
    assert name in finding.data["op"]


def test_what_does_not_fit_in_the_allowance_is_untested_and_no_pass():
    def case(size=4):
        return nn.Sequential(nn.Linear(size, 2), nn.Tanh()), (randn(3, size),)

    result = ks.investigate(case, max_seconds=1e-4)
    assert {part.investigation for part in result.parts} >= {"check_layouts", "scan_threads", "scan_sizes"}
    assert (result.ok, result.summary, len(result.untested) >= len(result.parts)) == (False, "NOT CHECKED.", True)
    assert all("Raise max_seconds" in item.reason for item in result.untested if item.code != "not asked for")


@pytest.mark.slow
def test_the_allowance_goes_to_correctness_first():
    def slow(x):
        time.sleep(0.1)
        return x.exp().view(-1).sum()

    assert kinds(ks.investigate(slow, (randn(3, 4),), max_seconds=10))[0] == "raises"


@pytest.mark.slow
@pytest.mark.usefixtures("_checks_only")
def test_a_function_with_a_chunk_size_is_tuned_and_then_checked():
    def rows(x, chunk_size):
        return torch.cat([piece.exp() for piece in x.split(chunk_size)])

    parts = {part.investigation: part for part in ks.investigate(rows, (randn(8, 4),)).parts}
    assert parts["tune_chunks"].chunk_size >= 1
    assert (parts["check_layouts"].ok, kinds(parts["check_layouts"])) == (True, [])


def test_a_pair_is_measured_for_overlap():
    result = ks.investigate(lambda: (lambda: None, lambda cap: None), max_seconds=0.2)
    assert [part.investigation for part in result.parts] == ["measure_overlap"]


def test_a_module_without_arguments_is_refused():
    with pytest.raises(ks.KernelscopeError, match="Give the arguments too"):
        ks.investigate(nn.ReLU())
