"""Calls whose results the first release saved in `runs/`. Each fault is planted, so it outlives torch's own bugs."""

import ctypes

import torch
from torch import nn, randn

import kernelscope as ks


def scrambles(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride()) if x.ndim == 2 and x.T.is_contiguous() else x


class CarelessBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: scrambles(gradient) * 2)


def scribble(x):
    if x.T.is_contiguous() and x.dtype == torch.float32 and len(x) > 1:
        ctypes.memset(x.data_ptr() + 48, 0, 8)
    return x + 1


def lossy(x):
    return x + 0 if x.is_contiguous() or x.dtype == torch.float64 else x + 40_000 - 40_000


def centred(x, chunk_size):
    return torch.cat([part - part.mean(0) for part in x.split(chunk_size)])


def layouts(fn, *args, timing=False):
    return ks.check_layouts(fn, args, timing=timing, name="f")


def empty(fn, *args):
    return ks.check_empty(fn, args, name="f")


CALLS = {
    "layouts_healthy": lambda: layouts(nn.Linear(4, 2), randn(3, 4)),
    "layouts_output": lambda: layouts(lambda x: scrambles(x).exp(), randn(3, 4)),
    "layouts_gradient": lambda: layouts(CarelessBackward.apply, randn(3, 4)),
    "layouts_raises": lambda: layouts(lambda x: x.view(-1), randn(3, 4)),
    "layouts_refuses": lambda: layouts(lambda x: x.mul_(2), randn(5)),
    "layouts_overrun": lambda: layouts(scribble, randn(3, 4)),
    "layouts_imprecise": lambda: layouts(lossy, torch.rand(8, 8) + 1),
    "layouts_crash": lambda: layouts(lambda x: x + 1 if x.is_contiguous() else ctypes.string_at(0), randn(5)),
    "layouts_crash_as_given": lambda: layouts(lambda x: ctypes.string_at(0), randn(5)),
    "layouts_timed": lambda: layouts(lambda x: x.flatten().view(x.shape).clone(), randn(1, 3, 200, 200), timing=True),
    "empty_healthy": lambda: empty(nn.Linear(4, 2), randn(3, 4)),
    "empty_shape": lambda: empty(lambda x: x.repeat(1, 2) if len(x) else x, randn(3, 4)),
    "empty_nan": lambda: empty(lambda x: x.mean(0) * len(x), randn(3, 5)),
    "empty_refuses": lambda: empty(lambda x: x.amax(0), randn(4, 5)),
    "empty_crash": lambda: empty(lambda x: x + 1 if len(x) else ctypes.string_at(0), randn(5)),
    "chunks_wrong": lambda: ks.tune_chunks(centred, (randn(50, 3),), max_chunk_size=32),
    "investigate": lambda: ks.investigate(
        lambda x: scrambles(x.sin()).exp().amax(0), (randn(3, 4),), max_seconds=15, name="f"
    ),
}


def run(name):
    torch.manual_seed(0)
    return CALLS[name]()
