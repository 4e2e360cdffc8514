import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import kernelscope as ks
from kernelscope.api.investigate import ORDER
from kernelscope.report.notebooks import find
from support import command, empty_headings, kinds, python

pytestmark = pytest.mark.slow

FLAT = "import torch\ndef flat(): return lambda x: x.exp().{}(-1), (torch.randn(3, 4),)"

IGNORES_HALF = """
import torch
def case():
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def step(x):
        for piece in x.split(2):
            optimizer.zero_grad()
            model(piece).square().mean().backward()
        optimizer.step()
    return step, (torch.randn(4, 3),)
"""


def test_a_target_gets_every_investigation_and_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    Path("ops.py").write_text(FLAT.format("view"))
    done = command("kernelscope", "report", "--target", "ops.py:flat", "--quick")
    assert (done.returncode, done.stderr) == (0, "")
    result = ks.load("reports/latest/investigate.json")
    assert {"try_changes", "trace_model", "check_layouts", "check_empty"} <= {p.investigation for p in result.parts}
    assert (result.findings[0].kind, result.findings[0].data["source"]) == ("raises", "ops.py:2")
    assert empty_headings(Path("reports/latest/investigate.html").read_text()) == []


def test_the_notebook_has_a_place_for_every_part_of_an_investigation():
    calls = re.findall(
        r"show_parts\(found, (.*)\)", "\n".join(cell.source for cell in find(["investigate"])[0].node.cells)
    )
    patterns = re.findall(r'"(.*?)"', " ".join(calls))
    homeless = {name for name in ORDER if not any(fnmatchcase(name, pattern) for pattern in patterns)}
    assert homeless == {"layout_costs"}  # which is added to check_layouts


def test_a_fault_of_a_training_step_reaches_the_page():
    Path("ops.py").write_text(IGNORES_HALF)
    command("kernelscope", "report", "--target", "ops.py:case", "--quick")
    result = ks.load("reports/latest/investigate.json")
    assert [part.investigation for part in result.parts if part.exit_status == 1] == ["check_training"]


def test_the_built_in_model():
    done = command("kernelscope", "report", "investigate", "-p", "max_seconds", "20")
    assert (done.returncode, done.stderr) == (0, "")
    result = ks.load("reports/latest/investigate.json")
    assert result.ok
    assert "ambiguous_strides" in set(result.table["event"])


def test_check_needs_no_jupyter_and_diff_tells_new_from_gone():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['IPython', 'matplotlib', 'papermill', 'nbformat']))"
    for method, status in (("view", 1), ("reshape", 0)):
        Path(f"{method}.py").write_text(FLAT.format(method))
        arguments = ["check", f"{method}.py:flat", "--only", "layouts", "--json", f"{method}.json"]
        done = python(f"{blocked}\nfrom kernelscope.frontends.cli import main; main({arguments})")
        assert (done.returncode, "error [raises]" in done.stdout) == (status, bool(status)), done.stderr
    mended = command("kernelscope", "diff", "view.json", "reshape.json")
    assert "gone: error [raises]" in mended.stdout
    broken = command("kernelscope", "diff", "reshape.json", "view.json", "--out", "changes")
    assert (broken.returncode, kinds(ks.load("changes/compare_runs.json"))[0]) == (1, "raises")
    assert command("kernelscope", "diff", "changes", "changes/index.html").returncode == 0


def test_check_exits_with_3_when_nothing_is_decided():
    Path("ops.py").write_text("import torch\ndef one(): return lambda x: x.exp().sin(), (torch.ones(2, 2),)")
    assert command("kernelscope", "check", "ops.py:one", "--max-seconds", "1e-6").returncode == 3


def test_the_built_in_comparison_of_runs():
    assert command("kernelscope", "report", "compare_runs").returncode == 0
    rows = ks.load("reports/latest/compare_runs.json").parts[0].rows
    assert (rows[0]["kind"], rows[0]["status"]) == ("raises", "gone")
