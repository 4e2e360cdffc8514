"""The quick way for an eager call whose sizes have been seen before. eager.cpp says why it exists."""

import threading
import warnings
from collections.abc import Callable
from functools import cache
from types import ModuleType

from torch import Tensor

from kernelscope.errors import KernelError
from kernelscope.kernels import build
from kernelscope.kernels.batched_matmul import ops

SOURCE = "batched_matmul/eager.cpp"

# It takes what `learn` does after the grain, and gives None for a call that it does not know: at first, for all.
repeat: Callable[..., Tensor | None] = lambda *_: None  # noqa: E731

_loading = threading.Lock()


def learn(grain: int, beta: float, alpha: float, asked_grain: int | None, *tensors: Tensor) -> Tensor | None:
    """As `repeat`, once it has been told that these sizes take the kernel. The tensors are a, b and any input."""
    global repeat
    with _loading:
        module = _load()
    if module is None:
        return None
    module.remember(grain, asked_grain, *tensors)
    repeat = module.repeat
    result: Tensor | None = repeat(beta, alpha, asked_grain, *tensors)
    return result


@cache
def _load() -> ModuleType | None:
    ops.load()
    try:
        return build.load_module(SOURCE, uses=ops.SOURCE)
    except KernelError as error:
        warnings.warn(f"Each product will take some microseconds longer. {error}", stacklevel=4)
        return None
