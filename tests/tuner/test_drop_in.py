import copy
import json
import pickle
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.measure.memory import peak_memory
from kernelscope.tuner import ChunkSizeTuner
from support import ROOT, eventually, peak_of

pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSCOPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/picks/v1"


class Device:
    limit, calls = 100, 0


@pytest.fixture(autouse=True)
def _empty_device():
    Device.limit, Device.calls = 100, 0


def layer(x, scale=1, *, chunk_size):
    Device.calls += 1
    if chunk_size > Device.limit:
        raise torch.OutOfMemoryError
    return x * scale


def searched(tuner, fn, *args, maximum=1024):
    before = Device.calls
    tuner.tune_chunk_size(fn, args, maximum)
    return Device.calls > before


def test_each_kind_of_call_is_searched_once():
    tuner, x = ChunkSizeTuner(), torch.ones(4, 4)
    calls = [(layer, x), (layer, x[:2]), (layer, x.T), (layer, x.double()), (layer, x, 2), (layer, x, 0.5)]
    calls += [(partial(layer, scale=x), x), (partial(layer, scale=x[0]), x), (lambda x, **k: layer(x, **k), x)]
    assert all(searched(tuner, *call) for call in calls)
    assert not any(searched(tuner, *call) for call in calls)
    assert not searched(tuner, layer, torch.rand(4, 4))
    assert tuner.tune_chunk_size(layer, (x,), 48) == 48
    torch.set_num_threads(1)
    assert searched(tuner, layer, x)


class Block(torch.nn.Linear):
    def forward(self, x, mask=None, *, chunk_size):
        return layer(x, chunk_size=chunk_size)


def test_wrappers_made_anew_for_each_call_find_their_pick_and_other_modules_do_not():
    def wrapped(block):
        def clearing(inner, *args, **kwargs):
            return inner(*args, **kwargs)

        return partial(clearing, partial(block, mask=torch.rand(3)))

    tuner, block, x = ChunkSizeTuner(), Block(2, 2), torch.ones(3)
    assert [searched(tuner, wrapped(one), x) for one in (block, block, Block(2, 9))] == [True, False, True]
    assert [searched(tuner, block.forward, x) for _ in range(2)] == [True, False]
    for twin in (copy.deepcopy(tuner), pickle.loads(pickle.dumps(tuner))):
        assert not searched(twin, wrapped(block), x)


def test_probes_run_without_gradients_and_a_shape_bug_is_no_lack_of_memory():
    def fn(x, chunk_size):
        assert not torch.is_grad_enabled()
        return x @ x

    tuner = ChunkSizeTuner()
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        tuner.tune_chunk_size(fn, (torch.ones(2, 3),), 64)
    assert [(probe.size, probe.outcome) for probe in tuner.trace] == [(64, "error")]


def test_a_budget_applies_and_an_all_zero_output_is_warned_of():
    with pytest.warns(UserWarning, match="nothing but zeros"):
        size = ChunkSizeTuner(budget="40KiB").tune_chunk_size(
            lambda chunk_size: torch.zeros(chunk_size, 256)[0], (), 1024
        )
    assert size == 32


@pytest.mark.filterwarnings("ignore:Size .* was not checked")
def test_a_pick_that_runs_out_steps_down_and_is_remembered():
    x = torch.ones(2)
    assert ChunkSizeTuner(cache="model").run(layer, (x,), {"scale": 3}).tolist() == [3, 3]
    Device.limit, Device.calls = 20, 0
    assert ChunkSizeTuner(cache="model").run(layer, (x,), {"scale": 3}).tolist() == [3, 3]
    Device.calls = 0
    ChunkSizeTuner(cache="model").run(layer, (x,), {"scale": 3})
    assert Device.calls == 1
    Device.limit = 0
    with pytest.raises(torch.OutOfMemoryError):
        ChunkSizeTuner(cache="model").run(layer, (x,), {"scale": 3})


@pytest.mark.parametrize("inference", [False, True])
def test_a_call_that_wrote_to_its_arguments_is_not_retried(inference):
    def in_place(x, chunk_size):
        return layer(x.add_(1), chunk_size=chunk_size)

    with torch.inference_mode(inference), torch.no_grad():
        tuner, x = ChunkSizeTuner(), torch.zeros(1)
        tuner.run(in_place, (x,))
        Device.limit = 40
        with pytest.raises(torch.OutOfMemoryError, match="Not retried"):
            tuner.run(in_place, (x,))
        assert (x.item(), tuner.tune_chunk_size(in_place, (x,), 1024)) == (2, 32)


def test_a_named_cache_keeps_budgets_objectives_and_names_apart(folder):
    options = [{}, {"budget": "1MiB"}, {"budget": "2MiB"}, {"objective": "fastest"}, {"cache": "other"}]
    for expected in (True, False):
        for given in options:
            assert searched(ChunkSizeTuner(**{"cache": "model", **given}), layer, torch.ones(2)) == expected
    (entry,) = (folder / "other").iterdir()
    assert json.loads(entry.read_text()) == {
        "format": "kernelscope.pick",
        "format_version": 1,
        "function": "layer",
        "chunk_size": 64,
        "writes_arguments": False,
    }


class Model:
    def __call__(self, x, scale, *, chunk_size):
        return layer(x, chunk_size=chunk_size)


def test_picks_of_each_format_version_are_found(folder, monkeypatch):
    """A pick's file is named after its key, so this fails if calls come to be described in another way."""
    monkeypatch.setattr("kernelscope.measure.machine.cpu_name", lambda: "a CPU")
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    shutil.copytree(Path(__file__).with_name("saved"), folder.parent)
    model = Model()
    model.width, model.inner = 8, torch.nn.Identity
    tuner = ChunkSizeTuner(cache="model", budget="1MiB")
    Device.limit = 1000
    assert (tuner.tune_chunk_size(partial(model, scale=0.5), (torch.ones(2, 3).mT,)), tuner.trace) == (64, [])
    assert not searched(ChunkSizeTuner(cache="model", budget="1MiB"), partial(model, scale=0.5), torch.ones(2, 3).mT)


@pytest.mark.parametrize("damage", [lambda text: text[:20], lambda text: "[]", lambda text: text.replace("64", "-1")])
def test_a_damaged_entry_is_searched_again(folder, damage):
    searched(ChunkSizeTuner(cache="model"), layer, 1)
    (entry,) = (folder / "model").iterdir()
    entry.write_text(damage(entry.read_text()))
    assert [searched(ChunkSizeTuner(cache="model"), layer, 1) for _ in range(2)] == [True, False]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "cache").write_text("mine")
    with pytest.warns(UserWarning, match="memory only"):
        assert ChunkSizeTuner(cache="model").tune_chunk_size(layer, (1,), 1024) == 64
    assert (tmp_path / "cache").read_text() == "mine"


@pytest.mark.parametrize("name", ["", "../up", "a/b", 3])
def test_a_cache_name_is_no_path(name):
    with pytest.raises(ks.KernelscopeError, match="cache takes a name"):
        ChunkSizeTuner(cache=name)


FUNCTION = "def fn(n, chunk_size): return n + 1"
WRITER = f"""
import itertools, kernelscope as ks
{FUNCTION}
tuner = ks.tuner.ChunkSizeTuner(cache="shared")
for n in itertools.count():
    tuner.tune_chunk_size(fn, (n,), 8)
"""


@pytest.mark.slow
def test_writers_that_race_and_are_killed_leave_whole_picks_for_the_next_process(folder):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER]) for _ in range(2)]
    try:
        assert eventually(lambda: len(list(folder.glob("shared/*.json"))) > 300)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert {json.loads(entry.read_text())["chunk_size"] for entry in folder.glob("shared/*.json")} == {8}
    tuner, namespace = ChunkSizeTuner(cache="shared"), {}
    exec(FUNCTION, namespace)
    assert {tuner.tune_chunk_size(namespace["fn"], (n,), 8) for n in range(300)} == {8}
    assert tuner.trace == []


@pytest.mark.parametrize(
    ("constructor", "positional", "keywords", "limit", "expected"),
    [
        ((), (256,), {}, 1000, 256),  # OpenFold3 today
        ((512,), (), {"min_chunk_size": 4}, 1000, 512),  # ESMFold
        ((512,), (4,), {}, 100, 64),
        ((512,), (24,), {}, 30, 24),
        ((512,), (600,), {}, 0, 600),
        ((), (), {"min_chunk_size": 4, "max_chunk_size": 2048}, 5000, 2048),  # earlier OpenFold3
        ((), (4, 32), {}, 100, 32),
        ((512,), (), {"max_chunk_size": 16}, 100, 16),
    ],
)
@pytest.mark.filterwarnings("ignore:Size .* was not checked")
def test_each_familys_arguments_mean_what_they_do_there(constructor, positional, keywords, limit, expected):
    Device.limit = limit
    assert ChunkSizeTuner(*constructor).tune_chunk_size(layer, (torch.ones(3),), *positional, **keywords) == expected


@pytest.mark.parametrize("options", [{}, {"budget": "1MiB"}, {"objective": "fastest"}])
@pytest.mark.parametrize("minimum", [3, 8, 24])
def test_no_size_below_the_minimum_is_run(options, minimum):
    def through_chunk_layer(x, chunk_size):
        return ks.tuner.chunk_layer(torch.exp, {"input": layer(x, chunk_size=chunk_size)}, chunk_size, 1)

    for fn in (layer, through_chunk_layer):
        tuner = ChunkSizeTuner(**options)
        assert minimum <= tuner.tune_chunk_size(fn, (torch.ones(500, 2),), min_chunk_size=minimum) <= Device.limit
        assert min(probe.size for probe in tuner.trace) >= minimum


def test_a_minimum_that_does_not_fit_is_said_not_to():
    with pytest.raises(ks.tuner.NothingFitsError, match="size 128 already ran out"):
        ChunkSizeTuner().tune_chunk_size(layer, (torch.ones(3),), min_chunk_size=128)


@pytest.mark.filterwarnings("ignore:Size .* was not checked")
def test_a_pick_is_not_reused_under_another_minimum():
    tuner = ChunkSizeTuner()
    assert [tuner.tune_chunk_size(layer, (torch.ones(3),), min_chunk_size=size) for size in (4, 96)] == [64, 96]


def recipe(name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tuner.md").read_text(), re.DOTALL)
    exec(next(block for block in blocks if block.startswith(f"def {name}")), names := {"ks": ks})
    return names[name]


def test_the_recipe_for_esmfold_lowers_the_peak_and_keeps_the_answer():
    from transformers.models.esm.configuration_esm import TrunkConfig
    from transformers.models.esm.modeling_esmfold import EsmFoldingTrunk

    config = TrunkConfig(num_blocks=1, sequence_state_dim=32, pairwise_state_dim=16, pairwise_head_width=4)
    trunk, states = EsmFoldingTrunk(config).eval(), (torch.randn(1, 64, 32), torch.randn(1, 64, 64, 16))
    for weight in trunk.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    with torch.no_grad():
        with peak_memory() as whole:
            expected = trunk.blocks[0](*states)
        size = recipe("tune_esmfold")(trunk, *states, budget=whole.peak // 2)
        with peak_memory() as chunked:
            output = trunk.blocks[0](*states, chunk_size=trunk.chunk_size)
    assert 4 <= size == trunk.chunk_size < 64
    assert chunked.peak <= whole.peak // 2
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)


def test_the_recipe_for_openfold3_replaces_each_tuner_that_is_in_use():
    stacks = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    stacks[0].chunk_size_tuner, stacks[1].chunk_size_tuner = object(), None
    recipe("use_kernelscopes_tuner")(stacks)
    call = {"representative_fn": layer, "args": (torch.ones(3),), "min_chunk_size": 4, "max_chunk_size": 512}
    assert (stacks[0].chunk_size_tuner.tune_chunk_size(**call), stacks[1].chunk_size_tuner) == (64, None)


class Gated(torch.nn.Module):
    """Its rows mix once its gate has left 0. Its memory grows with `scale`, `filled` and `level`."""

    def __init__(self):
        super().__init__()
        self.gate, self.layer = torch.nn.Parameter(torch.zeros(1)), torch.nn.Identity()
        self.scale, self.filled = 1.0, 256
        self.register_buffer("level", torch.tensor(1))

    def fill(self, count):
        self.filled += count

    def forward(self, x, chunk_size):
        width = int(self.scale * self.filled * self.level)
        parts = (self.layer(part.repeat(1, width)).sin().sum(1) for part in x.split(chunk_size))
        return torch.cat([part + self.gate * part.mean() for part in parts])


@torch.no_grad()
@pytest.mark.parametrize(
    "grow",
    [
        lambda model: setattr(model, "scale", 8.0),
        lambda model: model.fill(7 * 256),
        lambda model: model.level.fill_(8),
        lambda model: model.layer.register_forward_hook(lambda module, args, output: output.repeat(1, 8)),
    ],
    ids=["a float", "a count", "a buffer", "a hook"],
)
def test_a_pick_is_dropped_when_the_call_has_grown(grow):
    model, x, tuner = Gated(), torch.randn(300, 1), ks.tuner.ChunkSizeTuner(budget="300KiB")
    before = tuner.tune_chunk_size(model, (x,))
    grow(model)
    assert peak_of(model, x, tuner.tune_chunk_size(model, (x,))) <= 300 * 1024 < peak_of(model, x, before)


@torch.no_grad()
def test_what_a_gate_of_zero_or_a_mask_of_ones_hides_is_not_passed_on_to_later_calls():
    model, x, tuner = Gated(), torch.randn(300, 1), ks.tuner.ChunkSizeTuner(budget="300KiB", max_chunk_size=64)
    tuner.run(model, (x,))
    model.gate.fill_(1)
    with pytest.raises(ks.KernelscopeError, match="depends on its chunk size"):
        tuner.run(model, (x,))

    def masked(x, mask, chunk_size):
        return torch.cat([part * mask[: len(part)] for part in x.split(chunk_size)])

    with pytest.raises(ks.KernelscopeError, match="depends on its chunk size"):
        tuner.run(masked, (x[:, 0], torch.ones(300)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "around",
    [
        lambda run, x: torch.utils.checkpoint.checkpoint(run, x, use_reentrant=False),
        lambda run, x: torch.compile(run, backend="eager")(x),
    ],
    ids=["a checkpoint", "torch.compile"],
)
def test_a_search_can_start_inside(around):
    def sines(x, chunk_size):
        return torch.cat([part.sin() for part in x.split(chunk_size)])

    x, tuner = torch.randn(100, requires_grad=True), ks.tuner.ChunkSizeTuner(max_chunk_size=16)
    around(lambda x: tuner.run(sines, (x,)), x).sum().backward()
    torch.testing.assert_close(x.grad, x.detach().cos())
