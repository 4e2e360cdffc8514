import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from claims import hold_steps
from kernelscope.optimize.speed_up import catalogue
from support import command, empty_headings, fake_machine

CASES = """
import time, torch

def dozing():
    def pool(picture):
        time.sleep(0.02 if picture.is_contiguous() else 0.002)
        return torch.nn.functional.max_pool2d(picture, 2) + torch.rand(1)
    return pool, (torch.randn(2, 8, 16, 16),)

def normalising():
    norm = torch.nn.BatchNorm2d(8)
    pool, args = dozing()
    return lambda picture: norm(pool(picture)), args

def training():
    model = torch.nn.Linear(8, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return step, (torch.randn(4, 8),)
"""


class Convolution(nn.Conv2d):
    """A channels_last input halves its time. Such weights halve it again, and make it wrong."""

    def __init__(self, clock):
        super().__init__(4, 4, 3)
        self.spend = clock.spend

    def forward(self, x):
        is_wrong = not self.weight.is_contiguous()
        self.spend((4e-3 if x.is_contiguous() else 2e-3) / (1 + is_wrong))
        return super().forward(x) + is_wrong


@torch.no_grad()
def test_each_step_of_a_saved_search_says_what_it_built_on_what_the_judge_said_and_who_leads(monkeypatch):
    monkeypatch.setattr(catalogue, "MIN_COMPILED_SECONDS", float("inf"))
    ks.speed_up(Convolution(fake_machine(monkeypatch)), (randn(2, 4, 8, 8),)).save("search.json")
    result = ks.load("search.json")
    stepper = ks.widgets.search(result)
    first = stepper.result.summary
    assert "tries channels_last input. Why it was tried: another input layout." in first
    assert all(words in first for words in ("× faster", "The judge passed it", "It takes the lead."))
    assert (len(stepper.result.rows), stepper.result.details["last_race"]) == (1, None)

    stepper.controls["step"].value = 2
    second = stepper.result.summary
    assert "tries channels_last weights, on top of channels_last input." in second
    assert all(words in second for words in ("× faster", "It is rejected", "The leader is: channels_last input."))
    assert list(stepper.result.table["gain"]) == pytest.approx([2, 4], rel=0.1)

    stepper.controls["step"].value = stepper.controls["step"].max
    assert "The last race confirmed channels_last input, which is" in stepper.result.summary
    assert "<img" in stepper.view.value
    hold_steps(stepper.result, result)

    failed = result.details["history"][1] | {"gain": None, "objection": "it fails: no such kernel"}
    steps = ks.examples.search_steps(replace(result, details={"history": [failed]}))
    assert (steps.rows[0]["outcome"], steps.summary.endswith("No gain was confirmed.")) == ("failed", True)
    assert steps.plot()._repr_png_()
    with pytest.raises(ks.KernelscopeError, match="that has tried a change"):
        ks.widgets.search(replace(result, details={}))  # as an earlier version saved it


def report(*options):
    Path("ops.py").write_text(CASES)
    done = command("kernelscope", "report", "speed_up", *options)
    assert (done.returncode, done.stderr) == (0, "")
    page = Path("reports/latest/speed_up.html").read_text()
    assert empty_headings(page) == []
    return {part.investigation: part for part in ks.load("reports/latest/speed_up.json").parts}, page


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["none", "onnxruntime"])
def test_the_built_in_model_is_searched_and_its_plan_applied_and_exported(monkeypatch, runtime):
    if runtime != "none":
        pytest.importorskip(runtime)
    monkeypatch.setenv("KERNELSCOPE_RUNTIMES", runtime)
    parts, page = report("-p", "max_seconds", "20", "-p", "lossy", "true")
    assert ("ONNX Runtime" in " ".join(parts["search_steps"].table["tries"])) == (runtime != "none")
    assert "bfloat16" not in parts["speed_up"].details["not_tried"]
    # Whether anything gains is the machine's to say.
    has_plan = bool(parts["speed_up"].code)
    assert ("compare" in parts, bool(re.search(r"The plan ran in \d", page)), "Files: export.json" in page) == (
        has_plan,
    ) * 3


@pytest.mark.slow
def test_a_target_that_cannot_be_exported_is_told_why():
    parts, page = report("--quick", "--target", "ops.py:dozing")
    assert "channels_last" in parts["speed_up"].details["change"]
    assert "was not exported: the call draws random numbers" in page


@pytest.mark.slow
def test_a_training_step_is_searched_and_not_run_in_the_notebooks_process():
    parts, _ = report("--quick", "--target", "ops.py:training", "-p", "grad", "true")
    assert "fused optimizer" in list(parts["search_steps"].table["tries"])
    assert "compare" not in parts


@pytest.mark.slow
def test_a_model_that_was_left_in_training_mode_is_not_raced():
    parts, _ = report("--quick", "--target", "ops.py:normalising")
    assert (parts["speed_up"].details["keeps_state"], "compare" in parts) == (True, False)


@pytest.mark.slow
def test_a_training_step_without_gradients_is_told_of_the_parameter():
    Path("ops.py").write_text(CASES)
    done = command("kernelscope", "report", "speed_up", "--target", "ops.py:training")
    assert (done.returncode, "set the parameter grad" in done.stderr) == (1, True)
