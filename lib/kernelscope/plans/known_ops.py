"""The ops that an ONNX graph computes as torch does, and for which values. A call with any other op stays in torch.

A proof on a few inputs cannot show this. The graph of `x // 3` is right until x is negative, that of `index_add` until
an index repeats, and that of `topk` until there is a tie. The code that a user pastes is cut from this file.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.plans.runtimes import LARGEST_INTEGER, OutsideTheProof

MOVING = """
    T mT t transpose swapaxes permute movedim view view_as reshape reshape_as flatten unflatten squeeze unsqueeze
    expand expand_as broadcast_to repeat tile contiguous clone detach cpu cat concat concatenate stack split chunk
    unbind narrow select flip roll pad tril triu where masked_fill fill copy pixel_shuffle pixel_unshuffle
"""
MAKING = """
    tensor as_tensor scalar_tensor arange zeros ones full empty eye zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty new_tensor
"""
COMPARING = """
    eq ne lt le gt ge and or xor invert logical_and logical_or logical_not all any isnan isinf max min amax amin
    maximum minimum argmax argmin clamp clamp_min clamp_max clip sign floor ceil round
"""
LAYERS = """
    linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d batch_norm
    layer_norm group_norm instance_norm rms_norm normalize softmax log_softmax scaled_dot_product_attention
    multi_head_attention_forward max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d interpolate dropout dropout1d dropout2d relu relu6 leaky_relu prelu elu
    gelu silu glu hardswish hardsigmoid hardtanh sigmoid tanh erf exp sin cos mean var std norm
"""

# Of floats these are as safe as the others. Of integers they may overflow, and OpenVINO's have 32 bits.
ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "abs", "square", "sum", "cumsum", "outer", "pow", "rpow"}
CASTS = {"to", "type", "type_as", "float", "long", "int", "bool", "byte"}

# These may make a NaN, which a runtime's relu or clamp would turn into a number.
ROOTS = {"sqrt", "rsqrt", "log"}
DIVISIONS = {"div", "true_divide", "truediv", "rdiv", "rtruediv", "reciprocal"}

FLOORING = {"floordiv", "floor_divide", "rfloordiv", "mod", "remainder"}
INDEXING = {"getitem", "setitem", "embedding", "gather", "index_select"}

ALWAYS_SAFE = set(f"{MOVING} {MAKING} {COMPARING} {LAYERS}".split())
KNOWN_OPS = ALWAYS_SAFE | ARITHMETIC | CASTS | ROOTS | DIVISIONS | FLOORING | INDEXING

# OpenVINO divides integers as floats, which hold them exactly up to here.
LARGEST_DIVIDEND = 2**24

KEYWORD_ORDER = ("input", "weight", "dim", "index", "other", "exponent")

Conditions = Iterator[tuple[Any, str]]


def known_name(name: str) -> str:
    """`add` for add_, __add__, __iadd__ and __radd__."""
    bare = name.strip("_")
    if bare not in KNOWN_OPS and name.endswith("__") and bare[0] in "ir":
        bare = bare[1:]
    if bare not in KNOWN_OPS:
        raise OutsideTheProof(f"it uses {name}, which a runtime is not known to compute as torch does")
    return bare


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def fits(value: Tensor, dtype: torch.dtype) -> Tensor:
    limits = torch.iinfo(dtype)
    room = LARGEST_INTEGER // 2  # the rest is for the rounding of a float
    return (value >= float(max(limits.min, -room))) & (value <= float(min(limits.max, room)))


def index_conditions(name: str, first: Tensor, rest: list[Any]) -> Conditions:
    """Where torch raises, a runtime may answer."""
    if name == "embedding":
        yield (first >= 0) & (first < rest[0].size(0)), "indices in range"
    elif name in ("gather", "index_select"):
        yield (rest[1] >= 0) & (rest[1] < first.size(rest[0])), "indices in range"
    else:
        parts = [part for part in (rest[0] if isinstance(rest[0], tuple) else rest[:1]) if part is not None]
        widths = [part.ndim if isinstance(part, Tensor) and part.dtype == torch.bool else 1 for part in parts]
        dim = 0
        for part, width in zip(parts, widths, strict=True):
            if is_integer(part):
                if name == "setitem" and part.ndim:
                    raise OutsideTheProof("it writes at indices, which may repeat")
                yield (part >= -first.size(dim)) & (part < first.size(dim)), "indices in range"
            dim += first.ndim - (sum(widths) - 1) if part is Ellipsis else width


def flooring_conditions(dividend: Any, divisor: Any) -> Conditions:
    """The graph rounds toward zero, where torch rounds down."""
    if not all(is_integer(each) or type(each) is int for each in (dividend, divisor)):
        raise OutsideTheProof("it rounds a quotient of floats, which a runtime does otherwise than torch")
    yield (dividend >= 0) & (dividend < LARGEST_DIVIDEND), "a dividend that is small and not negative"
    yield divisor > 0, "a positive divisor"


def conditions(name: str, op: Any, args: Any, kwargs: dict[str, Any]) -> Conditions:
    """What must hold of the op's arguments. Each is a tensor or a bool, with words that follow `has`."""
    if (name := known_name(name)) in ALWAYS_SAFE:
        return
    given: list[Any] = [*args, *(kwargs[key] for key in KEYWORD_ORDER if key in kwargs)]
    first, *rest = given
    if name in INDEXING:
        yield from index_conditions(name, first, rest)
    elif name in FLOORING or kwargs.get("rounding_mode"):
        yield from flooring_conditions(*((rest[0], first) if op.__name__.startswith("__r") else (first, rest[0])))
    elif name in DIVISIONS:
        yield (first if name.startswith("r") else rest[0]) != 0, "a divisor other than zero"
    elif name in ROOTS or (name == "pow" and (isinstance(rest[0], Tensor) or rest[0] % 1)):
        yield first >= 0, "no negative number"
    elif name == "rpow":
        yield rest[0] >= 0, "no negative base"


def overflow_conditions(name: str, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Conditions:
    """For an op that gives integers of that `dtype`. It is run in floats too, where an overflow shows."""
    if (known := known_name(name)) in ARITHMETIC:
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(torch.float32), (args, kwargs))
        options = {key: value for key, value in kwargs.items() if key != "dtype"}
        in_floats = getattr(Tensor, name) if name.startswith("__r") else getattr(torch, known)
        yield fits(in_floats(*args, **options), dtype), "no overflow"
    elif known in CASTS and args[0].dtype not in (dtype, torch.bool):
        value = args[0].to(torch.float32)  # an infinity is no integer in torch either. T5 makes some, and drops them
        yield fits(value, dtype) | value.isinf(), "no overflow"
