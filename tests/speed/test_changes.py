"""Models whose time on a fake clock depends on what the changes change."""

import time

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.calls.call import Call
from kernelscope.engine.examination import allowance_of, examine
from kernelscope.measure import race
from kernelscope.speed.op_timing import time_ops
from kernelscope.speed.ranking import try_changes
from kernelscope.speed.trace import traced
from support import fake_machine, kinds


def tried(model, x, faults=()):
    def work(examination):
        return [try_changes(examination, traced(examination)[1], chunk_size=None, faults=faults)]

    (result,) = examine(Call(model, (x,), {}), "m", allowance_of(300), work, investigation="try_changes")
    return result, {row["change"]: row for row in result.rows}


class Convolution(nn.Conv2d):
    """Twice as fast with input and weight both channels_last, and slower with only one."""

    def __init__(self, clock, error=0):
        super().__init__(4, 4, 3)
        self.spend, self.error = clock.spend, error

    def forward(self, x):
        converted = (not x.is_contiguous()) + (not self.weight.is_contiguous())
        self.spend((2e-3, 2.5e-3, 1e-3)[converted])
        return super().forward(x) + self.error * converted


def test_changes_that_pay_only_together_are_recommended_together_and_their_lines_run(monkeypatch):
    model, x = Convolution(fake_machine(monkeypatch)), randn(2, 4, 8, 8)
    result, rows = tried(model, x)
    best = result.rows[0]
    assert [name for name, row in rows.items() if row["recommended"]] == ["channels_last input + channels_last weights"]
    assert best["low"] < 0.5 < best["high"]
    assert best["difference"] < 1e-5
    assert [rows[name]["outcome"] for name in ("channels_last input", "channels_last weights")] == ["slower"] * 2
    assert (kinds(result), model.weight.is_contiguous()) == (["slow_layout"], True)
    exec(best["line"], pasted := {"model": model, "x": x, "torch": torch})
    assert all(t.is_contiguous(memory_format=torch.channels_last) for t in (pasted["x"], model.weight))
    assert result.plot()._repr_png_()


def test_a_race_spoiled_by_a_moment_of_busy_cores_is_run_again(monkeypatch, tmp_path):
    def busy_every_third_time(threads):
        asked = len(list(tmp_path.glob("asked*")))  # races run in other processes
        (tmp_path / f"asked{asked}").touch()
        return asked % 3 != 0

    monkeypatch.setattr(race, "cores_are_free", busy_every_third_time)
    result, _ = tried(Convolution(fake_machine(monkeypatch)), randn(2, 4, 8, 8))
    assert (result.rows[0]["recommended"], result.untested) == (True, [])


def test_a_faster_change_that_alters_the_result_is_not_recommended(monkeypatch):
    result, _ = tried(Convolution(fake_machine(monkeypatch), error=1), randn(2, 4, 8, 8))
    assert result.rows[0]["outcome"].startswith("faster, but the result differs")
    assert (result.findings, result.table["recommended"].any()) == ([], False)


def test_a_layout_with_a_known_error_is_not_recommended(monkeypatch):
    data = {"layouts": ["channels_last"]}
    fault = ks.Finding(kind="wrong", severity="error", key="k", summary="", advice="", data=data)
    result, _ = tried(Convolution(fake_machine(monkeypatch)), randn(2, 4, 8, 8), [fault])
    assert result.rows[0]["outcome"] == "faster, but an error was found with channels_last tensors"


class Tied(nn.Module):
    def __init__(self, clock):
        super().__init__()
        self.spend, self.embed, self.head = clock.spend, nn.Embedding(2048, 256), nn.Linear(256, 2048, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        self.spend(3e-3 if self.head.weight.is_contiguous() else 2e-3)
        return self.head(self.embed(tokens))


def test_untying_a_weight_to_transpose_it_costs_its_bytes(monkeypatch):
    _, rows = tried(Tied(fake_machine(monkeypatch)), torch.arange(64))
    copy, tied = rows["transposed copy of head.weight"], rows["transposed storage of head.weight, still tied"]
    assert (copy["weight_bytes"], tied["weight_bytes"]) == (2048 * 256 * 4, 0)
    assert copy["gain"] == pytest.approx(1.5, rel=0.08)


@pytest.mark.parametrize("control_scales", [True, False])
def test_fewer_threads_are_recommended_only_when_the_cores_were_free(monkeypatch, control_scales):
    clock = fake_machine(monkeypatch, control_scales=control_scales)
    result, rows = tried(lambda x: (clock.spend(1e-3 * torch.get_num_threads()), x.exp())[1], randn(8))
    assert kinds(result) == ["threads_hurt"] * control_scales
    assert rows["1 thread"]["recommended"] == control_scales


def test_a_faster_change_that_keeps_the_loss_and_spoils_the_gradients_is_not_recommended(monkeypatch):
    model = Convolution(fake_machine(monkeypatch))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        output = model(x)
        output.register_hook(lambda gradient: gradient if output.is_contiguous() else gradient.flip(1))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    result, _ = tried(step, randn(2, 4, 8, 8))
    assert result.rows[0]["outcome"].startswith("faster, but the result differs: model.")
    assert not result.table["recommended"].any()


def test_the_op_that_is_slow_in_its_layout_is_named(monkeypatch):
    clock = fake_machine(monkeypatch)

    @torch.library.custom_op("planted::picky", mutates_args=())
    def picky(x: torch.Tensor) -> torch.Tensor:
        clock.spend(3e-3 if x.is_contiguous() else 1e-3)
        time.sleep(3e-3)  # the trace, which sets how long it is raced, goes by the real clock
        return x.clone()

    def work(examination):
        return [time_ops(traced(examination)[1], examination)]

    call = Call(lambda x: picky(x).view(-1), (randn(2, 4, 8, 8),), {})
    (result,) = examine(call, "m", allowance_of(300), work, investigation="time_ops")
    (finding,) = result.findings
    assert (finding.kind, finding.data["layout"], "picky" in finding.data["op"]) == (
        "slow_layout",
        "channels_last",
        True,
    )
    assert finding.data["ratio"] == pytest.approx(1 / 3, rel=0.1)
