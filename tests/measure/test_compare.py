import io
import mmap
import random
import sys
import time

import numpy
import pytest
import torch

import kernelscope as ks
from kernelscope.measure import compare, progress, timing
from kernelscope.measure.timing import Alternative, Effort, run_rounds
from support import FakeClock, fake_comparison


def verdict(seed, factor, jitter):
    clock = FakeClock(seed, jitter)
    functions = {"a": clock.function(1e-4), "b": clock.function(1e-4 * factor)}
    return ks.compare(functions, clock=clock).rows[1]["verdict"], clock()


@pytest.mark.slow
def test_identical_functions_are_never_told_apart():
    assert {verdict(seed, 1, 0.2)[0] for seed in range(60)} <= {"same", "inconclusive"}


def test_a_pool_that_spins_after_its_call_does_not_slow_the_other_function(monkeypatch):
    clock, spinning = FakeClock(), []
    free, hindered = clock.function(1e-3), clock.function(3e-3)
    monkeypatch.setattr(compare, "seconds_by_thread", lambda: dict.fromkeys(range(3), clock()))
    monkeypatch.setattr(timing, "wait_for_idle_threads", spinning.clear)
    functions = {"torch": lambda: hindered() if spinning else free(), "numpy": lambda: (free(), spinning.append(1))}
    assert ks.compare(functions, clock=clock).rows[1]["ratio"] == pytest.approx(1, abs=0.25)


def test_a_tenth_is_found_within_a_second():
    outcomes = [verdict(seed, 1.1, 0.1) for seed in range(30)]
    assert {found for found, _ in outcomes} == {"slower"}
    assert max(seconds for _, seconds in outcomes) < 1


def test_the_table_gives_each_ratio_against_the_first():
    table = fake_comparison(base=1e-4, half=5e-5, twin=1e-4, slow=3e-3).table
    assert list(table.columns) == ["name", "seconds", "ratio", "low", "high", "verdict"]
    assert table["verdict"].tolist() == ["baseline", "faster", "same", "slower"]
    assert table["ratio"].tolist() == pytest.approx([1, 0.5, 1, 30], rel=0.05)


def test_going_first_is_no_advantage():
    clock, last = FakeClock(), [None]

    def function(name):
        def call():
            clock.spend(2e-3 if last[0] == name else 3e-3)  # a warm cache
            last[0] = name

        return call

    result = ks.compare({"a": function("a"), "b": function("b")}, clock=clock)
    assert result.rows[1]["verdict"] in ("same", "inconclusive")


def test_slow_functions_get_their_rounds_unless_time_is_limited():
    clock = FakeClock()
    functions = {"a": clock.function(0.3), "b": clock.function(1.2)}
    assert ks.compare(functions, clock=clock).rows[1]["verdict"] == "slower"
    hurried = ks.compare(functions, clock=clock, max_seconds=3)
    assert not hurried.ok
    assert "max_seconds" in hurried.untested[0].reason


def test_setup_is_fresh_for_every_call_and_untimed():
    clock = FakeClock()

    def setup():
        clock.spend(1e-3)
        return [1], "second"

    def consume(seconds):
        return lambda items, other: clock.spend(seconds * items.pop())

    result = ks.compare({"a": consume(1e-5), "b": consume(2e-5)}, setup=setup, clock=clock)
    assert result.rows[1]["ratio"] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, ZeroDivisionError])
def test_the_callers_state_survives(ending):
    def state():
        draws = random.getstate(), numpy.random.get_state()[2], torch.get_rng_state().tolist()
        return draws, torch.is_grad_enabled(), torch.get_num_threads()

    def meddle():
        random.random(), numpy.random.rand(), torch.rand(1)
        torch.set_grad_enabled(False)
        torch.set_num_threads(1)
        if ending:
            raise ending

    before = state()
    try:
        ks.compare({"a": meddle, "b": meddle}, max_seconds=0.01)
    except (KeyboardInterrupt, ZeroDivisionError) as error:
        ending = ending is not type(error)
    assert not ending
    assert state() == before


def test_one_alternatives_thread_count_does_not_leak_into_another():
    seen = set()
    alternatives = [
        Alternative("own", lambda: None, threads=1),
        Alternative("ambient", lambda: seen.add(torch.get_num_threads())),
    ]
    run_rounds(alternatives, Effort(60, 0, 10))
    assert seen == {2}


def test_page_faults_and_context_switches_go_with_each_sample():
    def touch():
        with mmap.mmap(-1, 100 * mmap.PAGESIZE) as memory:
            memory[:: mmap.PAGESIZE] = b"x" * 100

    toucher, sleeper = ks.compare({"touch": touch, "sleep": lambda: time.sleep(1e-3)}, max_seconds=0.05).samples
    assert min(toucher["page_faults"]) >= 100 * toucher["calls"]
    assert min(sleeper["context_switches"]) >= 1


@pytest.mark.parametrize("functions", [{"only": print}, [print, print], {"a": print, "b": 3}, {1: print, "1": print}])
def test_a_wrong_call_is_explained(functions):
    with pytest.raises(ks.KernelscopeError, match="function"):
        ks.compare(functions)


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_a_bar_on_a_terminal_only(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    fake_comparison(a=1e-4, b=1e-4)
    assert ("compare:" in stream.getvalue()) == terminal


def test_work_that_is_queued_on_any_gpu_is_timed(monkeypatch):
    """On a mock of CUDA, where a call returns at once and its work is done only on waiting for the second GPU."""
    clock, queue = FakeClock(), []

    def synchronize(device):
        while queue and device == 1:
            clock.spend(queue.pop())

    for name, value in {"is_initialized": lambda: True, "device_count": lambda: 2, "synchronize": synchronize}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "mock")
    result = ks.compare({"a": lambda: queue.append(1e-4), "b": lambda: queue.append(3e-4)}, clock=clock)
    assert result.rows[1]["ratio"] == pytest.approx(3, rel=0.1)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu_the_work_is_timed_and_not_its_launch():
    small, large = (torch.randn(side, side, device="cuda") for side in (256, 8192))
    result = ks.compare({"small": lambda: small @ small, "large": lambda: large @ large})
    assert result.rows[1]["low"] > 10
