"""What torch.compile needs to put the products' ops in a graph.

The compiler runs an import for real, and traces everything else. So importing this module builds the ops.
"""

from kernelscope.kernels.batched_matmul import ops

baddbmm = ops.load().baddbmm.default
matmul = ops.load().matmul.default
