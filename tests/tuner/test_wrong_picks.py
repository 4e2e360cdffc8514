"""A search changes nothing of the user's, and no pick changes the answer or outlives what it depends on."""

import ctypes
import functools
import runpy
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.measure.memory import peak_memory
from kernelscope.tuner import ChunkSizeTuner, chunk_layer
from support import kinds

HERE = Path(__file__).parent
picked = SimpleNamespace(**runpy.run_path(str(HERE / "picked.py")))
healthy, mixing, Search = picked.healthy, picked.mixing, picked.Search

KIB = 2**10


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELSCOPE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/picks/v1"


@pytest.mark.parametrize(
    "search", [ks.tune_chunks, ChunkSizeTuner().tune_chunk_size], ids=["tune_chunks", "ChunkSizeTuner"]
)
@torch.no_grad()
def test_a_search_changes_no_weight_file_or_hidden_tensor(search):
    codes, hidden = nn.Parameter(randn(16, 8), requires_grad=False), functools.cache(lambda: torch.zeros(1))

    def quantise(x, chunk_size):
        nearest = torch.cat([torch.cdist(part, codes).argmin(1) for part in x.split(chunk_size)])
        codes.data.mul_(0.9).index_add_(0, nearest, x, alpha=0.001)
        hidden().add_(1)
        Path("log").write_text("ran")
        return nearest

    before = codes.clone(), hidden().clone()
    search(quantise, (randn(128, 8),))
    assert (codes.equal(before[0]), hidden().equal(before[1]), Path("log").exists()) == (True, True, False)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tuner = nn.Linear(8, 8), nn.Linear(8, 8), ChunkSizeTuner(budget="1MiB")

    def block(self, x, chunk_size):
        return torch.cat([self.second(part) for part in x.split(chunk_size)])

    def forward(self, x):
        return self.tuner.run(self.block, (self.first(x),))


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, functools.partial(torch.autocast, "cpu")]
)
def test_the_drop_in_tunes_once_inside_a_forward_pass(mode):
    model, x = Stack(), randn(40, 8)
    with mode(), warnings.catch_warnings(action="error"):
        output, trace = model(x), model.tuner.trace
        torch.testing.assert_close(output, model.second(model.first(x)))
        model(x)
    assert trace is model.tuner.trace != []


@pytest.mark.slow
def test_a_model_with_a_tuner_can_be_checked():
    assert ks.check(Stack().eval(), (randn(40, 8),), only="repeat").ok


@pytest.mark.slow
@pytest.mark.usefixtures("no_forks")
@torch.no_grad()
def test_a_search_works_where_every_worker_is_a_fresh_process():
    model, x = Stack(), randn(40, 8)
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(model(x), model.second(model.first(x)))


def test_a_crash_ends_the_search_and_not_the_program():
    with pytest.raises(ks.KernelscopeError, match="SIGSEGV") as caught:
        ks.tune_chunks(lambda x, chunk_size: chunk_size > 1 and ctypes.string_at(0), (randn(4),))
    assert caught.value.trace[-1].outcome == "error"


def drops_the_rest(x, chunk_size):
    output = x.clone()
    for start in range(0, len(x) - chunk_size + 1, chunk_size):
        output[start : start + chunk_size] *= 2
    return output


def mean_of_means(x, chunk_size):
    return torch.stack([part.mean(0) for part in x.split(chunk_size)]).mean(0)


@pytest.mark.usefixtures("in_process")
class TestAnswers:
    @pytest.mark.parametrize("options", [{}, {"budget": "1MiB"}, {"objective": "fastest"}])
    @pytest.mark.parametrize(("fn", "maximum"), [(mixing, 64), (drops_the_rest, 32), (mean_of_means, 32)])
    def test_a_size_that_changes_the_answer_is_not_used_or_cached(self, fn, maximum, options, folder):
        """Sizes 16, 31 and 32 all leave 8 of the 1,000 rows over."""
        tuner, x = ChunkSizeTuner(maximum, cache="model", **options), randn(1000, 8)
        for _ in range(2):
            with pytest.raises(ks.KernelscopeError, match="depends on its chunk size"):
                tuner.tune_chunk_size(fn, (x,), min_chunk_size=16)
        assert not folder.exists()

    def test_a_size_beyond_the_rows_is_no_reference_if_it_skips_them(self):
        result = ks.tune_chunks(drops_the_rest, (randn(100, 8),), objective="largest")
        assert (result.chunk_size, kinds(result), result.ok) == (None, ["wrong"], False)
        assert result.plot()

    @pytest.mark.parametrize(
        "fn", [mixing, lambda x, chunk_size: chunk_layer(lambda x: x.softmax(0), {"x": x}, chunk_size, 1)]
    )
    def test_the_size_that_holds_every_row_is_the_only_pick_when_sizes_disagree(self, fn):
        result = ks.tune_chunks(fn, (x := randn(100, 8),), objective="largest", budget="1GiB")
        assert (kinds(result), fn(x, result.chunk_size).equal(fn(x, 100))) == (["wrong"], True)

    def test_a_pick_that_is_right_only_because_it_divides_the_rows_is_an_error(self):
        result = ks.tune_chunks(drops_the_rest, (x := randn(256, 8),), max_chunk_size=64)
        assert (kinds(result), result.ok) == (["wrong"], False)
        assert drops_the_rest(x, result.chunk_size).equal(x * 2)

    def test_a_function_may_refuse_a_size_that_is_no_candidate(self):
        result = ks.tune_chunks(lambda x, chunk_size: x.view(-1, chunk_size).exp().flatten(), (randn(1024),))
        assert (result.findings, result.details["why_not_judged"]) == ([], "")

    def test_a_function_may_keep_its_last_chunk(self):
        state = SimpleNamespace(last=None)

        def doubled(x, chunk_size):
            state.last = x[-chunk_size:] * 2
            return x * 2

        assert ks.tune_chunks(doubled, (randn(64, 8),), max_chunk_size=16).findings == []

    def test_a_pick_from_a_warm_up_on_zeros_is_judged_on_real_values(self):
        tuner = ChunkSizeTuner(16)
        with pytest.warns(UserWarning, match="not checked"):
            tuner.run(mixing, (torch.zeros(64, 8),))
        with pytest.raises(ks.KernelscopeError):
            tuner.run(mixing, (randn(64, 8),))


BANK = None


def _scores(part):
    return part @ BANK.T


def in_a_global():
    def grow(rows):
        globals()["BANK"] = randn(rows, 8)

    return lambda x, chunk_size: torch.cat([_scores(part).amax(1) for part in x.split(chunk_size)]), grow


def in_a_closure():
    bank = None

    def grow(rows):
        nonlocal bank
        bank = randn(rows, 8)

    return lambda x, chunk_size: torch.cat([(part @ bank.T).amax(1) for part in x.split(chunk_size)]), grow


def in_a_class():
    class Shared:
        bank = None

    def search(x, chunk_size):
        return torch.cat([(part @ Shared.bank.T).amax(1) for part in x.split(chunk_size)])

    return search, lambda rows: setattr(Shared, "bank", randn(rows, 8))


def in_an_attribute():
    search = Search()
    return search, lambda rows: setattr(search, "bank", randn(rows, 8))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.repeats, self.calls = nn.Sequential(nn.Linear(8, 64, bias=False)), 1, 0

    def forward(self, x, chunk_size):
        self.calls += 1
        return torch.cat([self.layers(part).repeat(1, self.repeats).amax(1) for part in x.split(chunk_size)])


def in_a_replaced_layer():
    return (head := Head()), lambda rows: head.layers.__setitem__(0, nn.Linear(8, rows))


def in_a_weights_data():
    return (head := Head()).forward, lambda rows: setattr(head.layers[0].weight, "data", randn(rows, 8))


def in_a_setting():
    return functools.partial(head := Head()), lambda rows: setattr(head, "repeats", rows // 64)


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(
    "holding",
    [in_a_global, in_a_closure, in_a_class, in_an_attribute, in_a_replaced_layer, in_a_weights_data, in_a_setting],
)
@torch.no_grad()
def test_a_pick_lasts_until_what_the_function_holds_has_grown(holding):
    (fn, grow), x, tuner = holding(), randn(256, 8), ChunkSizeTuner(budget="300KiB", cache="model")
    grow(64)
    tuner.run(fn, (x,))
    trace = tuner.trace
    tuner.run(fn, (x,))
    assert tuner.trace is trace
    grow(4096)
    for each in (tuner, ChunkSizeTuner(budget="300KiB", cache="model")):
        size = each.tune_chunk_size(fn, (x,))
        with peak_memory() as usage:
            fn(x, chunk_size=size)
        assert usage.peak <= 300 * KIB


@pytest.mark.usefixtures("in_process")
def test_picks_of_the_last_release_are_used_if_they_are_right_and_still_fit(folder, monkeypatch):
    picked.name_the_machine(monkeypatch.setattr)
    shutil.copytree(HERE / "saved", folder.parent)
    tuner, x = picked.tuner(), randn(512, 8)
    assert [tuner.tune_chunk_size(fn, (x,)) for fn in (healthy, Search())] == [64, 128]
    assert tuner.trace == []
    with pytest.raises(ks.KernelscopeError, match="depends on its chunk size"):
        tuner.tune_chunk_size(mixing, (x,))
    tuner.tune_chunk_size(search := Search(), (x,))
    search.bank = randn(4096, 8)
    assert tuner.tune_chunk_size(search, (x,)) == 16  # a row's product takes 16 KiB
