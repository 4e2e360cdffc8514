from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.examples.overlap.model import Recommender, Sizes
from kernelscope.examples.widgets import prefetch
from support import ROOT, command, empty_headings


def report(*arguments):
    done = command("kernelscope", "report", "overlap", "--quick", *arguments)
    assert (done.returncode, done.stderr) == (0, "")
    return ks.load("reports/latest/overlap.json")


@pytest.mark.slow
def test_the_built_in_report_names_its_device_and_what_it_could_not_test():
    _, step, *_, hits = report("-p", "device", "cpu").parts
    assert (step.details["device"], step.details["upstream_cap"]) == ("cpu", None)
    assert "a capped grid on CUDA streams" in [item.what for item in step.untested]
    rates = list(hits.table["hit_rate"])
    assert rates == sorted(set(rates))


@pytest.mark.slow
def test_a_users_pair_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    Path("ops.py").write_text(
        "from time import sleep\ndef naps(): return lambda: sleep(0.002), lambda cap: sleep(0.002)"
    )
    (part,) = report("--target", "ops.py:naps", "-p", "caps", "[3, 1]", "-p", "max_seconds", "0.5").parts
    assert (part.subject, sorted(set(part.table["cap"]))) == ("naps", [1, 3])
    assert empty_headings(Path("reports/latest/overlap.html").read_text()) == []


@pytest.mark.slow
def test_a_saved_run_of_the_gpu_checks_is_drawn_and_marked_as_saved():
    saved = ROOT / "tests/results/saved/gpu_checks.json"
    parts = report("-p", "measured", str(saved)).parts
    assert [part.rows for part in parts] == [part.rows for part in ks.load(saved).parts]
    assert all("(saved 20" in part.subject and "interpreter" in part.subject for part in parts)


def test_the_widget_measures_the_chosen_cap(monkeypatch):
    monkeypatch.setattr("kernelscope.examples.widgets.OVERLAP_SECONDS", 0.1)
    monkeypatch.setattr("kernelscope.measure.machine.usable_cores", lambda: 2)
    explorer = prefetch(Recommender(torch.device("cpu"), Sizes(4096, 8, 8, 8, 4, 64)))
    explorer.controls["cap"].value = 2
    assert set(explorer.result.table["cap"]) == {2}
    assert "<img" in explorer.view.value
