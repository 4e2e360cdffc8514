from dataclasses import replace

import pytest
from torch import randn

import kernelscope as ks
from kernelscope.investigations.diff import diff
from support import fake_comparison, kinds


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
