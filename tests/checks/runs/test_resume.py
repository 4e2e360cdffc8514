import itertools
import random
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch._dynamo  # every optimizer imports it, and each check would otherwise do so again
import torch.nn.functional as F
from torch import nn

import kernelscope as ks
from support import alarms, files_in, only_error

STEPS_MADE = 0

GENERATORS = {
    "torch's generator": (torch.get_rng_state, torch.set_rng_state),
    "Python's generator": (random.getstate, random.setstate),
    "NumPy's generator": (numpy.random.get_state, numpy.random.set_state),
}


def batches(count=3):
    return [(torch.randn(6, 8), torch.randn(6, 3)) for _ in range(count)]


def training(*forgotten):
    """A run with every kind of state. It is not seeded, and it keeps logs and a timer that it never saves."""

    def build():
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        average = {name: weight.detach().clone() for name, weight in model.named_parameters()}
        noise = torch.Generator().manual_seed(1)
        log = SimpleNamespace(losses=[], total=torch.zeros(3), started=time.time())

        def step(batch):
            global STEPS_MADE
            STEPS_MADE += 1
            x = batch[0] + random.random() * torch.randn(6, 8, generator=noise)
            loss = F.mse_loss(model(x), batch[1] * numpy.random.rand() + STEPS_MADE)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            for name, weight in model.named_parameters():
                average[name].lerp_(weight.detach(), 0.01)
            log.losses.append((loss.detach(), time.time() - log.started))
            log.total += loss.detach()

        parts = {"model": model, "optimizer.state": optimizer, "scheduler": scheduler, "scaler": scaler}
        parts = {name: (part.state_dict, part.load_state_dict) for name, part in parts.items()} | GENERATORS
        parts["average"], parts["noise"] = (average.copy, average.update), (noise.get_state, noise.set_state)
        parts["STEPS_MADE"] = (lambda: STEPS_MADE, lambda count: globals().update(STEPS_MADE=count))

        def save(folder):
            torch.save({name: get() for name, (get, _) in parts.items() if name not in forgotten}, folder / "state.pt")

        def load(folder):
            for name, state in torch.load(folder / "state.pt", weights_only=False).items():
                parts[name][1](state)

        return step, save, load

    return build


def small(before_step=lambda model: 0, after_save=lambda model: None, after_load=lambda model: None, lr=0.1):
    def build():
        model = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3))
        optimizer = torch.optim.SGD(model.parameters(), lr)

        def step(batch):
            optimizer.zero_grad()
            F.mse_loss(model(batch[0]), batch[1] + before_step(model)).backward()
            optimizer.step()

        def save(folder):
            torch.save(model.state_dict(), folder / "model.pt")
            after_save(model)

        def load(folder):
            model.load_state_dict(torch.load(folder / "model.pt"))
            after_load(model)

        return step, save, load

    return build


def test_a_run_that_saves_all_that_matters_passes_and_leaves_this_process_alone():
    given, before = batches(), torch.get_rng_state()
    result = ks.check_resume(training(), given)
    assert result.ok, result
    assert not result.findings
    assert {row["variant"] for row in result.rows} >= {"resumed after step 1", "resumed after step 2"}
    assert STEPS_MADE == 0
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "forgotten",
    [["scheduler"], ["scaler", "average", "model"], ["optimizer.state", "noise", "STEPS_MADE"], list(GENERATORS)],
    ids=str,
)
def test_what_was_forgotten_is_named_and_nothing_else(forgotten):
    result = ks.check_resume(training(*forgotten), batches(), max_seconds=300)
    assert {finding.data.get("state") for finding in alarms(result)} == set(forgotten), result
    assert not result.ok


@pytest.mark.slow
def test_a_fault_at_one_stopping_point_is_found_and_drawn():
    def counting(model):
        model.seen = getattr(model, "seen", 0) + 1
        return model.seen

    def resets(model):
        model.seen = int(model[1].num_batches_tracked) % 3

    result = ks.check_resume(small(counting, after_load=resets), batches(4))
    assert (only_error(result).data["state"], only_error(result).data["stop"]) == ("model.seen", 3)
    assert [row["step"] for row in result.rows if row["status"] == "wrong"] == [4]
    assert result.plot().axes


def test_a_save_that_changes_the_run_is_found():
    result = ks.check_resume(small(after_save=nn.Module.eval, after_load=nn.Module.eval), batches())
    assert only_error(result).data["why"] == "save changes the run"


def test_an_iterator_that_starts_again_is_a_suspect():
    counter = itertools.count()
    result = ks.check_resume(small(lambda model: next(counter)), batches(2))
    assert "counter" in only_error(result).data["suspects"]


def test_data_that_starts_again_is_named():
    def build():
        step, save, load = small()()
        loader = iter(torch.utils.data.DataLoader(data, batch_size=None))
        return lambda _: step(next(loader)), save, load

    data = batches(2)
    assert only_error(ks.check_resume(build, range(2))).data["why"] == "other data"


def test_a_count_that_a_resumed_run_saves_wrongly_is_found():
    def build():
        counts = SimpleNamespace(before=0, here=0)
        step, save, load = small(lambda model: counts.before + counts.here)()

        def counting(batch):
            counts.here += 1
            step(batch)

        def saving(folder):
            save(folder)
            (folder / "count").write_text(str(counts.here))

        def loading(folder):
            load(folder)
            counts.before = int((folder / "count").read_text())

        return counting, saving, loading

    assert only_error(ks.check_resume(build, batches())).data["why"] == "second resume"


def test_an_optimizer_that_load_leaves_with_the_old_weights_is_named():
    build = small(after_load=lambda model: model.load_state_dict(model.state_dict(), assign=True))
    finding = only_error(ks.check_resume(build, batches(2)))
    assert (finding.data["why"], finding.data["state"]) == ("other weights", "optimizer")


def test_a_load_that_raises_is_a_finding():
    assert only_error(ks.check_resume(small(after_load=lambda model: 1 / 0), batches(2))).kind == "raises"


@pytest.mark.parametrize(
    ("build", "code"),
    [(small(lr=0), "no values"), (small(lambda model: random.SystemRandom().random()), "does not repeat")],
)
def test_a_run_that_proves_nothing_does_not_pass(build, code):
    result = ks.check_resume(build, batches(2))
    assert (result.exit_status, result.untested[0].code) == (3, code)


def test_the_users_own_checkpoints_are_never_touched(tmp_path):
    def rotate(model):
        Path("older.pt").unlink(missing_ok=True)
        torch.save(model.state_dict(), "last.pt")

    for name in ("older.pt", "last.pt"):
        Path(name).write_text("mine")
    before = files_in(tmp_path)
    assert ks.check_resume(small(after_save=rotate), batches(2)).ok
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(
    ("build", "given", "message"),
    [
        (nn.Linear(2, 2), [1, 2], "build must be a function"),
        (lambda: print, [1, 2], r"must return three functions.*returned a builtin"),
        (lambda: (print, print, print), [1, 2], "save wrote nothing"),
        (lambda: (sys.intern, print, print), [1, 2], "in step 1. TypeError"),
        (small(), torch.ones(4, 2), "one batch for each step, not a Tensor"),
        (small(), [1], "holds 1"),
        (small(), itertools.count(), "holds more"),
    ],
)
def test_bad_input_is_named(build, given, message):
    with pytest.raises(ks.KernelscopeError, match=message):
        ks.check_resume(build, given)
