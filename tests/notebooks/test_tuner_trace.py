import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
import torch

import kernelscope as ks
from claims import hold_run, visible
from kernelscope.examples.tuner_trace import study
from support import empty_headings

TARGET = """
import torch
def scratch(rows=64):
    def fn(x, chunk_size):
        return torch.cat([part + torch.empty(len(part), 2**18).dim() for part in x.split(chunk_size)])
    return fn, (torch.rand(rows),)
"""


def report(*arguments):
    program = Path(sys.executable).with_name("kernelscope")
    done = subprocess.run([program, "report", "tuner_trace", *arguments], capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stderr) == (0, "")
    executed = nbformat.read("reports/latest/tuner_trace.ipynb", 4)
    assert not [out for cell in executed.cells for out in cell.get("outputs", []) if out.output_type == "stream"]
    hold_run("reports/latest")
    return ks.load("reports/latest/tuner_trace.json"), Path("reports/latest/tuner_trace.html").read_text()


@pytest.fixture(scope="module")
def built_in(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("report"))
        return report("--quick")


@pytest.mark.slow
def test_the_built_in_report(built_in):
    result, page = built_in
    own, _, costs, tuning, sweep = result.parts
    assert [finding.key for finding in result.findings] == ["repeated_probe:OpenFold's old search"]
    assert {(row["limit"], row["name"][:4]) for row in costs.rows if not row["right"]} == {
        (n, "Open") for n in range(3)
    }
    # The notebook says that its guess, of one row of scores, is half of what a row costs.
    assert own.details["measured_model"]["per_row"] == pytest.approx(2 * own.details["model"]["per_row"], rel=0.05)
    peaks = {row["size"]: row["peak_bytes"] for row in sweep.rows}
    fitting = [size for size, peak in peaks.items() if peak <= sweep.details["budget_bytes"]]
    assert list(sweep.details["picks"].values()) == [max(peaks), max(fitting), tuning.chunk_size]
    assert {probe.size for probe in tuning.trace} <= set(fitting) < set(peaks)
    assert page.count("<img alt=") == 5
    assert "Your target" not in page


@pytest.mark.slow
def test_a_target_and_a_log_are_studied_in_place_of_the_built_in_subject():
    Path("ops.py").write_text(TARGET)
    Path("a.log").write_text("Chunk size 8 is viable for f\nChunk size 4 is viable for f\n")
    options = {"budget": "10 MiB", "objective": "Largest", "log": "a.log"}
    result, page = report("--target", "ops.py:scratch", *(word for pair in options.items() for word in ("-p", *pair)))
    assert [finding.key for finding in result.findings] == ["implied_probe:f"]
    assert [(part.investigation, part.chunk_size) for part in result.parts] == [
        ("tune_chunks", 8),
        ("audit_search", None),
    ]
    assert ("Which probes are wasted" in page, empty_headings(page)) == (False, [])


@pytest.mark.slow
def test_every_finalist_has_its_time_in_the_table_the_figure_and_the_replay():
    def waits(x, chunk_size):
        time.sleep(0.01)
        return torch.cat([part + torch.empty(len(part), 256).dim() for part in x.split(chunk_size)])

    tuned = ks.tune_chunks(waits, (torch.rand(200),), candidates=[32, 64, 128, 256, 512])
    raced = {row["size"]: row["raced_seconds"] for row in tuned.rows if row["raced_seconds"]}
    assert (len(raced) > 1, raced[tuned.chunk_size]) == (True, tuned.details["call_seconds"])
    assert "(most of the free memory)" in tuned.summary
    for result in (tuned, ks.widgets.budget(tuned).result):
        (stars,) = [line for axes in result.plot().axes for line in axes.lines if line.get_marker() == "*"]
        assert dict(stars.get_xydata().tolist()) == raced
    # A row takes 256 floats, although the sizes from 256 up all hold every row.
    assert ks.examples.predict_peaks(tuned, 1, 1).details["measured_model"]["per_row"] == pytest.approx(1024, rel=0.02)


STEP = """
import torch
def training(rows=96):
    model = torch.nn.Linear(4, 4)
    def step(x, block):
        for part in x.split(block):
            model(part).square().sum().backward()
    return step, (torch.rand(rows, 4),), {"block": 8}
"""


@pytest.mark.slow
def test_a_training_step_is_tuned_by_its_own_keyword_and_sizes():
    Path("ops.py").write_text(STEP)
    options = {"argument": "block", "candidates": "12,24,48", "objective": "largest", "budget": "1MiB"}
    result, _ = report("--target", "ops.py:training", *(word for pair in options.items() for word in ("-p", *pair)))
    (tuned,) = result.parts
    assert (tuned.chunk_size, tuned.details["grad_enabled"], tuned.ok, tuned.untested) == (48, True, True, [])
    assert "block=48 is the largest" in visible("reports/latest/tuner_trace.html").text


@pytest.mark.slow
def test_moving_the_budget_moves_the_picks(built_in):
    explorer = ks.widgets.budget(built_in[0].parts[-1])
    slider = explorer.controls["budget"]
    slider.index = 0
    assert explorer.result.details["picks"][study.LARGEST] is None
    slider.index = len(slider.options) - 1
    assert explorer.result.details["picks"][study.LARGEST] == study.QUICK_RESIDUES


@pytest.mark.slow
def test_a_size_that_was_not_told_from_the_fastest_is_not_called_tied(built_in):
    sweep = built_in[0].parts[-1]
    undecided = {"ratio": 2.5, "low": 0, "high": float("inf"), "verdict": "inconclusive"}
    rows = [sweep.rows[0] | {"verdict": "baseline"}, *(row | undecided for row in sweep.rows[1:])]
    assert "perhaps 2.5× slower than size 1" in study.with_budget(replace(sweep, rows=rows), 2**40).summary
