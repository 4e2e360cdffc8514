import pytest
import torch
from torch import nn

import kernelscope as ks
from example_check import OneDnnCheck
from kernelscope.checks.registry import CHECKS
from support import ROOT, kernelscope


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(CHECKS, OneDnnCheck.name, OneDnnCheck)


class SlowPathForgetsToScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad if torch.backends.mkldnn.enabled else grad


class Doubling(nn.Module):
    def forward(self, x):
        return SlowPathForgetsToScale.apply(x)


def faulty():
    return nn.Sequential(nn.Conv2d(3, 8, 3), Doubling(), nn.Tanh()), (torch.randn(2, 3, 8, 8),)


def test_the_page_shows_this_example():
    assert (ROOT / "tests/example_check.py").read_text() in (ROOT / "docs/adding_a_check.md").read_text()


def test_the_new_check_passes_what_only_rounds_differently():
    result = ks.check(nn.Conv2d(16, 16, 3), (torch.randn(4, 16, 20, 20),), only="onednn")
    assert (result.details["verdict"], result.parts[0].details["judged"], result.findings) == ("Correct", 1, [])


@pytest.mark.slow
def test_the_new_check_names_a_wrong_gradients_op_and_module():
    (finding,) = ks.check(faulty, only="onednn").findings
    assert finding.cause == "onednn:wrong:SlowPathForgetsToScale:model.1"


@pytest.mark.slow
def test_the_gate_takes_the_new_check():
    assert kernelscope("check", f"{__file__}:faulty", "--only", "onednn").exit_code == 1
