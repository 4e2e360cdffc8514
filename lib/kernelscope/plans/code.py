"""A plan as plain code to paste: the functions of `steps` that it uses, and the lines that call them."""

import ast
import inspect
import keyword
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import nn

from kernelscope.calls.call import Call, name_of
from kernelscope.plans import steps
from kernelscope.plans.plan import COPYING_WEIGHTS, Step
from kernelscope.quantities import join_words
from kernelscope.results.values import Named, Unsaved, encode

WIDTH = 116

RESULT = "planned"


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign):
        return [ast.unparse(statement.targets[0])]
    return [statement.name] if isinstance(statement, ast.FunctionDef) else []


@cache
def _statements() -> list[tuple[ast.stmt, str]]:
    source = inspect.getsource(steps)
    lines = [line.partition("  # type: ignore")[0] for line in source.splitlines()]
    return [(each, "\n".join(lines[each.lineno - 1 : each.end_lineno])) for each in ast.parse(source).body]


def _definitions(kinds: Iterable[str]) -> str:
    needed, chosen = {"torch", *kinds}, list[str]()
    for statement, text in reversed(_statements()):  # each needs only what stands above it
        if needed.intersection(_defined(statement)):
            needed |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            gap = {ast.FunctionDef: "\n\n", ast.Assign: "\n"}.get(type(statement), "")
            chosen.insert(0, gap + text)
    return "\n".join(chosen)


def _literal(value: Any, function: str) -> str:
    if isinstance(value, Named):
        return value.name or function
    if isinstance(value, torch.dtype | torch.memory_format):
        return str(value)
    data = encode(value)
    if isinstance(data, dict) and isinstance(text := data.get("object"), Unsaved):
        return text if text.isidentifier() else f"...  # put in {' '.join(text.split())}\n"
    if isinstance(data, float) and not abs(data) < float("inf"):
        return f"float({str(data)!r})"
    return repr(value if isinstance(data, dict | list) else data)


def _argument(name: str, value: Any, function: str) -> str:
    """On as many lines as a long list of paths needs."""
    if len(text := f"    {name}={_literal(value, function)},") <= WIDTH or type(value) not in (list, dict):
        return text
    items = (
        [f"{key!r}: {item!r}," for key, item in value.items()]
        if type(value) is dict
        else [f"{item!r}," for item in value]
    )
    opening, closing = "{}" if type(value) is dict else "[]"
    return "\n".join([f"    {name}={opening}", *(f"        {item}" for item in items), f"    {closing},"])


def _line(step: Step, inner: str, function: str) -> str:
    arguments = [inner, *(f"{name}={_literal(value, function)}" for name, value in step.settings.items())]
    if len(line := f"{RESULT} = {step.kind}({', '.join(arguments)})") <= WIDTH and "\n" not in line:
        return line
    rows = [_argument(name, value, function) for name, value in step.settings.items()]
    return "\n".join([f"{RESULT} = {step.kind}(", f"    {inner},", *rows, ")"])


def function_name(call: Call) -> str:
    """What the user's code most likely calls it."""
    if isinstance(call.fn, nn.Module):
        return "model"
    name = name_of(call.fn)
    if isinstance(getattr(call.fn, "__self__", None), nn.Module):
        return f"model.{name}"
    return name if inspect.isfunction(call.fn) and name.isidentifier() and not keyword.iskeyword(name) else "fn"


def code_of(plan: Sequence[Step], call: Call, notes: Sequence[str] = ()) -> str:
    function = function_name(call)
    used = [value.name for step in plan for value in step.settings.values() if isinstance(value, Named)]
    yours = join_words(list(dict.fromkeys(filter(None, [function, *used]))))
    comments = [f"This needs your own {yours}. Call {RESULT} in place of {function}.", *notes]
    if any(step.kind in COPYING_WEIGHTS for step in plan):
        comments.append("It holds a copy of the weights, so run these lines again whenever they change.")
    lines = [f"# {row}" for comment in comments for row in textwrap.wrap(comment, WIDTH)]
    lines += [_line(step, RESULT if index else function, function) for index, step in enumerate(plan)]
    return f"{_definitions(step.kind for step in plan)}\n\n\n" + "\n".join(lines) + "\n" if plan else ""
