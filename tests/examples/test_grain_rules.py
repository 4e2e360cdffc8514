from dataclasses import replace

import pytest
import torch

import kernelscope as ks
from kernelscope.examples.grain_size import baddbmm
from kernelscope.examples.grain_size.study import GrainStudy, old_rule
from kernelscope.kernels.batched_matmul import products
from kernelscope.kernels.batched_matmul.grain import fixed_rule
from support import fake_machine, kinds


def fake_kernel(monkeypatch, **machine):
    """Threads pay from a batch of 2 × 50 µs / 0.2 µs = 500."""
    clock = fake_machine(monkeypatch, **machine)

    def op(c, a, b, beta, alpha, grain):
        split = len(a) > grain and torch.get_num_threads() > 1
        clock.spend(1e-5 + 5e-5 * split + 2e-7 * len(a) / (1 + split))

    monkeypatch.setattr(products, "operators", lambda: (op, op))
    monkeypatch.setattr(products, "grain_for", lambda shape: 500)
    return GrainStudy((4, 4, 4), 2, [2, 64, 4096])


def test_upstreams_rules():
    assert (old_rule((2, 2, 2)), fixed_rule((2, 2, 2)), fixed_rule((64, 64, 64))) == (1, 4096, 1)


def test_only_the_old_rule_hurts_and_only_on_small_batches(monkeypatch):
    (finding,) = fake_kernel(monkeypatch).compare_rules().findings
    assert (finding.key, finding.data["sizes"]) == ("threads_hurt:baddbmm old rule", [2, 64])


def test_busy_cores_give_no_verdict_on_any_rule(monkeypatch):
    result = fake_kernel(monkeypatch, control_scales=False).compare_rules()
    assert (result.findings, result.ok, len(result.untested)) == ([], False, 1)


def test_the_prediction_recovers_the_costs(monkeypatch):
    result = fake_kernel(monkeypatch).predict()
    assert result.details["model"]["crossover"] == pytest.approx(500, rel=0.2)
    assert result.details["crossover"]["low"] < 550 < 2 * result.details["crossover"]["high"]


def test_the_map_splits_where_the_batch_exceeds_the_grain(monkeypatch):
    result = fake_kernel(monkeypatch).map_grains()
    table = result.table
    assert replace(result, rows=[row for row in result.rows if row["batch"] == 4096]).plot()._repr_png_()
    assert set(table[table["verdict"] == "faster"]["batch"]) == {4096}
    assert set(table[table["verdict"] == "slower"]["grain"]) == {1, 4, 16}


@pytest.mark.parametrize(("fork", "wider"), [(1e-6, None), (5e-5, [8, 64, 128, 256, 512, 1024, 2048])])
def test_a_prediction_beyond_the_sweep_comes_with_sizes_that_test_it(fork, wider):
    rows = [{"size": size, "serial_seconds": 1e-5 + 2e-7 * size} for size in (8, 64)]  # 50 µs pay from 500 rows
    details = {"threads": [1, 2], "size_name": "rows"}
    scan = ks.Result(investigation="scan_threads", subject="f", summary="", decided=True, machine={}, details=details)
    predicted = ks.examples.predict_threads(replace(scan, rows=rows), fork)
    assert predicted.details.get("wider_sizes") == wider


def test_an_enormous_batch_is_refused():
    with pytest.raises(ks.KernelscopeError, match="over the limit"):
        GrainStudy((4, 4, 4), 2, [10**9])


@pytest.mark.slow
def test_the_check_passes_the_kernel_and_catches_a_wrong_one(monkeypatch):
    assert baddbmm.baddbmm_against_float64((3, 5, 7)).ok
    monkeypatch.setattr(products, "operators", lambda: [lambda c, a, b, beta, alpha, _: beta * c + alpha * a @ b])
    result = baddbmm.baddbmm_against_float64((3, 5, 7))
    assert (kinds(result), result.findings[0].data["inputs"]) == (["wrong"], ["NaN input, beta = 0"])
