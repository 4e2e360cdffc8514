from argparse import Namespace
from configparser import ConfigParser
from dataclasses import replace
from pathlib import Path

import numpy
import pytest
import torch
from click.testing import CliRunner
from torch import nn, randn

import kernelscope as ks
from kernelscope.frontends.cli import main
from kernelscope.report.diff import diff
from kernelscope.results.finding import Untested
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


def test_an_error_whose_whole_check_the_later_run_lacks_denies_a_pass(runs):
    other = replace(runs["mended"], subject="other")
    result = ks.diff([other, runs["faulty"]], other)
    assert (result.exit_status, result.untested[0].what) == (3, "run A's error on flat (memory layouts)")


def test_a_later_run_that_did_not_finish_is_no_pass(runs):
    failure = Untested("the rest of the notebook", "Cell 3: NameError")
    result = ks.diff(runs["mended"], replace(runs["mended"], parts=[runs["mended"]], rows=[], untested=[failure]))
    assert (result.exit_status, result.untested[0].reason) == (3, "it did not finish. Cell 3: NameError")


def test_the_summary_names_an_error_that_remains_and_what_unrelated_runs_hold(runs):
    assert ks.diff(runs["faulty"], runs["faulty"]).headline.endswith("Run B still has 1 error.")
    assert "A has flat, and B other." in ks.diff(runs["faulty"], replace(runs["mended"], subject="other")).summary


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
def test_a_new_fault_is_told_from_an_earlier_one_of_the_same_kind():
    a, b = (
        ks.check(fn, (randn(3, 4),), name="f", only=BASIC)
        for fn in (lambda x: x.view(-1), lambda x: x.view(torch.uint8))
    )
    assert sorted(statuses(ks.diff(a, b))) == ["new", "not retested"]  # the new exception may hide the old one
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


def outcome(a, b):
    """Of the findings that only run A has."""
    return {row["status"] for row in ks.diff(a, b).rows} - {"new", "unchanged"}


def normalize(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@pytest.mark.slow
def test_a_fault_is_gone_only_on_inputs_of_the_same_shape_and_scale():
    a = ks.check_precision(normalize, (400 * randn(4, 8),), name="f")
    for x in (randn(4, 8), torch.full((1, 1), 100.0)):
        result = ks.diff(a, ks.check_precision(normalize, (x,), name="f"))
        assert (statuses(result), result.exit_status) == (["not retested"], 3)
        assert result.rows[0]["how"] == "run B had other inputs"
    mended = ks.check_precision(lambda y: normalize(y.float()).to(y.dtype), (400 * randn(4, 8),), name="f")
    assert outcome(a, mended) == {"gone"}


def test_a_finding_is_not_gone_when_a_flag_leads_around_it():
    def flatten(x, how, *, rows=3):
        return x.view(-1) if (how, rows) == ("view", 3) else x.reshape(-1)

    def run(fn, how, rows):
        return ks.check_layouts(fn, (randn(3, 4), how), {"rows": rows}, timing=False, name="flatten")

    faulty = run(flatten, "view", 3)
    assert outcome(faulty, run(flatten, "copy", 3)) == outcome(faulty, run(flatten, "view", 4)) == {"not retested"}
    assert outcome(faulty, run(lambda x, how, rows: x.reshape(-1), "view", 3)) == {"gone"}


class Flatten(nn.Module):
    def forward(self, x, options=None, labels=None):
        options = options if isinstance(options, dict) else vars(options)
        is_fast = self.training and options.get("fast") and options.get("dtype") is not torch.half
        return x.view(-1) if is_fast and (labels is None or labels.min() < 0) else x.reshape(-1)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((Namespace(fast=True),), (Namespace(fast=False),)),
        (({"fast": True},), ({"causal": True},)),
        (({"fast": numpy.int64(1)},), ({"fast": numpy.int64(0)},)),
        (({"fast": torch.tensor(1)},), ({"fast": torch.tensor(0)},)),
        (({"fast": torch.tensor(True)},), ({"fast": torch.tensor(False)},)),
        (({"fast": True, "dtype": torch.float},), ({"fast": True, "dtype": torch.half},)),
        (({"fast": True}, torch.tensor([1, -100])), ({"fast": True}, torch.tensor([1, 2]))),
    ],
)
def test_nor_when_something_deeper_in_the_arguments_does(first, second):
    a, b = (ks.check_layouts(Flatten(), (randn(3, 4), *more), timing=False) for more in (first, second))
    assert outcome(a, b) == {"not retested"}


def test_nor_in_eval_mode_unless_training_mode_was_the_fault():
    args = randn(3, 4), {"fast": True}
    a, b = (ks.check_layouts(model, args, timing=False) for model in (Flatten(), Flatten().eval()))
    assert outcome(a, b) == {"not retested"}
    a, b = (ks.check_batch(nn.BatchNorm1d(4).train(mode), (randn(3, 4),)) for mode in (True, False))
    assert outcome(a, b) == {"gone"}


def test_a_mend_may_put_a_new_layer_into_a_model_in_eval_mode():
    model, x = nn.Sequential(nn.Softmax(0)).eval(), randn(3, 4)
    before = ks.check_batch(model, (x,))
    model[0] = nn.Softmax(1)
    assert outcome(before, ks.check_batch(model, (x,))) == {"gone"}


def test_the_same_arguments_may_be_written_otherwise():
    def mended(x, options, labels=None):
        return x.reshape(-1)

    x = randn(3, 4)
    a = ks.check_layouts(lambda x, options: x.view(-1), (x, {"a": 1, "b": 2}), timing=False, name="f")
    b = ks.check_layouts(mended, (x,), {"labels": None, "options": {"b": 2, "a": 1}}, timing=False, name="f")
    assert outcome(a, b) == {"gone"}


def test_a_mapping_in_the_arguments_is_not_asked_for_its_values():
    settings = ConfigParser()
    settings.read_string("[log]\nformat = %(asctime)s")
    assert ks.check_layouts(lambda x, _: x + 1, (randn(3, 4), Namespace(ini=settings)), timing=False).ok


def test_a_fault_that_the_calls_own_inputs_now_show_has_grown_worse():
    def flat(x):
        return x.as_strided((3, 4), (4, 1)) * 2

    a, b = (ks.check_layouts(flat, (x,), timing=False) for x in (randn(3, 4), randn(4, 3).T))
    assert (statuses(ks.diff(a, b)), ks.diff(a, b).exit_status, ks.diff(b, a).exit_status) == (["changed"], 1, 0)
    assert (ks.diff([a, b], [b, a]).exit_status, ks.diff([a, a], [a, b]).exit_status) == (0, 1)


def test_a_fault_that_two_results_of_one_name_met_needs_both_retested():
    def run(fn, rows):
        return ks.check_layouts(fn, (randn(rows, 4),), timing=False, name="f")

    a = [run(lambda x: x.view(-1), rows) for rows in (3, 5)]
    b = [run(lambda x: x.reshape(-1), rows) for rows in (3, 5)]
    assert [statuses(ks.diff(a, later)) for later in (b[:1], b[1:], b)] == [["not retested"]] * 2 + [["gone"]]


def recorded_without(result, *names):
    return replace(result, details={name: value for name, value in result.details.items() if name not in names})


def test_results_of_earlier_releases_are_compared_by_what_they_record(runs):
    renamed, larger = (ks.check_layouts(lambda y: y + 1, (randn(n, 4),), timing=False, name="flat") for n in (3, 5))
    older = recorded_without(runs["faulty"], "arguments")
    assert (outcome(older, renamed), outcome(older, larger)) == ({"gone"}, {"not retested"})
    released = ks.load(Path(__file__).parents[1] / "released/runs/layouts_raises.json")
    assert outcome(released, replace(renamed, subject=released.subject)) == {"gone"}


@pytest.mark.slow
def test_another_tensor_in_that_layout_is_no_retest():
    a, b = (
        ks.check_layouts(lambda x, y: x.sum() + y.view(-1).sum(), (randn(4, 8), y), timing=False)
        for y in (randn(4, 8), torch.tensor(1.0))
    )
    assert outcome(a, b) == outcome(recorded_without(a, "arguments", "inputs"), b) == {"not retested"}


@pytest.mark.slow
def test_a_wrong_value_is_not_gone_behind_an_exception():
    def asserts(x):
        assert x.is_contiguous()
        return scrambles(x)

    a, b = (ks.check_layouts(fn, (randn(3, 4),), timing=False, name="f") for fn in (scrambles, asserts))
    assert outcome(a, b) == {"not retested"}


class Overflows(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2e6 / 1e6


@pytest.mark.slow
def test_a_wrong_gradient_is_gone_only_if_that_gradient_was_compared():
    x, weight = randn(4, 8), nn.Parameter(randn(8))

    def check(fn):
        return ks.check_precision(fn, (x,), name="f")

    a = check(lambda x: Overflows.apply(x) + weight)
    assert outcome(a, check(lambda x: (Overflows.apply(x) + weight).detach())) == {"not retested"}
    assert outcome(a, check(lambda x: x * 2 + weight)) == {"gone"}
    a = check(lambda x: x + Overflows.apply(weight))
    frozen = weight.detach()
    assert outcome(a, check(lambda x: x + Overflows.apply(frozen))) == {"not retested"}


def test_one_of_two_results_of_one_name_does_not_retest_the_other(runs):
    both = [runs["mended"], runs["faulty"]]
    assert outcome(both, [runs["mended"]]) == {"not retested"}
    assert outcome(both, [runs["mended"], replace(runs["mended"], rows=[])]) == {"not retested"}
    assert outcome(both, [runs["mended"], runs["mended"]]) == {"gone"}


class Flat(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.weight, self.how = nn.Parameter(randn(3, 4)), how

    def forward(self, x):
        return x + getattr(self.weight, self.how)(-1).sum()


@pytest.mark.slow
def test_a_fix_that_adds_a_layer_is_gone():
    models = nn.Sequential(Flat("view")), nn.Sequential(nn.Linear(4, 4), Flat("reshape"))
    assert outcome(*(ks.check_layouts(model, (randn(3, 4),), timing=False) for model in models)) == {"gone"}


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [lambda x: 2 * x.clamp(max=20), lambda x: x * (2 + (x.shape[1] > 32))])
def test_a_rewrite_is_mended_only_if_it_was_held_to_the_same_terms(faulty):
    def same(candidate, **options):
        with torch.no_grad():
            return ks.same(lambda x: x + x, candidate, (randn(4, 8),), name="f", **options)

    a = same(faulty)
    assert outcome(a, same(faulty, vary=False)) == outcome(a, same(faulty, tolerance=0.99)) == {"not retested"}
    assert outcome(a, same(lambda x: 2 * x)) == {"gone"}


@pytest.mark.slow
def test_a_fix_is_gone_although_the_fault_chose_its_own_variant():
    functions = lambda h: h.flip(1).cumsum(1).flip(1), lambda h: h.cumsum(1)
    assert outcome(*(ks.check_sequence(fn, (randn(3, 12, 4),), causal=True) for fn in functions)) == {"gone"}


def test_a_new_warning_of_a_check_counts_although_the_inputs_differ(runs):
    warned = ks.check(lambda x: x.view(-1), (randn(5, 4),), skip="empty,batch,precision,repeat", name="flat")
    assert [finding.severity for finding in ks.diff(runs["mended"], warned).findings] == ["warning"]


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
