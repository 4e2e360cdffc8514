import os
import subprocess
import sys
from pathlib import Path

import pytest

from gate_support import KNOWN, write_project
from support import command, kernelscope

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
        "def test():\n"
        "    assert 'kernelscope.frontends.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'pydantic'} & {*sys.modules}"
    )
    assert command("pytest").returncode == 0


@pytest.fixture
def strict_project(monkeypatch):
    """Its one test fails only under the project's settings. Beside the project lies an empty file."""
    Path("outside").mkdir()
    Path("outside/file").touch()
    Path("project/tests").mkdir(parents=True)
    monkeypatch.chdir("project")
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error::UserWarning\n")
    Path("tests/test_warns.py").write_text("import warnings\ndef test(): warnings.warn('a warning')")


@pytest.mark.parametrize("option", ["--ks-accept", "--ks-report", "--ks-markdown"])
def test_a_file_that_makes_pytest_miss_the_projects_settings_stops_the_run(strict_project, option):
    done = command("pytest", option, "../outside/file")
    assert (done.returncode, f"{option}=../outside/file" in done.stderr) == (pytest.ExitCode.USAGE_ERROR, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["--ks-accept=../outside/file"],
        ["--ks-accept", "../outside/file", "-c", "pytest.ini"],
        ["tests", "--ks-accept", "../outside/file"],
        ["tests", "--ks-accept", "inside"],
    ],
    ids=" ".join,
)
def test_a_file_that_leaves_the_projects_settings_in_force_is_taken(strict_project, arguments):
    Path("inside").touch()
    assert command("pytest", *arguments).returncode == pytest.ExitCode.TESTS_FAILED


@pytest.mark.slow
def test_the_command_and_the_plugin_add_to_githubs_step_summary(monkeypatch):
    write_project()
    write_tests("reshape")
    Path("accepted.toml").touch()
    Path("step.md").write_text("# From another tool")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(Path("step.md").resolve()))
    assert kernelscope("check", "ops.py:healthy", "--only", "layouts", "--markdown", "step.md").exit_code == 0
    assert command("pytest", "-k", "flat", "--ks-markdown=step.md").returncode == 0
    theirs, commands, plugins = Path("step.md").read_text().split("<!-- kernelscope -->")
    assert theirs == "# From another tool\n\n"
    assert "ops.py:healthy" in commands
    assert "test_ops.py::test_flat" in plugins


def test_the_command_refuses_another_file_and_advises_no_argument_of_pythons():
    write_project()
    Path("notes.md").write_text("Mine")
    done = kernelscope("check", "ops.py:healthy", "--markdown", "notes.md")
    assert (done.exit_code, "overwrite" in done.output, Path("notes.md").read_text()) == (2, False, "Mine")


@pytest.mark.slow
@pytest.mark.skipif("OLD_PYTEST" not in os.environ, reason=".ci/run installs pytest 6 in the folder that this names")
def test_it_works_under_pytest_6():
    write_project()
    write_tests("view")
    Path("accepted.toml").touch()
    arguments = ["-p", "kernelscope.frontends.pytest_plugin", "--ks-markdown", "summary.md"]
    environment = os.environ | {"PYTHONPATH": os.environ["OLD_PYTEST"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], env=environment, capture_output=True, text=True)
    assert "pytest-6." in done.stdout, done.stderr
    assert "1 failed, 1 passed" in done.stdout
    assert "test_ops.py::test_flat" in Path("summary.md").read_text()


REWRITE = """
import torch


def test_rewrite(ks_same):
    ks_same(torch.relu, lambda x: BODY, (torch.ones(4).cumsum(0),))
"""


@pytest.mark.slow
def test_ks_same_fails_on_a_difference_until_it_is_accepted_and_drops_the_entry_once_it_is_mended():
    def run(body, *options):
        Path("test_rewrite.py").write_text(REWRITE.replace("BODY", body))
        return command("pytest", "--ks-accept=accepted.toml", *options).stdout

    Path("accepted.toml").touch()
    assert "1 failed" in run("x.abs()")
    assert "1 passed" in run("x.abs()", "--ks-update-accepted")
    assert 'cause = "same:wrong:' in Path("accepted.toml").read_text()
    assert "1 passed" in run("x.clamp(min=0)", "--ks-update-accepted")
    assert "cause" not in Path("accepted.toml").read_text()
