import pytest

import kernelscope as ks
from support import command


@pytest.mark.slow
def test_the_lessons_find_their_faults():
    done = command("kernelscope", "report", "training")
    assert done.returncode == 0, done.stderr
    accumulated, checkpointed, *_ = ks.load("reports/latest/training.json").parts
    weights = [row["weight"] for row in accumulated.rows if row["check"] == "weight"]
    assert weights == pytest.approx([10 / 38, 9 / 38, 3 / 10, 2 / 10], abs=1e-4)
    assert (accumulated.findings[0].kind, checkpointed.findings[0].data["op"]) == ("mean_of_means", "batch_norm")
