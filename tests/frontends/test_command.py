from pathlib import Path

import mistune
import pytest

import kernelscope as ks
from gate_support import KNOWN, write_project
from kernelscope.frontends.gate import text
from kernelscope.frontends.gate.accept_file import AcceptFile
from kernelscope.frontends.gate.outcomes import GateRun, decide
from support import hostile_result, kernelscope

GATE = ("check", "--only", "layouts", "--accept", "accepted.toml")


def write_case(body, arguments="torch.randn(3, 4),"):
    Path("ops.py").write_text(f"import time, torch\n{body}\ndef case():\n    return f, ({arguments})\n")


@pytest.mark.slow
def test_a_known_fault_is_accepted_a_second_behind_it_fails_and_mending_both_is_reported():
    Path("accepted.toml").write_text(KNOWN)
    write_project(second=True)
    done = kernelscope(*GATE, "ops.py:network", "./ops.py:healthy")
    assert done.exit_code == 0, done.output
    assert "ops.py:network: passed, with 1 accepted fault." in done.output
    assert done.output.endswith("Of 2 targets, 2 passed.\n")

    write_project(first=True, second=True)
    done = kernelscope(*GATE, "ops.py:network", "--markdown", "summary.md", "--json", "run.json")
    assert done.exit_code == 1
    assert 'cause = "layouts:wrong:Scrambles:model.0"' in done.output
    assert "FAILED, with 1 error and 1 accepted fault" in Path("summary.md").read_text()
    assert {finding.data["module"] for finding in ks.load("run.json").findings} == {"model.0", "model.1"}

    assert kernelscope(*GATE, "ops.py:network", "--update-accepted").exit_code == 0
    assert Path("accepted.toml").read_text().startswith(KNOWN)
    done = kernelscope(*GATE, "ops.py:network")
    assert (done.exit_code, "replace the TODO in accepted.toml, in the entry at line 7" in done.output) == (0, True)

    write_project()
    assert "gone" not in kernelscope(*GATE, "ops.py:healthy").output
    assert kernelscope("check", "ops.py:network", "--only", "empty", *GATE[3:]).output.count("not retested: ") == 2
    done = kernelscope(*GATE, "ops.py:network")
    assert (done.exit_code, done.output.count("gone: ")) == (0, 2)
    assert "accepted.toml, line 2" in done.output
    kernelscope(*GATE, "ops.py:network", "--update-accepted")
    assert Path("accepted.toml").read_text().strip() == "# Reviewed each quarter."


@pytest.mark.slow
def test_a_second_line_with_the_same_cause_fails():
    arguments = "torch.randn(3, 4), torch.randn(5, 2)"
    write_case("def f(x, y):\n    a = x.view(-1)\n    return a, y.reshape(-1)", arguments)
    assert kernelscope(*GATE, "ops.py:case", "--update-accepted").exit_code == 0
    write_case("# moved down\ndef f(x, y):\n    a = x.view(-1)\n    return a, y.reshape(-1)", arguments)
    assert kernelscope(*GATE, "ops.py:case").exit_code == 0
    write_case("def f(x, y):\n    a = x.view(-1)\n    return a, y.view(-1)", arguments)
    done = kernelscope(*GATE, "ops.py:case")
    assert done.exit_code == 1
    assert "Either of the two may be the new one" in done.output


@pytest.mark.slow
@pytest.mark.parametrize("second", ["y.softmax(0), x", "y, x.softmax(0)"], ids=["behind it", "beside it"])
def test_an_accepted_fault_of_the_batch_hides_no_other(second):
    gate = ("check", "ops.py:case", "--only", "batch", "--accept", "accepted.toml")
    write_case("def f(x):\n    y = x - x.mean(0)\n    return y, x")
    assert kernelscope(*gate, "--update-accepted").exit_code == 0
    assert kernelscope(*gate).exit_code == 0
    write_case(f"def f(x):\n    y = x - x.mean(0)\n    return {second}")
    assert kernelscope(*gate, "--json", "run.json").exit_code == 1
    assert {finding.data["op"] for finding in ks.load("run.json").findings} == {"mean", "softmax"}


@pytest.mark.slow
def test_accepted_mixing_of_the_samples_does_not_hide_an_ignored_mask():
    gate = ("check", "ops.py:case", "--only", "batch", "--accept", "accepted.toml")
    arguments = "torch.randn(3, 6), (torch.arange(6) < torch.tensor([[6], [4], [2]])).float()"
    body = "def f(x, attention_mask):\n    y = (x * attention_mask).{}(1)\n    return y - y.mean(0)"
    write_case(body.format("sum"), arguments)
    assert kernelscope(*gate, "--update-accepted").exit_code == kernelscope(*gate).exit_code == 0
    write_case(body.format("mean"), arguments)
    assert kernelscope(*gate).exit_code == 1


@pytest.mark.slow
def test_an_op_that_ignores_the_padding_is_not_taken_for_one_that_mixes_the_samples():
    gate = ("check", "ops.py:case", "--only", "batch", "--accept", "accepted.toml")
    arguments = "torch.randn(3, 6), (torch.arange(6) < torch.tensor([[6], [4], [2]])).float()"
    write_case("def f(x, attention_mask): return (x * attention_mask).mean(1)", arguments)
    assert kernelscope(*gate, "--update-accepted", "--json", "a.json").exit_code == kernelscope(*gate).exit_code == 0
    write_case("def f(x, attention_mask): return (y := (x * attention_mask).sum(1)) - y.mean(0)", arguments)
    assert kernelscope(*gate, "--json", "b.json").exit_code == 1
    assert [row["status"] for row in ks.diff(ks.load("a.json"), ks.load("b.json")).rows] == ["new", "gone"]


@pytest.mark.slow
@pytest.mark.parametrize("body", ["x.view(-1)", "x - x.mean(0)", "(row for row in x)"])
@pytest.mark.parametrize("only", [None, "layouts, batch"])
def test_the_command_gives_the_verdict_of_python(body, only):
    write_case(f"def f(x): return {body}")
    done = kernelscope("check", "ops.py:case", "--json", "run.json", *["--only", only] * bool(only))
    result, saved = ks.check("ops.py:case", only=only), ks.load("run.json")
    assert done.exit_code == result.exit_status
    assert [(f.cause, f.severity) for f in saved.findings] == [(f.cause, f.severity) for f in result.findings]


@pytest.mark.slow
def test_only_investigate_looks_for_speed():
    write_case("def f(x): return x.tanh()")
    for command in ("check", "investigate"):
        assert kernelscope(command, "ops.py:case", "--quick", "--json", f"{command}.json").exit_code == 0
    assert [ks.load(f"{name}.json").investigation for name in ("check", "investigate")] == ["check", "investigate"]


def test_an_accepted_fault_fails_again_once_the_call_as_given_runs_into_it():
    write_project(second=True)
    Path("accepted.toml").write_text(KNOWN)
    Path("ops.py").write_text(Path("ops.py").read_text().replace("randn(3, 4)", "randn(3, 4).T"))
    done = kernelscope(*GATE, "ops.py:network")
    assert (done.exit_code, 'Scrambles:model.1, as given"' in done.output) == (1, True)


@pytest.mark.slow
def test_an_entry_that_an_accepted_exception_may_hide_is_not_removed():
    write_case("def f(x): return x.view(-1)")
    Path("accepted.toml").write_text(KNOWN.replace("network", "case"))
    for _ in range(2):
        assert kernelscope(*GATE, "ops.py:case", "--update-accepted").exit_code == 0
    assert "We only pass contiguous tensors." in Path("accepted.toml").read_text()


@pytest.mark.slow
def test_an_entry_for_one_target_accepts_nothing_in_another():
    write_project(second=True)
    Path("accepted.toml").write_text(KNOWN.replace("network", "healthy"))
    assert kernelscope(*GATE, "ops.py:network").exit_code == 1
    Path("accepted.toml").write_text(KNOWN.replace('target = "ops.py:network"', ""))
    assert kernelscope(*GATE, "ops:network").exit_code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "arguments", "options"),
    [
        ("def f(x): return x.view(-1)", "torch.randn(3, 4).T,", ()),
        ("def f(x): return x + time.time_ns() % 9973", "torch.randn(3, 4),", ()),
        ("def f(x): return time.sleep(0.2) or x.view(-1)", "torch.randn(3, 4),", ("--max-seconds", "1")),
    ],
    ids=["it raises as given", "it does not repeat", "time runs out"],
)
def test_undecided_is_no_pass_whatever_is_accepted(body, arguments, options):
    write_case(body, arguments)
    done = kernelscope(*GATE, "ops.py:case", "--update-accepted", *options)
    assert done.exit_code == 3, done.output
    assert "ops.py:case: NOT CHECKED" in done.output


@pytest.mark.slow
def test_a_warning_fails_on_request_and_a_named_check_gives_errors():
    write_case("def f(x): return x - x.mean(0)")
    unnamed = ("check", "ops.py:case", "--skip", "speed, compile", "--skip", "precision,repeat")
    done = kernelscope(*unnamed)
    assert (done.exit_code, "1 warning that does not fail" in done.output) == (0, True)
    assert kernelscope(*unnamed, "--fail-on", "warning").exit_code == 1
    assert kernelscope("check", "ops.py:case", "--only", "batch").exit_code == 1


def test_a_case_that_fails_does_not_stop_the_others():
    Path("ops.py").write_text("import torch\ndef bad(): 1 / 0\ndef good(): return torch.neg, (torch.randn(3, 4),)")
    done = kernelscope("check", "ops.py:bad", "ops.py:good", "--only", "empty")
    assert done.exit_code == 3
    assert "ZeroDivisionError" in done.output
    assert done.output.endswith("Of 2 targets, 1 not checked in full and 1 passed.\n")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--only", "layout"], "Did you mean 'layouts'"),
        (["--update-accepted"], "add --accept FILE"),
        (["--accept", "absent.toml"], "does not exist"),
        (["--markdown", "ops.py"], "holds something else"),
        (["--markdown", "a", "--json", "a"], "a file of their own"),
    ],
)
def test_a_wrong_call_is_refused_before_any_work(options, words):
    write_case("def f(x): open('ran', 'w').close()")
    done = kernelscope("check", "ops.py:case", *options)
    assert (done.exit_code, words in done.stderr) == (2, True)
    assert not Path("ran").exists()


def test_the_users_text_stays_text_in_the_markdown():
    target = "`` <b>x</b> @team #1\n```\n# heading"
    outcome = decide(target, hostile_result(), AcceptFile(), "error")
    page = mistune.create_markdown(escape=False)(text.markdown(GateRun([outcome], AcceptFile())))
    assert [tag for tag in ("<script", "<b>", "<h1") if tag in page] == []
    assert "<code>`` &lt;b&gt;x&lt;/b&gt; @team #1 ``` # heading</code>" in page


@pytest.mark.slow
def test_a_long_summary_fits_in_a_comment():
    outcomes = [decide(f"ops.py:case{number}", hostile_result(), AcceptFile(), "error") for number in range(500)]
    summary = text.markdown(GateRun(outcomes, AcceptFile()))
    assert len(summary) < 65_536
    assert "more did not fit" in summary
