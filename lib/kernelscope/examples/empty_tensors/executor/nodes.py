"""What is known of a node from its target alone. Whatever is not listed is assumed to do the worst."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from kernelscope.examples.empty_tensors.executor.tracing import WRITING_OPERATORS


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONCATS = _words("cat concat concatenate")

# OpenVINO's word for a change of layout or type. All but a clone return their input when it is as asked already.
REORDERS = _words("clone contiguous to float double half bfloat16")

# Ops that can write their result into a concat's buffer, and that keep a floating-point operand's type.
WITH_OUT: dict[str, Callable[..., Tensor]] = {
    "truediv": torch.div,
    **{name: getattr(torch, name) for name in _words("add sub mul div neg abs exp log sqrt sin cos tanh sigmoid")},
}

# Ops whose result shares no memory with their operands. Schemas cannot say: dropout's and einsum's hide an alias.
NEW_MEMORY = (CONCATS | frozenset(WITH_OUT)) | _words("""
    clone index_select stack gather embedding repeat matmul mm bmm addmm baddbmm linear conv1d conv2d conv3d pow rsqrt
    softmax log_softmax scaled_dot_product_attention layer_norm rms_norm relu gelu silu sum mean amax amin argmax cumsum
    where masked_fill clamp eq ne lt le gt ge floordiv mod size dim numel item tolist arange zeros ones full
    zeros_like ones_like full_like new_zeros new_ones new_full
""")
NEW_MEMORY_MODULES = (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.GELU)
DESCRIPTIONS = _words("shape dtype device ndim")

# Ops that fail or answer differently on a tensor with gaps between its rows.
NEEDS_DENSE = _words("view view_as view_as_complex stride is_contiguous")

# Ops that write although their names do not say so, or through which memory can be reached unseen.
HIDDEN_WRITERS = _words("""
    batch_norm instance_norm native_batch_norm numpy
    as_strided storage_offset data_ptr storage untyped_storage is_set_to
""")


def name_of(node: fx.Node) -> str:
    """The op's name, whether it is called as a method or a function, and "" for a module or the user's function."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function" or isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return ""
    home = (getattr(node.target, "__module__", None) or "").split(".")[0]
    return str(getattr(node.target, "__name__", "")) if home in ("torch", "_operator", "builtins", "math") else ""


def is_call(node: fx.Node) -> bool:
    return node.op.startswith("call_")


def is_opaque(node: fx.Node, root: nn.Module) -> bool:
    """Whether it runs code that the graph does not show: a wrapped function, a custom op, hooks or a module's state."""
    if node.op != "call_module":
        return is_call(node) and not name_of(node)
    modules = list(root.get_submodule(str(node.target)).modules())
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in modules)
    renormalises = any(getattr(module, "max_norm", None) is not None for module in modules)
    return hooked or renormalises or any(module.training and module._buffers for module in modules)


def written_by(node: fx.Node, root: nn.Module) -> list[fx.Node]:
    """The operands that it may write to."""
    name = name_of(node)
    written: list[fx.Node] = []
    if is_opaque(node, root) or name in HIDDEN_WRITERS or node.kwargs.get("max_norm") is not None:
        return node.all_input_nodes
    in_place = (name.endswith("_") and node.target not in (operator.and_, operator.or_)) or name in WRITING_OPERATORS
    if node.op == "call_module":
        in_place = any(getattr(module, "inplace", False) for module in root.get_submodule(str(node.target)).modules())
    if in_place or node.kwargs.get("inplace"):
        fx.node.map_arg(node.args[:1] or node.kwargs, written.append)
    fx.node.map_arg(node.kwargs.get("out"), written.append)
    return written


def may_alias(node: fx.Node, root: nn.Module) -> list[fx.Node]:
    """The operands with which its result may share memory."""
    name = name_of(node)
    if written := written_by(node, root):
        return written
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
        return [node.args[0]]
    if node.op == "call_module":
        new = type(root.get_submodule(str(node.target))) in NEW_MEMORY_MODULES
    elif name == "getattr":
        new = node.args[1] in DESCRIPTIONS
    else:
        # On lists and tuples, + and * keep the items.
        new = name in NEW_MEMORY and not (node.target in (operator.add, operator.mul) and _may_be_sequence(node))
    return [] if new else node.all_input_nodes


def _may_be_sequence(node: fx.Node) -> bool:
    return any(
        isinstance(operand, list | tuple)
        or (isinstance(operand, fx.Node) and any(word in name_of(operand) for word in ("split", "chunk", "unbind")))
        for operand in node.args
    )


class Gather(NamedTuple):
    data: fx.Node
    dim: int
    indices: fx.Node


class Concat(NamedTuple):
    parts: list[fx.Node]
    dim: int


def as_gather(node: fx.Node) -> Gather | None:
    """`index_select`, `x[index]` or `x[:, index]`. Whether the index is a tensor shows only at run time."""
    found: Any = None
    if name_of(node) == "index_select" and "out" not in node.kwargs:
        given = dict(zip(("input", "dim", "index"), node.args, strict=False)) | node.kwargs
        found = Gather(given.get("input"), given.get("dim"), given.get("index"))  # type: ignore[arg-type]
    elif node.target is operator.getitem:
        *whole, index = node.args[1] if isinstance(node.args[1], tuple) and node.args[1] else (node.args[1],)
        if all(item == slice(None) for item in whole):
            found = Gather(node.args[0], len(whole), index)  # type: ignore[arg-type]
    valid = found and isinstance(found.data, fx.Node) and type(found.dim) is int and isinstance(found.indices, fx.Node)
    return found if valid else None


def as_concat(node: fx.Node) -> Concat | None:
    if name_of(node) not in CONCATS or "out" in node.kwargs:
        return None
    given: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | node.kwargs
    parts, dim = given.get("tensors"), given.get("dim", given.get("axis", 0))
    valid = isinstance(parts, list | tuple) and parts and all(isinstance(part, fx.Node) for part in parts)
    return Concat(list(parts or ()), dim) if valid and type(dim) is int else None
