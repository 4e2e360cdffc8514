import os
import re
import signal
import time
from pathlib import Path

import nbformat
import psutil
import pytest
import torch

import kernelscope as ks
from kernelscope.examples.memory_format import study
from kernelscope.examples.widgets import views
from support import command, empty_headings, eventually, is_gone, pid_in, write_notebook

IN_A_CELL = """
import ctypes, psutil, time, torch, kernelscope as ks
torch.ones(200_000, requires_grad=True).sin().sum().backward()
faults = {
    2: lambda x: ctypes.string_at(0),
    0: lambda x: time.sleep(999),
    1: lambda x: x.storage_offset() and ctypes.memset(x.data_ptr() - 8, 0, 8),
}
result = ks.check_layouts(lambda x: (faults[x.stride(0)](x), x + 1)[1], (torch.arange(5),), timing=False)
print(sorted(finding.kind for finding in result.findings), psutil.Process().children(recursive=True))
"""


def test_the_built_in_report():
    done = command("kernelscope", "report", "memory_format", "--quick")
    assert (done.returncode, done.stderr) == (0, "")
    result = ks.load("reports/latest/memory_format.json")
    addresses, own, strides, scramble, _, kernel, *others = result.parts
    assert [part.details.get("story") for part in result.parts] == [True, None, *[True] * 5]
    assert [row["guessed"] for row in addresses.rows].count(True) == 2
    checks = [own, *others]
    assert strides.table["ambiguous"].tolist() == [False, False, True, False]
    assert scramble.table["mean_error"][1] > 20
    assert re.search("by at most [012] in 255", kernel.summary)
    assert [check.subject for check in checks] == ["batch_norm", "interpolate"]
    assert all(check.decided for check in checks)
    assert Path("reports/latest/memory_format.html").read_text().count("<img alt=") == 7


@pytest.mark.slow
def test_a_target_gets_its_own_findings_and_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    Path("ops.py").write_text("import torch\ndef flat(): return lambda x: x.view(-1), (torch.randn(3, 4),)")
    done = command("kernelscope", "report", "memory_format", "--target", "ops.py:flat", "-p", "timing", "false")
    assert done.returncode == 0, done.stderr
    assert [finding.kind for finding in ks.load("reports/latest/memory_format.json").findings] == ["raises"]
    assert empty_headings(Path("reports/latest/memory_format.html").read_text()) == []


@pytest.mark.slow
def test_a_kernel_outlives_a_lambda_that_crashes_hangs_and_overruns():
    done = command("kernelscope", "report", write_notebook("n.ipynb", IN_A_CELL), "--out", "out")
    assert done.returncode == 0, done.stderr
    outputs = nbformat.read("out/n.ipynb", 4).cells[-1].outputs
    assert [output.text for output in outputs if "text" in output] == ["['crash', 'hang', 'overrun'] []\n"]


def test_ctrl_c_leaves_no_process(workers_may_write):
    own = psutil.Process()

    def interrupt(x):
        if not x.is_contiguous():
            Path("pid").write_text(str(os.getpid()))
            own.send_signal(signal.SIGINT)
            time.sleep(999)

    before = own.children(recursive=True)
    with pytest.raises(KeyboardInterrupt):
        ks.check_layouts(interrupt, (torch.ones(5),))
    assert own.children(recursive=True) == before
    assert eventually(lambda: is_gone(pid_in("pid")))


def test_the_widget_follows_the_chain_of_views():
    explorer = views()
    assert explorer.result.rows[0]["ambiguous"]
    explorer.controls["step_3"].value = ".contiguous(channels_last)"
    assert explorer.result.rows[0]["ambiguous"]
    explorer.controls["step_4"].value = " then repair_strides"
    assert explorer.result.rows[0]["strides"] == [24, 1, 12, 3]
    explorer.controls["step_1"].value = ".permute(0, 3, 1, 2)"
    assert "torch refuses" in explorer.view.value


def test_what_a_kernel_that_ignores_strides_misreads():
    rows = ks.examples.layouts_in_memory().rows
    # Counted from the layouts: channels_last keeps the first and the last element, and a transpose each diagonal.
    counts = {"contiguous": 0, "channels_last": 10, "transposed": 6, "stepped": 11, "cropped": 10, "offset": 0}
    assert (
        {row["layout"]: row["measured"] for row in rows} == {row["layout"]: row["predicted"] for row in rows} == counts
    )
    with pytest.raises(ks.KernelscopeError, match="Did you mean 'stepped'"):
        ks.examples.layouts_in_memory(["steped"])


def test_the_guess_is_told_which_layouts_it_missed():
    guessed = ks.examples.layouts_in_memory(["channels_last", "transposed", "cropped", "offset"])
    assert guessed.summary.endswith("The guess was wrong about stepped and offset.")


def test_both_answers_about_a_view_are_those_of_torch():
    result = study.views_of_an_image()
    for row, axes in zip(result.rows, result.plot().axes, strict=True):
        x = torch.empty_strided(row["shape"], row["strides"]).zero_()
        resized = torch.nn.functional.interpolate(x, 5)
        said, treated = ("contiguous" if each.is_contiguous() else "channels_last" for each in (x, resized))
        assert f"is_contiguous says {said}. Ops treat it as {treated}." in axes.get_title("left")


@pytest.mark.parametrize(("verdict", "lead"), [("slower", "fastest"), ("inconclusive", "seems\nfastest")])
def test_a_layout_is_called_the_fastest_only_if_every_timing_was_decided(verdict, lead):
    timed = {"check": "timing", "ratio": 1.5, "low": 1.0, "copied_bytes": 0, "format_lost": False}
    rows = [timed | {"layout": "contiguous", "verdict": "baseline"}, timed | {"layout": "stepped", "verdict": verdict}]
    result = ks.Result(investigation="check_layouts", subject="f", summary="", decided=True, machine={}, rows=rows)
    assert {lead, "reference"} <= {text.get_text() for text in result.plot().axes[0].texts}


def test_memory_is_drawn_in_address_order():
    planar, interleaved, *_ = study.views_of_an_image().rows
    assert planar["memory"] == [0] * 8 + [1] * 8 + [2] * 8
    assert interleaved["memory"] == [0, 1, 2] * 8
