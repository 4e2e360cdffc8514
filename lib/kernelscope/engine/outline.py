"""What a check records of its call, so that a diff can tell whether two runs made the same one."""

from collections.abc import Iterator
from enum import Enum
from functools import partial
from typing import Any

from torch import Tensor

from kernelscope.call.fingerprints import digest
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import Parts, attributes, dtype_name, is_inexact, is_unusable, leaves
from kernelscope.call.walk import items_of, plain_type
from kernelscope.engine.compare import magnitude
from kernelscope.plans.surroundings import PLAIN, describe


def _scale(values: Tensor) -> float:
    """Of integers only a negative one counts, such as the label that marks padding."""
    if is_inexact(values):
        return float(f"{magnitude(values):.2g}")
    return max(0, -int(values.min())) if values.numel() and values.dtype.is_signed else 0


def _parts(opened: set[int], value: Any) -> Parts:
    """Only of what the walk has looked into, and without running any of its code."""
    if id(value) not in opened or callable(value) or isinstance(value, PLAIN):
        return None
    entries = items_of(value) if plain_type(value) else attributes(value).items()
    return [(f"[{describe(key)}]", item) for key, item in entries]


def _constants(subject: Subject) -> Iterator[tuple[str, str]]:
    """The numbers, flags and texts in the arguments, at any depth. None counts as not given."""
    call, parts = subject.call, partial(_parts, subject.reached.opened)
    for name, value in (*zip(call.argument_names(), call.args, strict=True), *call.kwargs.items()):
        for path, held, is_leaf in leaves(value, name, parts):
            if is_leaf and not (held is None or is_unusable(held) or isinstance(held, Tensor) or callable(held)):
                yield path, held.name if isinstance(held, Enum) else describe(held)
    for each in subject.arguments:
        if each.values.ndim == 0 and not is_inexact(each.values):  # a step, a length or a flag
            yield each.name, describe(each.values.item())


def outline(subject: Subject) -> dict[str, Any]:
    arguments = [
        {"shape": list(values.shape), "dtype": dtype_name(values.dtype), "scale": _scale(values)}
        for values in (each.values for each in subject.arguments)
    ]
    modules = subject.reached.modules  # the model comes first
    mode = {"mode": "training" if modules[0].training else "eval"} if modules else {}
    return {"arguments": arguments, "constants": digest(sorted(_constants(subject))), **mode}
