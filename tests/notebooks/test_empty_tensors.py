from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.examples.empty_tensors import decoder
from kernelscope.examples.empty_tensors.executor import step
from kernelscope.examples.widgets import decoder_steps
from support import command, empty_headings, kinds


def actions(result, node):
    return [row["action"] for row in result.rows if row["node"] == node]


@pytest.mark.slow
def test_the_built_in_report():
    done = command("kernelscope", "report", "empty_tensors", "--quick")
    assert (done.returncode, done.stderr) == (0, "")
    unshuffle, fixed, old, upkeep, identity, pdist = ks.load("reports/latest/empty_tensors.json").parts
    assert (fixed.ok, fixed.findings) == (True, [])
    assert actions(fixed, "index_select") == ["empty", "skip gather", "run", "skip gather", "skip gather", "run"]
    assert actions(fixed, "cat") == ["run", *["cache append"] * 4, "run"]
    # The script has an empty past at step 0, and no new token at step 4.
    assert [(f.kind, f.data["steps"], f.is_lesson) for f in old.findings] == [("raises", [0, 4], True)]
    assert (len(upkeep.rows), len(identity.rows)) == (3 * 4, 3 * 3)
    assert (pdist.decided, pdist.subject) == (True, "pdist")
    torch_is_wrong = torch.pixel_unshuffle(torch.ones(0, 3, 4, 4), 2).shape != (0, 12, 2, 2)
    assert ("wrong" in kinds(unshuffle)) == torch_is_wrong
    assert Path("reports/latest/empty_tensors.html").read_text().count("<img alt=") == 6


@pytest.mark.slow
def test_a_target_is_all_that_is_studied_and_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    Path("ops.py").write_text("import torch\ndef peak(): return lambda x: x.amax(0), (torch.randn(3, 4),)")
    done = command("kernelscope", "report", "empty_tensors", "--target", "ops.py:peak")
    assert done.returncode == 0, done.stderr
    result = ks.load("reports/latest/empty_tensors.json")
    assert ([part.subject for part in result.parts], kinds(result)) == (["peak"], ["refuses"])
    assert empty_headings(Path("reports/latest/empty_tensors.html").read_text()) == []


@pytest.mark.slow
def test_the_widget_follows_shapes_index_and_order():
    explorer = decoder_steps()
    assert actions(explorer.result, "index_select") == ["skip gather"] * 3
    explorer.controls["index"].value = "rotated"
    assert actions(explorer.result, "index_select") == ["skip gather", "run", "skip gather"]
    explorer.controls["past"].value = 0
    assert (actions(explorer.result, "index_select")[0], explorer.result.ok) == ("empty", True)
    explorer.controls["order"].value = "old"
    assert "skipped as empty and has none" in explorer.view.value


@pytest.mark.slow
@pytest.mark.parametrize("index", decoder.INDICES)
def test_whatever_the_widget_can_ask_agrees_with_eager(index):
    for beams, past, new in torch.cartesian_prod(*[torch.tensor([0, 1, 3])] * 3).tolist():
        script = [("identity", 1), (index, new), ("identity", 1)]
        assert kinds(decoder.decoder_steps("fixed", script, beams=beams, past=past)) == []
        assert "wrong" not in kinds(decoder.decoder_steps("old", script, beams=beams, past=past))


def test_an_index_that_eager_torch_refuses_is_refused_in_the_first_step_too():
    result = decoder.decoder_steps("fixed", [("too high", 1), ("identity", 1)], past=2)
    assert (kinds(result), [row["step"] for row in result.rows if row["action"] == "fails"]) == ([], [0])


def test_a_faulty_skip_would_be_reported(monkeypatch):
    monkeypatch.setattr(step, "is_identity", lambda index, length: True)
    assert kinds(decoder.decoder_steps("fixed")) == ["wrong"]
