import re
import sys

import pytest

import kernelscope as ks
from kernelscope.subjects.benchmarks import products, resizes
from kernelscope.subjects.benchmarks.races import Races, Rival
from support import command, fake_machine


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
    assert re.search(r"(1\.9\d|2\.0)× faster than peer\. It is slower in 1 of 2 pairings", races.result().summary)


def test_a_wrong_result_is_never_timed(monkeypatch):
    monkeypatch.setattr(products, "baddbmm", lambda c, a, b: a @ b)
    with pytest.raises(AssertionError, match="not close"):
        products.other_products(quick=True)


def test_a_missing_peer_is_untested(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert "OpenCV" in [item.what for item in resizes.resizes(antialias=False, quick=True).untested]
