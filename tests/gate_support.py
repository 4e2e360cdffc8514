"""A small project with planted faults, for the command and for the pytest plugin."""

from pathlib import Path

PROJECT = '''
import torch
from torch import nn


class Scrambles(torch.autograd.Function):
    """Its gradient is wrong unless its input is contiguous."""

    @staticmethod
    def forward(ctx, x):
        ctx.was_contiguous = x.is_contiguous()
        ctx.save_for_backward(x)
        return x.tanh().clone(memory_format=torch.preserve_format)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].tanh() ** 2) * (1 if ctx.was_contiguous else 3)


class Layer(nn.Module):
    def __init__(self, is_faulty):
        super().__init__()
        self.is_faulty = is_faulty

    def forward(self, x):
        return Scrambles.apply(x) if self.is_faulty else x.tanh()


def network():
    return nn.Sequential(Layer(FIRST), Layer(SECOND)), (torch.randn(3, 4),)


def healthy():
    return torch.tanh, (torch.randn(3, 4),)
'''

KNOWN = """# Reviewed each quarter.
[[accept]]
target = "ops.py:network"
cause = "layouts:wrong:Scrambles:model.1"  # the second layer
reason = "We only pass contiguous tensors."
"""


def write_project(*, first=False, second=False):
    Path("ops.py").write_text(PROJECT.replace("FIRST", str(first)).replace("SECOND", str(second)))
