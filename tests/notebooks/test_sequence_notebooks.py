import json

import pytest

import kernelscope as ks
from support import ROOT, command, python

pytestmark = pytest.mark.slow


def test_the_lessons_find_their_faults():
    done = command("kernelscope", "report", "sequence")
    assert done.returncode == 0, done.stderr
    firsts = [part.findings[0].data for part in ks.load("reports/latest/sequence.json").parts[:2]]
    # The cache holds 16 tokens, so the 18th is the first to get a wrong position. The first document has 7.
    assert [(each["why"], each["position"]) for each in firsts] == [("cache", 17), ("documents mixed", 7)]


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        ("", "", None),
        ("keys <= queries)", "keys <= queries + 1)", ("sees the future", 0)),
        ("keys[-x.shape[1] :, None]", "keys[: x.shape[1], None]", ("cache", 1)),
        ("kv[:, -WINDOW:]", "kv[:, -8:]", ("cache", 9)),
        ("return x + self.out", "return x - x.mean(1, keepdim=True) + self.out", ("sees the future", 0)),
    ],
)
def test_the_edits_do_what_the_lesson_says(old, new, found):
    cells = json.loads((ROOT / "notebooks/sequence.ipynb").read_text())["cells"]
    imports, *parts = ("".join(cells[at]["source"]) for at in (3, 6, 7, 8))
    decoder = "\n".join(parts)
    names = {}
    exec(imports.partition("run = ")[0] + decoder.replace("start = 0 if", "start = seen #").replace(old, new), names)
    result = ks.check_sequence(names["model"], names["args"], decode=names["decode"], max_seconds=300)
    errors = [(each.data["why"], each.data["position"]) for each in result.findings if each.severity != "note"]
    assert errors == ([found] if found else [])
    assert "mean" not in new or result.findings[0].data["op"] == "mean"


def test_the_atlas_gives_a_program_for_a_fault_and_goes_on_from_its_file():
    pytest.importorskip("transformers")
    options = ("-p", "only", "moshi, gpt_neo", "-p", "progress_file", "progress.json")
    done = command("kernelscope", "report", "model_atlas", *options)
    assert done.returncode == 0, done.stderr
    (atlas,) = ks.load("reports/latest/model_atlas.json").parts
    assert {row["architecture"]: row["generate"] for row in atlas.rows} == {"gpt_neo": "ok", "moshi": "error"}
    assert "AssertionError: off by" in python(atlas.findings[0].script).stderr
    assert ks.examples.atlas_of_models(["moshi", "gpt_neo"], "progress.json").rows == atlas.rows
