"""Whether a call draws on all of its items at once, as `x.max() > 1` does, even where that changes nothing.

The call is watched at two sizes. An op whose input grows and whose output does not has summed the items up.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, from_the_top, intercepted, op_name, site_of
from kernelscope.call.tensors import memory_of, storage_id

# These look at a whole batch only to choose between ways that give one answer, such as leaving out a mask of ones.
KNOWN_TO_BE_SAFE = (
    "transformers.",
    "diffusers.",
    "torch.nn.modules.transformer",
    "torch.nn.modules.rnn",
    "torch.nn.utils.rnn",
)

# These hand a tensor's values to Python, where they cannot be followed.
READING = {
    "allclose",
    "array",
    "bool",
    "contains",
    "equal",
    "float",
    "index",
    "int",
    "is_nonzero",
    "item",
    "numpy",
    "tolist",
}

# These take no values from any tensor but their first.
CONVERTING = {"expand_as", "reshape_as", "to", "type_as", "view_as"}

# A number that Python has read changes nothing if the answer is the same with each of these in its place.
EXTREMES = (0, 10**5, -(10**5))

# So many values that Python reads of other tensors are changed in turn, to see the branches that they choose.
MAX_SWITCHES = 8

# It makes the call on the first so many items, and tells the function which tensors hold them.
Run = Callable[[int, Callable[[list[Tensor]], None]], list[Any]]


class _Place(NamedTuple):
    """An op at one line, and how often it has run there before."""

    op: str
    module: str
    line: int
    turn: int = 0


def _caller() -> tuple[str, int]:
    lines = ((str(frame.f_globals.get("__name__")), line) for frame, line in traceback.walk_stack(sys._getframe()))
    ours = ("torch.", "kernelscope.")
    outside = (each for each in lines if each[0].startswith(KNOWN_TO_BE_SAFE) or not each[0].startswith(ours))
    return next(outside, ("", 0))


class _Follower:
    """Follows the items through one run, given the shapes that a `smaller` one had. Python is told the `lies`."""

    def __init__(self, smaller: Mapping[_Place, Any], lies: Mapping[_Place, Any]) -> None:
        self.smaller, self.lies = smaller, lies
        self.shapes: dict[_Place, Any] = {}
        self.readings: dict[_Place, tuple[Site, Any]] = {}  # of what depends on several items
        self.switches: dict[_Place, Any] = {}  # what Python has read of other tensors, such as a flag in a buffer
        self.sums: dict[int, Site | None] = {}  # for the memory of all that depends on the items, the op that summed
        self._turns = Counter[_Place]()

    def begin(self, items: list[Tensor]) -> None:
        self.sums = dict.fromkeys(map(storage_id, items))

    def _sums_up(self, op: Call, place: _Place) -> bool:
        (inputs, outputs), (fewer, before) = self.shapes[place], self.smaller.get(place, self.shapes[place])
        if place.op == "cumsum":  # as in filling an expert up to its capacity
            dim = op.kwargs.get("dim", op.args[-1])
            return isinstance(dim, int) and inputs[0][dim:][:1] != fewer[0][dim:][:1]
        return bool(inputs != fewer and outputs == before and not place.module.startswith(KNOWN_TO_BE_SAFE))

    def __call__(self, op: Call) -> Any:
        output, name = op(), op_name(op)
        every = memory_of((op.args, op.kwargs))
        sources = every[:1] if name in CONVERTING else [] if name.startswith("new_") else every
        inputs, own = [tensor for tensor in sources if storage_id(tensor) in self.sums], set(map(storage_id, every))
        is_in_place = name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv")
        made = every[:1] if is_in_place else [tensor for tensor in memory_of(output) if storage_id(tensor) not in own]
        is_reading = name in READING and not isinstance(output, Tensor)
        if not inputs:
            for tensor in made:  # its memory may have held items before
                self.sums.pop(storage_id(tensor), None)
        if not (is_reading or (inputs and made)):
            return output
        line = _Place(name, *_caller())
        place = line._replace(turn=self._turns[line])
        self._turns[line] += 1
        if not inputs:
            if isinstance(output, int | float) and not place.module.startswith(KNOWN_TO_BE_SAFE):
                self.switches[place] = output
            return self.lies.get(place, output)
        self.shapes[place] = [tensor.shape for tensor in inputs], [tensor.shape for tensor in made]
        site = next(filter(None, (self.sums[storage_id(tensor)] for tensor in inputs)), None)
        site = site or (site_of(op, {}) if self._sums_up(op, place) else None)
        self.sums |= dict.fromkeys(map(storage_id, made), site)
        if is_reading and site:
            self.readings[place] = site, output
        return self.lies.get(place, output)


def _other_values(value: float) -> list[Any]:
    return [not value] if isinstance(value, bool) else list(map(type(value), EXTREMES))


def summing_op(run: Run, few: int, many: int, agrees: Callable[[list[Any]], bool]) -> Site | None:
    """The op by which the answer for one item may depend on the others. `agrees` tells the right answer for `many`."""

    def followed(count: int, smaller: Mapping[_Place, Any], lies: Mapping[_Place, Any]) -> tuple[_Follower, list[Any]]:
        with intercepted(follower := _Follower(smaller, lies)):
            return follower, from_the_top(lambda: run(count, follower.begin))

    def is_harmless(place: _Place, value: Any) -> bool:
        """A branch that only logs is harmless, and so is an assertion."""
        try:
            return isinstance(value, int | float) and all(
                agrees(followed(many, {}, {place: other})[1]) for other in _other_values(value)
            )
        except Exception:
            return isinstance(value, bool)

    def found(lies: Mapping[_Place, Any]) -> tuple[_Follower, Site | None]:
        follower, outputs = followed(many, followed(few, {}, lies)[0].shapes, lies)
        in_outputs = (follower.sums.get(storage_id(tensor)) for tensor in memory_of(outputs))
        read = (site for place, (site, value) in follower.readings.items() if lies or not is_harmless(place, value))
        return follower, next(filter(None, in_outputs), None) or next(read, None)

    follower, site = found({})
    for place, value in list(follower.switches.items())[:MAX_SWITCHES]:
        for other in _other_values(value):
            with suppress(Exception):
                site = site or found({place: other})[1]
    return site
