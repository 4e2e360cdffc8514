"""Faults that one run shows by itself, with nothing to compare it with. For a probe's own process."""

import sys
from typing import NamedTuple

from kernelscope.call.dispatch import random_state
from kernelscope.call.subject import Subject
from kernelscope.engine.failures import NanWatch
from kernelscope.engine.observation import has_nan
from kernelscope.engine.observe import FORWARD, Options, forms, observe
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import Ref, Variant

# These put a NaN where it was asked for, and compute none.
FILLING = ("full", "fill", "where", "tensor", "setitem", "pad")

CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "now", "utcnow", "today", "strftime")


class NotANumber(NamedTuple):
    """`spoiled` are the weights, buffers and optimizer state that were finite before the call."""

    spoiled: list[Ref]
    with_nan: list[Ref]
    place: Place | None


def not_a_number(subject: Subject, with_gradients: bool) -> NotANumber | None:
    """None if the call computes no NaN that reaches its caller."""
    options = Options(forward=False) if with_gradients else FORWARD
    seen = observe(subject, Variant(), options)
    kinds = ("output",) if subject.scales_its_loss else ("output", "gradient", "accumulated")
    results = {ref: value for ref, value in seen.values.items() if ref.kind in kinds}
    with_nan = [ref for ref, value in results.items() if has_nan(value) and not seen.is_in_a_cache(ref)]
    if not (seen.spoiled or with_nan):
        return None
    watch = NanWatch(subject)
    place = watch.run(Variant(), options).culprit
    is_meant = watch.was_given_nan or (place and any(name in place.site.op for name in FILLING))
    return None if is_meant and not seen.spoiled else NotANumber(seen.spoiled, with_nan, place)


def uses_a_generator(subject: Subject, variant: Variant) -> bool:
    with subject.fresh(exactly=True) as fresh:
        before = random_state(subject.state.generators)
        variant.run(subject, fresh.call)()
        return random_state(subject.state.generators) != before


def reads_a_clock(subject: Subject) -> bool:
    called: set[str] = set()

    def note(frame: object, event: str, function: object) -> None:
        if event == "c_call":
            called.add(getattr(function, "__name__", "").removesuffix("_ns"))

    class Listening:
        def __enter__(self) -> None:
            sys.setprofile(note)

        def __exit__(self, *_: object) -> None:
            sys.setprofile(None)

    forms(subject, Variant(), Options(backward=False, around=Listening))
    return not called.isdisjoint(CLOCKS)
