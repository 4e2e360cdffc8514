"""A callable with its arguments, and the names that the user's code gives them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.tensors import dense_tensors
from kernelscope.errors import UsageError

Decode = Callable[[Any, Any], tuple[Any, Any]]


class _Keywords(dict[str, Any]):
    """A case's keywords in a notebook. They bring its `decode` to a check, while `fn(**kwargs)` does not get it."""

    decode: Decode | None = None


@dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    decode: Decode | None = field(default=None, kw_only=True)  # which only the sequence check runs

    def __call__(self) -> Any:
        return self.fn(*self.args, **self.kwargs)

    def parts(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """What `as_call` makes this call from."""
        kwargs = _Keywords(self.kwargs)
        kwargs.decode = self.decode
        return self.fn, self.args, kwargs if self.decode is not None else self.kwargs

    def tensors(self) -> list[Tensor]:
        """Those in the arguments and in their plain containers."""
        return [leaf for leaf in pytree.tree_flatten((self.args, self.kwargs))[0] if isinstance(leaf, Tensor)]

    def map_tensors(self, change: Callable[[Tensor], Any]) -> "Call":
        """The same call with each dense tensor among `tensors()` changed, once however often it is passed."""
        changed = {id(tensor): change(tensor) for tensor in dense_tensors((self.args, self.kwargs))}
        args, kwargs = pytree.tree_map(lambda leaf: changed.get(id(leaf), leaf), (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def with_keywords(self, **keywords: Any) -> "Call":
        return replace(self, kwargs=self.kwargs | keywords)

    def with_values(self, values: Mapping[int | str, Any]) -> "Call":
        """The same call with other values for arguments that it has, each known by its position or its keyword."""
        args = tuple(values.get(position, value) for position, value in enumerate(self.args))
        return replace(self, args=args, kwargs={name: values.get(name, value) for name, value in self.kwargs.items()})

    def seeded(self, seed: int) -> Any:
        """Make the call with torch's generators at this seed."""
        torch.manual_seed(seed)
        return self()

    def elements(self) -> int:
        """In all its tensors, or else the characters in its texts, and at least 1."""
        texts = (leaf for leaf in pytree.tree_leaves(self.args) if isinstance(leaf, str))
        return max(1, sum(tensor.numel() for tensor in self.tensors()) or sum(map(len, texts)))

    def argument_names(self) -> list[str]:
        """The function's own name for each positional argument."""
        known = signature(self.fn)
        parameters = known.parameters.values() if known else ()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
        if inspect.isbuiltin(self.fn) and rest == "args" and len(self.args) > len(names):
            names = []  # torch has listed another overload
        unnamed = len(self.args) - len(names)
        if rest != "args":
            return [*names, *(f"{rest}[{index}]" for index in range(unnamed))][: len(self.args)]
        return [*names, *(f"input{len(names) + index or ''}" for index in range(unnamed))][: len(self.args)]


@dataclass(frozen=True, eq=False)
class Sides:
    """Two callables that should give the same answer. A reference that was recorded earlier is None.

    Calling it runs both, so that one watched run shows all that either touches. A variant runs one of them.
    """

    reference: Callable[..., Any] | None
    candidate: Callable[..., Any]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        output = None if self.reference is None else self.reference(*args, **kwargs)
        with suppress(Exception):  # it is met again, and reported, when the candidate runs alone
            if self.candidate is not self.reference:
                self.candidate(*args, **kwargs)
        return output


def as_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
    if not callable(fn):
        raise UsageError(f"fn must be a function or a module, not a {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args must be a tuple, not a {type(args).__name__}. One argument needs a comma: `(x,)`.")
    if not isinstance(kwargs, Mapping | None):
        raise UsageError(f"kwargs must be a dict, not a {type(kwargs).__name__}.")
    return Call(fn, tuple(args), dict(kwargs or {}), decode=kwargs.decode if isinstance(kwargs, _Keywords) else None)


def further_calls(fn: Callable[..., Any], examples: Any, kwargs: Mapping[str, Any] | None) -> list[Call]:
    if not isinstance(examples, list | tuple | None) or not all(isinstance(e, list | tuple) for e in examples or ()):
        raise UsageError("examples must be a list of tuples of arguments, such as [(x,), (y,)].")
    return [as_call(fn, args, kwargs) for args in examples or ()]


def name_of(fn: Callable[..., Any]) -> str:
    fn = fn.func if isinstance(fn, partial) else fn
    # A custom op has only its qualified name.
    return str(getattr(fn, "__name__", None) or getattr(fn, "_qualname", type(fn).__name__))


def signature(fn: Callable[..., Any]) -> inspect.Signature | None:
    """Of a module's `forward`, of a custom op's body, or of what torch lists for one of its built-in functions."""
    if isinstance(fn, Sides):
        fn = fn.candidate if fn.reference is None else fn.reference
    fn = getattr(fn, "_orig_mod", None) or getattr(fn, "_init_fn", fn)
    if isinstance(fn, torch.nn.Module):
        fn = fn.forward
    with suppress(TypeError, ValueError, AttributeError):  # torch makes no list once a partial replaces a function
        listed = torch.overrides.get_testing_overrides().get(fn, fn) if inspect.isbuiltin(fn) else fn
        return inspect.signature(listed)
    return None


def takes_piece_and_state(decode: Callable[..., Any]) -> bool:
    try:
        if known := signature(decode):
            known.bind(None, None)
    except TypeError:
        return False
    return True
