"""An executor that decides at each step which nodes of a traced function need not run."""

from kernelscope.runtime.decisions import Decision, MissingBufferError
from kernelscope.runtime.executor import Executor

__all__ = ["Decision", "Executor", "MissingBufferError"]
