"""The grad mode of a search: off for a plain model, whose graph would fill the memory, and on for a training step."""

import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from kernelscope.errors import UsageError, shorten
from kernelscope.results.result import Result

AUTO = "auto"


def _needs_gradients(error: BaseException) -> bool:
    """Whether it came from a backward pass, or from asking for a gradient that one would have made."""
    asking = (torch.autograd.backward, torch.autograd.grad, torch.Tensor.register_hook)
    codes = {function.__code__ for function in asking}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def in_grad_mode(grad: object, search: Callable[[], Result]) -> Result:
    """None is the caller's mode. `auto` searches without gradients, and starts again with them if they are needed."""
    if grad is None or isinstance(grad, bool):
        with torch.set_grad_enabled(torch.is_grad_enabled() if grad is None else grad):
            return search()
    if not isinstance(grad, str) or grad != AUTO:
        raise UsageError(f"grad takes True, False, 'auto' or None, not {shorten(repr(grad))}.")
    try:
        return in_grad_mode(False, search)
    except RuntimeError as error:
        if not _needs_gradients(error):
            raise
    result = in_grad_mode(True, search)
    return replace(result, summary=f"{result.summary} Gradients were on, since it runs a backward pass.")
