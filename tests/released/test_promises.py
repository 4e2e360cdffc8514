"""What a release gave, and every later one must: its keys, columns, steps and exit statuses."""

import inspect
import json
import shutil
import tomllib
from functools import cache
from pathlib import Path

import pytest

import kernelscope as ks
import released_calls
from kernelscope.plans.plan import KINDS
from support import kernelscope

HERE = Path(__file__).parent

# These rest on timing, which a busy machine may leave undecided.
TIMED = {"hidden_copy", "format_lost", "slow_layout", "threads_hurt"}

every_call = pytest.mark.parametrize("name", released_calls.CALLS)


@cache
def both_runs(name):
    return ks.load(HERE / "runs" / f"{name}.json"), released_calls.run(name)


@pytest.mark.slow
@every_call
def test_findings_keep_their_keys_and_figures(name):
    released, today = both_runs(name)
    found = {finding.key: finding for finding in today.findings}
    for finding in released.findings:
        if finding.kind not in TIMED or finding.key in found:
            assert found[finding.key].kind == finding.kind
            assert found[finding.key].data.keys() >= finding.data.keys()
    assert today.ok == released.ok


@pytest.mark.slow
@every_call
def test_tables_keep_their_columns(name):
    released, today = both_runs(name)
    parts = {part.investigation: part for part in today.parts or [today]}
    for part in released.parts or [released]:
        if part.investigation.startswith(("check_", "trace_", "tune_")):
            assert set(parts[part.investigation].table) >= set(part.table)


@pytest.mark.slow
@every_call
def test_a_diff_against_the_release_shows_nothing_new_or_gone(name):
    released, today = both_runs(name)
    rows = [row for row in ks.diff(released, today).rows if row["what"] == "finding" and row["kind"] not in TIMED]
    assert {row["status"] for row in rows} <= {"unchanged"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "options", "status"),
    [
        ("x.reshape(-1)", ["--max-seconds", "10"], 0),
        ("x.view(-1)", ["--only", "layouts"], 1),
        ("x", ["--max-seconds", "soon"], 2),
        ("x.exp()", ["--max-seconds", "1e-6"], 3),
    ],
)
def test_check_keeps_its_exit_statuses(body, options, status):
    Path("ops.py").write_text(f"import torch\ndef case(): return lambda x: {body}, (torch.randn(3, 4),)")
    assert kernelscope("check", "ops.py:case", *options).exit_code == status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("a", "b", "status"),
    [("healthy", "raises", 1), ("raises", "healthy", 0), ("raises", "raises", 0), ("raises", "", 2)],
)
def test_diff_keeps_its_exit_statuses(a, b, status):
    paths = [str(HERE / "runs" / f"layouts_{name}.json") for name in (a, b)]
    assert kernelscope("diff", *paths).exit_code == status


# Each cause is as the release wrote it into an accept file.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "argument", "cause"),
    [
        ("lambda x: x.view(-1)", "randn(3, 4)", "layouts:raises:view"),
        ("nn.PixelUnshuffle(2)", "randn(2, 3, 4, 4)", "empty:wrong:pixel_unshuffle:model"),
        ("lambda x: x - x.mean(0)", "randn(4, 5)", "batch:wrong:mean"),
        ("lambda x: x.mean(2, keepdim=True).squeeze()", "randn(4, 5, 3)", "batch:wrong:squeeze"),
        ("lambda x: x * x.square().mean(-1, keepdim=True).rsqrt()", "300 * randn(4, 16)", "precision:wrong:square"),
        ("lambda x: x + int.from_bytes(os.urandom(2))", "randn(3, 4)", "repeat:unrepeatable:add, as given"),
    ],
)
def test_an_accepted_fault_stays_accepted(fn, argument, cause):
    Path("ops.py").write_text(f"import os\nfrom torch import nn, randn\ndef case(): return {fn}, ({argument},)")
    Path("accepted.toml").write_text(f'[[accept]]\ncause = "{cause}"\nreason = "Known."\n')
    command = "check", "ops.py:case", "--only", cause.partition(":")[0]
    assert [kernelscope(*command, *more).exit_code for more in ((), ("--accept", "accepted.toml"))] == [1, 0]


@pytest.mark.slow
def test_an_accept_file_that_the_last_release_wrote_accepts_each_of_its_faults(tmp_path):
    shutil.copytree(HERE / "accepted", tmp_path, dirs_exist_ok=True)
    entries = tomllib.loads(Path("accepted.toml").read_text())["accept"]
    assert len(entries) == 7
    for entry in entries:
        command = "check", entry["target"], "--only", entry["cause"].partition(":")[0]
        statuses = [kernelscope(*command, *more).exit_code for more in ((), ("--accept", "accepted.toml"))]
        assert statuses == [1, 0], entry


def test_every_step_that_a_saved_plan_may_name_keeps_its_name_and_its_arguments():
    for kind, released in json.loads((HERE.parent / "plans/saved/steps.json").read_text()).items():
        today = inspect.signature(KINDS[kind]).parameters
        assert set(released) <= set(today)
        assert all(each.default is not each.empty for name, each in today.items() if name not in released)
