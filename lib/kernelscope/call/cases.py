"""A case: the user's function that returns a callable and its example arguments, perhaps for a given size."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from kernelscope.call.call import Call, as_call, signature, takes_piece_and_state
from kernelscope.call.targets import load_target
from kernelscope.call.tensors import twin
from kernelscope.errors import KernelscopeError, UsageError, describe_exception
from kernelscope.measure.state import preserved_state
from kernelscope.measure.timing import Alternative

EXAMPLE = "A case returns the callable and a tuple of its arguments, such as `return torch.relu, (torch.randn(size),)`."
PAIR_EXAMPLE = (
    "For the overlap notebook a case returns two functions, called as `foreground()` and `background(cap)`, "
    "such as `return lambda: model(x), lambda cap: load_next(workers=cap)`."
)

Pair = tuple[Callable[[], Any], Callable[[int], Any]]


def _is_pair(made: object) -> bool:
    return isinstance(made, tuple | list) and len(made) == 2 and all(map(callable, made))


@dataclass(frozen=True)
class Case:
    name: str
    function: Callable[..., Any]
    size_name: str | None
    default_size: int | None

    def build(self, size: int | None = None) -> Call:
        return self._as_call(self.function() if size is None else self.function(size))

    def _as_call(self, made: Any) -> Call:
        if _is_pair(made):
            raise UsageError(
                f"The case {self.name} returned two functions. A pair (foreground, background) is for the overlap "
                f"notebook alone: run `kernelscope report overlap --target ...`. For the others: {EXAMPLE}"
            )
        if not isinstance(made, tuple | list) or len(made) not in (2, 3):
            length = f" of {len(made)}" if isinstance(made, tuple | list) else ""
            raise UsageError(f"The case {self.name} returned a {type(made).__name__}{length}. {EXAMPLE}")
        fn, args, kwargs = (*made, None)[:3]
        if not callable(fn):
            raise UsageError(f"The case {self.name} returned a {type(fn).__name__} as its callable. {EXAMPLE}")
        if not isinstance(args, tuple | list):
            raise UsageError(
                f"The case {self.name} returned a {type(args).__name__} as its arguments. "
                "They must be a tuple: one argument needs a comma, as in `(x,)`."
            )
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(
                f"The case {self.name} returned a {type(kwargs).__name__} as its third item, "
                f"which must be a dict of keyword arguments. {EXAMPLE}"
            )
        return _with_its_decode(as_call(fn, args, kwargs))

    def build_pair(self) -> Pair:
        """The foreground and the background of a case for `measure_overlap`."""
        return self._as_pair(self.function())

    def _as_pair(self, made: Any) -> Pair:
        if not _is_pair(made):
            items = made[:4] if isinstance(made, tuple | list) else [made]
            kinds = ", ".join(type(item).__name__ for item in items)
            raise UsageError(f"The case {self.name} returned ({kinds}), not (foreground, background). {PAIR_EXAMPLE}")
        return made[0], made[1]

    def check(self, *, pair: bool | None = False) -> Call | Pair:
        """Build the case as its author wrote it, so that a mistake there gets one clear message. None takes either."""
        try:
            with preserved_state():
                made = self.function()
            return self._as_pair(made) if (_is_pair(made) if pair is None else pair) else self._as_call(made)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            raise KernelscopeError(f"The case {self.name} failed. {describe_exception(error)}") from error

    def alternative(self, size: int | None, name: str) -> tuple[Alternative, Call]:
        """What to time at this size, with fresh copies for each call of the arguments that it writes to."""
        call = self.build(size)
        tensors = call.tensors()
        before = [None if tensor.is_inference() else tensor._version for tensor in tensors]
        call()
        written = {i for i, tensor in enumerate(tensors) if before[i] is None or tensor._version != before[i]}
        if not written:
            return Alternative(name, partial(call.fn, *call.args, **call.kwargs), rewarm=True), call
        unused = self.build(size)
        originals = {id(tensor) for index, tensor in enumerate(unused.tensors()) if index in written}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in originals:
                return tensor
            return twin(tensor).requires_grad_(tensor.requires_grad) if tensor.is_leaf else tensor.clone()

        return Alternative(name, Call.__call__, lambda: (unused.map_tensors(copy),), rewarm=True), unused


def as_case(case: Case | Callable[..., Any] | str) -> Case:
    """A case from the user's function, or from a target that names one."""
    if isinstance(case, Case):
        return case
    function = load_target(case) if isinstance(case, str) else case
    name = getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = None
    if parameters is None or isinstance(function, torch.nn.Module):
        raise UsageError(f"{name} is not a case. {EXAMPLE}")
    required = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if required:
        raise UsageError(f"{name} is not a case: its parameter {required[0]!r} has no default. {EXAMPLE}")
    if not parameters or type(parameters[0].default) is not int:
        return Case(name, function, None, None)
    first = parameters[0]
    if first.default < 1:
        raise UsageError(f"The case {name} has the default {first.name}={first.default}. A size starts at 1.")
    if first.kind is first.KEYWORD_ONLY:
        return Case(name, lambda size=first.default: function(**{first.name: size}), first.name, first.default)
    return Case(name, function, first.name, first.default)


def _with_its_decode(call: Call) -> Call:
    """A keyword `decode` is for the sequence check. A function that may want it for itself keeps it."""
    decode, parameters = call.kwargs.get("decode"), getattr(signature(call.fn), "parameters", {})
    if not callable(decode) or "decode" in parameters:
        return call
    if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
        return replace(call, decode=call.kwargs.pop("decode"))
    return replace(call, decode=decode) if takes_piece_and_state(decode) else call


def case_of_call(call: Call, name: str) -> Case:
    """One with no size."""
    return Case(name, partial(Call.parts, call), None, None)
