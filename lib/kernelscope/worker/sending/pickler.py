"""cloudpickle, taught the things in PyTorch code that it refuses or would change."""

import builtins
import contextvars
import copyreg
import ctypes
import functools
import importlib
import inspect
import io
import linecache
import marshal
import math
import operator
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import torch
import torch.fx
from torch import nn
from torch.optim import Optimizer

from kernelscope.call.tensors import is_dense
from kernelscope.call.walk import is_the_users, items_of, names_used, plain_type
from kernelscope.worker.sending import buffers, ops, tensors
from kernelscope.worker.sending.modules import global_named, is_importable, is_marker, library_of

Reduced = tuple[Any, ...] | None

LOCK, REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())
CACHED_FUNCTION = type(functools.cache(id))

# A class that has one of these from anywhere else knows best how it is pickled.
WAYS_TO_PICKLE = ("__getstate__", "__reduce__", "__reduce_ex__")
USUAL_HOMES = (None, "torch.nn.modules.module", "torch.nn.utils.parametrize", "torch.optim.optimizer")

TRITON_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def _has_a_name(value: Any) -> bool:
    """Whether an import leads to it."""
    module = getattr(value, "__module__", None)
    return is_importable(module) and getattr(sys.modules[str(module)], getattr(value, "__name__", ""), None) is value


def _has_a_librarys_name(function: FunctionType) -> bool:
    """A patch made with `functools.wraps` has. Sent by that name, it would arrive as the function that it replaces."""
    home, named = sys.modules.get(function.__globals__.get("__name__", "")), sys.modules.get(function.__module__)
    return home is not None and named is not None and is_the_users(home) and not is_the_users(named)


def _lacks_a_home(kind: type) -> bool:
    """A class from Rust or C may claim to be built in. Sent by value, it would arrive without its methods."""
    return kind.__module__ == "builtins" and kind.__name__ not in vars(builtins) and kind not in vars(types).values()


def _whole_state(value: Any) -> Reduced:
    """torch leaves out an optimizer's hooks and a module's compiled call, and refuses a parametrized module."""
    if not isinstance(value, nn.Module | Optimizer):
        return None
    homes = (getattr(getattr(type(value), method), "__module__", None) for method in WAYS_TO_PICKLE)
    if not all(home in USUAL_HOMES for home in homes):
        return None
    return copyreg.__newobj__, (type(value),), dict(vars(value))  # type: ignore[attr-defined]


def _fill(table: Any, state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    vars(table).update(state[0])
    for key, item in state[1]:
        plain_type(table).__setitem__(table, key, item)


def _dict_subclass(value: Any) -> Reduced:
    """pickle would go through its own methods, which may build or import every entry, and through its constructor."""
    if not isinstance(value, dict) or type(value) is OrderedDict or not hasattr(value, "__dict__"):
        return None
    kind, plain = type(value), plain_type(value)
    if any(
        getattr(kind, way, None) is not getattr(plain, way, None)
        for way in (*WAYS_TO_PICKLE, "__setstate__", "__new__")
    ):
        return None
    return copyreg.__newobj__, (kind,), (dict(vars(value)), list(items_of(value))), None, None, _fill  # type: ignore[attr-defined]


def _hooks(module: nn.Module) -> dict[str, dict[Any, Any]]:
    """Those in Python, which torch's own ways to pickle a traced or scripted module leave out."""
    tables = {name: table for name, table in vars(module).items() if "_hooks" in name and isinstance(table, dict)}
    scripted = torch.jit.ScriptFunction
    return {
        name: {key: hook for key, hook in table.items() if not isinstance(hook, scripted)}
        for name, table in tables.items()
    }


def _add_hooks(root: nn.Module, hooks: dict[str, dict[str, dict[Any, Any]]]) -> None:
    for path, module in root.named_modules():
        for name, table in hooks.get(path, {}).items():
            vars(module)[name].update(table)


def _graph_module(value: Any) -> Reduced:
    if not isinstance(value, torch.fx.GraphModule):
        return None
    return *value.__reduce__()[:2], {"": _hooks(value)}, None, None, _add_hooks


def _loaded_script(saved: bytes, held: dict[str, torch.Tensor]) -> Any:
    """It gets the tensors that the rest of the call has, such as an optimizer."""
    module = torch.jit.load(io.BytesIO(saved))
    for name, tensor in held.items():
        path, _, attribute = name.rpartition(".")
        setattr(operator.attrgetter(path)(module) if path else module, attribute, tensor)
    return module


def _script(value: Any) -> Reduced:
    if isinstance(value, torch._C.ScriptMethod):
        return getattr, (torch.jit._recursive.wrap_cpp_module(value.owner), value.name)
    if isinstance(value, torch.jit.ScriptFunction):
        return _loaded_script, (value.save_to_buffer({}), {})
    if not isinstance(value, torch.jit.ScriptModule):
        return None
    saved = io.BytesIO()
    torch.jit.save(value, saved)
    held = dict(value.named_parameters(remove_duplicate=False)) | dict(value.named_buffers(remove_duplicate=False))
    hooks = {path: _hooks(module) for path, module in value.named_modules()}
    return _loaded_script, (saved.getvalue(), held), hooks, None, None, _add_hooks


def _made(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return kind(*args, **kwargs)


def _compiled(value: Any) -> Reduced:
    """A function from `torch.compile` is compiled anew, with the same settings."""
    if type(value).__name__ == "OptimizeContext":
        options = {"dynamic": value._dynamic, "compiler_config": value.compiler_config}
        return _made, (type(value), value.__reduce__()[1], options)
    if type(value) is not FunctionType or not value.__code__.co_filename.endswith("_dynamo/eval_frame.py"):
        return None
    context = inspect.getclosurevars(value).nonlocals.get("self")
    original = getattr(value, "_torchdynamo_orig_callable", None)
    return (operator.call, (context, original)) if context and original and not _has_a_name(value) else None


def _triton_kernel(value: Any) -> Reduced:
    if not type(value).__module__.startswith("triton.runtime") or _has_a_name(value):
        return None
    if type(value).__name__ == "JITFunction":
        options = {name: getattr(value, name) for name in TRITON_OPTIONS if hasattr(value, name)}
        return _made, (type(value), (value.fn,), options)
    if type(value).__name__ == "InterpretedFunction":
        return _made, (type(value), (value.fn,), value.kwargs)
    return None


def _cached_anew(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _of_python(value: Any) -> Reduced:
    if isinstance(value, ModuleType) and type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
        return importlib.import_module, (value.__name__,)  # such as torch.backends.cudnn
    if type(value) in (LOCK, REENTRANT_LOCK):
        return _new_lock, (type(value) is REENTRANT_LOCK,)
    if type(value) is weakref.ref and value() is not None:
        return weakref.ref, (value(),)
    if type(value) is CACHED_FUNCTION and not _has_a_name(value):
        return _cached_anew, (value.__wrapped__, value.cache_parameters())
    if type(value) is BuiltinFunctionType and _has_a_name(value):  # pybind11 gives its functions no way of their own
        return getattr, (sys.modules[value.__module__], value.__name__)
    return None


def _of_one_process(value: Any) -> Reduced:
    """Objects that are known by their identity, or hold a value for one thread."""
    if type(value) is ContextVar:
        current, options = [value.get(None)] if value in contextvars.copy_context() else [], {}
        with suppress(LookupError):
            options["default"] = contextvars.Context().run(value.get)
        return _context_variable, (global_named(value), value.name, options, current)
    if type(value) is threading.local:
        return threading.local, (), dict(vars(value)), None, None, _set_attributes
    if type(value) is ctypes.CDLL:
        return ctypes.CDLL, (value._name,), _c_functions(value), None, None, _set_c_functions
    named = global_named(value) if is_marker(value) else None
    return named.__reduce__() if named else None


def _context_variable(
    imported: ContextVar[Any] | None, name: str, options: dict[str, Any], current: list[Any]
) -> ContextVar[Any]:
    variable = imported or ContextVar(name, **options)
    for value in current:
        variable.set(value)
    return variable


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)


def _c_functions(library: ctypes.CDLL) -> dict[str, tuple[Any, Any]]:
    used = {name: each for name, each in vars(library).items() if isinstance(each, library._FuncPtr)}
    return {name: (function.argtypes, function.restype) for name, function in used.items()}


def _set_c_functions(library: ctypes.CDLL, signatures: dict[str, tuple[Any, Any]]) -> None:
    for name, (argtypes, restype) in signatures.items():
        getattr(library, name).restype = restype
        if argtypes is not None:
            getattr(library, name).argtypes = argtypes


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


REDUCERS = (
    ops.reduced_lookup,
    ops.reduced_custom_op,
    buffers.reduced_memmap,
    _script,
    _graph_module,
    _whole_state,
    _dict_subclass,
    _compiled,
    _triton_kernel,
    _of_python,
    _of_one_process,
)


def _with_its_own_globals(function: FunctionType, reduced: tuple[Any, ...]) -> Reduced:
    """cloudpickle gives a library's inner function, such as a hook, copies that the rest of the library never sees."""
    if not (namespace := library_of(function)):
        return reduced
    make, (code, _, *others), (attributes, slots), *rest = reduced
    return make, (code, namespace, *others), (attributes, slots | {"__globals__": {}}), *rest


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Of the code that it sends by value, it notes the names `mentioned`, and the `sources` that are in no file.

    `modules` has the names of those that anything in the pickle comes from, and `classes` each class as text.
    """

    def __init__(self, file: IO[bytes], buffer_callback: Callable[[Any], bool] | None = None) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffer_callback)
        self.mentioned: set[str] = set()
        self.sources: dict[str, Any] = {}
        self.modules: set[str] = set()
        self.classes: set[str] = set()

    def _note(self, code: CodeType) -> None:
        self.mentioned.update(names_used(code))
        cached = linecache.cache.get(code.co_filename, ())
        if len(cached) > 1 and cached[1] is None:  # a notebook's cell, which has no time of change
            self.sources[code.co_filename] = cached

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType | FunctionType | type):
            self.modules.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        if isinstance(value, type):
            self.classes.add(str(value))
            if _lacks_a_home(value) and (named := global_named(value)):
                return named.__reduce__()
        if isinstance(value, CodeType):
            self._note(value)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name, which findings cite
        if is_dense(value):
            return tensors.reduced(value)
        if type(value) is FunctionType and _has_a_librarys_name(value):
            return self._dynamic_function_reduce(value)
        if not isinstance(value, type):
            for reducer in REDUCERS:
                if reduced := reducer(value):
                    return reduced
        reduced = super().reducer_override(value)
        is_by_value = type(value) is FunctionType and reduced is not NotImplemented
        return _with_its_own_globals(value, reduced) if is_by_value else reduced


class _Trial(Pickler):
    """It writes nothing, and gives up beyond a size."""

    def __init__(self, limit: float) -> None:
        self.room = limit
        super().__init__(self)

    def _take(self, size: int) -> None:
        self.room -= size
        if self.room < 0:
            raise MemoryError

    def write(self, data: Any) -> None:
        self._take(memoryview(data).nbytes)

    def reducer_override(self, value: Any) -> Any:
        if not is_dense(value):
            return super().reducer_override(value)
        self._take(value.numel() * value.element_size())
        return int, ()


def can_be_sent(value: Any, max_bytes: int | None = None) -> bool:
    try:
        _Trial(max_bytes or math.inf).dump(value)
    except Exception:
        return False
    return True


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
