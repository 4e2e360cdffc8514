import ctypes
import time

import pytest
import torch

import kernelscope as ks
from kernelscope.profile.scans import sweep
from support import fake_machine, kinds

SCANS = pytest.mark.parametrize("scan", [ks.scan_threads, ks.scan_sizes])


def failing_at(clock, bad, failure):
    def case(size=4):
        return lambda: failure() if size == bad else clock.spend(1e-4), ()

    return case


@SCANS
def test_a_crash_at_one_size_is_an_error_and_the_rest_is_measured(monkeypatch, scan):
    result = scan(failing_at(fake_machine(monkeypatch), 2, lambda: ctypes.string_at(0)), [1, 2, 4])
    assert (kinds(result), result.ok) == (["crash"], False)
    assert result.findings[0].data == {"sizes": [2], "cause": "ended the process with SIGSEGV"}
    assert {1, 4} <= set(result.table["size"])


def test_a_crash_between_the_given_sizes_is_traced_to_its_size(monkeypatch):
    result = ks.scan_sizes(failing_at(fake_machine(monkeypatch), 6, lambda: ctypes.string_at(0)), [4, 8])
    assert result.findings[0].data["sizes"] == [6]


@pytest.mark.slow
def test_an_endless_loop_is_a_hang_beside_a_size_that_is_quick(monkeypatch):
    monkeypatch.setattr(sweep, "HANG_FACTOR", 1)
    monkeypatch.setattr(sweep, "MIN_PATIENCE_SECONDS", 1)
    case = failing_at(fake_machine(monkeypatch), 3, lambda: time.sleep(999))
    assert kinds(ks.scan_threads(case, [3, 4], max_seconds=2)) == ["hang"]


def test_a_case_that_may_only_be_slow_is_untested(monkeypatch):
    monkeypatch.setattr(sweep, "MIN_PATIENCE_SECONDS", 0.2)
    fake_machine(monkeypatch)
    result = ks.scan_threads(lambda: (time.sleep, (999,)), max_seconds=0.1)
    assert (result.findings, result.ok) == ([], False)
    assert "max_seconds" in result.untested[0].reason


@SCANS
def test_an_exception_is_untested_at_our_size_and_an_error_message_at_the_users(monkeypatch, scan):
    clock = fake_machine(monkeypatch)
    result = scan(failing_at(clock, 1, lambda: 1 / 0), [1, 2, 4])
    assert (result.findings, result.untested[0].what) == ([], "size 1")
    with pytest.raises(ks.KernelscopeError, match=r"own arguments\. ZeroDivisionError"):
        scan(failing_at(clock, 4, lambda: 1 / 0), [1, 2, 4])


def test_growth_stops_at_the_time_allowance(monkeypatch):
    clock = fake_machine(monkeypatch)
    result = ks.scan_threads(lambda n=1: (lambda: clock.spend(0.03 * n), ()), [1, 2, 4, 8, 64, 512])
    assert result.table["size"].max() <= 8
    assert "512" in result.untested[-1].what
    assert "time limit" in result.untested[-1].reason


def test_growth_stops_at_the_memory_allowance(monkeypatch):
    clock = fake_machine(monkeypatch)
    result = ks.scan_threads(
        lambda mib=1: (lambda x: clock.spend(1e-4), (torch.ones(mib * 2**18),)), [1, 2000, 4000], max_memory="100MiB"
    )
    assert set(result.table["size"]) == {1}
    assert [item.what for item in result.untested] == ["size 2,000", "size 4,000"]


@SCANS
def test_the_callers_module_and_generator_are_untouched(scan):
    module, x = torch.nn.BatchNorm1d(3), torch.randn(4, 3)
    before = x.clone(), torch.get_rng_state()
    scan(lambda n=4: (lambda noise: module(x.add_(1)), (torch.randn(n),)), [4, 5], max_seconds=1)
    assert module.num_batches_tracked == 0
    assert all(map(torch.equal, before, (x, torch.get_rng_state())))
    assert torch.get_num_threads() == 2


@SCANS
def test_sizes_for_a_case_that_has_none_are_refused(scan):
    with pytest.raises(ks.KernelscopeError, match="has no size"):
        scan(lambda: (print, ()), [1, 2])
