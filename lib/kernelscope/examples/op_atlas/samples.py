"""torch's operators and a varied few of their sample inputs.

Importing the database seeds torch and freezes its backend flags, so this is only for the atlas's own process.
"""

import fnmatch
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelscope.call.call import Call
from kernelscope.call.tensors import twin
from kernelscope.errors import unknown_name

DTYPES = (torch.float32, torch.complex64, torch.int64)

SAMPLES = 4
OUT_FORMS = 2

# Some operators have over a thousand samples, and a few samples are large.
MAX_CONSIDERED = 600
MAX_ELEMENTS = 20_000

SETUP = """\
import itertools, torch
from torch.testing._internal.common_methods_invocations import op_db

op = next(op for op in op_db if op.full_name == {name!r})
torch.manual_seed(0)
sample = next(itertools.islice(op.sample_inputs("cpu", {dtype}), {index}, None))
fn, args, kwargs = op.op, (sample.input, *sample.args), dict(sample.kwargs)
"""
OUT_SETUP = 'kwargs["out"] = torch.utils._pytree.tree_map(lambda t: t.new_zeros(t.shape), fn(*args, **kwargs))\n'


@dataclass(frozen=True)
class Sample:
    """`setup` is plain torch that defines this call's `fn`, `args` and `kwargs`."""

    call: Call
    index: int
    setup: str

    @property
    def has_out(self) -> bool:
        return "out" in self.call.kwargs

    @property
    def has_dimensions(self) -> bool:
        """Whether an input has a dimension to empty."""
        inputs = Call(self.call.fn, self.call.args, {**self.call.kwargs, "out": None})
        return any(tensor.ndim for tensor in inputs.tensors())

    def __str__(self) -> str:
        def brief(value: object) -> object:
            return _Text(f"<{'×'.join(map(str, value.shape)) or 'scalar'}>") if isinstance(value, Tensor) else value

        args, kwargs = pytree.tree_map(brief, (self.call.args, self.call.kwargs))
        return ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])


class _Text(str):
    __repr__ = str.__str__


@cache
def operators() -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def select(patterns: Sequence[str]) -> list[str]:
    """By name or wildcard, in any namespace and with any variant. `F.` and `torch.` are understood."""
    chosen = set() if patterns else set(operators())
    for pattern in patterns:
        wanted = pattern.lower().removeprefix("torch.").removeprefix("aten::").removeprefix("tensor.")
        wanted = "nn.functional." + wanted[2:] if wanted.startswith("f.") else wanted
        found = [name for name in operators() if fnmatch.fnmatchcase(f".{name.lower()}.", f"*.{wanted}.*")]
        if not found:
            raise unknown_name("operator", pattern, {name.rpartition("functional.")[2] for name in operators()})
        chosen.update(found)
    return [name for name in operators() if name in chosen]


def dtype_of(op: Any) -> torch.dtype | None:
    return next((dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")), None)


def _traits(call: Call) -> set[object]:
    """What might send a call to another kernel: each argument's rank or value, alone and with the first one's rank."""
    traits: set[object] = set()
    for path, leaf in pytree.tree_flatten_with_path((call.args, call.kwargs))[0]:
        if isinstance(leaf, Tensor):
            traits.add((path, leaf.ndim, leaf.dtype))
        else:
            traits.add((path, repr(leaf) if not isinstance(leaf, float) or leaf in (0, 1) else float))
    return traits | {(trait, call.tensors()[0].ndim) for trait in traits}


def _richness(call: Call) -> tuple[int, bool]:
    """More dimensions above 1 give more layouts, and unequal ones expose a mixed-up stride."""
    long = [size for tensor in call.tensors() for size in tensor.shape if size > 1]
    return len(long), len(set(long)) > 1


def _usable(op: Any, dtype: torch.dtype) -> Iterator[tuple[int, Call]]:
    torch.manual_seed(0)
    for index, sample in enumerate(islice(op.sample_inputs("cpu", dtype), MAX_CONSIDERED)):
        call = Call(op.op, (sample.input, *sample.args), dict(sample.kwargs))
        sizes = [tensor.numel() for tensor in call.tensors()]
        if call.kwargs.get("unsafe"):  # it vouches for its lengths, which we would go on to change
            continue
        # A factory's only tensor is its out=.
        if all(0 < size <= MAX_ELEMENTS for size in sizes) and (sizes or op.supports_out):
            yield index, call


def _with_out(sample: Sample) -> Sample | None:
    call = sample.call.map_tensors(twin)
    try:
        out = pytree.tree_map(lambda tensor: tensor.new_zeros(tensor.shape), call())
    except Exception:  # such as a sample that gives a number, and so has no out= form
        return None
    if not all(tensor.numel() for tensor in pytree.tree_leaves(out)):
        return None
    call = Call(call.fn, sample.call.args, {**sample.call.kwargs, "out": out})
    return Sample(call, sample.index, sample.setup + OUT_SETUP)


def choose(name: str) -> list[Sample]:
    """A few samples, each adding the most traits to those before it, then the `out=` forms of the first of them."""
    op = operators()[name]
    if (dtype := dtype_of(op)) is None:
        return []
    left, seen, chosen = dict(_usable(op, dtype)), set[object](), list[Sample]()
    traits = {index: _traits(call) if call.tensors() else {index} for index, call in left.items()}
    richness = {index: _richness(call) for index, call in left.items()}
    while left and len(chosen) < SAMPLES:
        index = max(left, key=lambda i: (richness[i][0] > 0, len(traits[i] - seen) + richness[i][0] / 2, richness[i]))
        seen |= traits[index]
        chosen.append(Sample(left.pop(index), index, SETUP.format(name=name, dtype=dtype, index=index)))
    outs = list(islice(filter(None, map(_with_out, chosen)), OUT_FORMS)) if op.supports_out else []
    return [sample for sample in chosen if sample.call.tensors()] + outs
