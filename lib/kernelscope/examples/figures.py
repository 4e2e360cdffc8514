"""The figure of each story's result."""

from kernelscope.examples.benchmarks.figures import DRAWINGS as BENCHMARKS
from kernelscope.examples.empty_tensors.figures import DRAWINGS as EMPTY_TENSORS
from kernelscope.examples.grain_size.figures import DRAWINGS as GRAIN_SIZE
from kernelscope.examples.memory_format.figures import DRAWINGS as MEMORY_FORMAT
from kernelscope.examples.model_atlas.figures import DRAWINGS as MODEL_ATLAS
from kernelscope.examples.op_atlas.figures import DRAWINGS as OP_ATLAS
from kernelscope.examples.overlap.figures import DRAWINGS as OVERLAP
from kernelscope.examples.tuner_trace.figures import DRAWINGS as TUNER_TRACE

DRAWINGS = GRAIN_SIZE | MEMORY_FORMAT | TUNER_TRACE | EMPTY_TENSORS | OVERLAP | OP_ATLAS | MODEL_ATLAS | BENCHMARKS
