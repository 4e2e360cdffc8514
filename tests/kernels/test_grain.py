import pytest
import torch

import kernelscope as ks
from kernelscope.kernels.batched_matmul import grain, products
from support import fake_machine


@pytest.fixture
def calibrate(monkeypatch, tmp_path):
    """Calibrates an op whose threads pay from a batch of 2 × 50 µs / 0.2 µs = 500."""
    monkeypatch.setenv("KERNELSCOPE_CACHE", str(tmp_path))

    def run(key="build", threads=2, **machine):
        with monkeypatch.context() as patch:
            clock = fake_machine(patch, **machine)

            def op(c, a, b, beta, alpha, size):
                split = len(a) > size
                clock.spend(1e-5 + 5e-5 * split + 2e-7 * len(a) / (1 + split))

            return grain.calibrated_grain(op, key, (4, 4, 4), torch.float32, threads), clock() > 0

    return run


def test_calibration_finds_the_crossover_once_for_each_build(calibrate):
    found, measured = calibrate()
    assert 400 < found < 800
    assert measured
    assert calibrate() == (found, False)
    assert calibrate("another build")[1]


def test_a_damaged_entry_is_measured_again(calibrate, tmp_path):
    calibrate()
    next(tmp_path.glob("grains/*/*")).write_text("")
    assert calibrate()[1]


def test_a_busy_machine_gets_torchs_rule_and_stores_nothing(calibrate, tmp_path):
    assert calibrate(control_scales=False)[0] == 32768 // 64
    assert not list(tmp_path.rglob("grains/*/*"))


def test_one_thread_needs_no_calibration(calibrate):
    assert calibrate(threads=1) == (grain.SERIAL, False)


def test_one_lucky_batch_does_not_move_the_cut():
    assert 64 < grain.best_cut({8: 1.5, 16: 0.9, 32: 1.3, 64: 1.1, 128: 0.9, 256: 0.7}) < 128


@pytest.mark.slow
def test_a_real_calibration_gives_the_right_product_and_leaves_state_alone():
    x = torch.randn(5000, 3, 3)
    before = torch.get_rng_state()
    torch.testing.assert_close(ks.kernels.baddbmm(x, x, x), x + x @ x)
    assert products.grain_for((3, 3, 3)) >= 1
    assert torch.equal(before, torch.get_rng_state())
    assert torch.get_num_threads() == 2
