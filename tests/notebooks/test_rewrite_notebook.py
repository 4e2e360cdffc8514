import pytest

import kernelscope as ks
from support import command


@pytest.mark.slow
def test_the_lesson_finds_the_last_tile_and_times_the_kernel():
    done = command("kernelscope", "report", "rewrite")
    assert done.returncode == 0, done.stderr
    whole = ks.load("reports/latest/rewrite.json")
    same, timed = whole.parts
    assert whole.subject == timed.subject == "kernel"  # so the verdict does not call its answers unchecked
    assert same.findings[0].data["pattern"] == "where dim 1 of x is over 32 and no multiple of 32, in the last tile"
    assert same.findings[0].data["smallest"] == {"x": [1, 33]}
    assert [row["name"] for row in timed.rows] == ["reference", "kernel"]
