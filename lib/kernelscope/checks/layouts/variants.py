"""Which tensors go into which layout, in the order of trying."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from torch import Tensor

from kernelscope.call.call import Call
from kernelscope.call.sites import Site, at_site, op_name
from kernelscope.call.subject import Subject
from kernelscope.call.tensors import is_inexact
from kernelscope.checks.layouts.catalogue import AS_GIVEN, COMMON, CONTIGUOUS, LAYOUTS, Layout
from kernelscope.engine.dimensions.resizing import WHOLE, Cut
from kernelscope.engine.placement import Geometry, contiguous
from kernelscope.engine.variant import Plain, Ref, Variant

# More tensors of one role than this are varied together, and bisected if that shows a fault.
MAX_VARIED_SINGLY = 8

# Where the user calls one of these, it is their own line that needs a layout.
RELYING_ON_STRIDES = ("view", "view_as", "as_strided")

CONTIGUOUS_INPUTS = "[t.clone(memory_format=torch.contiguous_format) for t in inputs()]"

Geometries = tuple[tuple[Ref, Geometry], ...]
Shapes = Mapping[Ref, Sequence[int]]


def _mended(op: Call) -> Any:
    if op_name(op).startswith("view"):
        return getattr(op.args[0], op_name(op).replace("view", "reshape"))(*op.args[1:], **op.kwargs)
    return op.map_tensors(Tensor.contiguous)()


@dataclass(frozen=True)
class Laid(Variant):
    """Some tensors in a layout, and the others contiguous, or as in `base` if the call needs that.

    An expanded tensor holds its first slice `repeated`, and so does the dense one that it is held against. As a remedy,
    the op at the `mended` site is made so that it takes any layout.
    """

    layout: str = CONTIGUOUS
    geometries: Geometries = ()
    cut: Cut = WHOLE
    base: Geometries = ()
    repeated: Geometries = ()
    indices: frozenset[Ref] = frozenset()
    is_at_full_size: bool = False  # where the others were cut down
    is_forward_only: bool = False
    mended: Site | None = None

    @cached_property
    def _geometry_of(self) -> dict[Ref, Geometry]:
        return dict(self.base) | dict(self.geometries)

    def values(self, ref: Ref, values: Tensor) -> Tensor:
        values, geometry = self.cut.of(ref, values), dict(self.repeated).get(ref)
        return values[geometry.own_elements].expand_as(values) if geometry else values

    def place(self, ref: Ref, shape: Sequence[int]) -> Geometry:
        return self._geometry_of.get(ref) or contiguous(shape)

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        return partial(at_site, self.mended, subject.module_names, _mended, call) if self.mended else call

    def comparable(self, ref: Ref, value: Tensor) -> Tensor:
        """Copies of one element may share its gradient out in any way, since autograd adds the shares up."""
        geometry = dict(self.repeated).get(Ref("tensor", ref.path)) if ref.is_gradient else None
        dims = geometry.expanded_dims(value.shape) if geometry else []
        return value.mean(dims, keepdim=True).expand_as(value) if dims else value

    def reference(self) -> Self:
        return replace(self, layout=CONTIGUOUS, geometries=(), mended=None)

    def plain(self) -> Plain:
        """A script's inputs are written with the strides that were recorded."""
        return Plain() if self.geometries else Plain(inputs=CONTIGUOUS_INPUTS)

    @property
    def name(self) -> str:
        return self.layout

    @property
    def differentiates(self) -> bool:
        return not self.is_forward_only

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
    fixed = subject.behavior.resized | subject.behavior.unread
    operands = (each for each in subject.operands.values() if each.path not in fixed and each.values.numel())
    return {Ref("tensor", operand.path): operand.values for operand in operands}


def all_contiguous(subject: Subject) -> Laid:
    return Laid(indices=frozenset(ref for ref, values in _laid_out(subject).items() if not is_inexact(values)))


def as_given(subject: Subject) -> Laid:
    given = ((ref, Geometry(values.stride()), values.shape) for ref, values in _laid_out(subject).items())
    unusual = [(ref, geometry) for ref, geometry, shape in given if geometry != contiguous(shape)]
    return all_contiguous(subject).with_geometries(AS_GIVEN, unusual)


class _Planner:
    def __init__(self, subject: Subject, reference: Laid, incoming: Shapes, weights_with_gaps: bool = False) -> None:
        self.subject, self.reference = subject, reference
        operands = _laid_out(subject)
        self.shapes: dict[Ref, Sequence[int]] = {r: reference.cut.of(r, values).shape for r, values in operands.items()}
        self.shapes |= dict(incoming)

        def of_role(*roles: str) -> list[Ref]:
            return [ref for ref in operands if subject.operands[ref.path].role in roles]

        self.arguments, self.incoming = of_role("argument", "out"), list(incoming)
        self.parameters, self.others = of_role("parameter"), of_role("buffer", "captured")
        self.following = of_role("gradient", "state")  # each lies as its weight does
        self.inputs = self.arguments + self.parameters + self.others
        # Autograd gives a weight with gaps a gradient without them, which no optimizer is made for.
        stepped = {ref for ref in self.parameters if ref.path in subject.behavior.written}
        self.dense = stepped if weights_with_gaps else set(of_role("parameter", "buffer"))

    def _groups(self, layout: Layout) -> list[list[Ref]]:
        """Mistaking one tensor's strides for another's shows only where the two differ, so roles go apart too."""
        everything = self.inputs + self.incoming
        is_expanded, is_common = layout.name.startswith("expanded"), layout.name in COMMON
        if self.subject.is_small:
            groups = []
            for role in (self.arguments, self.incoming, self.parameters, self.others):
                groups += [[ref] for ref in role] if len(role) <= MAX_VARIED_SINGLY else [role]
            # Inputs together under a contiguous gradient is how a model most often meets a layout.
            return [*groups, self.inputs, everything]
        if is_expanded:  # each needs a reference of its own
            is_worth_it = layout.name == "expanded first" or not self.subject.is_large
            return [self.arguments + self.incoming] if is_worth_it else []
        if self.reference.cut.is_batch_one:
            return [everything if layout.name == "channels_last" else self.arguments + self.incoming]
        passed, held = self.arguments + self.incoming, self.parameters + self.others
        if self.subject.is_large:  # each layout of the weights takes a copy of them all
            if layout.name == "channels_last":
                return [everything, self.arguments, held]
            return [passed, held] if is_common else [passed]
        if not is_common:
            return [everything]
        return [everything, self.arguments, held, self.incoming, *([ref] for ref in self.arguments[:MAX_VARIED_SINGLY])]

    def _may_lie_so(self, ref: Ref, layout: Layout, group: list[Ref]) -> bool:
        # A write to overlapping memory has no right answer, and would end the run for all that are varied with it.
        if layout.name.startswith("expanded") and ref.path in self.subject.behavior.written:
            return len(group) == 1 and ref in self.arguments
        return layout.dense or ref not in self.dense

    def variant(self, layout: Layout, group: list[Ref], *, with_followers: bool = True) -> Laid:
        allowed = [ref for ref in group if self._may_lie_so(ref, layout, group)]
        weights = {self.shapes[ref] for ref in allowed if ref in self.parameters} if with_followers else set()
        if following := [ref for ref in self.following if self.shapes[ref] in weights]:
            allowed = [*allowed, *(ref for ref in self.parameters if self.shapes[ref] in weights), *following]
        chosen = {ref: geometry for ref in allowed if (geometry := layout.geometry(self.shapes[ref]))}
        return self.reference.with_geometries(layout.name, chosen.items())

    def variants(self) -> list[Laid]:
        # A batch of 1 matters through the stride that it frees, which only dense layouts are mistaken by.
        layouts = [layout for layout in LAYOUTS if layout.dense or not self.reference.cut.is_batch_one]
        planned = [self.variant(layout, group) for layout in layouts for group in self._groups(layout)]
        if self.following:  # model.to(memory_format=...) converts the weights and their gradients, and not the state
            converted = [
                ref for ref in (*self.parameters, *self.following) if self.subject.operands[ref.path].role != "state"
            ]
            planned.append(self.variant(LAYOUTS[0], converted, with_followers=False))
        if self.reference.base:
            usual = [(ref, contiguous(self.shapes[ref])) for ref, _ in self.reference.base]
            planned.insert(0, self.reference.with_geometries(CONTIGUOUS, usual))
        distinct: dict[Geometries, Laid] = {}
        for variant in planned:
            distinct.setdefault(variant.geometries, variant)
        return [variant for variant in distinct.values() if variant.geometries]


def plan(subject: Subject, reference: Laid, incoming: Shapes, weights_with_gaps: bool) -> list[Laid]:
    """The variants that are held against this reference."""
    return _Planner(subject, reference, incoming, weights_with_gaps).variants()


def at_full_size(subject: Subject, is_forward_only: bool) -> list[Laid]:
    """A kernel may take another path for large inputs, so a call that was cut down gets one layout at its own size."""
    reference = replace(all_contiguous(subject), is_at_full_size=True, is_forward_only=is_forward_only)
    planner = _Planner(subject, reference, {})
    variants = (planner.variant(layout, planner.arguments) for layout in LAYOUTS)
    return [variant for variant in variants if variant.geometries][:1]


def is_ordinary(subject: Subject, variant: Laid, refs: Collection[Ref]) -> bool:
    """Whether ordinary code puts these tensors of the variant in its layout. A model's own tensors get few."""
    own = [subject.operands[ref.path] for ref in refs if ref.kind == "tensor"]
    own = [operand for operand in own if operand.role not in ("argument", "out", "captured")]
    if not own or variant.layout in (AS_GIVEN, CONTIGUOUS):
        return True
    shapes = {operand.values.shape for operand in own if operand.role == "parameter"}
    states = (Ref("tensor", each.path) for each in subject.with_role("state") if each.values.shape in shapes)
    if not set(states) <= set(variant.varied):
        return False
    is_of_a_matrix = variant.layout == "transposed" and any(operand.values.ndim == 2 for operand in own)
    return variant.layout == "channels_last" or is_of_a_matrix


def likeliest_first(variants: Iterable[Laid]) -> list[Laid]:
    order = {layout.name: index for index, layout in enumerate(LAYOUTS)}
    return sorted(variants, key=lambda variant: order.get(variant.layout, -1))
