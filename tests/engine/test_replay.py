"""Every check's repro shows its fault, and passes once that is mended."""

import os
import signal

import pytest
import torch
from torch import nn

import kernelscope as ks
from kernelscope.errors import UsageError
from support import errors, replayed


def reads_memory_in_order(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape).clone()


def loses_its_width(x):
    return x * 2 if x.numel() else x.new_zeros(0)


def crashes_when_empty(x):
    if not x.numel():
        os.kill(os.getpid(), signal.SIGSEGV)
    return x * 2


def random_every_time(x):
    return x + int.from_bytes(os.urandom(2))


FAULTS = {
    "layouts": (ks.check_layouts, {"timing": False}, reads_memory_in_order, "wrong"),
    "an exception": (ks.check_layouts, {"timing": False}, lambda x: x.view(-1).view(x.shape), "raises"),
    "empty": (ks.check_empty, {}, loses_its_width, "wrong"),
    "a crash": (ks.check_empty, {}, crashes_when_empty, "crash"),
    "batch": (ks.check_batch, {}, lambda x: x - x.mean(0), "wrong"),
    "precision": (ks.check_precision, {}, lambda x: (x + 20).exp().log(), "wrong"),
    "repeat": (ks.check_repeat, {}, random_every_time, "wrong"),
    "compile": (
        ks.check_compile,
        {"options": {"backend": "eager"}},
        lambda x: x.flip(-1) if torch.compiler.is_compiling() else x * 2,
        "wrong",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_repro_shows_its_fault_and_passes_the_mended_call(fault):
    (check, options, faulty, kind), args = FAULTS[fault], (torch.randn(4, 5),)
    result = check(faulty, args, **options)
    result.save("result.json")
    finding = errors(ks.load("result.json"))[0]
    assert replayed(finding, faulty, args) == kind
    assert replayed(finding, lambda x: x * 2, args) == "ok"


def test_a_repro_that_cannot_judge_does_not_pass():
    args = (torch.randn(4, 5),)
    (finding,) = errors(ks.check_batch(lambda x: x - x.mean(0), args))
    with pytest.raises(ks.KernelscopeError):
        replayed(finding, lambda x: x.no_such_method(), args)
    with pytest.raises(UsageError):
        replayed(finding, lambda x: x - x.mean(0), (), {"x": args[0]})


def test_a_repro_leaves_the_call_as_it_was():
    model, x = nn.Sequential(nn.BatchNorm1d(5)), torch.randn(4, 5)
    (finding,) = errors(ks.check_batch(model, (x,)))
    assert replayed(finding, model, (x,)) == "wrong"
    assert (model.training, model[0].num_batches_tracked, model[0].weight.grad) == (True, 0, None)
