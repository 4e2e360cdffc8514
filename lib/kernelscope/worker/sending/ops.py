"""Ops that are not torch's own. A fresh process must register them again before it can call them."""

import inspect
import sys
from collections.abc import Collection
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from kernelscope.errors import KernelscopeError
from kernelscope.worker.sending.modules import is_importable, users_files

KEYS = ("CPU", "CUDA", "Autograd", "AutogradCPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
KERNEL_KEYS = ("/CPU", "/AutogradCPU", "/Autograd")

# What `register_fake`, `register_autograd` and their like keep on a custom op.
REGISTERED = ("_abstract_fn", "_backward_fn", "_setup_context_fn", "_torch_dispatch_fns", "_disabled_kernel")


def _custom_ops() -> dict[str, Any]:
    return getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})


def _kernels(name: str) -> set[str]:
    """Empty if there is no such op."""
    if name not in torch._C._dispatch_get_all_op_names():
        return set()
    return {key for key in KEYS if torch._C._dispatch_has_kernel_for_dispatch_key(name, key)}


def modules_that_may_register(namespace: str) -> list[str]:
    packages = [name for name in sys.modules if "." not in name and name.startswith(namespace)]
    files = (name for name, file in users_files().items() if namespace.encode() in Path(file).read_bytes())
    return [name for name in (*packages, *files) if is_importable(name)]


@dataclass(frozen=True)
class Registration:
    """How an op came to be. Unpickling the `custom_op` registers it, and otherwise one of the `modules` must."""

    name: str
    kernels: set[str]
    custom_op: Any
    modules: list[str]

    @staticmethod
    def of(name: str) -> "Registration":
        custom_op = _custom_ops().get(name)
        modules = [] if custom_op else modules_that_may_register(name.partition("::")[0])
        return Registration(name, _kernels(name), custom_op, modules)

    def repeat(self) -> None:
        modules = iter(self.modules)
        while not self.custom_op and not self.kernels <= _kernels(self.name):
            if not (module := next(modules, None)):
                raise KernelscopeError(
                    f"Importing your modules does not register the op {self.name}. Register it in a module, or with "
                    "torch.library.custom_op."
                )
            import_module(module)


def replaced_kernels() -> set[str]:
    """torch's own ops to which Python code has given another kernel, as `aten/relu/CPU`."""
    return {
        key for key in getattr(torch.library, "_impls", ()) if key.startswith("aten/") and key.endswith(KERNEL_KEYS)
    }


def replace_kernels(wanted: set[str], modules: list[str]) -> None:
    waiting = iter(modules)
    while missing := wanted - replaced_kernels():
        if not (module := next(waiting, None)):
            raise KernelscopeError(
                f"Importing your modules does not repeat your replacement of the kernel {min(missing)}."
            )
        import_module(module)


def registrations(mentioned: Collection[str]) -> list[Registration]:
    """Of each op that the code may look up as `torch.ops.namespace.name`. Our own kernels load when they are called."""
    built_in = ("aten::", "kernelscope::", "kernelscope_portable::")
    names = (name for name in torch._C._dispatch_get_all_op_names() if not name.startswith(built_in))
    return [Registration.of(name) for name in names if all(p in mentioned for p in name.split(".")[0].split("::"))]


def _looked_up(steps: list[str], needed: list[Registration]) -> Any:
    for registration in needed:
        registration.repeat()
    found: Any = torch.ops
    for step in steps:
        found = getattr(found, step)
    return found


def reduced_lookup(value: Any) -> tuple[Any, ...] | None:
    """For `torch.ops`, and for a namespace, an op or an overload in it."""
    if value is torch.ops:
        steps = []
    elif isinstance(value, torch._ops._OpNamespace):
        steps = [value.name]
    elif isinstance(value, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        steps = str(value).split(".")
    else:
        return None
    return _looked_up, (steps, registrations(steps))


def _imported(module: object, name: str) -> Any:
    """Unpickling the module has imported it."""
    return _custom_ops()[name]


def _define(kind: type, name: str, schema: str, body: Any, tags: Any) -> Any:
    return kind(*name.split("::"), schema, body, *([[getattr(torch.Tag, tag) for tag in tags]] if tags else []))


def _register(op: Any, state: tuple[dict[str | None, Any], dict[str, Any], dict[str, torch.dtype]]) -> None:
    kernels, registered, autocast = state
    for device_type, kernel in kernels.items():
        op.register_kernel(device_type, kernel)
    if vmap := registered.pop("_vmap_fn"):
        op.register_vmap(vmap)
    for device_type, dtype in autocast.items():
        op.register_autocast(device_type, dtype)
    vars(op).update(registered)


def reduced_custom_op(op: Any) -> tuple[Any, ...] | None:
    """For what `torch.library.custom_op` returns."""
    if type(op).__name__ != "CustomOpDef":
        return None
    body, name = op._init_fn, op._qualname
    if is_importable(body.__module__) and getattr(sys.modules[body.__module__], body.__name__, None) is op:
        return _imported, (sys.modules[body.__module__], name)
    wrappers = {device_type: inspect.unwrap(wrapper) for device_type, wrapper in op._backend_fns.items()}
    kernels = {key: inspect.getclosurevars(wrapper).nonlocals["fn"] for key, wrapper in wrappers.items()}
    registered = {each: getattr(op, each, None) for each in (*REGISTERED, "_vmap_fn")}
    autocast = {kind: dtype for kind, dtype in getattr(op, "_autocast_dtype", {}).items() if dtype}
    definition = type(op), name, op._schema, body, [tag.name for tag in getattr(op, "_tags", None) or ()]
    return _define, definition, (kernels, registered, autocast), None, None, _register
