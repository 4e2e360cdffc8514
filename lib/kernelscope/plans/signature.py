"""The signature of a plan: the calls for which it was proved."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from kernelscope.call.call import Call
from kernelscope.call.fingerprints import digest
from kernelscope.call.tensors import Parts, is_dense, leaves, parts_of, stride_order
from kernelscope.call.texts import TEXTS, given_texts, shape_of
from kernelscope.measure.strides import FORMATS, is_interleaved
from kernelscope.plans.steps import has_shape
from kernelscope.plans.surroundings import Surroundings, describe, is_flag
from kernelscope.quantities import join_words

MAX_SHAPES_NAMED = 3

# The least and the greatest size. The second is None if there is no limit.
Range = tuple[int, int | None]


def _layout(tensor: Tensor) -> str:
    if tensor.is_contiguous():
        return "contiguous"
    if is_interleaved(tensor):
        return FORMATS[tensor.ndim]
    order = stride_order(tensor)
    kind = "permuted" if tensor.permute(order).is_contiguous() else "expanded" if 0 in tensor.stride() else "sliced"
    return f"{kind} (strides in the order {order})"


def _parts(value: Any) -> Parts:
    """An optimizer, or an object that holds a model, belongs to the surroundings."""
    parts = parts_of(value)
    is_a_holder = bool(parts) and any(step[0] == "." and isinstance(item, nn.Module) for step, item in parts or ())
    return None if is_a_holder or isinstance(value, Optimizer) else parts


class Arguments:
    """Of one call. Each is under its path, such as `args[0]`."""

    def __init__(self, call: Call) -> None:
        self.facts: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.held: dict[str, Any] = {}  # functions, models and optimizers
        given = [(f"args[{index}]", value) for index, value in enumerate(call.args)]
        self.texts = given_texts(call)
        if self.texts:
            self.facts[TEXTS] = "a text" if isinstance(given.pop(0)[1], str) else "a list of texts"
        for name, argument in (*given, *((f"kwargs[{key!r}]", value) for key, value in call.kwargs.items())):
            for path, value, is_leaf in leaves(argument, name, _parts):
                if is_dense(value) and not is_flag(value):
                    graph = " that requires a gradient" * value.requires_grad
                    self.facts[path] = (
                        f"a {_layout(value)} {type(value).__name__} of {value.dtype} on {value.device}{graph}"
                    )
                    self.tensors[path] = value
                else:
                    self.facts[path] = describe(value)
                    if is_leaf and (callable(value) or parts_of(value)):
                        self.held[path] = value
        self.shapes = {path: tuple(tensor.shape) for path, tensor in self.tensors.items()}
        self.shapes |= {TEXTS: shape_of(self.texts)} if self.texts else {}


def roots_of(call: Call, held: Mapping[str, Any]) -> dict[str, Any]:
    return {"model" if isinstance(call.fn, nn.Module) else "self": call.fn, **held}


def _switches() -> tuple[Any, ...]:
    """What the calling thread has switched on. Inference mode counts as no_grad."""
    hooks, casts = nn.modules.module, filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    watchers = (
        torch._C._len_torch_function_stack()
        + torch._C._len_torch_dispatch_stack()
        + torch._C._are_functorch_transforms_active()
        + (torch.autograd.forward_ad._current_level >= 0)
        + sum(map(len, (hooks._global_forward_hooks, hooks._global_forward_pre_hooks, hooks._global_backward_hooks)))
    )
    autocast = " and ".join([f"{torch.get_autocast_dtype(kind)} on {kind}" for kind in casts]) or "off"
    return "on" if torch.is_grad_enabled() else "off", autocast, torch.get_default_dtype(), watchers


def modes() -> dict[str, str]:
    names = "the grad mode", "autocast", "the default dtype", "the number of torch's modes, transforms and global hooks"
    return dict(zip(names, map(str, _switches()), strict=True))


def key_of(call: Call) -> Hashable | None:
    """Calls with one key have the same arguments and modes, as far as a signature goes. Only simple calls have one."""
    key: list[Any] = [_switches(), *call.kwargs]
    for value in (*call.args, *call.kwargs.values()):
        if type(value) is Tensor and value.layout is torch.strided and not value.is_nested and value.numel() > 1:
            key.append((value.shape, value.stride(), value.dtype, value.device, value.requires_grad))
        elif type(value) in (bool, int, float, str, type(None)):
            key.append(repr(value))
        else:
            return None
    return tuple(key)


def first_difference(now: Mapping[str, str], proved: Mapping[str, str]) -> str | None:
    return None if now == proved else next(key for key in (*proved, *now) if now.get(key) != proved.get(key))


@dataclass(frozen=True)
class Reads:
    """What one run has shown: every name in the code that ran, and the attributes and variables that it set.

    If it only sets `modes`, as with `model.eval()`, and the next run makes the same ops, a plan is for those modes.
    """

    names: frozenset[str] | None = None
    changing: frozenset[str] = frozenset()
    modes: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Signature:
    """docs/format.md describes each field."""

    positional: int
    arguments: dict[str, str]
    shapes: dict[str, list[int | str]]
    sizes: dict[str, Range]
    modes: dict[str, str]
    surroundings: dict[str, str]
    names: list[str] | None = None
    changing: list[str] = field(default_factory=list)
    versions: str = ""
    texts: str = ""

    @classmethod
    def of(cls, call: Call, reads: Reads = Reads(), *, is_compiled: bool = False) -> Self:
        """With this call alone in it."""
        given = Arguments(call)
        return cls(
            positional=len(call.args),
            arguments=given.facts,
            shapes={path: list(shape) for path, shape in given.shapes.items()},
            sizes={},
            modes=modes(),
            surroundings=Surroundings(roots_of(call, given.held), reads.names, reads.changing, dict(reads.modes)).facts,
            names=None if reads.names is None else sorted(reads.names),
            changing=sorted(reads.changing),
            versions=versions(is_compiled=is_compiled),
            texts=digest(given.texts) if given.texts else "",
        )

    def why_not(self, given: Arguments) -> str:
        """Why these arguments and this thread's modes are outside it, if they are."""
        for now, proved in ((modes(), self.modes), (given.facts, self.arguments)):
            if key := first_difference(now, proved):
                return f"{key} is {now.get(key, 'missing')}, and was {proved.get(key, 'not given')} in the proof"
        if self.texts and self.texts != digest(given.texts):
            return "the proof is for the example's texts alone"
        met: dict[str, int] = {}
        for path, shape in given.shapes.items():
            if not has_shape(shape, self.shapes[path], self.sizes, met):
                return f"{path} has the shape {shape}, and the proof is for {self.shape_in_words(path)}"
        return ""

    def _sizes_in_words(self, path: str) -> list[str]:
        sizes = [self.sizes[size] if isinstance(size, str) else (size, size) for size in self.shapes[path]]
        return [f"{low}" if low == high else f"{low} to {high}" if high else f"{low} or more" for low, high in sizes]

    def shape_in_words(self, path: str) -> str:
        """`(1 to 17, 3, 2 or more)`."""
        words = self._sizes_in_words(path)
        return f"({', '.join(words)}{',' * (len(words) == 1)})"

    def sentence(self, call: Call) -> str:
        names = dict(zip((f"args[{index}]" for index in range(len(call.args))), call.argument_names(), strict=True))
        names |= {f"kwargs[{name!r}]": name for name in call.kwargs}
        shapes = [f"{names.get(path, path)} of shape {self.shape_in_words(path)}" for path in self.shapes]
        if given_texts(call):
            count, length = self._sizes_in_words(TEXTS)
            which = "a text" if isinstance(call.args[0], str) else f"{count} texts, the longest"
            shapes = ["the example's texts alone" if self.texts else f"{which} of {length} characters"]
        return (
            f"It was proved for {join_words([*shapes[:MAX_SHAPES_NAMED], 'gradients ' + self.modes['the grad mode']])}."
        )


def versions(*, is_compiled: bool) -> str:
    """The digests of code hold for one version of Python. Another torch would compile code that was never judged."""
    return f"Python {sys.version_info.major}.{sys.version_info.minor}" + f" and torch {torch.__version__}" * is_compiled
