"""What a check records of its call, so that a diff can tell whether two runs made the same one."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.fingerprints import digest
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import dtype_name, is_inexact, leaves
from kernelscope.engine.compare import magnitude
from kernelscope.plans.surroundings import describe


def _scale(values: Tensor) -> float:
    """Of integers only a negative one counts, such as the label that marks padding."""
    if is_inexact(values):
        return float(f"{magnitude(values):.2g}")
    return max(0, -int(values.min())) if values.numel() and values.dtype.is_signed else 0


def _constants(call: Call) -> Iterator[tuple[str, str]]:
    """The numbers, flags and texts in the arguments, at any depth. None counts as not given."""
    for name, value in (*zip(call.argument_names(), call.args, strict=True), *call.kwargs.items()):
        for path, held, _ in leaves(value, name):
            if not (held is None or isinstance(held, Tensor | Mapping | list | tuple) or callable(held)):
                yield path, describe(held)


def outline(subject: Subject) -> dict[str, Any]:
    arguments = [
        {"shape": list(values.shape), "dtype": dtype_name(values.dtype), "scale": _scale(values)}
        for values in (each.values for each in subject.arguments)
    ]
    mode = {"mode": "eval" if subject.reached.is_in_eval_mode else "training"} if subject.reached.modules else {}
    return {"arguments": arguments, "constants": digest(sorted(_constants(subject.call))), **mode}
