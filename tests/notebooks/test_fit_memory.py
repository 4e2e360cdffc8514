import sys
from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.report import notebooks
from support import command, empty_headings, pasted

(NOTEBOOK,) = notebooks.find(["fit_memory"])


@pytest.mark.slow
def test_the_code_to_paste_names_the_model_that_was_examined_and_no_other(monkeypatch):
    names = {
        "model": torch.nn.Linear(8, 8),
        "mine": torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.Linear(256, 8)),
    }
    for name, value in names.items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    with torch.no_grad():
        result = ks.fit(names["mine"], (x := torch.randn(512, 8),), budget="200KiB")
        torch.testing.assert_close(pasted(result, **names)(x), names["mine"](x))
        with pytest.raises(NameError, match="examined_model"):
            pasted(ks.fit(names["mine"][:], (x,), budget="200KiB"), **names)


@pytest.mark.slow
def test_the_built_in_model_is_traced_and_fitted():
    done = command("kernelscope", "report", "fit_memory")
    assert (done.returncode, done.stderr) == (0, "")
    traced, fitted = ks.load("reports/latest/fit_memory.json").parts
    assert traced.rows[0]["bytes"] == 2 * 2048 * 512 * 4
    assert fitted.details["peak_bytes"] <= traced.details["peak_bytes"] / 3
    names = {"torch": torch}
    exec(next(cell.source for cell in NOTEBOOK.node.cells if "example" in cell.metadata.get("tags", [])), names)
    exec(fitted.code, names)
    with torch.no_grad():
        torch.testing.assert_close(names["planned"](*names["args"]), names["fn"](*names["args"]))
    assert fitted.details["conditions"].endswith("gradients off.")
    page = Path("reports/latest/fit_memory.html").read_text()
    assert (empty_headings(page), "planned = plan_steps.split" in page) == ([], True)
