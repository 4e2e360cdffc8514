"""Tries every variant, each in a process of its own.

This runs in a host process that has made the user's call once. Each probe is forked from it, and so starts with the
call's imports done and with the contiguous results at hand.
"""

import hashlib
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, TypeVar

import torch

from kernelscope.measure import child
from kernelscope.measure.cases import Call
from kernelscope.measure.isolation import Outcome, isolate
from kernelscope.measure.operands import Slot
from kernelscope.probes.layouts import variants
from kernelscope.probes.layouts.catalogue import LAYOUTS, is_expanded
from kernelscope.probes.layouts.judge import JITTER_RUNS, RANDOM, SLIGHT, Status, Verdict, agrees, judge, magnitude
from kernelscope.probes.layouts.trial import GRADIENT, Observation, Options, Subject, is_inexact, observe
from kernelscope.probes.layouts.variants import CONTIGUOUS, MAX_VARIED_SINGLY, Variant
from kernelscope.quantities import format_seconds
from kernelscope.results.finding import Untested

# A probe is stopped after this long, plus this many times the contiguous run. A second try gets several times more.
PATIENCE_SECONDS = 2
SLOWDOWN = 50
RETRY_FACTOR = 4
MAX_HANGS = 3

UNREPEATABLE = (
    "two runs on the same input differ: it is random, leaves memory unwritten, or keeps state. "
    "Pass any state as an argument."
)
OVERLAP = "refers to a single memory location"
FAULTS: tuple[Status, ...] = ("wrong", "imprecise", "overrun", "raises", "refuses", "crash", "hang")

T = TypeVar("T")


class Isolate(Protocol):
    """`isolate`, or what stands in for it where the whole check runs in a process that may be lost."""

    def __call__(self, probe: Callable[[], T], *, timeout: float) -> Outcome[T]: ...


@dataclass(frozen=True)
class Reference:
    """A subject with its contiguous results. `unjudged` says why its values cannot be compared, if they cannot."""

    subject: Subject
    seen: Observation
    unjudged: str = ""
    no_gradients: str = ""


@dataclass(frozen=True)
class Tried:
    reference: Reference
    variant: Variant
    verdict: Verdict

    @property
    def cause(self) -> tuple[str, str]:
        """What variants that show the same fault have in common."""
        verdict = self.verdict
        if verdict.status in ("wrong", "imprecise"):
            return verdict.status, "gradient" if verdict.where.startswith(GRADIENT) else "output"
        if verdict.status == "raises":
            words = re.sub(r"[^A-Za-z]+", " ", re.sub(r"[(\[].*?[)\]]", "", verdict.detail)).split()
            return verdict.status, " ".join(words[:8])
        return verdict.status, ""


def _differentiable(slot: Slot) -> bool:
    wanted = slot.role == "argument" or (slot.role == "parameter" and slot.holder.requires_grad)
    return wanted and is_inexact(slot.values)


def _may_index(slot: Slot) -> bool:
    return slot.values.dtype in (torch.int32, torch.int64)


def _make_reference(subject: Subject) -> Reference:
    """The probe that learns what the call writes to, what it can be differentiated by, and whether it repeats."""
    first = observe(subject, {})
    if first.error:
        return Reference(subject, first)
    outs = {slot.name for slot in subject.slots if slot.role == "out"}
    written = {slot.name for slot in subject.slots} - first.unchanged | outs
    candidates = [] if outs else [slot for slot in subject.slots if _differentiable(slot)]
    subject = replace(subject, written=frozenset(written), differentiated=tuple(slot.name for slot in candidates))
    seen = observe(subject, {})
    no_gradients = seen.error
    if seen.error:  # some arguments, such as running statistics, admit no gradient
        groups: list[tuple[str, ...]] = [(slot.name,) for slot in candidates if not slot.in_module]
        groups.append(tuple(slot.name for slot in candidates if slot.in_module))
        working = [group for group in groups if group and not observe(replace(subject, differentiated=group), {}).error]
        for names in (tuple(name for group in working for name in group), ()):
            subject = replace(subject, differentiated=names)
            if not (seen := observe(subject, {})).error:
                break
    reference = Reference(subject, seen, no_gradients="" if subject.differentiated else no_gradients)
    if seen.drew_random:
        return replace(reference, unjudged=RANDOM)
    if not agrees(observe(subject, {}, Options(fill=0x3F)), seen, SLIGHT):
        return replace(reference, unjudged=UNREPEATABLE)
    return reference


def _portable_reference(subject: Subject) -> Reference:
    """Without the user's own objects, which need not pickle and which the host has already."""
    reference = _make_reference(subject)
    for name in reference.seen.unchanged:
        del reference.seen.values[name]
    return replace(reference, subject=replace(reference.subject, call=Call(print, (), {}), slots=[]))


def _rejoined(reference: Reference, subject: Subject) -> Reference:
    reference.seen.values |= {s.name: s.values for s in subject.slots if s.name in reference.seen.unchanged}
    return replace(reference, subject=replace(reference.subject, call=subject.call, slots=subject.slots))


def _fingerprint(seen: Observation) -> str:
    digest = hashlib.sha1(ascii(seen.texts).encode(), usedforsecurity=False)
    for name, value in seen.values.items():
        if name not in seen.unchanged:
            digest.update(name.encode())
            digest.update(value.new_empty(value.numel()).copy_(value.flatten()).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def _stray(seen: Observation) -> Verdict | None:
    for name, count in seen.stray_writes.items():
        return Verdict("overrun", name, error=count, backward=seen.backward)
    return None


def _screen(reference: Reference, variant: Variant) -> Verdict | str:
    """The probe that every variant gets. Values that differ, and so need judging, give their fingerprint."""
    subject, base = reference.subject, reference.seen
    shapes = {slot.name: slot.values.shape for slot in subject.slots} | base.incoming
    expanded = {name for name, geometry in variant.geometries.items() if is_expanded(shapes[name], geometry)}
    if expanded and (base := observe(subject, variant.geometries, Options(dense_copy=True))).error:
        return Verdict("skipped")  # repeated values, such as a singular matrix, are no input for this call
    seen = observe(subject, variant.geometries)
    if stray := _stray(seen):
        return stray
    if seen.error:
        refuses = expanded and OVERLAP in seen.error
        return Verdict("refuses" if refuses else "raises", detail=seen.error, backward=seen.backward)
    if expanded & subject.written:
        return Verdict("skipped")  # a write to overlapping memory has no right answer
    if reference.unjudged or seen.drew_random:
        return Verdict("untested", detail=reference.unjudged or "it draws random numbers in some layouts.")
    return Verdict("ok") if agrees(seen, base) and seen.texts == base.texts else _fingerprint(seen)


def _is_vacuous(seen: Observation) -> bool:
    results = [value for name, value in seen.values.items() if name not in seen.unchanged]
    return not seen.texts and not any(magnitude(value) if is_inexact(value) else value.any() for value in results)


@dataclass
class Search:
    max_seconds: float
    first_call_seconds: float
    run_probe: Isolate = isolate
    tried: list[Tried] = field(default_factory=list)
    untested: list[Untested] = field(default_factory=list)
    cleared: set[str | None] = field(default_factory=set)
    run_seconds: float = 0
    started: float = field(default_factory=time.perf_counter)

    @property
    def hangs(self) -> int:
        return sum(tried.verdict.status == "hang" for tried in self.tried)

    def isolate(self, probe: Callable[[], T], runs: int = 1, extra: float = 0) -> Outcome[T]:
        """A crash or hang is tried twice. The second try also allows for a compiler that the new strides set off."""
        patience = PATIENCE_SECONDS + extra + (SLOWDOWN + 10 * runs) * self.run_seconds
        for timeout in (patience, RETRY_FACTOR * max(patience, self.first_call_seconds)):
            child.heartbeat(timeout)
            outcome = self.run_probe(probe, timeout=timeout)
            if outcome.status != "crashed" and (outcome.status != "timeout" or self.hangs):
                break
        return outcome

    def _failed(self, outcome: Outcome[T]) -> Verdict:
        if outcome.status in ("crashed", "timeout"):
            return Verdict("crash" if outcome.status == "crashed" else "hang", detail=outcome.message)
        return Verdict("untested", detail=f"the probe failed: {outcome.message}")

    def _verdict(self, reference: Reference, variant: Variant) -> Verdict:
        outcome = self.isolate(partial(_screen, reference, variant))
        if outcome.status != "done":
            return self._failed(outcome)
        if isinstance(outcome.value, Verdict):
            return outcome.value
        # Many variants reach the same kernels and give the same bits, and judging those takes float64 runs.
        if outcome.value in self.cleared:
            return Verdict("ok")
        judged = self.isolate(partial(judge, reference.subject, variant.geometries), runs=3 * JITTER_RUNS)
        if judged.value == Verdict("ok"):
            self.cleared.add(outcome.value)
        return judged.value or Verdict("untested", detail=f"they differ, and the float64 run failed: {judged.message}")

    def _reference(self, guesses: Sequence[Subject]) -> Reference | None:
        """The first guess that the call accepts."""
        for subject in guesses:
            outcome = self.isolate(partial(_portable_reference, subject), runs=len(subject.slots) + 5)
            reference = _rejoined(outcome.value, subject) if outcome.value else Reference(subject, Observation())
            fault = _stray(reference.seen) if outcome.value else self._failed(outcome)
            if fault and subject.batch_one and any(map(_may_index, subject.slots)):
                continue  # indices or lengths may point past the rows that are left, which is no input for this call
            if fault:
                self.tried.append(Tried(reference, Variant(CONTIGUOUS, {}), fault))
            if outcome.value and not reference.seen.error:
                return reference
        return None

    def _bisect(self, tried: Tried) -> Tried:
        while len(names := list(tried.variant.geometries)) > 1 and not self._is_over():
            halves = (tried.variant.only(half) for half in (names[: len(names) // 2], names[len(names) // 2 :]))
            attempts = (Tried(tried.reference, half, self._verdict(tried.reference, half)) for half in halves)
            if not (smaller := next((attempt for attempt in attempts if attempt.cause == tried.cause), None)):
                break
            tried = smaller
        return tried

    def _is_over(self) -> bool:
        return time.perf_counter() - self.started > self.max_seconds or self.hangs >= MAX_HANGS

    def run(self, subject: Subject, run_seconds: float) -> None:
        self.run_seconds = run_seconds
        given = variants.as_given(subject)
        # A call that fails on contiguous tensors is judged by the layout that it was given.
        main = self._reference([subject, *([replace(subject, base=given)] if given else [])])
        if main is None:
            self.untested.append(Untested("every layout", "the call does not run twice on copies of its arguments."))
            return
        single = None if main.subject.base else self._reference(list(variants.at_batch_one(subject)))
        if main.no_gradients:
            self.untested.append(Untested("gradients", f"with gradients asked for, it raised {main.no_gradients}"))
        if not main.unjudged and _is_vacuous(main.seen):
            self.untested.append(Untested("values", "it gives nothing but zeros and NaN, so agreement proves little."))
        work = [
            (r, variant) for r in filter(None, (main, single)) for variant in variants.plan(r.subject, r.seen.incoming)
        ]
        # Dense layouts first, at both batch sizes, in case time runs out.
        order = {layout.name: index for index, layout in enumerate(LAYOUTS)}
        work.sort(key=lambda item: order.get(item[1].layout, -1))
        for done, (reference, variant) in enumerate(work):
            if self._is_over():
                hung = self.hangs >= MAX_HANGS
                reason = "too many had hung." if hung else f"beyond max_seconds, {format_seconds(self.max_seconds)}."
                self.untested.append(Untested(f"{len(work) - done} of {len(work)} variants", reason))
                break
            child.report_progress(done / len(work))
            tried = Tried(reference, variant, self._verdict(reference, variant))
            is_new = tried.verdict.status in FAULTS and all(tried.cause != other.cause for other in self.tried)
            self.tried.append(tried)
            if is_new and len(variant.geometries) > MAX_VARIED_SINGLY and (least := self._bisect(tried)) is not tried:
                self.tried.append(least)
