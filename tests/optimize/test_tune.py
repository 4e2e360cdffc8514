"""Functions whose time on a fake clock is a known function of their knobs."""

import ctypes
import itertools
import math
import os
import signal

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from support import errors, fake_machine, kinds, only_error, pasted

SIZES = [2**power for power in range(10)]


@pytest.fixture
def clock(monkeypatch):
    return fake_machine(monkeypatch)


def bowl(value, best):
    return 1 + 0.35 * abs(math.log2(value / best))


def test_a_pick_that_is_the_call_as_given_has_no_code_and_is_not_called_slower(clock):
    calls = itertools.count()

    def blocked(x, rows=32):
        clock.spend(1e-3 * bowl(rows, 32) * (1 + next(calls) / 1e3))
        return x.exp()

    result = ks.tune(blocked, (x := randn(4),), knobs={"rows": SIZES})
    assert (result.best, result.code, result.findings) == ({"rows": 32}, "", [])
    assert ks.apply(result, blocked)(x).equal(x.exp())


def test_once_a_setting_is_wrong_the_slower_ones_are_judged_too(clock):
    def by_columns(x, rows=2):
        clock.spend(1e-3 * bowl(rows, 4))
        return torch.cat([part.softmax(0) for part in x.split(rows)])

    result = ks.tune(by_columns, (randn(16, 3),), knobs={"rows": [1, 2, 4, 8]})
    assert {each.setting["rows"] for each in result.trace if each.outcome != "wrong"} == {2}


def test_the_best_of_many_settings_is_found_in_a_few_tries(clock):
    def cost(rows, columns):
        return 1e-3 * bowl(rows, 32) * bowl(columns * rows, 256) * (0.7 if torch.get_num_threads() == 1 else 1)

    def blocked(x, rows=1, columns=512):
        clock.spend(cost(rows, columns))
        return x.exp()

    result = ks.tune(blocked, (randn(4),), knobs={"rows": SIZES, "columns": SIZES[::-1], "threads": [1, 2]})
    rows, columns = min(itertools.product(SIZES, SIZES), key=lambda setting: cost(*setting))
    assert (result.best, result.ok, result.findings) == ({"rows": rows, "columns": columns, "threads": 1}, True, [])
    assert len(result.trace) == len({str(each.setting) for each in result.trace}) < 200 / 3
    assert torch.get_num_threads() == 2
    stepper = ks.widgets.search(result)
    stepper.controls["step"].value = 3
    assert (stepper.result.trace, "<img" in stepper.view.value) == (result.trace[:3], True)


def test_a_dip_far_along_a_flat_stretch_is_found(clock):
    def blocked(x, rows=20, columns=0):
        clock.spend(1e-3 * {20: 0.92, 25: 0.7}.get(rows, 1) * (1 + columns))
        return x.exp()

    assert ks.tune(blocked, (randn(4),), knobs={"rows": range(16, 28), "columns": range(8)}).best["rows"] == 25


def test_the_best_setting_is_found_although_the_machine_was_slow_when_it_was_first_tried(clock):
    calls = itertools.count()

    def blocked(x, rows=0, columns=0):
        is_best = (rows, columns) == (1, 0)
        clock.spend(1e-4 * (0.5 if is_best and next(calls) > 4 else 1 + 2 * (rows + columns)))
        return x.exp()

    result = ks.tune(blocked, (randn(4),), knobs={"rows": range(4), "columns": range(4)})
    assert result.best == {"rows": 1, "columns": 0}


def test_the_times_in_the_trace_stay_true_when_the_first_calls_were_slow(clock):
    calls = itertools.count()

    def blocked(x, rows=1):
        clock.spend(1e-3 * bowl(rows, 32) * (10 if rows == 1 and next(calls) < 8 else 1))
        return x.exp()

    trace = ks.tune(blocked, (randn(4),), knobs={"rows": SIZES}).trace
    assert all(1 / 3 < each.seconds / (1e-3 * bowl(each.setting["rows"], 32)) < 3 for each in trace[1:])


def test_a_setting_that_drops_the_remainder_of_a_second_argument_is_never_the_pick(clock):
    def total(scale, points, block=1):
        clock.spend(1e-3 / block)
        return scale * points[: len(points) // block * block].sum()

    result = ks.tune(total, (scale := randn(5), randn(64)), knobs={"block": [1, 16]})
    assert (result.best, kinds(result)[0]) == ({"block": 1}, "only_at_this_size")
    torch.testing.assert_close(ks.apply(result, total)(scale, points := randn(50)), total(scale, points))


def test_settings_that_are_fast_because_they_are_wrong_are_an_error_and_never_the_pick(clock):
    def total(x, block=4):
        clock.spend(1e-3 * bowl(block, 64))
        return x[: len(x) // block * block if block > 16 else None].sum(0)

    result = ks.tune(total, (randn(48, 3),), knobs={"block": [4, 8, 16, 32, 64]})
    assert (result.best, result.ok) == ({"block": 16}, False)
    assert sorted(only_error(result).data["settings"]) == ["block=32", "block=64"]


def test_a_setting_that_spoils_only_the_gradient_is_wrong(clock):
    def square(x, quick=False):
        clock.spend(1e-3 if quick else 3e-3)
        return x * (x.detach() if quick else x)

    result = ks.tune(square, (randn(5, requires_grad=True),), knobs={"quick": [False, True]})
    assert (result.best, "x.grad" in only_error(result).summary) == ({"quick": False}, True)


def test_a_setting_that_is_right_only_on_these_values_is_wrong(clock):
    def smallest(x, trusts_the_order=False):
        clock.spend(1e-3 if trusts_the_order else 3e-3)
        return x[0] if trusts_the_order else x.min()

    result = ks.tune(smallest, (randn(9).sort().values,), knobs={"trusts_the_order": [False, True]})
    assert (result.best, "second input" in only_error(result).summary) == ({"trusts_the_order": False}, True)


def test_without_a_default_a_first_setting_that_is_the_wrong_one_gives_no_pick(clock):
    def total(x, block):
        clock.spend(1e-3 * bowl(block, 1))
        return x[: len(x) // block * block].sum(0)

    result = ks.tune(total, (randn(48, 3),), knobs={"block": [2, 4, 5, 6, 8]})
    assert (result.best, result.ok) == (None, False)
    with pytest.raises(ks.KernelscopeError, match="no plan"):
        ks.apply(result, total)


def test_settings_that_raise_or_crash_are_recorded_and_passed_over(clock):
    def fragile(x, grain):
        clock.spend(1e-3 * bowl(grain, 16))
        if grain == 4:  # the first that is tried
            raise ValueError("not 4")
        return ctypes.string_at(0) if grain == 16 else x.exp()

    result = ks.tune(fragile, (randn(3),), knobs={"grain": [1, 2, 4, 8, 16]})
    outcomes = {each.setting["grain"]: each.outcome for each in result.trace}
    assert outcomes == {1: "slower", 2: "slower", 4: "raises", 8: "best", 16: "crash"}
    assert (kinds(result), result.ok) == (["crash", "raises"], True)


@pytest.mark.parametrize("given", [(), (1,)])
def test_an_argument_of_an_op_is_a_knob_by_name_or_by_position(clock, given):
    @torch.library.custom_op(f"planted::grained{len(given)}", mutates_args=())
    def grained(x: torch.Tensor, grain: int) -> torch.Tensor:
        clock.spend(1e-3 * bowl(grain, 8))
        return x.exp()

    op = getattr(torch.ops.planted, f"grained{len(given)}")
    result = ks.tune(op, (x := randn(3), *given), knobs={"grain": [1, 8, 64]})
    assert (result.best, torch.equal(ks.apply(result, op)(x, *given), x.exp())) == ({"grain": 8}, True)


@pytest.mark.slow
def test_a_budget_holds_and_the_least_is_named_when_nothing_fits(clock):
    def row_sums(x, rows=512):
        clock.spend(1e-3 * bowl(rows, 512))
        return torch.cat([(part @ x.T).sum(1) for part in x.split(rows)])

    args, knobs = (randn(512, 4),), {"rows": SIZES[3:]}
    assert ks.tune(row_sums, args, knobs=knobs, budget=100 * 512 * 4).best == {"rows": 64}
    result = ks.tune(row_sums, args, knobs=knobs, budget="1KiB")
    assert (result.best, only_error(result).data["least_bytes"] // (512 * 4)) == (None, 8 + 1)


def test_a_knob_without_effect_and_a_best_value_at_the_edge_are_said_to_be_so(clock):
    def swallowing(x, block=2, **options):
        clock.spend(1e-3 * bowl(block, 1024))
        return x.exp()

    result = ks.tune(swallowing, (randn(3),), knobs={"block": [2, 16, 128], "unroll": [2, 4, 8]})
    assert {(finding.kind, finding.data["knob"]) for finding in result.findings} == {
        ("at_the_edge", "block"),
        ("no_effect", "unroll"),
    }
    assert result.details["tied"]
    assert all(label.startswith("block=128") for label in result.details["tied"])


class Layer(nn.Linear):
    def __init__(self, clock):
        super().__init__(3, 3)
        self.spend, self.chunk = clock.spend, 0

    def forward(self, x):
        self.spend(1e-3 * bowl(self.chunk or 512, 4))
        if self.chunk and len(x) % self.chunk:
            raise ValueError("the chunk must divide the length")
        return torch.cat(list(map(super().forward, x.split(self.chunk or len(x)))))


@pytest.mark.parametrize("path", ["*.chunk", "model[*].chunk"])
def test_an_attribute_is_tuned_and_left_as_it_was_and_its_plan_stays_right_at_other_sizes(clock, path):
    model, x = nn.Sequential(Layer(clock), nn.Tanh(), Layer(clock)), randn(16, 3)
    result = ks.tune(model, (x,), knobs={path: [0, 1, 4, 16]})
    assert (result.best, kinds(result)) == ({path: 4}, ["only_at_this_size"])
    result.save("plan.json")
    for tuned in (ks.apply(ks.load("plan.json"), model), pasted(result, model=model)):
        outputs = [tuned(x), tuned(x[:7])]
        assert [len(output.grad_fn.next_functions) for output in outputs] == [4, 1]  # the chunks that were joined
        torch.testing.assert_close(outputs, [model(x), model(x[:7])])
        with pytest.raises(RuntimeError):
            tuned(x.double())
        assert (model[0].chunk, model[2].chunk) == (0, 0)


def test_values_of_any_kind_come_back_as_themselves_and_a_file_keeps_what_it_can(clock):
    def mixed(x, op=torch.exp, tile=(1, 1), dtype=torch.float64):
        clock.spend(1e-3 * (1 + (op is torch.exp)) * (2 if tile == (1, 1) else 1) * dtype.itemsize)
        return op(x.to(dtype)).float()

    def other_exp(x):
        return math.e**x

    knobs = {"op": [torch.exp, other_exp], "tile": [(1, 1), (2, 4)], "dtype": [torch.float64, torch.float32]}
    result = ks.tune(mixed, (x := randn(3), torch.exp), knobs=knobs)
    assert result.best == {"op": other_exp, "tile": (2, 4), "dtype": torch.float32}
    for tuned in (ks.apply(result, mixed), pasted(result, mixed=mixed, other_exp=other_exp)):
        torch.testing.assert_close(tuned(x, torch.exp), x.exp())
    result.save("plan.json")
    assert ks.load("plan.json").best == result.best | {"op": "other_exp"}
    with pytest.raises(ks.KernelscopeError, match="other_exp, which a file cannot hold"):
        ks.apply(ks.load("plan.json"), mixed)


def test_an_interrupt_stops_the_program_and_carries_what_the_search_learnt(clock):
    parent = os.getpid()

    def interrupting(x, block=1):
        clock.spend(1e-3 * bowl(block, 512))
        if block == 512:
            os.kill(parent, signal.SIGINT)
            signal.pause()
        return x.exp()

    with pytest.raises(KeyboardInterrupt) as interrupt:
        ks.tune(interrupting, (randn(3),), knobs={"block": SIZES, "threads": [1, 2]})
    result = interrupt.value.result
    assert (result.decided, result.summary.startswith("Interrupted"), errors(result)) == (False, True, [])
    assert (result.best["block"], len(result.trace) > 4) == (256, True)


def test_a_function_whose_answer_cannot_be_judged_gets_no_pick():
    result = ks.tune(lambda x, block=1: x * 0, (randn(3),), knobs={"block": [1, 2]})
    assert (result.best, result.decided) == (None, False)


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"*.chunks": [1]}, r"Did you mean '\*.chunk'"),
        ({"chunk": [1]}, r"Did you mean '\*.chunk'"),
        ({"thread": [1]}, "Did you mean 'threads'"),
        ({"threads": [0]}, "whole numbers from 1"),
        ({"0.chunk": []}, "empty list"),
        ({"0.chunk": "1,2"}, "takes a list"),
        ({"0.chunk": itertools.count()}, "limit of 200"),
        ({"0.chunk": range(200), "0.training": range(200), "threads": range(1, 200)}, "limit of 1,000,000"),
        ({"0.__class__": [nn.Linear]}, "Unknown knob"),
        ({}, "knobs takes a dict"),
    ],
)
def test_bad_knobs_are_refused_before_anything_runs(clock, knobs, message):
    with pytest.raises(ks.KernelscopeError, match=message):
        ks.tune(nn.Sequential(Layer(clock)), (None,), knobs=knobs)
