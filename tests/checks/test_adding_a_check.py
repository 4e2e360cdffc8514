import pytest
import torch
from torch import nn

import kernelscope as ks
from example_check import OneDnnCheck
from kernelscope.checks import registry
from kernelscope.engine.checking import NO_REMEDY
from support import ROOT, kernelscope, python, replayed

ONE_LINE = "onednn", "example_check:OneDnnCheck"

pytestmark = pytest.mark.filterwarnings("ignore:TF32 acceleration")


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(registry.HOMES, *ONE_LINE)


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


def test_the_new_check_gets_a_public_function():
    result = ks.check_onednn(nn.Conv2d(3, 4, 3), (torch.randn(2, 3, 8, 8),), name="conv")
    assert (result.ok, result.investigation, result.subject) == (True, "check_onednn", "conv")
    assert ("check_onednn" in dir(ks), ks.check_onednn.__doc__) == (True, OneDnnCheck.__doc__)
    assert OneDnnCheck.title in result.examined
    assert result.plot()._repr_png_()
    with pytest.raises(TypeError, match="mask"):
        ks.check_onednn(torch.sin, (torch.ones(3),), mask="x")


@pytest.mark.slow
def test_the_magic_and_the_help_know_the_new_check(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    done = python(f"""
import sys
from kernelscope.checks import registry
registry.HOMES.update([{ONE_LINE}])
assert "torch" not in sys.modules
from kernelscope.frontends import cli
assert "onednn" in next(option.help for option in cli.check.params if option.name == "only")

import torch, kernelscope as ks
from IPython import InteractiveShell
assert "onednn" in ks.check.__doc__
shell = InteractiveShell(user_ns={{"torch": torch, "x": torch.ones(3)}})
ks.load_ipython_extension(shell)
print(shell.run_line_magic("ks", "check_onednn torch.sin(x)").investigation)
""")
    assert done.stdout == "check_onednn\n", done.stderr


def upsample(x, weight):
    return nn.functional.conv_transpose2d(x, weight)


@pytest.mark.slow
def test_a_fault_of_torchs_gets_a_script_a_repro_and_a_remedy_that_works():
    args = torch.rand(2, 4, 40, 40).bfloat16(), torch.rand(4, 4, 31, 31).bfloat16()
    exact = upsample(*(each.double() for each in args))

    def error(enabled):
        with torch.backends.mkldnn.flags(enabled=enabled):
            return ((upsample(*args) - exact).abs().max() / exact.max()).item()

    if not error(enabled=True) < 0.01 < 0.2 < error(enabled=False):
        pytest.skip("needs a CPU on which only oneDNN sums this in float32")
    with torch.no_grad():
        (finding, *_) = ks.check_onednn(upsample, args).findings
    assert (finding.data["op"], finding.advice) == ("conv_transpose2d", "Turn oneDNN on around conv_transpose2d.")
    assert "AssertionError" in python(finding.script).stderr
    assert replayed(finding, upsample, args) == finding.kind


@pytest.mark.slow
def test_a_remedy_that_does_not_work_is_not_offered():
    (finding,) = ks.check_onednn(*faulty()).findings
    assert finding.advice == NO_REMEDY.format("without oneDNN")
