"""The user's knobs, as axes of the search: a keyword of the function, an attribute of a module, or `threads`."""

import difflib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from kernelscope.call.call import Call, signature
from kernelscope.call.keywords import defaults_of, keywords_of, position_in
from kernelscope.call.tensors import attributes
from kernelscope.call.walk import walk
from kernelscope.errors import UsageError, shorten, unknown_name
from kernelscope.plans import edits, steps
from kernelscope.plans.models import models_in, named_in, pattern_of
from kernelscope.plans.plan import Step
from kernelscope.profile.changed_call import Change
from kernelscope.quantities import MAX_LIST_LENGTH, parse_count
from kernelscope.results.values import Named, encode, text_of

THREADS = "threads"

MAX_KNOBS = 8
MAX_SETTINGS = 1_000_000
MAX_THREADS = 1024

EXAMPLE = 'knobs={"block": [32, 64, 128], "threads": [1, 2]}'

# Its value as given, when there is none.
REQUIRED, UNKNOWN = object(), object()


@dataclass(frozen=True)
class Knob:
    name: str
    values: list[Any]
    changes: tuple[Change, ...]
    given: Any
    is_threads: bool = False

    @property
    def is_ordered(self) -> bool:
        return all(map(_is_number, self.values))

    def is_as_given(self, value: Any) -> bool:
        plain = type(self.given) in (bool, int, float, str, tuple, type(None))
        return value is self.given or (plain and repr(value) == repr(self.given))

    @property
    def start(self) -> int:
        """The value as given if the list has it, and otherwise one from the middle of the numbers, or the first."""
        same = list(map(self.is_as_given, self.values))
        return same.index(True) if any(same) else len(self.values) // 2 if self.is_ordered else 0


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise UsageError(f"The knob {name} takes a list of values, not {shorten(repr(given))}. Write {EXAMPLE}.")
    values = list(islice(given.tolist() if hasattr(given, "tolist") else given, MAX_LIST_LENGTH + 1))
    if not values:
        raise UsageError(f"The knob {name} has an empty list. Give it at least one value.")
    if len(values) > MAX_LIST_LENGTH:
        raise UsageError(f"The knob {name} has more than the limit of {MAX_LIST_LENGTH} values. Give fewer.")
    try:
        cloudpickle.dumps(values)
    except Exception as error:
        raise UsageError(
            f"The values of the knob {name} cannot be sent to the process that tries them: {error}."
        ) from None
    distinct = list({id(v) if "'object'" in repr(encode(v)) else repr(encode(v)): v for v in values}.values())
    return sorted(distinct) if all(map(_is_number, distinct)) else distinct


def _members(holder: Any) -> dict[str, Any]:
    if isinstance(holder, list | tuple):
        return {str(index): item for index, item in enumerate(holder)}
    return attributes(holder) | dict(holder._modules if isinstance(holder, nn.Module) else {})


def _matches(holder: Any, parts: list[str], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each path that the pattern stands for, with its value. A star is any one submodule or item."""
    if not parts:
        yield ".".join(path), holder
    elif parts[0] == "*":
        for name, item in _members(holder).items():
            if isinstance(item, nn.Module):
                yield from _matches(item, parts[1:], (*path, name))
    elif isinstance(holder, list | tuple) and parts[0] in _members(holder):
        yield from _matches(holder[int(parts[0])], parts[1:], (*path, parts[0]))
    elif not parts[0].startswith("__") and hasattr(holder, parts[0]):
        yield from _matches(getattr(holder, parts[0]), parts[1:], (*path, parts[0]))


def _attribute(name: str, models: Mapping[str, nn.Module]) -> dict[Named, dict[str, Any]]:
    """`layer[0].size` is `layer.0.size`, and the model's own name may come first."""
    dotted = re.sub(r"\[(\d+|\*)\]", r".\1", name)
    found = {}
    for own, model in models.items():
        for pattern in dict.fromkeys([dotted, dotted.removeprefix(f"{own}.")]):
            if matches := dict(_matches(model, pattern.split("."))):
                found[Named(own)] = matches
                break
    return found


def _known_attributes(models: Mapping[str, nn.Module]) -> set[str]:
    return {
        f"{pattern_of(path)}.{name}".lstrip(".")
        for model in models.values()
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training" and not isinstance(value, Tensor)
    }


class _Reader:
    def __init__(self, call: Call) -> None:
        self.call, self.models = call, models_in(named_in(walk(call)))
        known, taken = signature(call.fn), keywords_of(call.fn)
        parameters = list(known.parameters.values()) if known else []
        self.positions = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self.keywords = [*self.positions, *(taken or [p.name for p in parameters if p.kind is p.KEYWORD_ONLY])]
        self.takes_any = taken is None

    def _keyword(self, name: str, values: list[Any]) -> Knob:
        call = self.call
        position = self.positions.index(name) if name in self.positions else position_in(call, name)
        given = (defaults_of(call.fn) | call.kwargs).get(name, REQUIRED if name in self.keywords else UNKNOWN)
        if position is not None and position < len(call.args):
            given = call.args[position]
        place = {} if position is None else {"position": position}
        return _knob(name, values, [[Step(steps.with_keyword, name=name, value=v, **place)] for v in values], given)

    def read(self, name: str, values: list[Any]) -> Knob:
        if name in self.keywords:
            return self._keyword(name, values)
        if name == THREADS:
            counts = sorted({parse_count(value, "The knob threads") for value in values})
            if counts[-1] > MAX_THREADS:
                raise UsageError(f"The knob threads goes up to {counts[-1]:,}, over the limit of {MAX_THREADS:,}.")
            plans = [[Step(steps.with_threads, threads=count)] for count in counts]
            return _knob(name, counts, plans, torch.get_num_threads(), is_threads=True)
        if found := _attribute(name, self.models):
            steps_of = [partial(Step, edits.with_attribute, model=m, paths=list(paths)) for m, paths in found.items()]
            plans = [[step(value=value) for step in steps_of] for value in values]
            return _knob(name, values, plans, next(iter(next(iter(found.values())).values())))
        known = {*self.keywords, THREADS, *_known_attributes(self.models)}
        deeper = sorted(each for each in known if each.endswith(f".{name}"))
        if deeper:
            raise UsageError(f"Unknown knob {name!r}. Did you mean {deeper[0]!r}? An attribute needs its whole path.")
        if name in self.call.kwargs or (self.takes_any and name.isidentifier() and not _is_near(name, known)):
            return self._keyword(name, values)
        raise unknown_name("knob", name, known)


def _is_near(name: str, known: Iterable[str]) -> bool:
    """A ** parameter would swallow a misspelt name."""
    return bool(difflib.get_close_matches(name, [each.rpartition(".")[2] for each in known], cutoff=0.85))


def _knob(name: str, values: list[Any], plans: list[list[Step]], given: Any, *, is_threads: bool = False) -> Knob:
    changes = (Change(f"{name}={text_of(value)}", name, tuple(plan)) for value, plan in zip(values, plans, strict=True))
    return Knob(name, values, tuple(changes), given, is_threads)


def read_knobs(knobs: Any, call: Call) -> list[Knob]:
    if not isinstance(knobs, Mapping) or not knobs or not all(isinstance(name, str) for name in knobs):
        raise UsageError(
            f"knobs takes a dict of names and their values, such as {EXAMPLE}, not {shorten(repr(knobs))}."
        )
    if len(knobs) > MAX_KNOBS:
        raise UsageError(f"{len(knobs)} knobs are over the limit of {MAX_KNOBS}. Tune some of them first.")
    values = {name.strip(): _values(name, given) for name, given in knobs.items()}
    if (count := math.prod(map(len, values.values()))) > MAX_SETTINGS:
        raise UsageError(f"These knobs make {count:,} settings, over the limit of {MAX_SETTINGS:,}. Give fewer values.")
    reader = _Reader(call)
    return [reader.read(name, own) for name, own in values.items()]
