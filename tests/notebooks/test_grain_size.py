import math
import re
from pathlib import Path
from statistics import median

import nbformat
import pytest

import kernelscope as ks
from kernelscope.report import notebooks, parameters
from support import ROOT, command, empty_headings, parse_all

NOTEBOOK = ROOT / "notebooks/grain_size.ipynb"

# Sleeping takes the same time on a busy machine, so this cliff is there for any run to find.
TARGET = """
import ctypes, time, torch
def planted(size=20):
    def wait(block=8):
        ctypes.string_at(0) if size == 40 else time.sleep(0.001 if size < 23 else 0.02)
        return torch.ones(3) + (block == 2)
    return wait, ()
"""


@pytest.mark.parametrize("notebook", notebooks.find(list(notebooks.packaged())), ids=lambda notebook: notebook.name)
def test_a_committed_notebook_has_no_outputs_short_cells_and_the_librarys_defaults(notebook):
    code = [cell for cell in notebook.node.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert max(len(cell.source.splitlines()) for cell in code) <= 20
    values = {}
    exec(code[0].source, values)
    assert set(notebook.declared) <= set(parameters.PARSERS)
    assert parse_all(values) == parameters.Parameters()


@pytest.mark.parametrize("notebook", notebooks.find(list(notebooks.packaged())), ids=lambda notebook: notebook.name)
def test_a_notebook_uses_only_public_names(notebook):
    code = "\n".join(cell.source for cell in notebook.node.cells if cell.cell_type == "code")
    assert set(re.findall(r"^(?:import|from) kernelscope.*", code, re.MULTILINE)) == {"import kernelscope as ks"}
    assert set(re.findall(r"\bks\.(\w+)", code)) <= {*ks.__all__, "Session", "examples", "widgets"}
    for package, name in re.findall(r"\bks\.(examples|widgets)\.(\w+)", code):
        assert name in getattr(ks, package).__all__
    for member in re.findall(r"\brun\.(\w+)", code):
        assert getattr(ks.Session, member).__doc__, member


@pytest.mark.slow
def test_the_built_in_report():
    done = command("kernelscope", "report", "grain_size", "--quick", "-p", "shape", "3,4,5")
    assert (done.returncode, done.stderr) == (0, "")
    result = ks.load("reports/latest/grain_size.json")
    parts = {part.investigation: part for part in result.parts}
    assert {"check_kernel", "compare", "grain_rules", "grain_map", "scan_threads", "scan_sizes"} <= set(parts)
    assert result.ok
    assert parts["check_kernel"].table["error_share"].between(0, 1).all()
    assert {(row["name"], row["grain"]) for row in parts["grain_rules"].rows} >= {("old rule", 1), ("new rule", 546)}
    # Whether threads hurt is the machine's to say, but every ratio must follow from the samples that were saved.
    last_attempts = {(each["batch"], each["name"]): each["seconds"] for each in parts["grain_rules"].samples}
    for row in parts["grain_rules"].rows:
        rounds = zip(last_attempts[row["batch"], row["name"]], last_attempts[row["batch"], "one thread"], strict=True)
        typical = math.exp(median(math.log(own / serial) for own, serial in rounds))
        assert row["ratio"] == pytest.approx(typical, rel=1e-3)
    assert {finding.kind for finding in result.findings} <= {"threads_hurt", "stays_serial", "cliff", "slow_grain"}
    assert "softmax_in_blocks" in [part.subject for part in result.parts if part.investigation == "grain_map"]

    page = Path("reports/latest/grain_size.html").read_text()
    assert re.findall("<h2[^>]*>(.*?)</h2>", page) == [
        result.summary.rstrip("."),
        "Evidence",
        "Parameters",
        "Machine",
    ]
    assert page.count("<img alt=") == sum(bool(part.rows) for part in result.parts)
    assert not re.search(r"<script|https?:|url\(|@import|Your target", page)
    assert all(link.startswith(("data:", "#", "index.html")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    executed = nbformat.read("reports/latest/grain_size.ipynb", 4)
    assert not [out for cell in executed.cells for out in cell.get("outputs", []) if out.output_type == "stream"]
    for path in Path("reports/latest").iterdir():
        assert str(Path.cwd()) not in path.read_text()
        assert str(ROOT) + "/" not in path.read_text()


@pytest.mark.slow
def test_a_target_gets_its_own_findings_and_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    Path("my {ops} é.py").write_text(TARGET)
    options = ["-p", "sizes", "20,26,40", "-p", "grain", "block", "-p", "grains", "2"]
    done = command("kernelscope", "report", "grain_size", "--target", "my {ops} é.py:planted", *options)
    assert done.returncode == 0, done.stderr
    result = ks.load("reports/latest/grain_size.json")
    keys = [finding.key for finding in result.findings if finding.severity != "note"]
    assert keys == ["crash:planted", "wrong:planted:block", "cliff:planted:22-23"]
    assert "Three rules" not in (page := Path("reports/latest/grain_size.html").read_text())
    assert "Which grain suits" in page
    assert ("def softmax" in page, empty_headings(page)) == (False, [])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"grain": "blok"}, "Did you mean 'block'"),
        ({"grains": "2,4"}, "grains needs grain"),
        ({"grain": 64}, "Give its values as grains"),
    ],
)
def test_a_wrong_grain_is_refused_before_any_sweep(given, cause):
    Path("ops.py").write_text(TARGET)
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.Session("grain_size", {"target": "ops.py:planted", **given})


@pytest.mark.slow
def test_a_missing_compiler_is_one_message(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = command("kernelscope", "report", "grain_size", "--quick", "-p", "max_seconds", "0.5")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "need a C++ compiler" in line
    assert "Traceback" not in Path("reports/latest/grain_size.html").read_text()


@pytest.mark.slow
def test_plain_papermill_takes_parameters_as_typed_and_leaves_no_bar():
    Path("ops.py").write_text(TARGET)
    typed = {"target": "ops.py:planted", "sizes": "[2_3, 2.4e1]", "quick": "true", "max_memory": "1.5 GB"}
    options = [word for pair in {**typed, "max_seconds": "1", "save_to": "out.json"}.items() for word in ("-p", *pair)]
    done = command("papermill", NOTEBOOK, "out.ipynb", *options)
    assert done.returncode == 0, done.stderr
    used = ks.load("out.json").details["parameters"]
    assert (used["sizes"], used["quick"], used["max_memory"]) == ([23, 24], True, 1_500_000_000)
    assert "grain_map" not in [part.investigation for part in ks.load("out.json").parts]  # no grain was named
    executed = Path("out.ipynb").read_text()
    assert "%|" not in executed  # each bar is cleared when its work is done


@pytest.mark.slow
def test_plain_papermill_refuses_an_unknown_parameter():
    done = command("papermill", NOTEBOOK, "out.ipynb", "-p", "treads", "2")
    assert done.returncode == 1
    assert "Unknown parameter 'treads'. Did you mean 'threads'?" in done.stderr
    assert "lib/kernelscope" not in done.stderr
