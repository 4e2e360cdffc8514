"""Data that a call merely holds costs nothing, and what it writes is put back in the worker alone."""

import gc
import importlib.util
import os
import tracemalloc
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import numpy
import psutil
import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.call import state, subject
from kernelscope.call.call import Call
from kernelscope.call.subject import Subject
from kernelscope.call.walk import is_the_users, walk
from kernelscope.engine.examination import allowance_of, examine
from kernelscope.worker.processes import isolate
from support import kinds, python, scrambles

LARGE = 2**25  # floats, of 128 MiB


def own_bytes():
    return psutil.Process().memory_full_info().uss


def anonymous_bytes():
    return sum(each.anonymous for each in psutil.Process().memory_maps())


def behavior_of(fn, x):
    """What the first run in a worker shows."""

    def work(begun):
        return [begun.result("check", "", decided=True, details={"behavior": begun.subject.behavior})]

    return examine(Call(fn, (x,), {}), "call", allowance_of(60), work, investigation="check")[0].details["behavior"]


def test_data_of_which_it_takes_a_slice_makes_a_call_large():
    data = torch.empty(2**16, 2**10, dtype=torch.uint8)
    assert Subject.of(Call(lambda x: x * data[3, :4], (randn(3, 4),), {})).is_large


def layouts(fn):
    return ks.check(fn, (randn(3, 4),), only="layouts")


@pytest.mark.slow
@pytest.mark.parametrize("make", [lambda: numpy.ones(LARGE, numpy.float32), lambda: torch.ones(LARGE).share_memory_()])
def test_no_run_has_a_copy_of_large_data_that_it_only_holds(make, forks):
    gc.collect()  # or what earlier tests left would raise the limit
    data, limit = make(), isolate(anonymous_bytes, timeout=60).value + 3 * LARGE

    def call(x):
        assert (anonymous_bytes() < limit, len(data)) == (True, LARGE)
        return x + 1

    result = layouts(call)
    assert (result.ok, result.findings) == (True, [])


def test_the_first_run_of_a_model_borrows_its_weights(forks):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(12))).requires_grad_(False)
    limit = isolate(own_bytes, timeout=60).value + sum(each.nbytes for each in model.parameters()) // 2

    def call(x):
        assert own_bytes() < limit
        return model(x)

    behavior = behavior_of(call, randn(1, 2048))
    assert (behavior.written, behavior.error) == (frozenset(), "")


def test_the_users_process_copies_no_array_and_looks_into_no_dataset():
    array, records = numpy.ones(LARGE, numpy.float32), [{"features": [i]} for i in range(100_000)]
    tracemalloc.start()
    walked = Subject.walked(Call(lambda: (array, records), (), {}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (peak < 2**20, len(walked.reached.nodes)) == (True, 3)


@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_one_value_written_to_large_data_is_seen_and_put_back(kind, monkeypatch, forks):
    monkeypatch.setattr(state, "SMALL_ARRAYS_BYTES", 0)
    monkeypatch.setattr(subject, "SMALL_TENSORS_BYTES", 0)
    data = numpy.zeros(20_000, numpy.float32) if kind == "array" else torch.zeros(20_000)

    def call(x):
        unseen = numpy.asarray(data)  # no op writes to it
        assert not unseen[9000]
        unseen[9000] = 1 + scrambles(x.detach()).flatten()[1].abs().item()
        return x + 1

    assert (len(behavior_of(call, randn(3, 4)).never_borrowed), data.any()) == (1, False)
    assert kind == "tensor" or kinds(layouts(call)) == ["wrong"]


def test_a_written_array_that_is_too_large_to_save_is_listed(monkeypatch, forks):
    monkeypatch.setattr(state, "SMALL_ARRAYS_BYTES", 0)
    monkeypatch.setattr(state, "MAX_SAVED_BYTES", 0)
    store = numpy.zeros(4)
    result = layouts(lambda x: (store.fill(1), x + 1)[1])
    assert ([item.essential for item in result.untested], store.any()) == ([False], False)


def test_what_is_added_to_a_dataset_is_taken_out_again():
    records = [{"label": i} for i in range(10_000)]
    result = layouts(lambda x: (records.append({}), x * len(records))[1])
    assert (result.ok, result.untested) == (True, [])


class Makers(OrderedDict):
    """Its own methods give something else than it holds, as those of transformers' tables do."""

    def __init__(self, name, maker):
        super().__init__({name: maker})

    def __getitem__(self, name):
        return super().__getitem__(name)()

    def items(self):
        raise AssertionError("this would import every model")


class Stored(Mapping):
    __iter__ = __len__ = __getitem__ = Makers.items


@pytest.mark.parametrize("route", [None, pytest.param("cannot_fork", marks=pytest.mark.slow)])
def test_a_table_is_never_asked_for_its_entries(route, request):
    if route:
        request.getfixturevalue(route)
    table, stored = Makers("gelu", nn.GELU), Stored()
    assert layouts(lambda x: (stored, table["gelu"](x))[1]).ok
    assert dict.get(table, "gelu") is nn.GELU


def test_a_file_from_numpy_may_be_an_argument(tmp_path):
    numpy.savez(tmp_path / "stats.npz", mean=numpy.ones(12, "float32"))
    with numpy.load(tmp_path / "stats.npz") as stats:
        args = randn(3, 4), stats
        result = ks.check_layouts(lambda x, stats: x.view(-1) - torch.from_numpy(stats["mean"]), args, timing=False)
    assert kinds(result) == ["raises"]


def test_a_model_may_hold_a_weak_proxy_of_an_owner_that_is_gone():
    model, owner = nn.Linear(4, 4), nn.Identity()
    vars(model)["owner"] = weakref.proxy(owner)
    del owner
    assert ks.check_layouts(model, (randn(3, 4),), timing=False).ok


@pytest.mark.parametrize(("folder", "is_own"), [("site-packages", False), ("dist-packages", False), ("clone", True)])
def test_a_package_in_any_site_folder_is_a_library(folder, is_own, tmp_path):
    (tmp_path / folder).mkdir()
    (path := tmp_path / folder / "library.py").write_text("TABLE = []\ndef read():\n    return TABLE")
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("library", path))
    spec.loader.exec_module(module)
    assert is_the_users(module) == is_own
    assert (id(module.TABLE) in walk(Call(id, (module.read,), {})).nodes) == is_own


OF_A_CLONE = """
import torch, transformers, kernelscope as ks
from kernelscope.call.walk import is_the_users
from kernelscope.worker import processes
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, use_cache=False)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes)).eval()
for processes.can_fork in (processes.can_fork, lambda: False):
    print(is_the_users(transformers), ks.check(model, (torch.randint(9, (2, 3)),), only="layouts").ok)
"""


@pytest.mark.slow
def test_a_clone_of_transformers_is_checked_when_forked_and_when_sent(tmp_path):
    if not (spec := importlib.util.find_spec("transformers")):
        pytest.skip("needs transformers")
    Path("transformers").symlink_to(Path(spec.origin).parent)
    done = python(OF_A_CLONE, env=os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"})
    assert done.stdout == "True True\nTrue True\n", done.stderr[-3000:]


@pytest.mark.slow
def test_large_data_that_is_sent_stays_in_a_file(cannot_fork):
    Path("store").write_bytes(bytes(range(8)))
    held = numpy.ones(LARGE, numpy.float32), torch.ones(LARGE), numpy.memmap("store", numpy.uint8, "r+", offset=2)

    def probe():
        held[2][0] += 1
        return [int(each[0]) for each in held], held[2].filename, anonymous_bytes()

    values, file, anonymous = isolate(probe, timeout=60).value
    assert (values, file, held[2][0]) == ([1, 1, 3], str(Path("store").absolute()), 2)
    assert anonymous < isolate(anonymous_bytes, timeout=60).value + 2 * LARGE
