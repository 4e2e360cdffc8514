import os
import re
import subprocess
import sys
from functools import cache

import pytest

import kernelscope as ks
from kernelscope.examples.benchmarks import libxsmm_peer, products, resizes
from kernelscope.examples.benchmarks.races import Races, Rival
from support import command, fake_machine, python


@pytest.mark.slow
def test_every_kernel_and_the_tuner_meet_their_peers():
    done = command("kernelscope", "report", "benchmarks", "--quick")
    assert (done.returncode, done.stderr) == (0, "")
    result = ks.load("reports/latest/benchmarks.json")
    peers = {"torch.baddbmm", "NumPy", "torch", "cykooz.resizer", "Pillow", "OpenCV", "torch ops", "OpenFold's pick"}
    assert peers <= set(result.table["rival"])
    assert result.parts[-1].rows[0]["memory_ratio"] == 10
    assert any("torch.compile" in item.what for item in result.untested)


def test_a_loss_is_stated_and_a_floor_is_none(monkeypatch):
    clock, races = fake_machine(monkeypatch), Races("ours", quick=False)
    rivals = [Rival("peer", clock.function(1e-4)), Rival("floor", clock.function(1e-5), floor=True)]
    races.race("hard", {"": clock.function(2e-4)}, rivals)
    races.race("easy", {"": clock.function(1.25e-5)}, rivals)
    assert re.search(r"(1\.9\d|2\.0)× faster than peer\. .* 1 faster, 1 slower", races.result().summary)


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(products, "baddbmm", lambda c, a, b: a @ b)
    with pytest.raises(AssertionError, match="not close"):
        products.benchmark_other_products(quick=True)


def test_a_wrong_gradient_is_never_timed(monkeypatch):
    monkeypatch.setattr(products, "matmul", lambda a, b: a @ b.detach() + 0 * b.sum())
    with pytest.raises(AssertionError, match="not close"):
        products.benchmark_backward_products(quick=True)


# In a process of its own: loading LIBXSMM writes a file, for which every call that later tests send would be refused.
RACES_LIBXSMM = """
import subprocess, sys
from kernelscope.examples.benchmarks import products
products.benchmark_large_products(quick=True).save("race.json")
subprocess.run([sys.executable, "-c", "import os; print(os.environ.get('OMP_PROC_BIND'))"])
"""


@pytest.mark.slow
def test_libxsmm_is_raced_where_it_is_installed():
    if subprocess.run(["c++", "-E", "-xc++", "-"], input=b"#include <libxsmm.h>", capture_output=True).returncode:
        pytest.skip("LIBXSMM is not installed.")
    assert python(RACES_LIBXSMM).stdout == f"{os.environ.get('OMP_PROC_BIND')}\n"
    rows = ks.load("race.json").rows
    assert {(row["ours"], row["rival"]) for row in rows} >= {("baddbmm", "LIBXSMM"), ("matmul", "LIBXSMM")}


def test_libxsmm_is_untested_where_it_is_absent(monkeypatch, tmp_path):
    (tmp_path / "peer.cpp").write_text("#include <no_libxsmm.h>")
    monkeypatch.setattr(libxsmm_peer, "SOURCE", str(tmp_path / "peer.cpp"))
    monkeypatch.setattr(libxsmm_peer, "_op_or_reason", cache(libxsmm_peer._op_or_reason.__wrapped__))
    result = products.benchmark_large_products(quick=True)
    assert set(result.table["rival"]) == {"torch"}
    assert "libxsmm-dev" in {item.what: item.reason for item in result.untested}["LIBXSMM"]


def test_a_missing_peer_is_untested(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "OpenCV" in [item.what for item in resizes.benchmark_resizes(antialias=False, quick=True).untested]
