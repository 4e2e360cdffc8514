"""What a call says of itself, with no further run: whether it is causal, its windows, and what it overwrites."""

import inspect
import re
from functools import partial
from typing import Any

from torch import nn

from kernelscope.call import transformers
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.checks.sequence.variants import arguments_of
from kernelscope.engine.dimensions.sequence import tokens_in

CAUSAL_NAMES = ("causal", "is_causal", "tgt_is_causal")
WINDOW_NAME = re.compile(r"(\w+_)?(window|chunk)(_size|_len|_length)?")
STATE_NAME = re.compile(r"cache|state(?!s)|past|kv|mem|carry|buffer|workspace")

# A causal mask that is kept as a buffer is told by a corner of this size.
CORNER = 8


def _modules(subject: Subject) -> list[nn.Module]:
    return [node.value for node in subject.reached.of_type(nn.Module)]


def _is_called_directly(fn: Any, model: nn.Module) -> bool:
    if isinstance(fn, partial):
        return _is_called_directly(fn.func, model)
    fn = fn.__self__ if inspect.ismethod(fn) and fn.__name__ == "forward" else fn
    return getattr(fn, "_orig_mod", fn) is model


def declares_causal(subject: Subject) -> bool:
    """A function around a causal model may rightly look ahead, as one that scores each next token does."""
    arguments = arguments_of(subject.call)
    if decoder := transformers.decoder_in(subject.reached):
        has_own_mask = getattr(arguments.get(transformers.MASK), "ndim", 0) > 2
        opens = has_own_mask or any(arguments.get(name) is not None for name in transformers.OPEN_THE_MASK)
        return _is_called_directly(subject.call.fn, decoder[1]) and not opens
    if any(arguments.get(name) is True for name in CAUSAL_NAMES):
        return True
    modules = _modules(subject)
    flags = [vars(module)[name] for module in modules for name in CAUSAL_NAMES if name in vars(module)]
    return bool(flags) and all(flag is True for flag in flags) and _is_called_directly(subject.call.fn, modules[0])


def _is_a_triangle(operand: Operand) -> bool:
    values = operand.values
    if values.ndim < 2 or not 2 < values.shape[-1] == values.shape[-2] or not values.numel():
        return False
    corner = values[(0,) * (values.ndim - 2)][:CORNER, :CORNER]
    is_like_the_first = corner == corner[0, 0]
    return is_like_the_first.equal(is_like_the_first.new_ones(corner.shape).tril())


def seems_causal(subject: Subject) -> bool:
    """Whether it says so, holds a model that does, or has attention under a triangular mask."""
    if not tokens_in(subject):
        return False
    if transformers.decoder_in(subject.reached) or declares_causal(subject) or subject.behavior.masks_the_future:
        return True
    ops = subject.behavior.op_names
    if not any("softmax" in name or "attention" in name or "transformer" in name for name in ops):
        return False
    return any(name.startswith(("tril", "triu")) for name in ops) or any(
        map(_is_a_triangle, subject.with_role("buffer", "argument", "captured"))
    )


def windows(subject: Subject) -> dict[int, str]:
    """The lengths at which the model may change its path, each with the name of its setting."""
    modules = _modules(subject)
    holders = [*modules, *(module.config for module in modules if hasattr(vars(module).get("config"), "__dict__"))]
    settings = [*arguments_of(subject.call).items(), *(pair for holder in holders for pair in vars(holder).items())]
    return {value: name for name, value in settings if type(value) is int and value > 1 and WINDOW_NAME.fullmatch(name)}


def written_arguments(subject: Subject) -> list[Operand]:
    return [each for each in subject.with_role("argument") if each.path in subject.behavior.written]


def is_given_state(subject: Subject) -> bool:
    """Then its answer rightly depends on the calls before."""
    has_a_cache = any(map(transformers.is_cache, arguments_of(subject.call).values()))
    return has_a_cache or any(STATE_NAME.search(each.name.lower()) for each in written_arguments(subject))
