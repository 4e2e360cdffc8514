from pathlib import Path

import pytest

import kernelscope as ks
from support import command, empty_headings


@pytest.mark.slow
def test_the_lessons_find_their_faults():
    done = command("kernelscope", "report", "same_answer", "--quick")
    assert done.returncode == 0, done.stderr
    batch, precision, repeat, compiled = ks.load("reports/latest/same_answer.json").parts
    assert (batch.findings[0].data["op"], precision.findings[0].data["why"]) == ("cross", "overflow")
    assert (repeat.investigation, compiled.investigation) == ("check_repeat", "check_compile")


@pytest.mark.slow
def test_a_target_gets_all_four_checks(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    Path("ops.py").write_text("import torch\ndef centred(): return lambda x: x - x.mean(0), (torch.randn(3, 4),)")
    done = command("kernelscope", "report", "same_answer", "--target", "ops.py:centred")
    assert done.returncode == 0, done.stderr
    parts = ks.load("reports/latest/same_answer.json").parts
    assert [(part.subject, part.ok) for part in parts[:2]] == [("centred", False), ("centred", True)]
    assert "C++ compiler" in parts[3].untested[0].reason
    assert empty_headings(Path("reports/latest/same_answer.html").read_text()) == []
