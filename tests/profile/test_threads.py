"""On a fake clock, so that the right answers follow from each case's own cost model."""

import pytest
import torch

import kernelscope as ks
from kernelscope.profile.scans.threads import thread_counts
from support import fake_machine, kinds


def modelled(clock, *, fork, item, grain=0):
    def case(size=512):
        def run():
            threads = torch.get_num_threads() if size > grain else 1
            clock.spend(2e-5 + size * item / threads + fork * (threads > 1))

        return run, ()

    return case


@pytest.mark.slow
def test_hurt_and_crossover_follow_the_cost_model(monkeypatch):
    monkeypatch.setattr(
        "kernelscope.profile.scans.sweep.wakes_workers", lambda call: call() or True
    )  # as the model does
    result = ks.scan_threads(modelled(fake_machine(monkeypatch), fork=1e-4, item=5e-7))
    (hurt,) = result.findings
    assert (hurt.kind, hurt.severity, hurt.key) == ("threads_hurt", "warning", "threads_hurt:case")
    assert hurt.data["sizes"][:6] == [8, 16, 32, 64, 128, 256]
    crossover = result.details["crossover"]
    assert 256 <= crossover["low"] <= 430  # 400 by the model, and 430 where the gain passes the noise floor
    assert 400 < crossover["high"] <= 512
    assert crossover["grain"] == pytest.approx(400, rel=0.15)
    assert (result.table["size"].min(), result.table["size"].max()) == (8, 4096)
    assert result.ok
    assert len(result.plot().axes) == 2


def test_large_serial_work_is_a_note_and_small_serial_work_is_not(monkeypatch):
    result = ks.scan_threads(modelled(fake_machine(monkeypatch), fork=0, item=1e-6, grain=1000), [10, 900, 4000])
    (serial,) = result.findings
    assert (serial.kind, serial.severity, serial.data["sizes"][0]) == ("stays_serial", "note", 900)
    assert max(serial.data["sizes"]) <= 1000


@pytest.mark.parametrize("seed", range(3))
def test_work_that_scales_has_no_finding(monkeypatch, seed):
    result = ks.scan_threads(modelled(fake_machine(monkeypatch, seed=seed), fork=1e-6, item=1e-5), [64, 512])
    assert (result.findings, result.untested, result.ok) == ([], [], True)


def test_nothing_is_decided_while_the_control_does_not_scale(monkeypatch):
    result = ks.scan_threads(modelled(fake_machine(monkeypatch, control_scales=False), fork=1e-3, item=1e-7), [8])
    assert (result.findings, result.ok) == ([], False)
    assert set(result.table["verdict"]) == {"inconclusive"}
    assert "cores were busy" in result.untested[0].reason


def test_a_slowdown_that_does_not_repeat_is_not_reported(monkeypatch, tmp_path, workers_may_write):
    clock = fake_machine(monkeypatch)

    def case():
        builds = tmp_path / "builds"
        with builds.open("a") as file:
            file.write(".")
        unlucky = len(builds.read_text()) == 3  # after the check and the scout comes the first timing
        return lambda: clock.spend(1e-4 * (torch.get_num_threads() if unlucky else 1)), ()

    result = ks.scan_threads(case)
    assert result.rows[0]["effect"] == "hurts"
    assert result.findings == []


def test_a_case_without_a_size_is_timed_once_and_its_repro_runs(monkeypatch, capsys):
    clock = fake_machine(monkeypatch)
    result = ks.scan_threads(lambda: (lambda: clock.spend(1e-4 * torch.get_num_threads()), ()))
    assert kinds(result) == ["threads_hurt"]
    seen = set()
    exec(result.findings[0].repro, {"fn": lambda: seen.add(torch.get_num_threads()), "args": (), "kwargs": {}})
    assert seen == {1, 2}
    assert result.plot()._repr_png_()


def test_counts_stop_at_the_usable_cores(monkeypatch):
    assert [thread_counts(cores) for cores in (1, 2, 6, 8)] == [[], [2], [2, 4, 6], [2, 4, 8]]
    case = modelled(fake_machine(monkeypatch, cores=4), fork=0, item=1e-5)
    result = ks.scan_threads(case, [512], threads=[1, 2, 4, 64])
    assert result.table["ratio"].tolist() == pytest.approx([0.5, 0.25], rel=0.15)
    assert [item.what for item in result.untested] == ["64 threads"]


def test_one_core_is_untested_and_not_a_pass(monkeypatch):
    result = ks.scan_threads(modelled(fake_machine(monkeypatch, cores=1), fork=0, item=1e-5))
    assert not result.ok
    assert "only 1 core" in result.untested[0].reason
