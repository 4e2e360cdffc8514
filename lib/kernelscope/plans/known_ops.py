"""The ops that an ONNX graph computes as torch does, and for which arguments. A call with any other stays in torch.

A proof on a few inputs cannot show this. The graph of `x // 3` is right until x is negative, that of `index_add` until
an index repeats, and that of `topk` until there is a tie. The code that a user pastes is cut from this file.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.plans.runtimes import LARGEST_INTEGER

MOVING = """
    T mT t transpose swapaxes permute movedim view view_as reshape reshape_as flatten unflatten squeeze unsqueeze
    expand expand_as broadcast_to repeat tile contiguous clone detach cpu cat concat concatenate stack narrow select
    flip pad tril triu where masked_fill fill copy pixel_shuffle pixel_unshuffle
"""
MAKING = """
    tensor as_tensor scalar_tensor arange zeros ones full empty eye zeros_like ones_like full_like empty_like
    new_zeros new_ones new_full new_empty new_tensor
"""
COMPARING = """
    eq ne lt le gt ge and or xor invert logical_and logical_or logical_not all any isnan isinf maximum minimum argmax
    argmin clamp clamp_min clamp_max clip sign
"""
LAYERS = """
    linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d batch_norm
    layer_norm group_norm instance_norm rms_norm normalize softmax log_softmax scaled_dot_product_attention
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d interpolate dropout dropout1d dropout2d relu relu6 leaky_relu prelu elu
    gelu silu glu hardswish hardsigmoid hardtanh sigmoid tanh erf exp sin cos mean var std norm
"""
ARITHMETIC = "add sub rsub mul neg abs square sum cumsum outer pow rpow"
CASTS = "to type type_as float long int bool byte"
EXTREMES = "max min amax amin"
ROOTS = "sqrt rsqrt log"
DIVISIONS = "div true_divide truediv rdiv rtruediv reciprocal"
FLOORING = "floordiv floor_divide rfloordiv mod remainder"
INDEXING = "getitem setitem embedding gather index_select"
SPLITS = "split chunk unbind"

# These take a tensor with one integer as a number to compute with. Any other op may take it for a size.
COMPUTING = f"{COMPARING} {ARITHMETIC} {CASTS} {EXTREMES} {ROOTS} {DIVISIONS} {FLOORING}"
KNOWN_OPS = f"{MOVING} {MAKING} {LAYERS} {INDEXING} {SPLITS} {COMPUTING}"

KEYWORD_ORDER = ("input", "weight", "split_size", "chunks", "dim", "index", "other", "exponent")

# exp overflows just above the first. OpenVINO gives float32's limit, just above the second, in place of an infinity.
LARGEST_EXPONENT, LARGEST_FLOAT = 88, 3e38

# Each is a tensor or a bool, with words that follow `has`.
Conditions = Iterator[tuple[Any, str]]


def is_integer(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def is_a_count(value: Any) -> bool:
    """In a trace, sizes are such tensors."""
    return is_integer(value) and value.ndim == 0


class Op(NamedTuple):
    """One call of an op. `computed` says of each tensor but the constants whether it depends on the inputs' values."""

    spelling: str
    args: Any
    kwargs: dict[str, Any]
    output: Any
    computed: Mapping[Tensor, bool]

    def is_data(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.computed.get(value, False)

    @property
    def name(self) -> str:
        """`add` for add_, __add__, __iadd__ and __radd__."""
        bare = self.spelling.strip("_")
        has_prefix = self.spelling.endswith("__") and bare[0] in "ir" and bare not in KNOWN_OPS.split()
        return bare[1:] if has_prefix else bare

    def is_among(self, names: str) -> bool:
        return self.name in names.split()

    @property
    def given(self) -> list[Any]:
        return [*self.args, *(self.kwargs[key] for key in KEYWORD_ORDER if key in self.kwargs)]

    @property
    def leaves(self) -> list[Any]:
        return list(pytree.tree_leaves((self.args, self.kwargs)))

    @property
    def indices(self) -> list[Any]:
        """The parts of a subscript."""
        index = self.args[1] if self.is_among("getitem setitem") else ()
        return list(index) if isinstance(index, tuple) else [index]


def obstacle(op: Op) -> str:
    """Why no graph may have this op, if that is so."""
    if not op.is_among(KNOWN_OPS):
        return "is not known to be computed by a runtime as it is by torch"
    tensors = [leaf for leaf in op.leaves if isinstance(leaf, Tensor)]
    masks = [part for part in op.indices if isinstance(part, Tensor) and part.dtype == torch.bool]
    counts = [] if op.is_among(COMPUTING) else [*filter(is_a_count, tensors)]
    bounds = [end for part in op.indices if isinstance(part, slice) for end in (part.start, part.stop, part.step)]
    if masks or any(map(op.is_data, [*counts, *bounds])) or (op.name == "where" and len(op.leaves) == 1):
        return "makes a size depend on values, which no proof varies"
    if op.name == "setitem" and any(isinstance(part, list) or getattr(part, "ndim", 0) for part in op.indices):
        return "writes at indices, which may repeat"
    are_floats = any(
        isinstance(each, float) or (torch.is_tensor(each) and each.is_floating_point()) for each in op.given
    )
    rounds = op.is_among(FLOORING) or op.kwargs.get("rounding_mode") or (op.name == "arange" and tensors)
    casts_data = op.is_among(CASTS) and op.is_data(tensors[0]) and tensors[0].is_floating_point()
    if (rounds and are_floats) or (casts_data and is_integer(op.output)):
        return "rounds floats to whole numbers, where the last bit decides"
    if (op.is_among("any all") and tensors[0].dtype != torch.bool) or (op.is_among(LAYERS) and is_integer(op.output)):
        return "is computed otherwise for this dtype"
    constants = [leaf for leaf in tensors if leaf not in op.computed and is_integer(leaf) and leaf.numel()]
    numbers = [leaf for leaf in op.leaves if type(leaf) in (int, float) and is_integer(op.output)]
    largest = max([0, *map(abs, numbers), *(float(leaf.double().abs().max()) for leaf in constants)])
    return "has an integer that is too large" if largest > LARGEST_INTEGER else ""


def built_in_sizes(op: Op) -> list[Any]:
    """The exporter takes these for constants, or is right only for some of their values."""
    given, counts = op.given, [*filter(is_a_count, op.leaves)]
    if op.is_among(SPLITS):
        dims = given[1 if op.name == "unbind" else 2 :]
        return [given[0].size(dims[0] if dims else 0), *counts]
    if op.name == "interpolate":
        is_exact = op.kwargs["scale_factor"] in (2, 4, 8) or op.kwargs["mode"].endswith(("linear", "cubic"))
        return [] if is_exact else [*given[0].shape[2:], *counts]
    return counts if op.is_among(LAYERS) else []


def index_conditions(op: Op) -> Conditions:
    """Where torch raises, a runtime may answer."""
    first, *rest = op.given
    if op.name == "embedding":
        yield (first >= 0) & (first < rest[0].size(0)), "indices in range"
    elif op.is_among("gather index_select"):
        yield (rest[1] >= 0) & (rest[1] < first.size(rest[0])), "indices in range"
    parts, dim = [part for part in op.indices if part is not None], 0
    for part in parts:
        if is_integer(part):
            yield (part >= -first.size(dim)) & (part < first.size(dim)), "indices in range"
        dim += first.ndim - (len(parts) - 1) if part is Ellipsis else 1


def overflow_conditions(op: Op) -> Conditions:
    """For an op that gives integers. It is run in floats too, where an overflow shows."""
    if op.is_among(ARITHMETIC):
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(torch.float32), (op.args, op.kwargs))
        in_floats = getattr(Tensor, op.spelling) if op.spelling.startswith("__r") else getattr(torch, op.name)
        value = in_floats(*args, **{key: each for key, each in kwargs.items() if key != "dtype"})
    elif op.is_among(CASTS) and op.args[0].dtype not in (op.output.dtype, torch.bool):
        value = op.args[0].to(torch.float32)
    else:
        return
    limits = torch.iinfo(op.output.dtype)
    low, high = max(limits.min, -LARGEST_INTEGER), min(limits.max, LARGEST_INTEGER)
    yield (value >= float(low)) & (value <= float(high)), "no overflow"


def conditions(op: Op) -> Conditions:
    """What must hold in each run. A NaN must not arise, since a runtime's relu or clamp would make it a number."""
    padded: list[Any] = [*op.given, None, None]
    first, second = padded[:2]
    is_reversed = op.spelling.startswith("__r")
    if op.is_among(INDEXING):
        yield from index_conditions(op)
    elif op.is_among(FLOORING) or op.kwargs.get("rounding_mode"):  # the graph rounds toward zero, and torch down
        yield (second if is_reversed else first) >= 0, "no negative dividend"
        yield (first if is_reversed else second) > 0, "a positive divisor"
    elif op.is_among(DIVISIONS):
        yield (first if op.name.startswith("r") else second) != 0, "a divisor other than zero"
    elif op.is_among(ROOTS) or (op.is_among("pow rpow") and (is_reversed or torch.is_tensor(second) or second % 1)):
        yield (second if is_reversed else first) >= 0, "no negative number"
    elif op.name == "exp":
        yield first < LARGEST_EXPONENT, "no overflow"
    elif op.is_among(EXTREMES) and first.is_floating_point() and not torch.is_tensor(second):
        yield pytree.tree_leaves(op.output)[0].abs() < LARGEST_FLOAT, "a finite result"
    if is_integer(op.output) and any(map(op.is_data, op.leaves)):  # the proof at the largest size covers the rest
        yield from overflow_conditions(op)
