"""The map of a user's kernel, on a fake clock and through real worker processes."""

import ctypes
import itertools
import os
import re

import pytest
import torch

import kernelscope as ks
from kernelscope.measure.state import thread_count
from kernelscope.optimize.grains.grain_map import default_grains
from kernelscope.optimize.grains.kernel import as_kernel
from kernelscope.plans.steps import with_keyword
from support import fake_machine, kinds


def fake_case(monkeypatch, answer=lambda x, grain: x * 2, **machine):
    """Threads pay from 2 × 50 µs / 0.2 µs = 500 rows. Grain 3 takes almost no time."""
    spend = fake_machine(monkeypatch, **machine).spend

    def kernel(x, min_rows=1):
        split = len(x) > min_rows and torch.get_num_threads() > 1
        spend(1e-6 if min_rows == 3 else 1e-5 + 5e-5 * split + 2e-7 * len(x) / (1 + split))
        return answer(x, min_rows)

    def case(rows=64):
        return kernel, (torch.randn(rows),)

    return case


def verdicts(result):
    return {(row["grain"], row["size"]): row["verdict"] for row in result.rows if row["verdict"] != "baseline"}


def test_a_kernel_that_draws_for_each_block_is_not_judged_by_its_draws(monkeypatch):
    case = fake_case(
        monkeypatch, lambda x, grain: torch.cat([each + torch.randn_like(each) for each in x.split(grain)])
    )
    result = ks.examples.map_grains(case, "min_rows", [64], grains=[1, 24])
    assert (verdicts(result)[24, 64], result.exit_status == 1) == ("untested", False)


def test_the_map_splits_where_the_size_exceeds_the_grain_and_names_the_best(monkeypatch):
    result = ks.examples.map_grains(fake_case(monkeypatch), "min_rows", [64, 4096], grains=[1, 512, 8192])
    decided = {cell: verdict for cell, verdict in verdicts(result).items() if verdict in ("faster", "slower")}
    assert decided == {(1, 64): "slower", (1, 4096): "faster", (512, 4096): "faster"}
    (finding,) = result.findings
    assert (finding.kind, finding.data) == ("slow_grain", {"sizes": [64], "grain": 512})
    loss = re.search(r"min_rows=512 is always within 10%, and your 1 is at worst about (.*)× slower", result.summary)
    assert float(loss[1]) == pytest.approx((10 + 50 + 6.4) / (10 + 12.8), rel=0.1)
    result.save("map.json")
    assert ks.load("map.json").plot().axes[0].get_ylabel() == "min_rows"


@pytest.mark.slow
def test_grains_that_are_wrong_raise_or_crash_are_recorded_and_never_win(monkeypatch):
    user = os.getpid()

    def answer(x, grain):
        assert os.getpid() != user
        if grain == 5:
            raise ValueError("not five")
        if grain == 7:
            ctypes.string_at(0)
        return x * 2 + (grain == 3 and len(x) > 64 and torch.get_num_threads() > 1)

    case = fake_case(monkeypatch, answer)
    result = ks.examples.map_grains(case, "min_rows", [64, 4096], grains=[1, 3, 5, 7, 512])
    at_the_largest = {grain: verdict for (grain, size), verdict in verdicts(result).items() if size == 4096}
    assert at_the_largest == {1: "faster", 3: "differs", 5: "raises", 7: "crash", 512: "faster"}
    assert (sorted(kinds(result)), result.ok, "Against" in result.summary) == (["crash", "wrong"], False, False)
    assert [(item.what, "not five" in item.reason) for item in result.untested] == [
        ("min_rows=5 at sizes 64 to 4,096", True),
        ("a last, shorter block with min_rows=512", False),
    ]
    assert {"differs", "crash", "raises"} <= {text.get_text() for text in result.plot().axes[0].texts}
    user, (fn, args) = None, case(4096)
    wrong = next(finding for finding in result.findings if finding.kind == "wrong")
    assert wrong.summary.startswith("The answer depends on the number of threads.")
    with pytest.raises(AssertionError, match="not close"), thread_count(1):
        exec(wrong.repro, {"fn": fn, "args": args, "kwargs": {}})


def drops_the_tail(x, grain):
    return x * (torch.arange(len(x)) < max(1, len(x) // grain) * grain)


def test_a_grain_that_differs_from_a_wrong_call_is_not_blamed(monkeypatch):
    spend = fake_machine(monkeypatch).spend

    def kernel(x, grain=128):
        spend(1e-3 if grain == 128 else 1e-4)
        return drops_the_tail(x, grain)

    # Grain 1 is right. 128 and 64 both drop the last 40 of 1,064 rows, and 64 is the faster.
    result = ks.examples.map_grains(lambda rows=8: (kernel, (torch.randn(rows),)), "grain", [1064], grains=[1, 64, 128])
    (finding,) = result.findings
    assert (finding.kind, finding.data["cells"]) == ("wrong", [{"size": 1064, "grain": 1}])
    assert (verdicts(result)[1, 1064], "Against" in result.summary) == ("differs", False)
    assert (result.summary[:5], finding.summary[:28]) == ("WRONG", "The answer depends on grain.")
    assert "Do not use" not in finding.advice


@pytest.mark.slow
@pytest.mark.parametrize(("own", "grains"), [(1, [5, 73]), (128, [4, 16])])
def test_the_default_sizes_show_a_dropped_tail_with_every_grain(monkeypatch, own, grains):
    case = fake_case(monkeypatch, drops_the_tail)
    result = ks.examples.map_grains(
        lambda rows=64: (*case(rows), {"min_rows": own}), "min_rows", grains=grains, quick=True
    )
    assert {cell["grain"] for cell in result.findings[0].data["cells"]} == set(grains)
    assert result.untested == []


def test_a_grain_that_crashes_only_after_many_calls_spoils_no_other(monkeypatch):
    calls = itertools.count().__next__

    def answer(x, grain):
        if grain == 7 and calls() > 10:
            ctypes.string_at(0)
        return x * 2

    result = ks.examples.map_grains(fake_case(monkeypatch, answer), "min_rows", [4096], grains=[7, 512])
    assert verdicts(result) == {(7, 4096): "crash", (512, 4096): "faster"}


def test_another_order_of_summation_is_not_wrong(monkeypatch):
    case = fake_case(monkeypatch, lambda x, grain: sum(part.sum() for part in x.split(grain * 100)))
    result = ks.examples.map_grains(case, "min_rows", [4096], grains=[2, 16])
    assert (result.findings, set(verdicts(result).values())) == ([], {"faster"})


def test_a_kernel_that_writes_to_its_argument_is_judged_on_that(monkeypatch):
    case = fake_case(monkeypatch, lambda x, grain: x.mul_(3 if grain == 3 else 2)[:0])
    result = ks.examples.map_grains(case, "min_rows", [4096], grains=[3, 16])
    assert verdicts(result) == {(3, 4096): "differs", (16, 4096): "faster"}


def test_an_answer_that_cannot_be_checked_is_no_win(monkeypatch):
    result = ks.examples.map_grains(fake_case(monkeypatch, lambda x, grain: x * 0), "min_rows", [4096], grains=[3])
    assert (verdicts(result), result.ok) == ({(3, 4096): "untested"}, False)
    assert "nothing but zeros" in result.untested[0].reason


def test_busy_cores_and_a_single_core_decide_nothing(monkeypatch):
    result = ks.examples.map_grains(fake_case(monkeypatch, control_scales=False), "min_rows", [64], grains=[1, 512])
    assert (set(verdicts(result).values()), result.ok, result.findings) == ({"inconclusive"}, False, [])
    assert ("busy" in result.untested[0].reason, "Against" in result.summary) == (True, False)
    assert result.summary.startswith("2 of 2 pairs of grain and rows gave the answer")
    alone = ks.examples.map_grains(fake_case(monkeypatch, cores=1), "min_rows")
    assert (alone.rows, alone.ok, len(alone.untested)) == ([], False, 1)


@pytest.mark.parametrize(
    ("made", "name", "own"),
    [
        ((torch.ops.aten.repeat_interleave.self_int, (torch.ones(2), 5)), "repeats", 5),
        ((torch.ops.aten.chunk, (torch.ones(12),), {"chunks": 5}), "chunks", 5),
        ((torch.ops.aten.triu, (torch.ones(4, 4),)), "diagonal", None),
    ],
)
def test_the_grain_of_a_cpp_op_is_found_by_its_schema(made, name, own):
    kernel = as_kernel(lambda: made, name)
    expected = getattr(torch, made[0].__name__.partition(".")[0])(made[1][0], 3)
    assert kernel.position == (1 if name == "repeats" else None)
    torch.testing.assert_close(with_keyword(made[0], name, 3, kernel.position)(*made[1]), expected)
    assert kernel.own == own
    with pytest.raises(ks.KernelscopeError, match=f"Did you mean '{name}'"):
        as_kernel(lambda: made, name[:-1])


def test_the_default_grains_reach_beyond_the_kernels_own():
    kernel = as_kernel(lambda: (lambda grain=32768: None, ()), "grain")
    assert default_grains(kernel, [1000], quick=False) == [4, 16, 64, 256, 1024, 4096, 16384, 32768, 65536]


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        (lambda grain_size=1: None, {}, "Did you mean 'grain_size'"),
        (lambda **options: None, {}, "Unknown argument"),
        (lambda grain: None, {}, "gives no grain"),
        (lambda grain="auto": None, {}, "is a str"),
        (lambda grain=1: None, {"grain": 64}, "name of a keyword"),
        (lambda grain=1: None, {"grains": []}, "grains is empty"),
        (lambda grain=1: None, {"grains": [0]}, "whole numbers from 1"),
        (lambda grain=1: None, {"grains": range(1, 18)}, "limit of 16"),
        (lambda grain=1: None, {"threads": 10**6}, "may use"),
    ],
)
def test_a_wrong_call_names_its_cause(fn, options, cause):
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.examples.map_grains(lambda: (fn, ()), **options)
