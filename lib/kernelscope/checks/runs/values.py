"""What is kept of a run's state after each step, and how far two runs are apart."""

import hashlib
import math
import pickle
from collections.abc import Iterable
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy
import torch
from torch import Tensor

from kernelscope.call.state import generator_state
from kernelscope.call.tensors import is_dense
from kernelscope.call.walk import GENERATORS
from kernelscope.engine.compare import distance
from kernelscope.engine.verdict import percent

# Every step of every run is kept, so a larger tensor is folded into this many sums, with random signs. Each element
# counts, and the sums keep the size of a difference to within 2%. A prime does not line up with a tensor's rows.
FOLDED_SIZE = 8191
ROWS_AT_ONCE = 16

# A schedule in closed form and step by step gives rates this near.
SAME_FLOAT = 1e-12

Kind = Literal["weight", "gradient", "buffer", "optimizer", "schedule", "scale", "generator", "other"]


class Value(NamedTuple):
    content: Any  # a flat tensor, or a number or a text
    shape: tuple[int, ...]
    kind: Kind
    owner: str


Snapshot = dict[str, Value]


class Gap(NamedTuple):
    """How far one value is off after so many steps, as a share of its update or, if it has none, of itself."""

    step: int
    name: str
    share: float
    is_update: bool = False

    def figures(self) -> dict[str, Any]:
        return {"step": self.step, "where": self.name, "difference": self.share}

    def __str__(self) -> str:
        if not math.isfinite(self.share):
            return f"{self.name} differs"
        return f"{self.name} is off by {percent(self.share)}{' of its update' * self.is_update}"


def folded(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor  # every rank must ask for it
    if tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        return torch.zeros(0)
    if not is_dense(tensor):
        tensor = tensor.to_dense() if tensor.layout != torch.strided else tensor.dequantize()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    if len(flat) <= FOLDED_SIZE:
        return flat.to("cpu", torch.float64, copy=True).as_subclass(Tensor)
    signs, sums = torch.Generator().manual_seed(0), torch.zeros(FOLDED_SIZE, dtype=torch.float64, device="cpu")
    for piece in flat.split(ROWS_AT_ONCE * FOLDED_SIZE):
        whole = torch.nn.functional.pad(piece, (0, missing)) if (missing := -len(piece) % FOLDED_SIZE) else piece
        rows = whole.to("cpu", torch.float64, copy=True).view(-1, FOLDED_SIZE)
        sums += rows.mul_(2.0 * torch.randint(2, (len(rows), 1), generator=signs, device="cpu").double() - 1).sum(0)
    return sums.as_subclass(Tensor)


def content_of(leaf: Any) -> Any:
    if isinstance(leaf, GENERATORS):
        state = generator_state(leaf)
        return hashlib.sha1(state.numpy().tobytes() if isinstance(state, Tensor) else pickle.dumps(state)).digest()
    if isinstance(leaf, numpy.ndarray):
        return folded(torch.from_numpy(leaf.astype(float))) if leaf.dtype.kind in "biuf" else leaf.size
    if isinstance(leaf, Tensor):
        return folded(leaf)
    leaf = leaf.item() if isinstance(leaf, numpy.generic) else leaf
    is_plain = type(leaf) in (bool, int, float, str, type(None)) and not isinstance(leaf, Enum)
    return leaf if is_plain else repr(leaf)


def size(tensor: Tensor) -> float:
    """Adam turns rounding into a whole step in a few elements, so tensors are measured by their norms."""
    return float(tensor.nan_to_num(0, 0, 0).norm())


def error(value: Value | None, expected: Value | None) -> float:
    if value is None or expected is None or value.shape != expected.shape:
        return math.inf
    ours, theirs = value.content, expected.content
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        largest = distance(ours, theirs, 0)
        return size(ours - theirs) if 0 < largest < math.inf else largest
    if isinstance(ours, Tensor) or isinstance(theirs, Tensor):
        return math.inf
    if type(ours) is type(theirs) is float and math.isclose(ours, theirs, rel_tol=SAME_FLOAT):
        return 0
    return 0 if ours == theirs or (ours != ours and theirs != theirs) else math.inf


def differing(state: Snapshot, expected: Snapshot) -> list[str]:
    return [name for name in expected | state if error(state.get(name), expected.get(name))]


def update_of(name: str, state: Snapshot, start: Snapshot) -> float:
    moved = error(state[name], start.get(name))
    return moved if math.isfinite(moved) else 0


def gaps(step: int, names: Iterable[str], state: Snapshot, expected: Snapshot, start: Snapshot) -> list[Gap]:
    """Of those values that differ at all. `start` is where the expected run began."""
    found = []
    for name in names:
        if name in expected and (off := error(state.get(name), expected[name])):
            update = update_of(name, expected, start)
            unit = (update or size(expected[name].content)) if math.isfinite(off) else 0
            found.append(Gap(step, name, off / unit if unit else math.inf, bool(update)))
    return found


def first_of(found: Iterable[Gap]) -> Gap:
    """The widest, at the step where the runs part."""
    return min(found, key=lambda gap: (gap.step, -gap.share))


def contrast(name: str, state: Snapshot, expected: Snapshot) -> str:
    """`scheduler.last_epoch is 0, and not 3`."""
    if name not in state or name not in expected:
        return f"{name} is {'new' if name in state else 'missing'}"
    if expected[name].kind == "generator":
        return f"{name} is in another state"
    pair = [each[name].content for each in (state, expected)]
    pair = [each.item() if isinstance(each, Tensor) and each.numel() == 1 else each for each in pair]
    if any(isinstance(each, Tensor) for each in pair):
        return f"{name} is missing" if pair[0] is None else f"{name} has other values"
    return "{} is {}, and not {}".format(name, *(f"{each:.6g}" if type(each) is float else repr(each) for each in pair))
