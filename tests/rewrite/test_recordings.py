import json
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import kernelscope as ks
from kernelscope.rewrite import saved

SAVED = Path(__file__).with_name("saved")


def scaled(x, scale, *, dim):
    return {"scaled": (x * scale).softmax(dim), "largest": x.argmax(dim)}


def test_a_recording_tells_the_module_that_has_changed():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 3))
    ks.record(model, (randn(5, 8),), path="before.json")
    assert ks.same("before.json", model).ok
    model[1] = nn.GELU("tanh")
    assert ks.same("before.json", model).findings[0].data["module"] == "model.1"


def test_a_recording_has_the_gradients_and_allows_for_rounding():
    ks.record(nn.functional.silu, (randn(64),), path="silu.json")
    assert ks.same("silu.json", lambda x: x / (1 + (-x).exp())).ok
    assert ks.same("silu.json", lambda x: x * x.sigmoid().detach()).findings[0].cause == "same:wrong:gradient:example"


def test_the_first_version_of_the_format_is_compared():
    assert ks.same(SAVED / "v1.json", scaled).ok
    assert not ks.same(SAVED / "v1.json", lambda x, scale, dim: scaled(x, 1.01 * scale, dim=dim)).ok


def with_checksum(document):
    return json.dumps(document | {"sha256": saved._checksum(document["content"])})


def with_huge_input(document):
    document["content"]["inputs"][0]["values"]["shape"] = [2**40]
    return with_checksum(document)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda document: json.dumps(document)[:500], "damaged"),
        (lambda document: json.dumps(document).replace("float32", "int32"), "checksum"),
        (lambda document: json.dumps(document | {"format_version": 2}), "version 2"),
        (lambda document: json.dumps(document | {"format_version": "1"}), "damaged"),
        (lambda document: with_checksum(document | {"content": {"name": "x"}}), "damaged"),
        (with_huge_input, "damaged"),
        (lambda document: "[]", "not a recording"),
        (lambda document: "", "not a recording"),
    ],
)
def test_a_damaged_recording_is_refused(damage, cause):
    Path("damaged.json").write_text(damage(json.loads((SAVED / "v1.json").read_text())))
    with pytest.raises(ks.KernelscopeError, match=cause):
        ks.same("damaged.json", scaled)


def test_a_recording_that_an_editor_has_saved_again_is_the_same():
    document = json.loads((SAVED / "v1.json").read_text())
    Path("edited.json").write_text(json.dumps(document, indent=2, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert saved.read("edited.json") == saved.read(SAVED / "v1.json")


def test_an_oversized_recording_is_neither_read_nor_written(monkeypatch):
    monkeypatch.setattr(saved, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ks.KernelscopeError, match="limit"):
        ks.same(SAVED / "v1.json", scaled)
    with pytest.raises(ks.KernelscopeError, match="limit"):
        ks.record(torch.sin, (randn(1000),), path="large.json")
    assert not list(Path().iterdir())


def test_it_replaces_a_recording_and_no_other_file():
    Path("mine.json").write_text("{}")
    with pytest.raises(ks.KernelscopeError):
        ks.record(torch.sin, (randn(3),), path="mine.json")
    assert Path("mine.json").read_text() == "{}"
    for fn in (torch.sin, torch.cos):
        ks.record(fn, (randn(3),), path="ours.json")
    assert saved.read("ours.json").name == "cos"


def test_an_argument_that_the_format_cannot_hold_is_refused():
    with pytest.raises(ks.KernelscopeError, match="slice"):
        ks.record(lambda x, at: x[at], (randn(3), slice(1)), path="slice.json")
