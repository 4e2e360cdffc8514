import sys
from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.examples.op_atlas.survey import atlas
from support import ROOT, command, python


@pytest.mark.slow
def test_a_slice_agrees_with_plain_torch_and_its_repros_fail():
    done = command("kernelscope", "report", "op_atlas", "-p", "only", "torch.kron, F.pixel_unshuffle, exp")
    assert (done.returncode, done.stderr) == (0, "")
    (atlas,) = ks.load("reports/latest/op_atlas.json").parts
    rows = {row["operator"]: row for row in atlas.rows}
    assert [rows["exp"][name] for name in ("layouts", "empty")] == ["ok", "ok"]
    assert rows["exp"]["out_forms"] > 0
    kron_fails = python("import torch; torch.kron(torch.ones(3, 4).T, torch.ones(3, 4))").returncode != 0
    assert (rows["kron"]["layouts"] == "error") == kron_fails
    shape_is_wrong = torch.pixel_unshuffle(torch.ones(0, 3, 4, 4), 2).shape != (0, 12, 2, 2)
    assert (rows["nn.functional.pixel_unshuffle"]["empty"] == "error") == shape_is_wrong
    done = command(Path(sys.executable).name, ROOT / "benchmarks/atlas_confirm.py", "reports/latest/op_atlas.json")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_stopped_run_keeps_what_it_found_and_the_next_goes_on():
    first = atlas(["sin", "cos"], "progress.json", max_seconds=1e-3)
    assert (len(first.rows), first.untested[0].what) == (1, "1 operator from sin on")
    second = atlas(["sin", "cos"], "progress.json")
    assert (second.rows[0], len(second.rows)) == (first.rows[0], 2)


def test_an_unknown_operator_gets_the_nearest_name_and_a_foreign_file_is_kept():
    with pytest.raises(ks.KernelscopeError, match="Did you mean 'kron'"):
        atlas(["krone"])
    Path("notes.json").write_text("[1]")
    with pytest.raises(ks.KernelscopeError, match="not a saved result"):
        atlas(["kron"], "notes.json")
    assert Path("notes.json").read_text() == "[1]"


@pytest.mark.slow
def test_what_is_untested_is_named_in_plain_words():
    names = [item.what for item in atlas(["item", "allclose"]).untested]
    assert {"item, with empty inputs", "allclose, with other layouts (the answer)"} <= set(names)
