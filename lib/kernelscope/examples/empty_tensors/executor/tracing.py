"""torch.fx's tracer, made to record the writes that it would drop or refuse: `x += y` and `x[i] = y`."""

import copy
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod
from typing import Any

from torch import fx, nn
from torch.fx.proxy import Attribute

from kernelscope.call.call import name_of
from kernelscope.errors import UsageError, describe_exception
from kernelscope.measure.state import preserved_state

_AUGMENTED = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
WRITING_OPERATORS = (*(f"i{name}" for name in _AUGMENTED), "setitem")


class _Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Attribute:
        return _Attribute(self, name)

    def _write(self, name: str, *operands: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", getattr(operator, name), (self, *operands), {})


class _Attribute(Attribute, _Proxy):
    """Such as `x.T`, which can be written to as well."""


for _name in WRITING_OPERATORS:
    setattr(_Proxy, f"__{_name}__", partialmethod(_Proxy._write, _name))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or an update of a buffer would happen once, while tracing

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def trace(fn: Callable[..., Any]) -> tuple[nn.Module, fx.Graph]:
    """The graph, and the module that holds its parameters and constants."""
    if not callable(fn):
        raise UsageError(f"Executor takes a function or a module, not a {type(fn).__name__}.")
    if isinstance(fn, nn.Module) and (fn._forward_hooks or fn._forward_pre_hooks):
        raise UsageError(f"Tracing would drop the hooks on {name_of(fn)}. Remove them, or call them inside forward.")
    tracer = _Tracer()
    try:
        with preserved_state(), _attributes_restored(fn) as assigned:
            graph = tracer.trace(fn)
            root = copy.copy(tracer.root)  # with the constants that the tracer has stored on it
    except Exception as error:
        raise UsageError(
            f"torch.fx cannot trace {name_of(fn)}. {describe_exception(error)} "
            "Pass a plain function or a module whose control flow does not depend on its arguments."
        ) from error
    if assigned:
        raise UsageError(
            f"{name_of(fn)} assigns to its attribute {assigned[0]}, which a trace cannot repeat. "
            "Take it as an argument, return its next value, and name it in `state`."
        )
    return root, graph


@contextmanager
def _attributes_restored(fn: object) -> Iterator[list[str]]:
    """Leaves no proxy on the user's modules, and lists those that were there but for `self.buffer += ...`."""
    modules = list(fn.modules()) if isinstance(fn, nn.Module) else []
    tables = [(table, dict(table)) for module in modules for table in (vars(module), module._buffers)]
    assigned: list[str] = []
    try:
        yield assigned
    finally:
        for table, before in tables:
            for name, value in table.items():
                if isinstance(value, fx.Proxy) and not _updates(value.node, name):
                    assigned.append(name)
            table.clear()
            table.update(before)


def _updates(node: Any, attribute: str) -> bool:
    while getattr(getattr(node, "target", None), "__name__", "") in WRITING_OPERATORS:
        node = node.args[0]
    return isinstance(node, fx.Node) and node.op == "get_attr" and str(node.target).split(".")[-1] == attribute
