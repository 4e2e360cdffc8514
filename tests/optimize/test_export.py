"""`ks.export`: the folder gives the model's answer by itself, or a clear error."""

import collections
import json
import runpy
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn

import kernelscope as ks
from kernelscope.optimize.export_folder import write_folder
from kernelscope.plans import graphs, pieces
from kernelscope.plans.plan import Step
from kernelscope.plans.runtimes import version_of
from planning import FOLD, network, result_with

ON_ONNXRUNTIME = {"runtime": "onnxruntime", "version": version("onnxruntime"), "varying": []}

Pair = collections.namedtuple("Pair", "pooled tokens")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(50, 8), nn.Linear(8, 8)

    def forward(self, input_ids, attention_mask, scale=1.0):
        tokens = self.layer(self.embedding(input_ids)).tanh() * attention_mask[..., None] * scale
        return collections.OrderedDict(both=Pair(tokens.sum(1) / attention_mask.sum(1, keepdim=True), tokens), no=None)


def texts(count=5, length=7):
    return torch.randint(50, (count, length)), (torch.arange(length) < torch.randint(1, length + 1, (count, 1))).long()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, folder = Encoder().eval(), tmp_path_factory.mktemp("exports") / "an encoder"
    result = result_with(model, (*texts(), 2.0), Step(graphs.on_runtime, **ON_ONNXRUNTIME))
    return model, ks.export(result, model, folder), folder


@pytest.mark.slow
def test_it_answers_at_other_sizes_and_in_kind(exported):
    model, loaded, _ = exported
    for ids, mask in (texts(), texts(1, 3), texts(9, 11)):
        expected = model(ids, mask, 2.0)["both"]
        torch.testing.assert_close(tuple(loaded(ids, mask, 2.0).both), tuple(expected))
        by_name = loaded(scale=2.0, attention_mask=mask.numpy(), input_ids=ids.numpy())
        assert by_name["no"] is None
        assert isinstance(by_name[0].pooled, numpy.ndarray)
        numpy.testing.assert_allclose(by_name[0].pooled, expected.pooled.detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (lambda ids, mask: (ids, mask, 3.0), "scale"),
        (lambda ids, mask: (ids, mask), "scale"),
        (lambda ids, mask: (ids, mask, 2.0, 1), "it takes"),
        (lambda ids, mask: (ids.int(), mask, 2.0), "input_ids"),
        (lambda ids, mask: (ids.tolist(), mask, 2.0), "input_ids"),
        (lambda ids, mask: (ids, mask[:, :3], 2.0), "attention_mask"),
        (lambda ids, mask: (*texts(5, 500), 2.0), "input_ids"),
        (lambda ids, mask: (mask, mask, 2.0), "one tensor"),
        (lambda ids, mask: (ids - 50, mask, 2.0), "embedding"),
    ],
)
def test_a_call_outside_the_proof_is_refused_by_name(exported, arguments, named):
    with pytest.raises(ValueError, match=named):
        exported[1](*arguments(*texts()))


@pytest.mark.slow
def test_it_runs_without_torch_or_kernelscope(exported):
    model, _, folder = exported
    ids, mask = texts()
    program = f"""
import runpy, sys, numpy
sys.modules.update(torch=None, kernelscope=None)
model = runpy.run_path({str(folder / "load.py")!r})["load"]()
print(model(numpy.array({ids.tolist()}), numpy.array({mask.tolist()}), 2.0).both.pooled.tolist())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    torch.testing.assert_close(torch.tensor(json.loads(printed)), model(ids, mask, 2.0)["both"].pooled)
    assert ks.load(folder / "search.json").details["plan"]["function"] == "Encoder"


@pytest.mark.slow
def test_a_plan_in_pieces_keeps_them():
    model = Encoder().eval()
    inputs = {"args[0]": 1, "args[1]": 1}
    sorting = Step(pieces.sorted_by_length, size=2, mask="args[1]", inputs=inputs, outputs=[None, 1, None])
    loaded = ks.export(result_with(model, texts(), Step(graphs.on_runtime, **ON_ONNXRUNTIME), sorting), model, "out")
    ids, mask = texts(7, 9)
    torch.testing.assert_close(tuple(loaded(ids, mask).both), tuple(model(ids, mask)["both"]))
    assert "import torch" not in Path("out/load.py").read_text()
    assert "from torch" not in Path("out/load.py").read_text()


@pytest.mark.slow
def test_a_plan_in_torch_is_frozen_with_its_own_weights_and_a_loaded_one_needs_its_example():
    model, x = network(), torch.randn(4, 3, 8, 8)
    result_with(model, (x,), FOLD).save("plan.json")
    with pytest.raises(ks.KernelscopeError, match="args="):
        ks.export(ks.load("plan.json"), model, "out")
    loaded, expected = ks.export(ks.load("plan.json"), model, "out", args=(x,)), model(x[:3])
    model[0].weight.data.zero_()
    torch.testing.assert_close(loaded(x[:3]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(4)], ids=["draws", "writes"])
def test_a_call_that_a_graph_cannot_stand_for_leaves_no_folder(layer, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), layer)
    with pytest.raises(ks.KernelscopeError, match="was not exported"):
        ks.export(result_with(model, (torch.randn(6, 4),)), model, tmp_path / "exports" / "out")
    assert not (tmp_path / "exports").exists()


def test_only_an_unchanged_export_is_replaced(tmp_path):
    folder = tmp_path / "exports" / "out"
    write_folder(folder, {"load.py": b"old", "graph.pt": b""}, {})
    write_folder(folder, {"load.py": b"new"}, {})
    assert {each.name for each in folder.parent.rglob("*")} == {"out", "load.py", "export.json"}
    for name in ("notes.txt", "load.py"):
        (folder / name).write_text("mine")
        with pytest.raises(ks.KernelscopeError):
            write_folder(folder, {}, {})
        assert (folder / name).read_text() == "mine"
        (folder / name).unlink()
    (tmp_path / "file").write_text("mine")
    for taken in (tmp_path / "file", tmp_path / "exports"):
        with pytest.raises(ks.KernelscopeError):
            write_folder(taken, {}, {})


def test_a_write_that_fails_leaves_the_earlier_export(tmp_path):
    folder = write_folder(tmp_path / "exports" / "out", {"load.py": b"old"}, {})
    with pytest.raises(ks.KernelscopeError):
        write_folder(folder, {"load.py": b"new", "no/such/folder": b""}, {})
    assert [each.name for each in folder.parent.iterdir()] == ["out"]
    assert (folder / "load.py").read_bytes() == b"old"


@pytest.mark.slow
def test_a_plan_on_aotinductor_is_exported_for_this_kind_of_processor(monkeypatch):
    model, x = network(), torch.randn(4, 3, 8, 8)
    step = Step(graphs.on_runtime, runtime="aotinductor", version=version_of("aotinductor"), varying=[])
    loaded = ks.export(result_with(model, (x,), step), model, "out")
    torch.testing.assert_close(loaded(x[:3]), model(x[:3]))
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse2": True})
    with pytest.raises(ImportError, match="processor"):
        runpy.run_path("out/load.py")["load"]()
