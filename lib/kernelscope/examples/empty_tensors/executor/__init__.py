"""An executor that decides at each step which nodes of a traced function need not run."""

from kernelscope.examples.empty_tensors.executor.decisions import Decision, MissingBufferError
from kernelscope.examples.empty_tensors.executor.executor import Executor

__all__ = ["Decision", "Executor", "MissingBufferError"]
