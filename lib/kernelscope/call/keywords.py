"""Which keywords a function, a module or a C++ op takes."""

import difflib
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from kernelscope.call.call import Call, name_of, signature
from kernelscope.errors import UsageError, shorten


def _schemas(fn: Any) -> list[Any]:
    """Of an op in `torch.ops`, whose Python signature says nothing."""
    if hasattr(fn, "_schema") and hasattr(fn._schema, "arguments"):
        return [fn._schema]
    return list(fn._schemas.values()) if type(fn).__name__ == "OpOverloadPacket" else []


def _listed_by_pybind(fn: Callable[..., Any]) -> dict[str, str]:
    """Each argument with the text of its default, from the signature that begins its docstring."""
    first_line = (fn.__doc__ or "").partition("\n")[0] if inspect.isbuiltin(fn) else ""
    return dict(re.findall(r"(\w+): [^:=]*(?: = ([^,)]+))?[,)]", first_line))


def keywords_of(fn: Callable[..., Any]) -> list[str] | None:
    """None if it may take any."""
    bare = fn.func if isinstance(fn, partial) else fn
    if schemas := _schemas(bare):
        return list(dict.fromkeys(argument.name for schema in schemas for argument in schema.arguments))
    if not (known := signature(fn)):
        # What a binding left unnamed is called arg0, and is no keyword.
        named = [name for name in _listed_by_pybind(bare) if not re.fullmatch(r"arg\d+", name)]
        return named if inspect.isbuiltin(bare) else None
    parameters = known.parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]


def defaults_of(fn: Callable[..., Any]) -> dict[str, Any]:
    """The values that its keywords have when a call leaves them out. Of a pybind function's, only whole numbers."""
    if isinstance(fn, partial):
        return defaults_of(fn.func) | fn.keywords
    if schemas := _schemas(fn):
        arguments = (each for schema in schemas for each in schema.arguments)
        return {each.name: each.default_value for each in arguments if each.has_default_value()}
    if known := signature(fn):
        return {name: each.default for name, each in known.parameters.items() if each.default is not each.empty}
    return {name: int(text) if text.isdigit() else None for name, text in _listed_by_pybind(fn).items() if text}


def takes(fn: Callable[..., Any], keyword: str) -> bool:
    """False only when the signature rules it out."""
    known = keywords_of(fn)
    return known is None or keyword in known


def position_in(call: Call, keyword: str) -> int | None:
    """Its index among the call's positional arguments, if it is given there."""
    if schemas := _schemas(call.fn):
        names = [argument.name for argument in schemas[0].arguments]
    elif signature(call.fn):
        names = call.argument_names()
    else:
        names = list(_listed_by_pybind(call.fn))
    return names.index(keyword) if keyword in names[: len(call.args)] else None


def parse_keyword(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip().isidentifier():
        raise UsageError(f"{name} takes the name of a keyword, such as block_size, not {shorten(repr(value))}.")
    return value.strip()


def not_taken(fn: Callable[..., Any], keyword: str) -> str:
    """That it takes no such keyword, with the nearest one that it does take."""
    known = keywords_of(fn) or []
    nearest = difflib.get_close_matches(keyword, known, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"{name_of(fn)} takes no {keyword}.{hint} Its keywords: {shorten(', '.join(known)) or 'none'}."
