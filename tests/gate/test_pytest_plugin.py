from pathlib import Path

import pytest

from gate_support import KNOWN, write_project
from support import command

TESTS = """
import torch
from ops import network


def test_network(ks_check):
    ks_check(network, only="layouts")


def test_flat(ks_check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ks_check(lambda x: x.FLATTEN(-1), (torch.randn(3, 4),), only="layouts")
"""


def write_tests(flatten):
    Path("pytest.ini").write_text("[pytest]\nks_accept = accepted.toml\n")
    Path("test_ops.py").write_text(TESTS.replace("FLATTEN", flatten))


@pytest.mark.slow
def test_the_commands_accept_file_applies_and_one_page_has_the_whole_run():
    Path("accepted.toml").write_text(KNOWN)
    write_project(second=True)
    write_tests("view")
    done = command("pytest", "-n", "2", "--ks-report", "checks.html", "--ks-markdown", "summary.md")
    assert "1 failed, 1 passed" in done.stdout, done.stdout + done.stderr
    for words in ("test_ops.py::test_flat: FAILED", "Cause: view (test_ops.py:12)", "import torch"):
        assert words in done.stdout
    for file in ("checks.html", "summary.md"):
        assert all(words in Path(file).read_text() for words in ("test_ops.py::test_flat", "We only pass contiguous"))


@pytest.mark.slow
def test_an_update_accepts_a_tests_fault_and_its_mending_is_reported():
    write_project()
    write_tests("view")
    assert command("pytest", "-k", "flat", "--ks-update-accepted").returncode == 0
    assert 'target = "test_ops.py::test_flat"' in Path("accepted.toml").read_text()
    write_tests("reshape")
    done = command("pytest", "-k", "flat")
    assert (done.returncode, "gone: layouts:raises:view in test_ops.py::test_flat" in done.stdout) == (0, True)


@pytest.mark.slow
def test_a_name_gives_a_case_a_target_of_its_own():
    write_project(second=True)
    Path("test_ops.py").write_text(
        "from ops import network\ndef test(ks_check): ks_check(network, only='layouts', name='again')"
    )
    assert command("pytest", "--ks-accept", "accepted.toml", "--ks-update-accepted").returncode == 0
    assert 'target = "ops.py:network::again"' in Path("accepted.toml").read_text()


def test_a_mistake_in_the_accept_file_stops_the_run():
    Path("accepted.toml").write_text(KNOWN.replace("reason", "why"))
    done = command("pytest", "--ks-accept", "accepted.toml")
    assert (done.returncode, "accepted.toml, line 5" in done.stderr) == (4, True)


def test_a_suite_that_does_not_use_it_imports_no_torch():
    Path("test_plain.py").write_text(
        "import sys\n"
        "def test(): assert 'kernelscope.pytest_plugin' in sys.modules and not {'torch', 'pydantic'} & {*sys.modules}"
    )
    assert command("pytest").returncode == 0
