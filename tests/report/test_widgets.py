from dataclasses import replace

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from support import ROOT, fake_machine, kinds, scrambles


@pytest.mark.slow
def test_each_tensor_has_its_own_layout_with_the_verdict_and_the_time(monkeypatch):
    clock, weight = fake_machine(monkeypatch), randn(4, 4)

    def product(x):
        clock.spend(1e-4 if x.is_contiguous() else 3e-4)
        return x @ scrambles(weight)

    explorer = ks.widgets.layouts(product, (randn(3, 4),))
    assert list(explorer.controls) == ["x", "weight"]
    explorer.controls["x"].value = "transposed"
    assert (explorer.result.ok, explorer.result.rows[1]["ratio"]) == (True, pytest.approx(3, rel=0.1))
    explorer.controls["weight"].value = "transposed"
    assert (kinds(explorer.result), explorer.result.findings[0].data["names"]) == (["wrong"], "weight")


@pytest.mark.slow
def test_a_fault_is_named_after_the_layout_of_its_own_tensor():
    explorer = ks.widgets.layouts(lambda x, w: x.view(-1).sum() + w.view(-1), (randn(4, 3).T, randn(4, 3).T))
    explorer.controls["x"].value = "contiguous"
    assert [(each.data["names"], each.data["layout"]) for each in explorer.result.findings] == [
        ("w", "as you passed it")
    ]
    explorer.controls["w"].value = "cropped"
    assert [(each.data["names"], each.data["layout"]) for each in explorer.result.findings] == [("w", "cropped")]


def test_an_exception_in_a_rare_layout_is_no_agreement():
    layer = nn.Linear(4, 3)
    explorer = ks.widgets.layouts(lambda x: x + layer.weight.view(-1).sum(), (randn(2),))
    explorer.controls["layer.weight"].value = "cropped"
    assert kinds(explorer.result) == ["raises"]


@pytest.mark.slow
def test_a_deep_models_further_weights_share_one_control():
    explorer = ks.widgets.layouts(nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), (randn(3, 4),))
    assert len(explorer.controls) == 9
    explorer.controls["the others"].value = "transposed"
    assert explorer.result.summary.startswith("It agrees with contiguous tensors.")


@pytest.mark.slow
def test_threads_of_a_case_follow_its_size_and_a_plain_call_has_none(monkeypatch):
    clock = fake_machine(monkeypatch)
    explorer = ks.widgets.threads(lambda rows=64: (clock.function(1e-4), ()))
    explorer.controls["size"].value = 256
    assert {row["size"] for row in explorer.result.rows} == {128, 256, 512}
    assert list(ks.widgets.threads(clock.function(1e-4), ()).controls) == ["threads"]


def test_arguments_that_share_a_batch_are_shortened_together():
    explorer = ks.widgets.empty(lambda x, y: (x - y).mean(), (randn(3, 4), randn(3, 4)))
    assert explorer.result.summary == "With x (0, 4) and y (0, 4): output has shape (), and holds NaN or infinity."
    explorer.controls["dimension"].value = "dim 0 of y"
    assert "It raises RuntimeError" in explorer.result.summary


def test_an_output_with_nan_is_named_however_many_come_before_it():
    explorer = ks.widgets.empty(lambda x: (x + 1, x + 2, x + 3, x + 4, x.mean()), (randn(3),))
    assert "output[4] has shape (), and holds NaN" in explorer.result.summary
    assert explorer.result.summary.endswith("It returns 1 more tensor.")


def test_a_control_whose_tensor_is_gone_says_what_to_do():
    model = nn.Sequential(nn.Linear(4, 4))
    explorer = ks.widgets.layouts(model, (randn(3, 4),))
    model[0] = nn.ReLU()
    with pytest.raises(ks.KernelscopeError, match="Run this cell again"):
        list(explorer.controls.values())[1].value = "transposed"


@pytest.mark.slow
def test_a_replay_keeps_the_one_size_that_is_known_to_be_right():
    tuned = ks.tune_chunks(lambda x, chunk_size: torch.cat([p.softmax(0) for p in x.split(chunk_size)]), (randn(256),))
    explorer = ks.widgets.budget(tuned)
    assert explorer.result.chunk_size == tuned.chunk_size >= 256
    explorer.controls["budget"].index = 0
    assert explorer.result.chunk_size is None


def row_sums(x, chunk_size):
    return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])


@pytest.mark.slow
def test_any_search_can_be_stepped_through():
    tuned = ks.tune_chunks(row_sums, (randn(1024, 8),), budget="300KiB", objective="largest")
    for result in (tuned, ks.audit_search([(256, False), (64, True), (256, False)], pick=64)):
        explorer = ks.widgets.search(result)
        assert (len(explorer.result.rows), explorer.result.chunk_size) == (1, None)
        explorer.controls["step"].value = len(result.rows)
        assert explorer.result.summary.endswith("The pick is 64.")
    with pytest.raises(ks.KernelscopeError, match=r"takes a result of ks\.tune, "):
        ks.widgets.search(ks.check(torch.relu, (randn(3),), only="empty"))


@pytest.mark.slow
def test_a_search_is_drawn_as_it_runs_and_a_saved_one_replayed_under_another_budget(monkeypatch):
    drawn = []
    monkeypatch.setattr("IPython.display.DisplayHandle.update", lambda self, shown, **_: drawn.append(shown))
    with ks.widgets.live():
        tuned = ks.tune_chunks(row_sums, (randn(1024, 8),), budget="300KiB", objective="largest")
    assert [each.rows for each in drawn[:-1]] == [tuned.rows[: n + 1] for n in range(len(tuned.rows))]
    assert "<img" in drawn[0]._repr_html_()
    tuned.save("search.json")
    explorer = ks.widgets.budget(ks.load("search.json"))
    assert explorer.result.chunk_size == 64
    explorer.controls["budget"].label = "128 KiB"
    ran = [probe.size for probe in tuned.trace if probe.full]
    assert explorer.result.chunk_size == max(size for size in ran if size < 32)  # a row's product takes 4 KiB


def test_the_widget_for_several_knobs_opens_on_the_result_and_keeps_its_errors():
    error = ks.Finding(kind="wrong", severity="error", key="k", summary="", advice="")
    tuned = replace(ks.load(ROOT / "tests/results/saved/tune.json"), findings=[error])
    explorer = ks.widgets.search(tuned)
    assert explorer.result is tuned
    explorer.controls["step"].value = 2
    assert (len(explorer.result.rows), explorer.result.findings) == (2, [error])


def test_an_interrupt_is_one_line_in_ipython():
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        ks.compare({"a": stop, "b": stop})
    assert raised.value._render_traceback_() == ["KeyboardInterrupt: compare was stopped."]


@pytest.mark.slow
def test_sliding_the_budget_tunes_again():
    explorer = ks.widgets.budget(row_sums, (randn(1024, 8),), budget="300KiB", objective="largest")
    assert explorer.result.chunk_size == 64  # a row's product takes 4 KiB
    assert explorer.result.details["not_run"] == {"size": 128, "predicted_bytes": pytest.approx(2**19, rel=0.05)}
    explorer.controls["budget"].label = "1 MiB"
    assert explorer.result.chunk_size == 128


@pytest.mark.parametrize("trains", [True, False])
def test_the_budget_turns_gradients_on_only_for_a_training_step(trains):
    model = nn.Linear(4, 4)

    def fn(x, chunk_size):
        loss = sum(model(part).sum() for part in x.split(chunk_size))
        return loss.backward() if trains else loss

    explorer = ks.widgets.budget(fn, (randn(16, 4),), objective="largest", max_chunk_size=4)
    assert (explorer.result.details["grad_enabled"], explorer.result.chunk_size) == (trains, 4)


def test_the_grain_of_a_users_kernel_is_judged_and_timed_again(monkeypatch):
    spend = fake_machine(monkeypatch).function(1e-4)

    def scaled(x, block=4):
        spend()
        return x * (3 if block == 16 else 2)

    explorer = ks.widgets.kernel_grain(lambda rows=8: (scaled, (randn(rows),)), "block", [8])
    assert [row["name"] for row in explorer.result.rows] == ["one thread", "4 (yours)"]
    explorer.controls["grain"].value = 16
    assert (kinds(explorer.result), explorer.status.value) == (["wrong"], "")


def test_an_interrupted_widget_keeps_its_last_result_and_measures_again():
    explorer = ks.widgets.views()
    measure, shown = explorer.measure, explorer.view.value

    def interrupted(**values):
        raise KeyboardInterrupt

    explorer.measure = interrupted
    explorer.controls["step_3"].value = ".mT"
    assert (explorer.status.value.startswith("Interrupted"), shown in explorer.view.value) == (True, True)
    explorer.measure = measure
    explorer.controls["step_3"].value = ""
    assert explorer.status.value == ""
