import itertools
import threading
from contextlib import contextmanager

import pytest
import torch

import kernelscope as ks
from claims import hold_rows
from kernelscope.measure.lane import Lane
from kernelscope.profile.overlap import measure, steps
from support import fake_machine, kinds


def measured(monkeypatch, front, back, *, delay=lambda cap: 0, **machine):
    """`front` and `back` give the milliseconds of each for a cap, alone or together."""
    clock = fake_machine(monkeypatch, **machine)

    class Stepper(steps.Stepper):
        def step(self, cap, together):
            a, b = (part(cap, together) / 1000 * clock.rng.lognormvariate(0, 0.01) for part in (front, back))
            start = delay(cap) * a if together else a
            step = steps.StepTimes((0, a), (start, start + b), together)
            clock.spend(step.seconds("step"))
            return step

    @contextmanager
    def stepper(foreground, background, device):
        yield Stepper(foreground, background, device, lane := Lane(device))
        lane.close()

    monkeypatch.setattr(measure, "stepper", stepper)
    monkeypatch.setattr(measure, "perf_counter", clock)
    return ks.measure_overlap(lambda: None, lambda cap: None, [1, 2, 4])


def ratios(result, part):
    return [row["ratio"] for row in result.rows if row["part"] == part]


def test_the_cap_with_the_shortest_step_is_recommended(monkeypatch):
    result = measured(monkeypatch, lambda cap, both: 10 + both * cap / 2, lambda cap, both: 20 / cap)
    assert (result.details["outcome"], result.details["cap"]) == ("cap", 2)
    assert ratios(result, "foreground") == pytest.approx([1.05, 1.1, 1.2], rel=0.02)
    assert ratios(result, "step") == pytest.approx([20 / 15, 11 / 15, 12 / 15], rel=0.02)
    assert [(finding.kind, finding.data["cap"]) for finding in result.findings] == [("interference", 4)]
    assert result.plot()._repr_png_()


def test_a_background_that_costs_nothing_gives_no_finding_and_no_cap_differs(monkeypatch):
    result = measured(monkeypatch, lambda cap, both: 10, lambda cap, both: 5)
    assert (result.details["outcome"], kinds(result), result.untested) == ("any_cap", [], [])


def test_overlap_does_not_pay_when_the_two_only_share_the_cores(monkeypatch):
    result = measured(monkeypatch, lambda cap, both: 10 + 6 * both, lambda cap, both: 5 + 5 * both)
    assert (result.details["outcome"], result.details["cap"], kinds(result)) == ("in_turn", None, ["interference"])


def test_busy_cores_decide_nothing(monkeypatch):
    result = measured(monkeypatch, lambda cap, both: 10 + 6 * both, lambda cap, both: 5, control_scales=False)
    assert (result.ok, kinds(result)) == (False, [])
    assert "cores were busy" in result.untested[0].reason


def test_work_that_never_overlapped_decides_nothing(monkeypatch):
    result = measured(monkeypatch, lambda cap, both: 10, lambda cap, both: 5, delay=lambda cap: 0.95)
    assert (result.details["outcome"], result.ok) == ("no_overlap", False)


def test_a_cap_that_did_not_overlap_is_still_held_against_the_best(monkeypatch):
    result = measured(monkeypatch, lambda cap, both: 10, lambda cap, both: 5, delay=lambda cap: 0.95 * (cap == 1))
    assert (result.details["outcome"], result.details["cap"] > 1) == ("cap", True)
    hold_rows(result)


def test_a_lane_that_often_wakes_late_at_first_is_given_more_rounds(monkeypatch):
    delays = {cap: itertools.chain([0.95, 0.95, 0] * 12, itertools.repeat(0)) for cap in (1, 2, 4)}
    result = measured(monkeypatch, lambda cap, both: 10, lambda cap, both: 5, delay=lambda cap: next(delays[cap]))
    assert (result.details["interference"], result.untested) == (False, [])


def test_a_slowdown_is_confirmed_in_the_time_that_the_first_measurement_left(monkeypatch):
    usual, allowances, starts = measure.measure_rounds, [], []

    def measure_rounds(stepper, caps, on_cpu, seconds, *rest):
        allowances.append(seconds[0])
        starts.append(measure.perf_counter())
        return usual(stepper, caps, on_cpu, seconds, *rest)

    monkeypatch.setattr(measure, "measure_rounds", measure_rounds)
    measured(monkeypatch, lambda cap, both: 10 + 6 * both, lambda cap, both: 5)
    assert allowances[1] == pytest.approx(10 - starts[1])
    assert allowances[1] > 5


def test_together_means_at_the_same_time_and_in_the_callers_grad_mode():
    meeting, modes = threading.Barrier(2, timeout=60), []

    def background(cap):
        modes.append((cap, torch.is_grad_enabled()))
        meeting.wait()

    with torch.no_grad(), steps.stepper(meeting.wait, background, torch.device("cpu")) as stepper:
        assert stepper.step(3, together=True).overlap > 0
    assert modes == [(3, False)]


def test_an_error_in_the_background_reaches_the_caller_and_leaves_no_thread():
    def background(cap):
        torch.set_num_threads(1)
        if threading.current_thread() is not threading.main_thread():
            raise KeyError("theirs")

    before = set(threading.enumerate())
    with pytest.raises(KeyError, match="theirs"):
        ks.measure_overlap(lambda: None, background, [1])
    assert not [thread for thread in set(threading.enumerate()) - before if "lane" in thread.name]
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((lambda: 1, lambda: 1, [1]), r"background\(cap\)"),
        ((3, lambda cap: 1, [1]), "not a function"),
        ((lambda: 1, lambda cap: 1, [0]), "caps"),
        ((lambda: 1, lambda cap: 1, range(1, 99)), "limit of 16"),
    ],
)
def test_a_wrong_call_names_its_cause(arguments, words):
    with pytest.raises(ks.KernelscopeError, match=words):
        ks.measure_overlap(*arguments)
