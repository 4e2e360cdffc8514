import sys
from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.call.cases import as_case
from kernelscope.measure.timing import sample

CASE = "import torch\ndef relu(size=8):\n    return torch.relu, (torch.ones(size),)\n"


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("target", ["a {b} é/random.py:relu", " a {b} é/random.py::relu() ", "own_pkg.ops:relu"])
def test_targets_are_found_from_the_working_folder(target):
    for path in map(Path, ("a {b} é/random.py", "own_pkg/ops.py")):
        path.parent.mkdir()
        path.write_bytes(CASE.replace("\n", "\r\n").encode("utf-8-sig"))
    case = as_case(target)
    assert (case.name, case.size_name, case.default_size) == ("relu", "size", 8)
    assert case.build(3)().tolist() == [1, 1, 1]
    assert hasattr(sys.modules["random"], "shuffle")


def test_a_target_sees_its_neighbours_and_its_latest_edit(monkeypatch, tmp_path):
    Path("src").mkdir()
    Path("src/neighbour_of_ops.py").write_text(CASE)
    monkeypatch.setenv("KERNELSCOPE_ROOT", str(tmp_path / "src"))
    for size in (3, 4):
        Path("src/ops.py").write_text(f"from neighbour_of_ops import relu\ndef case(n={size}): return relu(n)")
        assert as_case("ops.py:case").default_size == size


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        (CASE, "ops.py", "names no function"),
        (CASE, "absent.py:relu", "does not exist"),
        (CASE, "absent.module:relu", "No module named 'absent'"),
        (CASE, "ops.py:rellu", "Did you mean 'relu'"),
        ("\nimport nonesuch", "ops.py:f", r"No module named 'nonesuch' \(ops.py, line 2\)"),
        ("def f(:", "ops.py:f", "SyntaxError.*line 1"),
        ("raise SystemExit(0)", "ops.py:f", "could not be imported"),
        ("f = 3", "ops.py:f", "not a case"),
        ("def f(x): pass", "ops.py:f", "'x' has no default"),
        ("def f(): pass", "ops.py:f", "returned a NoneType"),
        ("def f(): return 1, ()", "ops.py:f", "as its callable"),
        ("import torch\ndef f(): return abs, (torch.ones(2))", "ops.py:f", "needs a comma"),
        ("def f(): return max, (1,), (2,)", "ops.py:f", "third item"),
        ("def f(): return {}['k']", "ops.py:f", r"KeyError: 'k' \(ops.py, line 1\)"),
    ],
)
def test_each_mistake_gets_its_own_message(source, target, words):
    Path("ops.py").write_text(source)
    with pytest.raises(ks.KernelscopeError, match=words):
        as_case(target).check()


def test_only_an_int_default_is_a_size():
    assert as_case(lambda flag=True: None).default_size is None
    assert as_case(lambda *, rows=5: (abs, (-rows,))).build(7)() == 7


def test_arguments_that_are_written_to_are_fresh_for_each_call_and_keep_their_layout():
    seen = []

    def double(nested, *, out):
        seen.append((out.sum().item(), out.stride(), nested["read"].data_ptr()))
        out.mul_(2)

    case = as_case(lambda n=2: (double, ({"read": torch.ones(n)},), {"out": torch.ones(n, 6)[:, ::2].T}))
    sample(case.alternative(2, "")[0], 5)
    assert {entry[:2] for entry in seen} == {(6, (2, 6))}
    assert len({entry[2] for entry in seen[1:]}) == 1
