"""A plan as plain code to paste: its conditions, the functions that it uses, and the lines that call them."""

import ast
import inspect
import keyword
import pprint
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import nn

from kernelscope.call.call import Call, name_of
from kernelscope.plans import clones, edits, graphs, int8, known_ops, loader, pieces, runtimes, steps, tracing
from kernelscope.plans.plan import KINDS, Step, in_layers
from kernelscope.quantities import join_words
from kernelscope.results.values import Named, Unsaved, encode

WIDTH = 116

RESULT, STEPS = "planned", "plan_steps"


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
        return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
    return [statement.name] if isinstance(statement, ast.FunctionDef | ast.ClassDef) else []


@cache
def _statements() -> list[tuple[ast.stmt, str]]:
    source = "\n".join(
        map(inspect.getsource, (clones, steps, pieces, runtimes, known_ops, tracing, int8, graphs, edits, loader))
    )
    lines = [line.partition("  # type: ignore")[0] for line in source.splitlines()]
    own = (each for each in ast.parse(source).body if not str(getattr(each, "module", "")).startswith(__package__))
    return [(each, "\n".join(lines[each.lineno - 1 : each.end_lineno])) for each in own]


def definitions(names: Iterable[str]) -> str:
    """The code of these functions and of all that they use, under its imports."""
    needed, imports, chosen = set(names), set[str](), list[str]()
    for statement, text in reversed(_statements()):  # each needs only what stands above it
        if needed.intersection(_defined(statement)):
            needed |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            if isinstance(statement, ast.Import | ast.ImportFrom):
                start = text.rpartition("import ")[0]
                pairs = zip(statement.names, _defined(statement), strict=True)
                imports |= {f"{start}import {ast.unparse(alias)}" for alias, name in pairs if name in needed}
            else:
                chosen.insert(0, text)
    return "\n\n".join(["\n".join(sorted(imports, key=lambda text: (text.startswith("from"), text))), *chosen])


def _steps_in_a_function(kinds: Iterable[str]) -> str:
    body = definitions(["types", *kinds])
    note, last = '"""Inside a function, these take none of your names."""', "return types.SimpleNamespace(**locals())"
    body = f"{note}\n{body}\n\n{last}"
    return f"import torch\n\n\ndef make_{STEPS}():\n{textwrap.indent(body, '    ')}\n\n\n{STEPS} = make_{STEPS}()"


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
    start = f"    {name}="
    rows = pprint.pformat(value, width=WIDTH - len(start), compact=True, sort_dicts=False)
    return start + textwrap.indent(rows, " " * len(start)).lstrip() + ","


def _expression(step: Step, inner: list[str], function: str) -> str:
    arguments = [*inner, *(f"{name}={_literal(value, function)}" for name, value in step.settings.items())]
    if len(line := f"{STEPS}.{step.kind}({', '.join(arguments)})") + len(f"{RESULT} = ") <= WIDTH and "\n" not in line:
        return line
    rows = [*(f"    {name}," for name in inner), *(_argument(*item, function) for item in step.settings.items())]
    return "\n".join([f"{STEPS}.{step.kind}(", *rows, ")"])


def _statement(layer: list[Step], inner: str, function: str, passed: list[str]) -> str:
    if not layer[0].is_edit:
        return f"{RESULT} = {_expression(layer[0], [inner], function)}"
    rows = [f"{row}," for row in (inner, *(_expression(step, [], function) for step in layer))]
    rows += [f"arguments=[{', '.join(passed)}],"] if passed else []
    return "\n".join([f"{RESULT} = {STEPS}.on_clones(", *(textwrap.indent(row, "    ") for row in rows), ")"])


def _variable_of(model: nn.Module) -> str:
    """In a script or a notebook, where `model` may well be another one."""
    variables = vars(sys.modules["__main__"])
    if variables.get("model") is model:
        return "model"
    names = [name for name, value in variables.items() if value is model and not name.startswith("_")]
    unnamed = "examined_model" if "model" in variables else "model"
    return min(names, key=lambda name: name == "fn", default=unnamed)


def _renamed(step: Step, old: str, new: str) -> Step:
    named = {key: value.name for key, value in step.settings.items() if isinstance(value, Named)}
    renamed = {key: Named(re.sub(rf"^{old}\b", new, name)) for key, name in named.items()}
    return Step(KINDS[step.kind], **step.settings | renamed)


def _in_the_users_names(plan: Sequence[Step], call: Call) -> tuple[str, Sequence[Step]]:
    """What their code most likely calls the function, and the steps with that name."""
    name, owner = name_of(call.fn), getattr(call.fn, "__self__", call.fn)
    if isinstance(owner, nn.Module):
        model = _variable_of(owner)
        return model if owner is call.fn else f"{model}.{name}", [_renamed(step, "model", model) for step in plan]
    if isinstance(call.fn, FunctionType | partial):
        return name if inspect.isfunction(call.fn) and name.isidentifier() and not keyword.iskeyword(
            name
        ) else "fn", plan
    # A callable object, or the owner of a method, is `self` only in its own code.
    return "fn", [_renamed(step, "self", "fn.__self__" if inspect.ismethod(call.fn) else "fn") for step in plan]


def code_of(plan: Sequence[Step], call: Call, notes: Sequence[str]) -> str:
    """The `notes` come first."""
    function, plan = _in_the_users_names(plan, call)
    layers = in_layers(plan)
    used = [value.name for step in plan for value in step.settings.values() if isinstance(value, Named)]
    arguments = dict(zip(call.argument_names(), call.args, strict=True)) | call.kwargs
    passed = [name for name in arguments if name in {re.split(r"[.[]", each)[0] for each in used}]
    yours = join_words(list(dict.fromkeys(filter(None, [function, *used]))))
    comments = [*notes, f"This needs your own {yours}. Call {RESULT} in place of {function}."]
    if any(step.copies_weights for step in plan):
        comments.append("It holds a copy of the weights, so run these lines again whenever they change.")
    first = [f"# {row}" for comment in comments for row in textwrap.wrap(comment, WIDTH)]
    kinds = [*(step.kind for step in plan), *("on_clones" for step in plan if step.is_edit)]
    last = [_statement(layer, RESULT if index else function, function, passed) for index, layer in enumerate(layers)]
    reminder = f"# Here {function} must be the one that was examined."
    return "\n".join([*first, _steps_in_a_function(kinds), reminder, *last, ""])
