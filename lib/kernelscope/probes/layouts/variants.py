"""Which tensors go into which layout, in the order of trying."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice

from kernelscope.probes.layouts.catalogue import LAYOUTS, Geometry, contiguous, is_expanded
from kernelscope.probes.layouts.trial import INCOMING, Subject

AS_GIVEN, CONTIGUOUS = "as given", "contiguous"

# More tensors of one role than this are varied together, and bisected if that shows a fault.
MAX_VARIED_SINGLY = 8

MAX_BATCH_GUESSES = 8

Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Variant:
    layout: str
    geometries: dict[str, Geometry]

    def only(self, names: Sequence[str]) -> "Variant":
        return Variant(self.layout, {name: self.geometries[name] for name in names})


def as_given(subject: Subject) -> dict[str, Geometry]:
    given = {slot.name: (slot.values.shape, Geometry(slot.values.stride())) for slot in subject.slots}
    return {name: geometry for name, (shape, geometry) in given.items() if geometry != contiguous(shape)}


def at_batch_one(subject: Subject) -> Iterator[Subject]:
    """Guesses at which arguments share the first one's batch, most inclusive first."""
    arguments = [slot for slot in subject.slots if not slot.in_module and slot.values.ndim]
    first = next((slot for slot in arguments if slot.values.ndim > 1), None)
    if first is None or len(first.values) <= 1:
        return
    others = [slot.name for slot in arguments if slot is not first and len(slot.values) == len(first.values)]
    guesses = (chosen for count in range(len(others), -1, -1) for chosen in combinations(others, count))
    for chosen in dict.fromkeys([*islice(guesses, MAX_BATCH_GUESSES), ()]):
        cut = (first.name, *chosen)
        slots = [replace(slot, values=slot.values[:1]) if slot.name in cut else slot for slot in subject.slots]
        yield replace(subject, slots=slots, batch_one=cut)


def _groups(subject: Subject, incoming: Shapes) -> list[list[str]]:
    roles = [
        [slot.name for slot in subject.slots if not slot.in_module and slot.name not in subject.resized],
        list(incoming),
        [slot.name for slot in subject.slots if slot.role == "parameter"],
    ]
    groups = [[name] for names in roles if len(names) <= MAX_VARIED_SINGLY for name in names]
    everything = [name for names in roles for name in names]
    # Inputs together under a contiguous gradient is how a model most often meets a layout.
    inputs = [name for name in everything if not name.startswith(INCOMING)]
    return [*groups, *(names for names in roles if len(names) > MAX_VARIED_SINGLY), inputs, everything]


def plan(subject: Subject, incoming: Shapes) -> list[Variant]:
    shapes = {slot.name: tuple(slot.values.shape) for slot in subject.slots} | dict(incoming)
    variants = []
    if subject.base:
        variants.append(Variant(CONTIGUOUS, {name: contiguous(shapes[name]) for name in subject.base}))
    elif not subject.batch_one:
        variants.append(Variant(AS_GIVEN, as_given(subject)))
    for layout in LAYOUTS:
        # A batch of 1 matters through the stride that it frees, which only dense layouts are mistaken by.
        if layout.dense or not subject.batch_one:
            for group in _groups(subject, incoming):
                chosen = {name: geometry for name in group if (geometry := layout.geometry(shapes[name]))}
                if len(chosen) > 1:  # one write to overlapping memory would end the run for them all
                    chosen = {
                        n: g for n, g in chosen.items() if not (n in subject.written and is_expanded(shapes[n], g))
                    }
                variants.append(Variant(layout.name, chosen))
    distinct = {tuple(variant.geometries.items()): variant for variant in reversed(variants) if variant.geometries}
    return [variant for variant in variants if distinct.get(tuple(variant.geometries.items())) is variant]
