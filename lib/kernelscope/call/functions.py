"""Finding the backward passes that are written by hand, in an `autograd.Function` or for a registered op."""

import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.autograd import Function

from kernelscope.call.call import Call
from kernelscope.cells import cite

_TORCH = f"{Path(torch.__file__).parent}/"

# In the dispatcher's account of an op. The same line with another kind of file is a registration from Python.
_AUTOGRAD_IN_CPP = re.compile(r"^Autograd\S*: registered at (.+\.(?:cpp|cc|cxx|cu|mm)):(\d+) ::", re.MULTILINE)
_OF_TORCH = ("aten", "prims", "profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd", "inductor")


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


@cache
def _backward_in_cpp(name: str) -> Backward | None:
    """Of the op `namespace::name`, in any of its overloads. Its source is the line that registers it."""
    namespace, _, op = name.partition("::")
    with suppress(AttributeError, RuntimeError):  # TorchScript's own ops are unknown to the dispatcher
        for overload in () if namespace in _OF_TORCH else getattr(getattr(torch.ops, namespace), op).overloads():
            account = torch._C._dispatch_dump(f"{name}.{overload}".removesuffix(".default"))
            if found := _AUTOGRAD_IN_CPP.search(account):
                return Backward(f"{namespace}.{op}", cite(found[1], int(found[2])))
    return None


@contextmanager
def ops_with_a_backward_in_cpp(handle: Callable[[Backward, Call, Call], Any]) -> Iterator[None]:
    """`handle` gets each call of one through `torch.ops`, as it does from `applications`."""

    def watched(kind: type) -> Any:
        plain = kind.__call__

        def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            make = Call(plain, (op, *args), kwargs)
            backward = _backward_in_cpp(getattr(op, "overloadpacket", op)._qualified_op_name)
            return handle(backward, Call(op, args, kwargs), make) if backward else make()

        return mock.patch.object(kind, "__call__", call)

    with watched(torch._ops.OpOverload), watched(torch._ops.OpOverloadPacket):
        yield
