"""Chunked execution, and the search for its chunk size."""

from kernelscope.tuner.chunking import chunk_layer
from kernelscope.tuner.drop_in import ChunkSizeTuner
from kernelscope.tuner.recorder import Recorder
from kernelscope.tuner.tune import NothingFitsError

__all__ = ["ChunkSizeTuner", "NothingFitsError", "Recorder", "chunk_layer"]
