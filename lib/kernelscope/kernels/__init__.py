"""Real kernels, built for this CPU on first use. This is the one part of kernelscope that needs a compiler."""

from kernelscope.kernels.batched_matmul import baddbmm
from kernelscope.kernels.resize import resize_bilinear

__all__ = ["baddbmm", "resize_bilinear"]
