"""Finding the backward passes that are written by hand, in an `autograd.Function` or for an op of `torch.library`."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd import Function

from kernelscope.call.call import Call
from kernelscope.cells import cite

_TORCH = f"{Path(torch.__file__).parent}/"


class Backward(NamedTuple):
    """`name` is that of the Function or the op, and `source` the line at which its backward pass begins."""

    name: str
    source: str | None


def _code_of(backward: Any) -> Any:
    """Of the function that somebody wrote, inside those that torch wraps around it. None if it is torch's own."""
    backward = inspect.unwrap(getattr(backward, "func", backward))
    if not (code := getattr(backward, "__code__", None)):
        return backward and getattr(type(backward).__call__, "__code__", None)
    if not code.co_filename.startswith(_TORCH):
        return code
    inside = inspect.getclosurevars(backward).nonlocals
    of_an_op = getattr(inside.get("info"), "_backward_fn", None)
    under_vmap = getattr(inside.get("autograd_function"), "backward", None)
    wrapped = of_an_op or under_vmap or inside.get("orig_backward")
    return wrapped and _code_of(wrapped)


def _op_under_way() -> Call | None:
    """torch makes a Function for an op, whose arguments are good for one dispatch only. The op can be called again."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "autograd_impl" and frame.f_code.co_filename.startswith(_TORCH):
            return Call(*(frame.f_locals[name] for name in ("op", "args", "keyword_only_args")))
    return None


@contextmanager
def applications(handle: Callable[[Backward, Call, Call], Any] | None = None) -> Iterator[set[Backward]]:
    """It gives those that are met. `handle` gets each use: which it is, a call to repeat it, and the one to make."""
    met: set[Backward] = set()
    base = Function.__base__  # `Function.apply` goes on to this one's, even where the user has bound it beforehand

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        make = Call(super(base, function).apply, args, kwargs)  # type: ignore[arg-type]
        is_plain = issubclass(function, Function) and not torch._C._are_functorch_transforms_active()
        if not (code := is_plain and (_code_of(function.backward) or _code_of(function.vjp))):
            return make()
        op = _op_under_way() if function.__name__.startswith("GeneratedBackwardFor") else None
        name = str(op.fn).removesuffix(".default") if op else function.__name__.removeprefix("Vmapped")
        met.add(backward := Backward(name, cite(code.co_filename, code.co_firstlineno)))
        return handle(backward, op or Call(function.apply, args, kwargs), make) if handle else make()

    with mock.patch.object(base, "apply", classmethod(apply)):
        yield met
