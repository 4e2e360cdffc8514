from pathlib import Path

import pytest
import torch

import kernelscope as ks
from kernelscope.report import notebooks
from support import command, empty_headings

(NOTEBOOK,) = notebooks.find(["fit_memory"])


@pytest.mark.slow
def test_the_built_in_model_is_traced_and_fitted():
    done = command("kernelscope", "report", "fit_memory")
    assert (done.returncode, done.stderr) == (0, "")
    traced, fitted = ks.load("reports/latest/fit_memory.json").parts
    assert traced.rows[0]["bytes"] == 2 * 2048 * 512 * 4
    assert fitted.details["peak_bytes"] <= traced.details["peak_bytes"] / 3
    names = {}
    exec(next(cell.source for cell in NOTEBOOK.node.cells if "example" in cell.metadata.get("tags", [])), names)
    exec(fitted.code, names)
    torch.testing.assert_close(names["planned"](*names["args"]), names["fn"](*names["args"]))
    page = Path("reports/latest/fit_memory.html").read_text()
    assert (empty_headings(page), "planned = plan_steps.split" in page) == ([], True)
