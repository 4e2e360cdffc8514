"""On a fake clock, with cliffs planted where the tests know them to be."""

import pytest
import torch

import kernelscope as ks
from kernelscope.measure.heap import has_glibc
from support import fake_machine


def scan(monkeypatch, cost, sizes=None, *, work=lambda size: None, **machine):
    clock = fake_machine(monkeypatch, **machine)

    def case(size=100):
        return lambda: (work(size), clock.spend(cost(size))), ()

    return ks.scan_sizes(case, sizes)


def cliffs(result):
    return sorted((*finding.data["sizes"], finding.data["slow_size"]) for finding in result.findings)


@pytest.mark.slow
def test_cliffs_in_both_directions_are_narrowed_to_adjacent_sizes(monkeypatch):
    result = scan(monkeypatch, lambda n: 1e-5 * n * (2 if 37 < n <= 333 else 1))
    assert cliffs(result) == [(37, 38, 38), (333, 334, 333)]
    assert {finding.key for finding in result.findings} == {"cliff:case:37-38", "cliff:case:333-334"}
    assert [finding.data["ratio"] for finding in result.findings] == pytest.approx([2, 2], rel=0.1)
    assert result.plot()._repr_png_()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "sizes"),
    [
        (lambda n: 1e-4, None),
        (lambda n: 1e-5 * n**4, [1, 2, 4, 8]),
        (lambda n: 1e-5 * 2**n, [1, 6, 12]),
        (lambda n: 1e-5 * n * (1.3 if n > 70 else 1), [50, 100]),
        (lambda n: 1e-5 * n * (1 + 3 / (1 + (70 / n) ** 20)), [50, 100]),
    ],
    ids=["flat", "quartic", "exponential", "a small step", "falling out of a cache"],
)
def test_growth_is_no_cliff(monkeypatch, cost, sizes):
    result = scan(monkeypatch, cost, sizes)
    assert (result.findings, result.ok) == ([], True)


def test_a_step_in_the_arguments_themselves_is_no_cliff(monkeypatch):
    clock = fake_machine(monkeypatch)

    def padded(size=100):
        return lambda x: clock.spend(1e-5 * len(x)), (torch.empty(1 << (size - 1).bit_length()),)

    assert ks.scan_sizes(padded, [50, 100]).findings == []


@pytest.mark.slow
def test_one_slow_size_is_one_finding(monkeypatch):
    result = scan(monkeypatch, lambda n: 1e-5 * n * (3 if n == 64 else 1), [32, 64, 128])
    assert cliffs(result) == [(63, 64, 64)]
    assert "both sides" in result.findings[0].advice


@pytest.mark.slow
def test_a_case_that_takes_only_multiples_is_narrowed_to_adjacent_multiples(monkeypatch):
    def cost(n):
        assert n % 8 == 0, "a multiple of 8"
        return 1e-5 * n * (3 if n > 88 else 1)

    result = scan(monkeypatch, cost, [64, 128])
    assert cliffs(result) == [(88, 96, 96)]
    assert "a multiple of 8" in result.untested[0].reason


def step_at_70(n):
    return 1e-3 * (3 if n > 70 else 1)


def test_a_change_of_op_is_named(monkeypatch):
    x = torch.ones(20_000)
    result = scan(monkeypatch, step_at_70, [64, 80], work=lambda n: x.sinc() if n > 70 else x.digamma())
    assert result.findings[0].data["changed"] == ["ops"]
    assert "only size 70 calls aten::digamma; only size 71 calls aten::sinc" in result.findings[0].summary


@pytest.mark.skipif(not has_glibc(), reason="about glibc and libgomp")
class TestUnderGlibc:
    @staticmethod
    def parallel_above_70(n):
        torch.ones(40_000 if n > 70 else 30_000)

    @pytest.mark.slow
    def test_going_parallel_is_named(self, monkeypatch):
        result = scan(monkeypatch, step_at_70, [64, 80], work=self.parallel_above_70)
        assert "only 71 goes parallel" in result.findings[0].summary

    @pytest.mark.slow
    def test_going_parallel_on_busy_cores_is_untested(self, monkeypatch):
        result = scan(monkeypatch, step_at_70, [64, 80], work=self.parallel_above_70, control_scales=False)
        assert result.findings == []
        assert "cores were busy" in result.untested[0].reason

    @pytest.mark.slow
    def test_page_faults_are_named(self, monkeypatch):
        def touch(n):
            torch.empty((33 if n > 70 else 31) * 2**20, dtype=torch.uint8)[::4096] = 1

        result = scan(monkeypatch, lambda n: 4 * step_at_70(n), [70, 71], work=touch)
        assert result.findings[0].data["changed"] == ["page_faults"]


def test_a_case_without_a_size_is_untested():
    result = ks.scan_sizes(lambda: (print, ()))
    assert not result.ok
    assert "no size" in result.untested[0].reason
