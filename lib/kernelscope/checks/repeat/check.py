"""The check of repeats: one run against another, and one thread count against another."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from kernelscope.calls.subject import Subject
from kernelscope.checks.repeat import causes
from kernelscope.checks.repeat.variants import Threads
from kernelscope.engine.checking import Checking
from kernelscope.engine.examination import Examination
from kernelscope.engine.findings import finding_of, rounding_note, what_differs, what_happens
from kernelscope.engine.gradients import with_gradients
from kernelscope.engine.judge import Judge, differences_of
from kernelscope.engine.narrowing import Origins
from kernelscope.engine.observe import FILLS, Options
from kernelscope.engine.references import Reference
from kernelscope.engine.scripts.shrinking import Script, script_for
from kernelscope.engine.scripts.text import share_of
from kernelscope.engine.search import Fault, Tried
from kernelscope.engine.trail import WATCHED_RUNS, Place
from kernelscope.engine.variant import Ref
from kernelscope.engine.verdict import OF_VALUES, Verdict
from kernelscope.measure import machine
from kernelscope.measure.devices import is_gpu
from kernelscope.process.runner import OutOfTime
from kernelscope.quantities import plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

INVESTIGATION = "check_repeat"

# A race needs two threads at one address in the same moment, so a quick call is repeated more often.
REPEATS_OF_SMALL, REPEATS, REPEATS_OF_LARGE = 20, 6, 2

# It splits most sizes unevenly, and needs no third core to do so.
ODD_COUNT = 3

ONE_CORE = "only one core is usable here, so threads cannot run at the same time."
NOT_PLACED = "the fault could not be traced to a torch op"


def why_not(subject: Subject) -> str:
    return "" if subject.operands or subject.habits.ops else "it uses no tensors."


class _RepeatJudge(Judge[Threads]):
    """A run is held against another of the same variant bit for bit."""

    def screen(self, variant: Threads) -> Verdict | dict[Ref, float]:
        if not variant.again:
            return super().screen(variant)
        reference = self.reference(variant.reference())
        if isinstance(reference, Verdict):
            return reference
        subject = self.subject
        repeats = REPEATS_OF_SMALL if subject.is_small else REPEATS_OF_LARGE if subject.is_large else REPEATS
        for attempt in range(1, 1 + (repeats if variant.count > 1 or is_gpu(subject.device) else 2)):
            compared = self.compared(reference, variant, Options(fill=FILLS[attempt % 2]))
            if isinstance(compared, Verdict):
                return compared
            # A plain number that moves by itself is a clock's reading.
            moved = {ref: error for ref, error in compared.errors.items() if ref not in reference.seen.numbers}
            if moved or (moved := compared.errors if variant.count > 1 else {}):
                return moved
            self.unrepeatable |= compared.errors.keys()
        self.output_errors[variant] = 0
        return Verdict("ok")

    def closer_look(self, variant: Threads, errors: dict[Ref, float]) -> Verdict:
        if not variant.again:
            return super().closer_look(variant, errors)
        reference = self.reference(variant.reference())
        assert isinstance(reference, Reference)
        is_rounding = not self.beyond_rounding(errors, reference)
        return Verdict("imprecise" if is_rounding else "wrong", differences=differences_of(errors, reference))


class _Check(Checking[Threads]):
    investigation, title, noun = INVESTIGATION, "repeated runs and thread counts", "comparison"

    def __init__(self, examination: Examination) -> None:
        super().__init__(examination, _RepeatJudge(examination.subject, examination.runner))
        self.own_count = torch.get_num_threads()

    def _counts(self) -> list[int]:
        if is_gpu(self.subject.device):
            return []
        if (cores := machine.usable_cores()) < 2:
            self.give_up("several threads", ONE_CORE)
            return []
        usual = self.own_count if self.own_count > 1 else cores
        return list(dict.fromkeys([usual, *([] if self.subject.is_large else [2, ODD_COUNT])]))

    def explore(self) -> None:
        self.judge.subject, self.untested = with_gradients(self.subject, self.runner, Threads())
        main = self.judge.first_reference(Threads())
        if isinstance(main, Verdict):
            self.main_reference(Threads())
            return
        self.judge.unrepeatable = set()
        self.search.run([Threads(again=True)])
        if self.search.faults:
            self.untested.append(Untested("several threads", "the result differs from run to run even on one thread."))
            return
        self.note_unjudged(main)
        for count in self._counts():
            self.search.run([Threads(count, again=True)])
            if all(fault.smallest.verdict.status == "imprecise" for fault in self.search.faults):
                self.search.run([Threads(count)])

    def origins(self, tried: Tried[Threads]) -> Origins:
        if not (tried.variant.again and tried.verdict.status in OF_VALUES):
            return super().origins(tried)
        probe = partial(causes.where_runs_part, self.subject, tried.variant, tried.verdict.differences[0].ref)
        return Origins(self.runner.run(probe, runs=causes.TRIES * WATCHED_RUNS).value)

    def _reads_unwritten_memory(self) -> bool:
        """Then it does repeat as long as new memory holds the same bytes."""
        reference = self.judge.reference(Threads())
        with suppress(OutOfTime):
            alike = isinstance(reference, Reference) and self.judge.compared(reference, Threads(), Options())
            return bool(alike) and not isinstance(alike, Verdict | bool) and not alike.errors
        return False

    def _advice(self, variant: Threads, place: Place | None) -> str:
        if variant.again and self.passes(replace(variant, deterministic=True)):
            return "With torch.use_deterministic_algorithms(True) every run gives the same result."
        if variant.count == 1:
            return "Look for a generator that is not seeded, a clock, or state that is kept outside the model."
        if place and not place.backward:
            remedied = replace(variant, alone=place)
            if self.passes(remedied) and self.passes(replace(remedied, again=False)):
                return f"Until {place.site.op} is fixed, call torch.set_num_threads(1) around it alone."
        return "Until that is fixed, call torch.set_num_threads(1). On one thread every run gives the same result."

    def _script(self, tried: Tried[Threads], place: Place | None) -> Script:
        if not (place and place.site.op and tried.verdict.status in OF_VALUES):
            return Script(why_not=NOT_PLACED)
        record = partial(causes.program, self.subject, tried.variant, place, False)
        harness = causes.harness(tried.variant, share_of(tried.verdict), place.backward)
        return script_for(record, harness, self.runner, runs=WATCHED_RUNS)

    def _finding(self, fault: Fault[Threads]) -> Finding:
        tried, place, by_name = fault.smallest, fault.place, self.examination.by_name
        variant, verdict, threads = tried.variant, tried.verdict, plural(tried.variant.count, "thread")
        as_given = self.own_count > 1 if variant.again else self.own_count == variant.count
        build = partial(finding_of, "repeat", self.examination, tried, place, threads=variant.count)
        if not (variant.again and verdict.status in OF_VALUES):
            summary = what_happens(self.subject, self.examination.name, verdict, f"on {threads}")
            advice = self._advice(variant, place)
            return build(summary=summary, advice=advice, script=self._script(tried, place), as_given=as_given)
        differs, is_rounding = what_differs(self.subject, verdict), verdict.status == "imprecise"
        if variant.count == 1 and self._reads_unwritten_memory():
            summary = f"It reads memory that nothing has written, so from run to run {differs}."
            advice = "Look for torch.empty or new_empty, and write every element of it."
            script = Script(why_not="what it shows depends on what the memory held before")
            return build(summary=summary, advice=advice, script=script, as_given=True, why="unwritten memory")
        if variant.count == 1:
            kind, summary = "unrepeatable", f"Two runs from the same state and seed differ: {differs}."
        else:
            kind, summary = "race", f"A race: runs on one thread agree, but from run to run on {threads} {differs}."
        if is_rounding:
            summary += " That is no more than rounding: sums are taken in whichever order the threads arrive."
        is_noted = is_rounding and not by_name
        script = Script() if is_noted else self._script(tried, place)
        found = build(summary=summary, advice=self._advice(variant, place), script=script, as_given=as_given)
        is_error = kind == "race" and (self.examination.reports_errors or as_given)
        return replace(
            found,
            kind=kind,
            severity="note" if is_noted else "error" if is_error else "warning",
            key=found.key.replace(found.kind, kind, 1),
            cause=found.cause.replace(found.kind, kind, 1),
        )

    def findings(self) -> list[Finding]:
        found = [self._finding(fault) for fault in self.search.faults]
        sizes = {tried.variant: self.judge.output_errors.get(tried.variant, math.nan) for tried in self.search.tried}
        rounded = {t.variant.name: sizes[t.variant] for t in self.search.tried if t.verdict.status == "ok"}
        return found or rounding_note("repeat", self.examination, rounded, "the number of threads")


def run(examination: Examination) -> Result:
    return _Check(examination).run()
