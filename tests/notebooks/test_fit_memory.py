from pathlib import Path

import pytest

import kernelscope as ks
from support import command, empty_headings


@pytest.mark.slow
def test_the_built_in_model_is_traced_and_fitted():
    done = command("kernelscope", "report", "fit_memory")
    assert (done.returncode, done.stderr) == (0, "")
    traced, fitted = ks.load("reports/latest/fit_memory.json").parts
    assert traced.rows[0]["bytes"] == 2 * 2048 * 512 * 4
    assert fitted.details["peak_bytes"] <= traced.details["peak_bytes"] / 3
    page = Path("reports/latest/fit_memory.html").read_text()
    assert (empty_headings(page), "planned = plan_steps.split" in page) == ([], True)
