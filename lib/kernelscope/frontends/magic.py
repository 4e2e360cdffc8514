"""`%ks model(x)`: investigate a call as it is written, in any IPython."""

import ast
import builtins
import inspect
import linecache
import re
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from types import ModuleType
from typing import Any

from IPython.core.magic import Magics, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display
from torch import Tensor
from torch.nn.modules.loss import _Loss

import kernelscope as ks
from kernelscope.api.investigate import unchunked
from kernelscope.call.call import Call
from kernelscope.call.cases import case_of_call
from kernelscope.call.tensors import held_tensors
from kernelscope.call.walk import is_the_users, walk
from kernelscope.checks.registry import function_names
from kernelscope.errors import UsageError, unknown_name
from kernelscope.results.result import Result

# Besides each check's own function.
INVESTIGATIONS = ("check", "investigate", "scan_threads", "speed_up", "trace_memory", "trace_model", "tune_chunks")

USAGE = "Write %ks model(x), or name an investigation first: %ks check_layouts model(x)."

KNOWN = sorted([*INVESTIGATIONS, *function_names()])

# An investigation's name is a word that a space parts from the start of an expression. Before a bracket, which could
# be a call, it must be a known one.
LINE = re.compile(
    r"\s*(?:--max[-_]seconds[ =]\s*(?P<before>\S+)\s+)?"
    rf"(?:(?:ks\.)?(?P<name>(?:{'|'.join(KNOWN).replace('_', '[-_]')})(?=\s)"
    r"|(?!lambda\b|not\b)\w+(?:-\w+)?(?=\s+(?:--|(?!if\b|and\b|or\b)[^\W\d])))\s+)?"
    r"(?:--max[-_]seconds[ =]\s*(?P<after>\S+)\s+)?(?P<code>.*?)"
    r"(?:\s+--max[-_]seconds[ =]\s*(?P<last>[\w.]+))?\s*(?P<quiet>;)?\s*(?:#[^'\"]*)?",
    re.DOTALL,
)

FILE = "<%ks>"


def _evaluated(node: ast.expr, names: dict[str, Any]) -> Any:
    return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "<an argument of %ks>", "eval"), names)


def _first_name(node: ast.expr, names: dict[str, Any]) -> Any:
    """The value that `F.relu`, `layers[-1]` or `x.T.contiguous` starts from."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return names.get(node.id) if isinstance(node, ast.Name) else None


def _given_to(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def _is_a_librarys(value: Any) -> bool:
    is_code = isinstance(value, ModuleType) or inspect.isroutine(value)
    return is_code and not is_the_users(value)


def _reaches_a_model(*values: object) -> bool:
    return bool(walk(Call(_arguments, values, {})).modules)


def _is_plain_tensor_code(called: ast.expr, names: dict[str, Any]) -> bool:
    """A function of Python, torch or NumPy, or a tensor's method. Anything else may be the user's."""
    start = _first_name(called, names)
    if isinstance(called, ast.Name) and called.id not in names:
        return hasattr(builtins, called.id)  # and not the variable of a loop
    if isinstance(called, ast.Name | ast.Attribute) and _is_a_librarys(start):
        package = (start.__name__ if isinstance(start, ModuleType) else str(start.__module__)).partition(".")[0]
        return package in ("torch", "numpy", "math") and "ops" not in ast.unparse(called).split(".")
    return isinstance(called, ast.Attribute) and hasattr(Tensor, called.attr) and not is_the_users(type(start))


def _may_be_a_function(node: ast.expr, names: dict[str, Any]) -> bool:
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript) or _calls_in(node):
        return isinstance(node, ast.Lambda)
    try:
        return callable(_evaluated(node, names))
    except Exception:  # it has a value only in its loop, or behind its condition
        return True


def _only_makes_an_input(call: ast.Call, names: dict[str, Any]) -> bool:
    """It can reach no model, and is either given no tensor, or is plain tensor code that is given no function."""
    given = _given_to(call)
    passed = (names.get(each.id) for each in given if isinstance(each, ast.Name))
    if _reaches_a_model(_first_name(call.func, names), *passed):
        return False
    makes_tensors = any(_is_a_librarys(_first_name(each, names)) for each in _calls_in(*given))
    if not (makes_tensors or any(_tensor_names(each, names) for each in given)):
        return True
    return _is_plain_tensor_code(call.func, names) and not any(_may_be_a_function(each, names) for each in given)


def _is_one_call(node: ast.Call, names: dict[str, Any]) -> bool:
    """`model(x.T)` is one, with arguments to make first. In `loss(model(x), y)` and `model(x).sum()` all is meant."""
    called, given = _first_name(node.func, names), _given_to(node)
    if _tensor_names(node.func, names) or (_calls_in(node.func) and _reaches_a_model(called)):
        return False
    steps = (each for argument in given for each in ast.walk(argument) if isinstance(each, ast.Call | ast.BinOp))
    if (_is_a_librarys(called) or isinstance(called, _Loss)) and any(_tensor_names(each, names) for each in steps):
        return False  # nobody means torch.sum alone in `torch.sum(x @ w)`
    loops = (each for each in ast.walk(node) if isinstance(each, ast.comprehension))
    if _reaches_a_model(*(_first_name(loop.iter, names) for loop in loops)):
        return False
    return all(_only_makes_an_input(each, names) for each in _calls_in(*given))


def _tensor_names(node: ast.expr, names: dict[str, Any]) -> list[str]:
    used = (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and each.id in names)
    return sorted({name for name in used if held_tensors(names[name])})


def _arguments(*args: Any, **kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, kwargs


def call_of(code: str, names: dict[str, Any]) -> tuple[Call, str]:
    """The call that an expression stands for, and a name for it."""
    try:
        node = ast.parse(code.strip(), mode="eval").body
    except SyntaxError:
        raise UsageError(f"%ks takes one expression, and {code.strip()!r} cannot be read as one. {USAGE}") from None
    if isinstance(node, ast.Call) and (word := ast.unparse(node.func)) in KNOWN and word not in names:
        raise UsageError(f"Put a space after {word}, and no brackets around the call. {USAGE}")
    if isinstance(node, ast.Call) and _is_one_call(node, names):
        gather = ast.Call(ast.Name("_ks_arguments", ast.Load()), node.args, node.keywords)
        args, kwargs = _evaluated(gather, names | {"_ks_arguments": _arguments})
        return Call(_evaluated(node.func, names), args, kwargs), ast.unparse(node.func)
    if isinstance(node, ast.Name | ast.Attribute) or not (tensors := _tensor_names(node, names)):
        raise UsageError(f"%ks needs a call on tensors that have names, and was given {ast.unparse(node)}. {USAGE}")
    source = f"lambda {', '.join(tensors)}: {ast.unparse(node)}"
    linecache.cache[FILE] = len(source), None, [source], FILE
    function = eval(compile(source, FILE, "eval"), names)
    return Call(function, tuple(names[each] for each in tensors), {}), ast.unparse(node)


def _investigation(which: str, call: Call, name: str, seconds: str | None) -> Callable[[], Result]:
    if which == "tune_chunks":
        if seconds:
            raise UsageError("tune_chunks takes no --max-seconds: it ends when it has its pick.")
        call = unchunked(call)
        kwargs = {key: value for key, value in call.kwargs.items() if key != "chunk_size"}
        return partial(ks.tune_chunks, call.fn, call.args, kwargs)
    options: dict[str, Any] = {"max_seconds": seconds} if seconds else {}
    if which == "scan_threads":
        return partial(ks.scan_threads, case_of_call(call, name), **options)
    return partial(getattr(ks, which), call.fn, call.args, call.kwargs, name=name, **options)


def _ends_the_cell(shell: Any, line: str) -> bool:
    """IPython shows the value of a cell's last statement by itself."""
    if not (running := shell.displayhook.exec_result):
        return True  # a program has called the magic, and has its value
    caller = next((frame for frame, _ in walk_stack(None) if frame.f_globals is shell.user_global_ns), None)
    if not caller or caller.f_code.co_filename == "<timed eval>":  # %time passes the value on
        return bool(caller)
    last = ast.parse(shell.transform_cell(running.info.raw_cell)).body[-1]
    return (last.lineno, ast.unparse(last)) == (caller.f_lineno, f"get_ipython().run_line_magic('ks', {line!r})")


@magics_class
class KernelscopeMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_magic
    def ks(self, line: str, local_ns: dict[str, Any] | None = None) -> Result:
        """Investigate a call, and show and return the result.

        %ks model(x, mask=m)
        %ks check_layouts model(x)
        result = %ks check --max-seconds 30 loss(model(x), y)
        """
        parts = LINE.fullmatch(line.rstrip())
        assert parts
        shell: Any = self.shell
        if (which := (parts["name"] or "investigate").replace("-", "_")) not in KNOWN:
            raise unknown_name("investigation", which, KNOWN)
        if parts["code"].startswith("--"):
            raise unknown_name("option", parts["code"].split()[0], ["--max-seconds"])
        names: dict[str, Any] = shell.user_ns
        if local_ns and local_ns is not names:
            names = names | local_ns
        try:
            call, name = call_of(parts["code"], names)
        except NameError as error:
            raise UsageError(f"In {parts['code'].strip()}, {error}.") from None
        result = _investigation(which, call, name, parts["before"] or parts["after"] or parts["last"])()
        if not parts["quiet"] and not _ends_the_cell(shell, line):
            display(result)
        return result
