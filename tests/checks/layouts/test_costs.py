import pytest
import torch

import kernelscope as ks
from support import fake_machine


def findings(fn, x):
    result = ks.check_layouts(fn, (x,))
    assert result.plot()._repr_png_()
    return {(finding.kind, finding.severity): finding for finding in result.findings}


@pytest.mark.parametrize("passed_slow", [True, False])
def test_a_slow_layout_is_a_warning_only_if_it_was_passed(monkeypatch, passed_slow):
    clock = fake_machine(monkeypatch)

    def columns_first(x):
        clock.spend(1e-3 if x.stride(0) == 1 else 4e-3)
        return x + 1

    x = torch.arange(12).view(3, 4)
    found = findings(columns_first, x if passed_slow else x.T)
    assert set(found) == {("slow_layout", "note"), *[("slow_layout", "warning")] * passed_slow}
    shown = found["slow_layout", "warning" if passed_slow else "note"].data
    assert (shown["layout"], shown["fastest"], shown["converting_pays"]) == ("contiguous", "transposed", True)
    assert shown["ratio"] == pytest.approx(4, rel=0.1)


@pytest.mark.slow
def test_a_copy_and_a_lost_format_are_named_and_a_copy_in_every_layout_is_not(monkeypatch):
    clock = fake_machine(monkeypatch)
    image = torch.arange(3 * 200 * 200, dtype=torch.int32).view(1, 3, 200, 200)

    def flattening(x):
        clock.spend(5e-4 if x.is_contiguous() else 6.5e-4)
        return x.flatten().view(x.shape).clone()

    assert set(findings(flattening, image)) == {("hidden_copy", "note"), ("format_lost", "note")}
    found = findings(flattening, image.contiguous(memory_format=torch.channels_last))
    assert found["hidden_copy", "warning"].data["bytes"] == 4 * image.numel()
    assert list(found["hidden_copy", "warning"].data["ops"]) == ["aten::flatten"]
    assert found["format_lost", "warning"].data["layouts"] == ["channels_last", "unsqueezed"]
    assert findings(lambda x: clock.spend(5e-3) or x.clone(), image) == {}


def test_the_repro_of_a_cost_times_both_layouts_and_leaves_the_call_as_it_was(monkeypatch, capsys):
    clock, calls = fake_machine(monkeypatch), torch.zeros(())

    def columns_first(x):
        clock.spend(1e-3 if x.stride(0) == 1 else 4e-3)
        print("given", x.stride())
        calls.add_(1)
        return x + 1

    x = torch.arange(12).view(3, 4)
    repro = findings(columns_first, x)["slow_layout", "warning"].repro
    capsys.readouterr()
    exec(repro, {"fn": columns_first, "args": (x,), "kwargs": {}})
    strides = {line for line in capsys.readouterr().out.splitlines() if line.startswith("given")}
    assert strides == {"given (4, 1)", "given (1, 3)"}
    assert (x.stride(), calls) == ((4, 1), 0)
