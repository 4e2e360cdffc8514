"""Which tensors go into which layout, in the order of trying."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from kernelscope.calls.subject import Subject
from kernelscope.calls.tensors import is_inexact
from kernelscope.checks.layouts.catalogue import AS_GIVEN, COMMON, CONTIGUOUS, LAYOUTS, Layout
from kernelscope.engine.cuts import WHOLE, Cut
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.engine.variant import Ref, Variant

# More tensors of one role than this are varied together, and bisected if that shows a fault.
MAX_VARIED_SINGLY = 8

Geometries = tuple[tuple[Ref, Geometry], ...]
Shapes = Mapping[Ref, Sequence[int]]


@dataclass(frozen=True)
class Laid(Variant):
    """Some tensors in a layout, and the others contiguous, or as in `base` if the call needs that.

    An expanded tensor holds its first slice `repeated`, and so does the dense one that it is held against.
    """

    layout: str = CONTIGUOUS
    geometries: Geometries = ()
    cut: Cut = WHOLE
    base: Geometries = ()
    repeated: Geometries = ()
    indices: frozenset[Ref] = frozenset()

    @cached_property
    def _geometry_of(self) -> dict[Ref, Geometry]:
        return dict(self.base) | dict(self.geometries)

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        values, geometry = self.cut.of(ref, values), dict(self.repeated).get(ref)
        return values[geometry.own_elements].expand_as(values) if geometry else values

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry:
        return self._geometry_of.get(ref) or contiguous(shape)

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        """Copies of one element may share its gradient out in any way, since autograd adds the shares up."""
        geometry = dict(self.repeated).get(Ref("tensor", ref.path)) if ref.is_gradient else None
        dims = geometry.expanded_dims(value.shape) if geometry else []
        return value.mean(dims, keepdim=True).expand_as(value) if dims else value

    def reference(self) -> Self:
        return replace(self, layout=CONTIGUOUS, geometries=())

    @property
    def name(self) -> str:
        return self.layout

    @cached_property
    def varied(self) -> tuple[Ref, ...]:
        return tuple(ref for ref, _ in self.geometries)

    @property
    def repeats_indices(self) -> bool:
        return any(ref in self.indices for ref, _ in self.repeated)

    def with_geometries(self, layout: str, geometries: Iterable[tuple[Ref, Geometry]]) -> Self:
        chosen = tuple(geometries)
        return replace(self, layout=layout, geometries=chosen, repeated=tuple(g for g in chosen if 0 in g[1].strides))

    def only(self, refs: Collection[Ref]) -> Self:
        return self.with_geometries(self.layout, (pair for pair in self.geometries if pair[0] in refs))


def _laid_out(subject: Subject) -> dict[Ref, Tensor]:
    """The operands whose layout is the caller's to choose."""
    fixed = subject.habits.resized | subject.habits.unread
    operands = (each for each in subject.operands.values() if each.path not in fixed and each.values.numel())
    return {Ref("tensor", operand.path): operand.values for operand in operands}


def all_contiguous(subject: Subject) -> Laid:
    return Laid(indices=frozenset(ref for ref, values in _laid_out(subject).items() if not is_inexact(values)))


def as_given(subject: Subject) -> Laid:
    given = ((ref, Geometry(values.stride()), values.shape) for ref, values in _laid_out(subject).items())
    unusual = [(ref, geometry) for ref, geometry, shape in given if geometry != contiguous(shape)]
    return all_contiguous(subject).with_geometries(AS_GIVEN, unusual)


class _Planner:
    def __init__(self, subject: Subject, reference: Laid, incoming: Shapes) -> None:
        self.subject, self.reference = subject, reference
        operands = _laid_out(subject)
        accumulated = [Ref("accumulated", path) for path in subject.habits.accumulates]
        self.shapes: dict[Ref, Sequence[int]] = {r: reference.cut.of(r, values).shape for r, values in operands.items()}
        self.shapes |= {ref: self.shapes.get(Ref("tensor", ref.path), (0,)) for ref in accumulated} | dict(incoming)

        def of_role(*roles: str) -> list[Ref]:
            return [ref for ref in operands if subject.operands[ref.path].role in roles]

        self.arguments, self.incoming = of_role("argument", "out"), list(incoming)
        self.parameters, self.others = of_role("parameter"), of_role("buffer", "captured")
        self.gradients, self.state = of_role("gradient") + accumulated, of_role("state")
        self.inputs = self.arguments + self.parameters + self.others

    def _groups(self, layout: Layout) -> list[list[Ref]]:
        """Mistaking one tensor's strides for another's shows only where the two differ, so roles go apart too."""
        everything = self.inputs + self.incoming + self.gradients + self.state
        is_expanded, is_common = layout.name.startswith("expanded"), layout.name in COMMON
        if self.subject.is_small:
            groups = []
            for role in (self.arguments, self.incoming, self.parameters, self.others):
                groups += [[ref] for ref in role] if len(role) <= MAX_VARIED_SINGLY else [role]
            # Inputs together under a contiguous gradient is how a model most often meets a layout.
            return [*groups, self.gradients, self.state, self.inputs, everything]
        if is_expanded:  # each needs a reference of its own
            is_worth_it = layout.name == "expanded first" or not self.subject.is_large
            return [self.arguments + self.incoming] if is_worth_it else []
        if self.reference.cut.is_batch_one:
            return [everything if layout.name == "channels_last" else self.arguments + self.incoming]
        if self.subject.is_large and layout.name in ("stepped", "cropped", "offset"):
            return [self.arguments + self.incoming]  # for the weights, gaps would double the memory and the time
        if not is_common:
            return [everything]
        apart = [self.arguments, self.parameters + self.others, self.gradients, self.state]
        if not self.subject.is_large:
            apart += [self.incoming, *([ref] for ref in self.arguments[:MAX_VARIED_SINGLY])]
        return [everything, *apart]

    def _may_expand(self, ref: Ref, group: list[Ref]) -> bool:
        """A write to overlapping memory has no right answer, and would end the run for all that are varied with it."""
        is_written = ref.kind == "accumulated" or ref.path in self.subject.habits.written
        return not is_written or (len(group) == 1 and ref in self.arguments)

    def variant(self, layout: Layout, group: list[Ref]) -> Laid:
        chosen = [(ref, geometry) for ref in group if (geometry := layout.geometry(self.shapes[ref]))]
        allowed = [
            (ref, geometry) for ref, geometry in chosen if 0 not in geometry.strides or self._may_expand(ref, group)
        ]
        return self.reference.with_geometries(layout.name, allowed)

    def variants(self) -> list[Laid]:
        # A batch of 1 matters through the stride that it frees, which only dense layouts are mistaken by.
        layouts = [layout for layout in LAYOUTS if layout.dense or not self.reference.cut.is_batch_one]
        planned = [self.variant(layout, group) for layout in layouts for group in self._groups(layout)]
        if self.reference.base:
            usual = [(ref, contiguous(self.shapes[ref])) for ref, _ in self.reference.base]
            planned.insert(0, self.reference.with_geometries(CONTIGUOUS, usual))
        distinct: dict[Geometries, Laid] = {}
        for variant in planned:
            distinct.setdefault(variant.geometries, variant)
        return [variant for variant in distinct.values() if variant.geometries]


def plan(subject: Subject, reference: Laid, incoming: Shapes) -> list[Laid]:
    """The variants that are held against this reference."""
    return _Planner(subject, reference, incoming).variants()


def at_full_size(subject: Subject) -> list[Laid]:
    """A kernel may take another path for large inputs, so a call that was cut down gets one layout at its own size."""
    planner = _Planner(subject, all_contiguous(subject), {})
    variants = (planner.variant(layout, planner.arguments) for layout in LAYOUTS)
    return [variant for variant in variants if variant.geometries][:1]


def likeliest_first(variants: Iterable[Laid]) -> list[Laid]:
    order = {layout.name: index for index, layout in enumerate(LAYOUTS)}
    return sorted(variants, key=lambda variant: order.get(variant.layout, -1))
