"""What the executor records."""

from dataclasses import dataclass
from typing import Literal

from kernelscope.errors import KernelscopeError

Action = Literal["empty", "skip reorder", "skip gather", "in-place concat", "cache append", "run", "fails"]


@dataclass(frozen=True)
class Decision:
    """One node in one step. `saved_bytes` is what eager torch would have copied and the executor did not."""

    step: int
    node: str
    action: Action
    reason: str
    saved_bytes: int = 0
    shape: tuple[int, ...] | None = None


class MissingBufferError(KernelscopeError):
    """A rule asked for the memory of a node that has none. Only the old order gets that far."""
