"""What the first release gave, and every later one must: its keys, columns and exit statuses."""

from functools import cache
from pathlib import Path

import pytest

import kernelscope as ks
import released_calls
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
        ("x.view(-1)", ["--max-seconds", "10"], 1),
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
