"""One finder of causes serves any two runs, of one callable or of two."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

from kernelscope.call.call import Call
from kernelscope.engine.cause import causes_of
from kernelscope.engine.examination import allowance_of, examine
from kernelscope.engine.judge import Judge
from kernelscope.engine.variant import Variant
from support import python


def mean_pool(x, dim):
    return x.tanh().mean(dim).exp()


@dataclass(frozen=True)
class Rewritten(Variant):
    dim: int = 1

    def run(self, subject, call):
        return partial(mean_pool, *call.args, self.dim)


def test_the_cause_between_two_callables():
    def work(examination):
        subject, runner = examination.subject, examination.runner
        verdict = Judge(subject, runner).verdict(Rewritten(0))
        ops = [cause.place.site.op for cause in causes_of(subject, runner, Rewritten(0), verdict)]
        return [examination.result("check", verdict.status, decided=True, details={"ops": ops})]

    call = Call(partial(mean_pool, dim=1), (torch.randn(4, 4),), {})
    [result] = examine(call, "pool", allowance_of(None), work, investigation="check")
    assert (result.summary, result.details["ops"]) == ("wrong", ["mean"])


KERNEL = """
import torch, triton, triton.language as tl, kernelscope as ks

@triton.jit
def double(source, target, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(target + at, 2 * tl.load(source + at))

def launch(x):
    out = x.new_empty(x.shape)
    double[(1,)](x, out, x.numel())
    return out

finding = ks.check(launch, (torch.randn(4, 8),), only="layouts").findings[0]
print(finding.data["op"], finding.data["source"])
"""


@pytest.mark.slow
def test_a_triton_kernel_is_blamed_at_its_launch(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "kernel.py").write_text(KERNEL)
    done = python(f"import runpy; runpy.run_path({str(tmp_path / 'kernel.py')!r})")
    assert done.stdout.strip() == "a kernel outside torch kernel.py:11", done.stderr
