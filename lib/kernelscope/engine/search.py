"""Judging variants in turn, and gathering those that fail into one fault for each cause."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Generic

from kernelscope.engine.judge import Judge
from kernelscope.engine.narrowing import Origins
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import V
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Difference, Verdict, wording
from kernelscope.process.runner import OutOfTime

MAX_HANGS = 3

# Beyond this many, a failing variant is filed with an earlier fault that looks the same.
MAX_NARROWED = 8

# Half of a variant still shows a fault if it has this share of the error.
STILL_SHOWS = 0.05


@dataclass(frozen=True)
class Tried(Generic[V]):
    variant: V
    verdict: Verdict

    @property
    def symptom(self) -> tuple[str, str]:
        """What variants that fail in the same way have in common. It is the end of a finding's key."""
        verdict = self.verdict
        if verdict.status in OF_VALUES:
            return verdict.status, "gradient" if verdict.differences[0].ref.kind == "gradient" else "output"
        return verdict.status, wording(verdict.detail) if verdict.status == "raises" else ""


@dataclass
class Fault(Generic[V]):
    """`smallest` varies the fewest tensors that still show it."""

    showing: list[Tried[V]]
    smallest: Tried[V]
    place: Place | None = None

    def is_at(self, place: Place) -> bool:
        here = self.place and (self.place.site.op, self.place.site.module, self.place.backward)
        return here == (place.site.op, place.site.module, place.backward)


def _sides(tried: Tried[V]) -> list[Tried[V]]:
    """What is wrong forward, and what is wrong backward. Weights that follow wrong gradients go with those."""
    verdict = tried.verdict
    steps_by_them = any(difference.ref.kind == "accumulated" for difference in verdict.differences)
    forward: list[Difference] = []
    backward: list[Difference] = []
    for difference in verdict.differences:
        is_backward = difference.ref.is_gradient or (steps_by_them and difference.ref.kind != "output")
        (backward if is_backward else forward).append(difference)
    return [Tried(tried.variant, replace(verdict, differences=tuple(side))) for side in (forward, backward) if side]


def _is_like(fault: Fault[V], tried: Tried[V]) -> bool:
    """With no op to go by, wrong values have one cause only if they are the same values."""
    if tried.verdict.status not in OF_VALUES:
        return True
    return any(other.verdict.differences[0].ref == tried.verdict.differences[0].ref for other in fault.showing)


@dataclass
class Search(Generic[V]):
    """`left` holds the variants that were not reached."""

    judge: Judge[V]
    verdict_of: Callable[[V], Verdict]
    origins_of: Callable[[Tried[V]], Origins]
    # For two variants that fail alike. If they may, the second is filed with the first and is not narrowed.
    may_share_a_cause: Callable[[Tried[V], Tried[V]], bool] | None = None
    tried: list[Tried[V]] = field(default_factory=list)
    faults: list[Fault[V]] = field(default_factory=list)
    left: deque[V] = field(default_factory=deque)
    narrowed: int = 0
    seconds: list[float] = field(default_factory=list)

    def run(self, variants: Iterable[V]) -> None:
        self.left.extend(variants)
        try:
            while self.left and self.judge.runner.hangs < MAX_HANGS:
                start = time.perf_counter()
                tried = self._confirmed(Tried(self.left[0], self.verdict_of(self.left[0])))
                self.seconds.append(time.perf_counter() - start)
                self.left.popleft()
                self.add(tried)
        except OutOfTime:
            pass

    def _confirmed(self, tried: Tried[V]) -> Tried[V]:
        """A new fault counts only if a new worker shows it too. The runner has seen to that for crashes and hangs."""
        runner, status = self.judge.runner, tried.verdict.status
        is_new = all(tried.symptom != other.symptom for other in self.tried)
        if not (runner.has_worker and is_new and status in FAULTS) or status in ("crash", "hang"):
            return tried
        runner.renew()
        return tried if self._shows(tried.variant, tried) else Tried(tried.variant, self.verdict_of(tried.variant))

    @property
    def seconds_needed(self) -> float:
        """For the variants that are left, going by those that were tried."""
        each = sum(self.seconds) / len(self.seconds) if self.seconds else 5 * self.judge.runner.run_seconds + 0.05
        return each * len(self.left)

    def add(self, tried: Tried[V]) -> None:
        self.tried.append(tried)
        if tried.verdict.status not in FAULTS:
            return None
        first, *others = _sides(tried) if tried.verdict.status in OF_VALUES else [tried]
        if known := self._known(first):
            known.showing.append(first)
            return self._uncover(first, known)
        # It is filed before it is narrowed, so that running out of time loses no finding.
        fault = Fault([first], first)
        self.faults.append(fault)
        self.narrowed += 1
        origins = self.origins_of(first)
        is_gradient = first.verdict.status in OF_VALUES and first.verdict.differences[0].ref.is_gradient
        fault.place = (origins.backward or origins.forward) if is_gradient else origins.forward
        fault = self._merged(fault)
        if others and origins.backward:
            self.faults.append(Fault(others, others[0], origins.backward))
            self._merged(self.faults[-1])
        if len(fault.showing) == 1:
            fault.smallest = self._smallest(first)
        return self._uncover(first, fault)

    def _known(self, tried: Tried[V]) -> Fault[V] | None:
        """An earlier fault that explains this one, so that it need not be narrowed."""
        alike = [fault for fault in self.faults if any(tried.symptom == other.symptom for other in fault.showing)]
        is_large = self.judge.subject.is_large
        for fault in alike:
            if self.may_share_a_cause:
                if self.may_share_a_cause(fault.smallest, tried):
                    return fault
                continue
            same_tensors = set(fault.smallest.variant.varied) <= set(tried.variant.varied)
            same_layout = any(other.variant.name == tried.variant.name for other in fault.showing)
            if (
                same_tensors
                and (is_large or _is_like(fault, tried))
                and (same_layout or not self.judge.subject.is_small)
            ):
                return fault
        is_costly = self.narrowed >= MAX_NARROWED or tried.verdict.status == "hang"
        return alike[0] if alike and is_costly else None

    def _merged(self, new: Fault[V]) -> Fault[V]:
        """With an earlier fault of the same cause, if there is one. Without a place, the symptom must do."""
        tried, place = new.showing[0], new.place
        others = [fault for fault in self.faults[:-1] if fault.smallest.verdict.status == tried.verdict.status]
        alike = [fault for fault in others if any(other.symptom == tried.symptom for other in fault.showing)]
        at_that_op = [f for f in (others if tried.verdict.status in OF_VALUES else alike) if place and f.is_at(place)]
        unplaced = [fault for fault in alike if not (place and fault.place) and _is_like(fault, tried)]
        if not (fault := next(iter(at_that_op + unplaced), None)):
            return new
        self.faults.pop()
        fault.showing.append(tried)
        fault.place = fault.place or place
        return fault

    def _shows(self, variant: V, tried: Tried[V]) -> bool:
        screened = self.judge.screen(variant)
        if isinstance(screened, Verdict):
            return screened.status not in OF_VALUES and Tried(variant, screened).symptom == tried.symptom
        first = tried.verdict.differences[0] if tried.verdict.status in OF_VALUES else None
        return first is not None and screened.get(first.ref, 0) >= STILL_SHOWS * first.error

    def _smallest(self, tried: Tried[V]) -> Tried[V]:
        """By bisection, with one run for each half and a whole verdict only on the last."""
        variant = tried.variant
        while tried.verdict.status != "hang":
            half = next((half for half in variant.simpler() if self._shows(half, tried)), None)
            if half is None:
                break
            variant = half
        if variant is tried.variant:
            return tried
        least = Tried(variant, self.verdict_of(variant))
        if least.verdict.status != tried.verdict.status:
            return tried
        self.tried.append(least)
        sides = _sides(least) if least.verdict.status in OF_VALUES else [least]
        return next((side for side in sides if side.symptom == tried.symptom), tried)

    def _uncover(self, tried: Tried[V], fault: Fault[V]) -> None:
        """A run that fails says nothing of the other tensors that it varied, so those get a run of their own."""
        others = [ref for ref in tried.variant.varied if ref not in fault.smallest.variant.varied]
        if tried.verdict.status in ("raises", "crash") and 0 < len(others) < len(tried.variant.varied):
            rest = tried.variant.only(others)
            if rest not in self.left and all(rest != other.variant for other in self.tried):
                self.left.append(rest)
