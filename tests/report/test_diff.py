from dataclasses import replace
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from torch import nn, randn

import kernelscope as ks
from kernelscope.frontends.cli import main
from kernelscope.report.diff import diff
from support import BASIC, fake_comparison, kinds, scrambles


@pytest.fixture(scope="module")
def runs():
    functions = {"faulty": lambda x: x.view(-1), "mended": lambda x: x.reshape(-1)}
    return {key: ks.check_layouts(fn, (randn(3, 4),), timing=False, name="flat") for key, fn in functions.items()}


def statuses(result):
    return [row["status"] for row in result.rows]


@pytest.mark.parametrize(
    ("a", "b", "status"), [("mended", "faulty", "new"), ("faulty", "mended", "gone"), ("faulty", "faulty", "unchanged")]
)
def test_findings_are_matched_by_cause(runs, a, b, status):
    result = diff([runs[a]], [runs[b]])
    assert (statuses(result), kinds(result)) == ([status], ["raises"] * (status == "new"))


def test_a_finding_is_not_gone_when_the_later_run_did_not_look(runs):
    result = diff([runs["faulty"]], [replace(runs["mended"], rows=[])])
    assert (statuses(result), len(result.untested)) == (["not retested"], 1)


def test_ratios_are_compared_and_times_are_not():
    before = fake_comparison(old=1e-4, new=2e-4)
    assert statuses(diff([before], [fake_comparison(old=3e-4, new=6e-4)])) == ["unchanged"]
    result = diff([before], [fake_comparison(old=1e-4, new=4e-4)])
    assert statuses(result) == ["changed"]
    assert "not paired" in result._repr_html_()


def test_what_differs_between_the_machines_is_listed(runs):
    old = replace(runs["mended"], machine=runs["mended"].machine | {"torch": "2.0.0", "date": "then"})
    assert diff([old], [runs["mended"]]).details["machines"] == {"torch": ["2.0.0", runs["mended"].machine["torch"]]}


def test_runs_with_nothing_in_common_are_no_pass(runs):
    assert not diff([runs["mended"]], [fake_comparison(a=1e-4, b=1e-4)]).ok


def test_unrelated_runs_and_a_run_that_decided_nothing_exit_with_3(runs):
    undecided = ks.check_layouts(torch.neg, (randn(3, 4),), timing=False, name="flat", max_seconds=1e-6)
    for name, result in {"other": replace(runs["faulty"], subject="other"), "undecided": undecided, **runs}.items():
        result.save(f"{name}.json")
    for pair in (("mended", "other"), ("mended", "undecided"), ("faulty", "undecided")):
        assert CliRunner().invoke(main, ["diff", *(f"{name}.json" for name in pair)]).exit_code == 3
    assert ks.diff("mended.json", Path("faulty.json")).findings[0].severity == "error"


@pytest.mark.slow
def test_a_new_fault_is_told_from_a_mended_one_of_the_same_kind():
    a, b = (
        ks.check(fn, (randn(3, 4),), name="f", only=BASIC)
        for fn in (lambda x: x.view(-1), lambda x: x.view(torch.uint8))
    )
    assert sorted(statuses(ks.diff(a, b))) == ["gone", "new"]
    models = [nn.Sequential(*layers) for layers in ((Careless(), nn.Tanh()), (nn.Tanh(), Careless()))]
    a, b = (ks.check(model, (randn(3, 4),), only=BASIC) for model in models)
    assert a.findings[0].key == b.findings[0].key
    assert [(row["status"], row["cause"][-7:]) for row in ks.diff(a, b).rows] == [
        ("new", "model.1"),
        ("gone", "model.0"),
    ]


class Careless(nn.Module):
    def forward(self, x):
        return scrambles(x)


def test_advice_that_the_first_run_never_tested_fails_nothing(runs):
    data = {"change": "1 thread"}
    tip = ks.Finding(kind="threads_hurt", severity="warning", key="threads_hurt:flat", summary="", advice="", data=data)
    tried = replace(runs["mended"], investigation="try_changes", rows=[{**data, "verdict": "same"}])
    skipped = replace(tried, rows=[], decided=False)
    advised = replace(tried, findings=[tip])
    assert [f.severity for f in ks.diff([runs["mended"], skipped], [runs["mended"], advised]).findings] == ["note"]
    assert [f.severity for f in ks.diff(tried, advised).findings] == ["warning"]


@pytest.mark.parametrize("investigation", ["check_layouts", "check_empty", "scan_threads", "scan_sizes"])
def test_rows_that_lack_columns_and_a_crash_without_a_size_are_compared(runs, investigation):
    crash = ks.Finding(kind="crash", severity="error", key="crash:flat", summary="", advice="", data={"sizes": [None]})
    mended = replace(
        runs["mended"], investigation=investigation, rows=[{"size": None}, {"ratio": 1, "low": 1, "high": 1}]
    )
    assert statuses(ks.diff(replace(mended, findings=[crash]), mended))[0] == "gone"


def test_what_is_no_run_is_refused(runs):
    with pytest.raises(ks.KernelscopeError, match="run_b takes a Result"):
        ks.diff(runs["mended"], 3)
