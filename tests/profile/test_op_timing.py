import time

import pytest
import torch
from torch import randn

from kernelscope.call.call import Call
from kernelscope.engine.examination import allowance_of, examine
from kernelscope.profile.layouts.op_timing import time_ops
from kernelscope.profile.layouts.trace import traced
from support import fake_machine


def test_the_op_that_is_slow_in_its_layout_is_named(monkeypatch):
    clock = fake_machine(monkeypatch)

    @torch.library.custom_op("planted::picky", mutates_args=())
    def picky(x: torch.Tensor) -> torch.Tensor:
        clock.spend(3e-3 if x.is_contiguous() else 1e-3)
        time.sleep(3e-3)  # the trace, which sets how long it is raced, goes by the real clock
        return x.clone()

    def work(examination):
        return [time_ops(traced(examination)[1], examination)]

    call = Call(lambda x: picky(x).view(-1), (randn(2, 4, 8, 8),), {})
    (result,) = examine(call, "m", allowance_of(300), work, investigation="time_ops")
    (finding,) = result.findings
    assert (finding.kind, finding.data["layout"], "picky" in finding.data["op"]) == (
        "slow_layout",
        "channels_last",
        True,
    )
    assert finding.data["ratio"] == pytest.approx(1 / 3, rel=0.1)
