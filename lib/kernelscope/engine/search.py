"""Judging variants in turn, and gathering those that fail into one group for each cause."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol

from kernelscope.engine.cause import Cause
from kernelscope.engine.judge import Judge
from kernelscope.engine.trail import Place
from kernelscope.engine.variant import V
from kernelscope.engine.verdict import FAULTS, OF_VALUES, Difference, Verdict, wording
from kernelscope.worker.runner import OutOfTime

MAX_HANGS = 3

# Beyond this many, a failing variant is filed with an earlier group that looks the same.
MAX_NARROWED = 8

# Half of a variant still shows a fault if it has this share of the error.
STILL_SHOWS = 0.05

# A call that goes wrong at random would otherwise be blamed on whichever variant it did so in. So a fault must show
# again in this many new runs of both the variant and its reference.
CONFIRMATIONS_OF_SMALL, CONFIRMATIONS = 5, 1


@dataclass(frozen=True)
class Tried(Generic[V]):
    variant: V
    verdict: Verdict

    @property
    def symptom(self) -> tuple[str, str]:
        """What variants that fail in the same way have in common. It is the end of a finding's key."""
        verdict = self.verdict
        if verdict.status in OF_VALUES and verdict.why:
            return verdict.status, verdict.why + (":gradient" if verdict.backward else "")
        if verdict.status in OF_VALUES:
            return verdict.status, "gradient" if verdict.differences[0].ref.kind == "gradient" else "output"
        return verdict.status, wording(verdict.detail) if verdict.status in ("raises", "refuses") else ""


@dataclass
class Group(Generic[V]):
    """The variants that show one fault. `smallest` varies the fewest tensors that still do."""

    showing: list[Tried[V]]
    smallest: Tried[V]
    cause: Cause | None = None

    @property
    def place(self) -> Place | None:
        return self.cause.place if self.cause else None


class Rules(Protocol[V]):
    """What the search asks of a check."""

    judge: Judge[V]
    finds_every_cause: bool

    def verdict(self, variant: V) -> Verdict: ...

    def causes(self, tried: Tried[V]) -> list[Cause]: ...

    def is_reported(self, tried: Tried[V]) -> bool: ...

    def has_time_for(self, variant: V) -> bool: ...

    def may_share_a_cause(self, group: Group[V], tried: Tried[V]) -> bool: ...

    def kind_of(self, tried: Tried[V]) -> object: ...


def _sides(tried: Tried[V]) -> list[Tried[V]]:
    """What is wrong forward, and what is wrong backward. Weights that follow wrong gradients go with those."""
    verdict = tried.verdict
    steps_by_them = any(difference.ref.kind == "accumulated" for difference in verdict.differences)
    forward: list[Difference] = []
    backward: list[Difference] = []
    for difference in verdict.differences if verdict.status in OF_VALUES else ():
        is_backward = difference.ref.is_gradient or (steps_by_them and difference.ref.kind != "output")
        (backward if is_backward else forward).append(difference)
    sides = (Tried(tried.variant, replace(verdict, differences=tuple(side))) for side in (forward, backward) if side)
    return list(sides) or [tried]


def is_like(group: Group[V], tried: Tried[V]) -> bool:
    """With no op to go by, wrong values have one cause only if they are the same values."""
    firsts = [[each.ref for each in other.verdict.differences[:1]] for other in (tried, *group.showing)]
    return tried.verdict.status not in OF_VALUES or firsts[0] in firsts[1:]


@dataclass
class Search(Generic[V]):
    """Every variant that it is given ends in `tried`, or in `left` if there was no time for it."""

    rules: Rules[V]
    tried: list[Tried[V]] = field(default_factory=list)
    left: list[V] = field(default_factory=list)
    groups: list[Group[V]] = field(default_factory=list)
    intermittent: list[Tried[V]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # that each verdict took
    _waiting: deque[V] = field(default_factory=deque)
    _narrowed: list[V] = field(default_factory=list)

    @property
    def agreed(self) -> list[V]:
        return [each.variant for each in self.tried if each.verdict.status == "ok"]

    def run(self, variants: Iterable[V]) -> None:
        self._waiting.extend(variants)
        try:
            while self._waiting and self.rules.judge.runner.hangs < MAX_HANGS:
                if not self.rules.has_time_for(variant := self._waiting[0]):
                    self.left.append(self._waiting.popleft())
                    continue
                start = time.perf_counter()
                tried = Tried(variant, self.rules.verdict(variant))
                self.seconds.append(time.perf_counter() - start)
                self._waiting.popleft()
                with suppress(OutOfTime):  # what has been seen is filed all the same
                    tried = self._confirmed(tried)
                self.add(tried)
        except OutOfTime:
            pass
        finally:
            self.left += self._waiting
            self._waiting.clear()

    def _confirmed(self, tried: Tried[V]) -> Tried[V]:
        """In a new worker. The runner has seen to that for crashes and hangs, and a repeat is random by nature."""
        judge, status = self.rules.judge, tried.verdict.status
        is_new = all(tried.symptom != other.symptom or other.verdict.is_intermittent for other in self.tried)
        if not (is_new and status in FAULTS) or status in ("crash", "hang") or tried.variant.repeats:
            return tried
        judge.runner.renew()
        for _ in range(CONFIRMATIONS_OF_SMALL if judge.subject.is_small and status in OF_VALUES else CONFIRMATIONS):
            judge.make_again(tried.variant.reference())
            if not self._shows(tried.variant, tried):
                again = Tried(tried.variant, self.rules.verdict(tried.variant))
                if again.verdict.status not in FAULTS:
                    return Tried(tried.variant, replace(tried.verdict, is_intermittent=True))
        return tried

    def add(self, tried: Tried[V]) -> None:
        self.tried.append(tried)
        if tried.verdict.is_intermittent:
            self.intermittent.append(tried)
            self.rules.judge.unrepeatable.update(difference.ref for difference in tried.verdict.differences)
        elif self.rules.is_reported(tried):
            first = _sides(tried)[0]
            alike = [group for group in self.groups if any(first.symptom == other.symptom for other in group.showing)]
            known = [group for group in alike if self.rules.may_share_a_cause(group, first)]
            is_costly = len(self._narrowed) >= MAX_NARROWED and not self.rules.finds_every_cause
            if group := next(iter(known or (alike if is_costly or tried.verdict.status == "hang" else [])), None):
                group.showing.append(first)
            else:
                group = self._narrow(tried)
            self._uncover(first, group)

    def _narrow(self, tried: Tried[V]) -> Group[V]:
        """It is filed before its cause is sought, so that running out of time loses no finding."""
        first, *others = _sides(tried)
        self.groups.append(group := Group([first], first))
        self._narrowed.append(tried.variant)
        causes = self.rules.causes(tried)
        is_gradient = any(difference.ref.is_gradient for difference in first.verdict.differences[:1])
        causes.sort(key=lambda cause: cause.place.backward != is_gradient)
        group.cause = next(iter(causes), None)
        group = self._merged(group)
        for cause in causes[1:]:
            side = others[0] if others and cause.place.backward else first
            self.groups.append(Group([side], side, cause))
            self._merged(self.groups[-1])
        if len(group.showing) == 1:
            group.smallest = self._smallest(first)
        return group

    def _merged(self, new: Group[V]) -> Group[V]:
        """With an earlier group of the same cause, if there is one. Without a place, the symptom must do."""
        tried, place, kind_of = new.showing[0], new.place, self.rules.kind_of

        def identity(place: Place) -> object:
            return place.site if self.rules.finds_every_cause else (place.site.op, place.site.module, place.backward)

        others = [group for group in self.groups[:-1] if kind_of(group.smallest) == kind_of(tried)]
        alike = [group for group in others if any(other.symptom == tried.symptom for other in group.showing)]
        candidates = others if tried.verdict.status in OF_VALUES else alike
        at_that_op = [each for each in candidates if place and each.place and identity(each.place) == identity(place)]
        unplaced = [group for group in alike if not (place and group.place) and is_like(group, tried)]
        if not (group := next(iter(at_that_op + unplaced), None)):
            return new
        self.groups.pop()
        group.showing += [] if tried in group.showing else [tried]
        group.cause = group.cause or new.cause
        return group

    def find_the_other_causes(self) -> None:
        """Variants that were filed by their symptom alone may have causes of their own."""
        for group in list(self.groups):
            by_tensors = {each.variant.varied or each.variant: each for each in reversed(group.showing)}
            # One run shows every wrong op, but an exception only the first, so that needs each tensor by itself.
            is_of_values = group.smallest.verdict.status in OF_VALUES
            chosen = sorted(by_tensors.values(), key=lambda each: len(each.variant.varied), reverse=is_of_values)
            for tried in chosen[:MAX_NARROWED] if group.place and group.smallest.verdict.status != "hang" else ():
                for cause in self.rules.causes(tried) if tried.variant not in self._narrowed else ():
                    self.groups.append(Group([tried], tried, cause))
                    self._merged(self.groups[-1])

    def _shows(self, variant: V, tried: Tried[V]) -> bool:
        """By one run, where the judge's first look can tell."""
        first = tried.verdict.first if tried.verdict.status in OF_VALUES else None
        if first is None or first.sharing or variant == variant.reference():
            return Tried(variant, self.rules.verdict(variant)).symptom == tried.symptom
        screened = self.rules.judge.screen(variant)
        return not isinstance(screened, Verdict) and screened.get(first.ref, 0) >= STILL_SHOWS * first.error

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
        least = Tried(variant, self.rules.verdict(variant))
        if least.verdict.status != tried.verdict.status:
            return tried
        self.tried.append(least)
        return next((side for side in _sides(least) if side.symptom == tried.symptom), tried)

    def _uncover(self, tried: Tried[V], group: Group[V]) -> None:
        """A run that fails says nothing of the other tensors that it varied, so those get a run of their own."""
        others = [ref for ref in tried.variant.varied if ref not in group.smallest.variant.varied]
        if tried.verdict.status in ("raises", "crash") and 0 < len(others) < len(tried.variant.varied):
            rest = tried.variant.only(others)
            if rest not in self._waiting and all(rest != other.variant for other in self.tried):
                self._waiting.append(rest)
