"""The engine on a GPU, imitated on the CPU. tests/imitated_gpu says how."""

import os
import subprocess
import sys

import pytest
import torch
from torch import randn

import kernelscope as ks
from kernelscope.frontends.gpu.engine_checks import CHECKS
from kernelscope.versions import has_torch
from support import ROOT, kinds, python

FOLDER = ROOT / "tests/imitated_gpu"

PRELUDE = """
import psutil, torch, kernelscope as ks
from torch import nn
from kernelscope.frontends.gpu.engine_checks import CHECKS
device = torch.device("imitation:0")
x = torch.rand(3, 4, device=device)
"""


@pytest.fixture(scope="session")
def with_gpu(tmp_path_factory):
    if not has_torch("2.13") or torch.version.cuda:
        pytest.skip("the imitation is written for the CPU build of torch 2.13")
    library = tmp_path_factory.mktemp("gpu") / "device.so"
    subprocess.run([sys.executable, FOLDER / "build.py", library], check=True)
    return {**os.environ, "PYTHONPATH": str(FOLDER), "IMITATED_GPU": str(library)}


@pytest.fixture
def printed(with_gpu):
    def run(code, **variables):
        done = python(PRELUDE + code, env=with_gpu | variables)
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.strip()

    return run


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_the_checks_of_the_gpu_command_pass(printed, check):
    assert printed(f"print(CHECKS[{check!r}](device))") == "None"


@pytest.mark.slow
def test_a_fault_that_is_raised_late_is_laid_to_its_own_variant_and_op(printed):
    code = """
@torch.library.custom_op("planted::kernel", mutates_args=())
def kernel(x: torch.Tensor) -> torch.Tensor:
    if x.stride() == (1, 3) or not len(x):
        torch.imitation.fault()
    return x + 1
result = ks.check(lambda x: kernel(x).neg(), (x.int(),), only='layouts, empty', max_seconds=300)
print([(f.cause, f.data.get("layouts")) for f in result.findings], torch.imitation.synchronize())
"""
    found = "[('layouts:crash:kernel.default', ['transposed']), ('empty:crash:kernel.default', None)] None"
    assert printed(code) == found


@pytest.mark.slow
def test_an_index_into_what_was_emptied_is_a_refusal_as_on_the_cpu(printed):
    code = "print(ks.check_empty(lambda x, i: x[i], (x, torch.tensor([2, 0], device=device)), max_seconds=300).ok)"
    assert printed(code) == "True"


@pytest.mark.slow
def test_only_one_process_at_a_time_holds_the_model(printed):
    code = """
model, user = nn.Conv2d(3, 4, 3).to(device), psutil.Process().pid
def call(x):
    assert len(psutil.Process(user).children(recursive=True)) == 1
    return model(x).relu()
result = ks.investigate(call, (torch.rand(2, 3, 8, 8, device=device),), max_seconds=60)
print(result.ok, [part.investigation for part in result.parts if part.decided][:2], model.weight.device)
print([str(item) for item in result.untested if "failed" in item.reason], len(result.parts[2].rows) > 0)
"""
    assert printed(code) == "True ['check_layouts', 'check_empty'] imitation:0\n[] True"


@pytest.mark.slow
def test_timing_waits_for_a_gpu_that_is_not_the_current_one(printed):
    code = """
y = torch.rand(3, device="imitation:1")
launch = torch.imitation.launch
print(sorted(row["seconds"] >= 0.01 for row in ks.compare({"a": lambda: launch(y, 0.01), "b": y.neg}).rows)[1])
"""
    assert printed(code) == "True"


@pytest.mark.slow
def test_on_a_device_that_cannot_be_timed_or_guarded_there_is_no_verdict(printed):
    code = """
def case(size=4):
    return torch.relu, (torch.rand(size, device=device),)
for result in (
    ks.check(torch.relu, (x,)),
    ks.check_layouts(lambda: x.relu(), ()),
    ks.trace_model(torch.relu, (x,)),
    ks.investigate(case),
    ks.scan_sizes(case),
    ks.scan_threads(case),
    ks.compare({"a": lambda: torch.ones(3, device=device), "b": x.neg}),
    ks.measure_overlap(x.neg, lambda cap: x.neg(), [1]),
):
    assert (result.ok, result.decided, result.findings) == (False, False, []), result
    assert any("it runs on imitation" in item.reason for item in result.untested), result
print(ks.compare({"a": torch.ones(3).neg, "b": torch.ones(300_000).sin}).decided)
"""
    assert printed(code, IMITATE_UNSUPPORTED="1") == "True"


def test_a_run_that_damages_its_worker_is_blamed_and_not_the_run_after_it():
    def call(x):
        if hasattr(sys, "damaged_by_a_test"):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if x.stride() == (1, 3):
            sys.damaged_by_a_test = True
        return x + 1

    result = ks.check_layouts(call, (torch.arange(12).view(3, 4),), timing=False)
    assert (kinds(result), result.findings[0].data["layouts"]) == (["crash"], ["transposed"])


def test_a_crash_that_no_one_run_causes_is_no_pass():
    def call(x):
        seen = vars(sys).setdefault("seen_by_a_test", set())
        seen.add(x.stride())
        return os.abort() if {(1, 3), (8, 2)} <= seen else x + 1

    result = ks.check_layouts(call, (randn(3, 4),), timing=False)
    assert (result.ok, result.findings) == (False, [])
    assert "none of them does that alone" in result.untested[0].reason


@pytest.mark.slow
def test_a_worker_gets_the_gpus_cached_blocks_and_time_to_compile_and_warm_up(printed, tmp_path):
    (tmp_path / "slow_kernel.py").write_text("import time; time.sleep(1)")
    code = """
import os, time
from kernelscope.worker.processes import Isolated
from kernelscope.worker.watching import Limits
class Compiles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + 1)
    backward = staticmethod(lambda ctx, gradient: __import__("slow_kernel") and gradient)
def slow_at_first():
    time.sleep(0 if "IS_WARM" in os.environ else 1)
    os.environ["IS_WARM"] = str(torch.ones(1, device=device).item())
def backward():
    Compiles.apply(torch.ones(3, device=device, requires_grad=True)).sum().backward()
emptied, limits = [], Limits(0.3)
torch.imitation.empty_cache = lambda: emptied.append(len(psutil.Process().children()))
with Isolated(None) as processes:
    processes.warm_up(slow_at_first, Limits(60))
    in_backward = processes.run(backward, limits).status
    processes.renew()
    print(in_backward, processes.run(slow_at_first, limits).status, emptied)
"""
    assert printed(code) == "done done [0, 0]"


@pytest.mark.slow
def test_tf32_flash_attention_and_unwritten_memory(printed):
    code = """
from torch.library import custom_op
torch.manual_seed(0)

def convolve(x, w):  # cuDNN takes TF32 for channels_last only
    rounded = (x.contiguous().view(torch.int32) & -2**13).view(torch.float32)
    return torch.conv2d(x if x.is_contiguous() or x.dtype != torch.float32 else x + (rounded - x).detach(), w)
image, weight = torch.randn(2, 8, 6, 6).to(device), torch.randn(4, 8, 3, 3).to(device)
for is_allowed in (True, False):
    torch.backends.cudnn.conv.fp32_precision = "tf32" if is_allowed else "ieee"
    with torch.no_grad():
        print([f.kind for f in ks.check(convolve, (image, weight), only="layouts", max_seconds=300).findings])

@custom_op("planted::flash", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def flash(x: torch.Tensor) -> torch.Tensor:
    torch._check(x.dtype != torch.float32, lambda: "only fp16 and bf16")
    return x * (torch.rand(x.shape, device=x.device) > 0.1)
result = ks.check(lambda x: flash(x), (x.half(),), only="layouts", max_seconds=300)
print(result.ok, {entry.state for entry in result.parts[0].ledger if entry.what == "transposed"})

def unwritten(x):
    out = torch.empty_like(x)
    out[:, 1:] = x[:, 1:]
    return out
result = ks.check(unwritten, (x,), only="repeat", max_seconds=300)
print([f.data["why"] for f in result.findings], any("unwritten" in item.what for item in result.untested))
"""
    assert printed(code).splitlines() == ["[]", "['imprecise']", "True {'agreed'}", "['unwritten memory'] True"]
