"""cloudpickle, taught the things in PyTorch code that it refuses or would change."""

import copyreg
import functools
import importlib
import inspect
import io
import linecache
import marshal
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import IO, Any

import cloudpickle
import torch
from torch import nn
from torch.optim import Optimizer

from kernelscope.calls.tensors import is_dense
from kernelscope.calls.walk import names_used
from kernelscope.process.sending import ops, tensors
from kernelscope.process.sending.modules import is_importable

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


def _whole_state(value: Any) -> Reduced:
    """torch leaves out an optimizer's hooks and a module's compiled call, and refuses a parametrized module."""
    if not isinstance(value, nn.Module | Optimizer):
        return None
    homes = (getattr(getattr(type(value), method), "__module__", None) for method in WAYS_TO_PICKLE)
    if not all(home in USUAL_HOMES for home in homes):
        return None
    return copyreg.__newobj__, (type(value),), dict(vars(value))  # type: ignore[attr-defined]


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
    return _loaded_script, (saved.getvalue(), held)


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


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


REDUCERS = (ops.reduced_lookup, ops.reduced_custom_op, _script, _whole_state, _compiled, _triton_kernel, _of_python)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Of the code that it sends by value, it notes the names `mentioned`, and the `sources` that are in no file."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=5)
        self.mentioned: set[str] = set()
        self.sources: dict[str, Any] = {}

    def _note(self, code: CodeType) -> None:
        self.mentioned.update(names_used(code)[1])
        cached = linecache.cache.get(code.co_filename, ())
        if len(cached) > 1 and cached[1] is None:  # a notebook's cell, which has no time of change
            self.sources[code.co_filename] = cached

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self._note(value)
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name, which findings cite
        if is_dense(value):
            return tensors.reduced(value)
        if not isinstance(value, type):
            for reducer in REDUCERS:
                if reduced := reducer(value):
                    return reduced
        return super().reducer_override(value)


class _Trial(Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (int, ()) if is_dense(value) else super().reducer_override(value)


def can_be_sent(value: Any) -> bool:
    try:
        _Trial(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True


def dumps(value: Any) -> bytes:
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
