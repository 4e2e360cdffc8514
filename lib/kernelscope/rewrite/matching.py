"""Which of the candidate's weights and outputs stand for which of the reference's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kernelscope.call.call import Call, Sides
from kernelscope.call.operands import Operand
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import same
from kernelscope.call.walk import walk
from kernelscope.engine.observation import Observation
from kernelscope.engine.variant import Ref

# Two independent draws of n weights agree in their spread, and are uncorrelated, to within this many times 1 / √n.
CHANCE = 5

# That says nothing of fewer weights than this.
FEW_WEIGHTS = 32

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Match:
    """Pairs of paths, the candidate's first. An argument, or a tensor that both sides hold, is paired with itself."""

    operands: Pairs = ()
    outputs: Pairs = ()  # only where the two return them in different containers
    unmatched: tuple[str, ...] = ()  # the weights that only one side has
    unmatched_state: tuple[str, ...] = ()  # the names of what the reference writes to, and the candidate lacks
    differing: tuple[str, ...] = ()  # the candidate's weights that have a namesake with other values
    lends_weights: bool = False  # the two were initialised apart, so the candidate runs with the reference's
    holds_more: bool = False  # the candidate has tensors that the reference lacks
    is_for_inference: bool = False  # the reference is in eval mode
    only_lent: frozenset[str] = frozenset()  # those of its tensors that nothing but this loan changes

    @cached_property
    def to_reference(self) -> dict[str, str]:
        return dict(self.operands + self.outputs)

    @cached_property
    def of_reference(self) -> frozenset[str]:
        return frozenset(self.to_reference.values())

    def translated(self, ref: Ref, is_candidate: bool) -> Ref | None:
        """As the reference calls it. None for what the other side has no counterpart of."""
        if ref.kind == "stored":
            return ref
        if ref.kind in ("output", "incoming"):
            return ref._replace(path=self.to_reference.get(ref.path, ref.path)) if is_candidate else ref
        if ref.kind == "tensor" and ref.path in self.only_lent:
            return None
        if is_candidate:
            return ref._replace(path=self.to_reference[ref.path]) if ref.path in self.to_reference else None
        return ref if ref.path in self.of_reference else None

    def with_outputs(self, ours: Observation, theirs: Observation) -> "Match":
        """By their order, where one side gives a list and the other a dict or a bare tensor."""
        own, other = (
            [ref.path for ref in seen.forms if ref.kind == "output" and not seen.is_in_a_cache(ref)]
            for seen in (ours, theirs)
        )
        is_by_order = len(own) == len(other) and set(own).isdisjoint(other)
        return replace(self, outputs=tuple(zip(own, other, strict=True))) if is_by_order else self


def inner_name(name: str) -> str:
    """`layer.0.weight`, whatever the model is called and whether or not it is compiled."""
    return name.replace("._orig_mod", "").partition(".")[2] or name


def is_constant(values: Tensor) -> bool:
    return not values.numel() or bool((values == values[(0,) * values.ndim]).all())


def _held(subject: Subject, fn: Callable[..., Any] | None) -> list[Operand]:
    nodes = walk(Call(fn, (), {})).nodes if fn is not None else {}
    return [each for each in subject.operands.values() if id(each.holder) in nodes and not each.is_argument]


def _form(operand: Operand) -> object:
    return operand.values.shape, operand.values.dtype, operand.role == "parameter"


def _namesakes(ours: Sequence[Operand], theirs: Sequence[Operand]) -> list[tuple[Operand, Operand]]:
    """By name, or else by order if the two have weights of the same shapes throughout."""
    named = {(inner_name(each.name), _form(each)): each for each in theirs}
    pairs = [(own, named.pop(key)) for own in ours if (key := (inner_name(own.name), _form(own))) in named]
    is_in_order = not pairs and list(map(_form, ours)) == list(map(_form, theirs))
    return list(zip(ours, theirs, strict=True)) if is_in_order else pairs


def _are_two_draws(ours: Tensor, theirs: Tensor) -> bool:
    """Of one distribution. Weights that were transposed, permuted or negated on their way keep their norm exactly."""
    a, b = (each.flatten().to("cpu", torch.float64) for each in (ours, theirs))
    limit, spread = CHANCE / math.sqrt(len(a)), b.std()
    gaps = (a.std() / spread).log(), (a.mean() - b.mean()) / (2 * spread), torch.corrcoef(torch.stack([a, b]))[0, 1]
    return all(abs(gap) < limit for gap in gaps) and not math.isclose(a.norm(), b.norm(), rel_tol=1e-9)


def _were_initialised_apart(pairs: Sequence[tuple[Operand, Operand]]) -> bool:
    """Weights that were merged, scaled, trained or loaded into one side only are not."""
    weights = [(a.values, b.values) for a, b in pairs if a.role == "parameter"]
    drawn = [(a, b) for a, b in weights if not (is_constant(a) and same(a, b))]
    if not drawn or any(same(a, b) or not a.is_floating_point() for a, b in drawn):
        return False
    large = [(a, b) for a, b in drawn if a.numel() >= FEW_WEIGHTS]
    if large:
        return all(_are_two_draws(a, b) for a, b in large)
    return _are_two_draws(*(torch.cat([each.flatten() for each in side]) for side in zip(*drawn, strict=True)))


def match(subject: Subject) -> Match:
    sides = subject.call.fn
    assert isinstance(sides, Sides)
    ours, theirs = _held(subject, sides.candidate), _held(subject, sides.reference)
    shared = [each for each in subject.operands.values() if each.is_argument or (each in ours and each in theirs)]
    ours, theirs = ([each for each in side if each not in shared] for side in (ours, theirs))
    pairs = _namesakes(ours, theirs)
    weights = [each for each in (*ours, *theirs) if each.role == "parameter"]
    lends = set(weights) <= {each for pair in pairs for each in pair} and _were_initialised_apart(pairs)
    equal = {a: b for a, b in pairs if (lends and a.role != "captured") or same(a.values, b.values)}
    for own in (each for each in ours if each not in equal and not is_constant(each.values)):  # it was renamed
        alike = [each for each in theirs if _form(each) == _form(own) and same(each.values, own.values)]
        equal |= {own: alike[0]} if len(alike) == 1 and alike[0] not in equal.values() else {}
    state = [each for each in theirs if each.path in subject.behavior.written]
    return Match(
        operands=tuple((a.path, b.path) for a, b in [*zip(shared, shared, strict=True), *equal.items()]),
        unmatched=tuple(each.path for each in weights if each not in equal and each not in equal.values()),
        unmatched_state=tuple(each.name for each in state if each not in equal.values()),
        differing=tuple(own.path for own, _ in pairs if own not in equal and own.role != "captured"),
        lends_weights=lends,
        holds_more=any(each not in equal for each in ours),
        is_for_inference=sides.reference is not None and walk(Call(sides.reference, (), {})).is_in_eval_mode,
        only_lent=frozenset(each.path for each in equal if lends) - subject.behavior.written,
    )
