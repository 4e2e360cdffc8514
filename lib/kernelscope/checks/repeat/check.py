"""The check of repeats: one run against another, and one thread count against another."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from kernelscope.checks.repeat.dropout import dropout_in_eval_mode
from kernelscope.checks.repeat.variants import Threads
from kernelscope.engine.checking import IN_EVAL, Checking
from kernelscope.engine.findings import (
    cause,
    cause_sentence,
    place_data,
    rounding_note,
    what_differs,
    what_happens,
)
from kernelscope.engine.observe import FILLS, Options, can_mark_new_memory
from kernelscope.engine.references import Compared, Reference
from kernelscope.engine.scripts.shrinking import Script
from kernelscope.engine.scripts.text import Harness
from kernelscope.engine.search import Group, Tried
from kernelscope.engine.trail import WATCHED_RUNS
from kernelscope.engine.verdict import FAULTS, OF_VALUES
from kernelscope.measure import machine
from kernelscope.measure.devices import is_gpu
from kernelscope.quantities import plural
from kernelscope.results.ledger import Fault, Reason, When
from kernelscope.worker.runner import OutOfTime

# A race needs two threads at one address in the same moment, so a quick call is repeated more often.
REPEATS_OF_SMALL, REPEATS, LEAST_REPEATS = 20, 6, 2
REPEATING_SECONDS = 0.5

# It splits most sizes unevenly, and needs no third core to do so.
ODD_COUNT = 3

AGAIN_AND_AGAIN = "for _ in range(100):\n    compare(run(f, inputs()), expected)"

ON_ONE_THREAD = "Until that is fixed, call torch.set_num_threads(1). On one thread every run gives the same result."
ONE_CORE = "only one core is usable here, so threads cannot run at the same time."
UNMARKED = "new memory can be marked inside an op only on the CPU, under glibc. What torch.empty gives was marked."


class RepeatCheck(Checking[Threads]):
    """Hold one run against another from the same state and seed, and one thread count against another.

    The counts are 1, 2, 3 and your own. A `race` repeats on one thread and not on several, and `unrepeatable` not even
    on one. `dropout_in_eval` is a module in eval mode that still drops values. `wrong` reads unwritten memory, or
    depends on the count. The note `rounding` says that the counts differ a little.

    >>> import os, torch, kernelscope as ks
    >>> ks.check_repeat(lambda x: x + int.from_bytes(os.urandom(2)), (torch.randn(3),)).findings[0].kind
    'unrepeatable'
    """

    name, title, noun = "repeat", "repeated runs", "comparison"
    goes_first = True  # so that no other check blames its variant for what happens at random

    def _counts(self) -> list[int]:
        if is_gpu(self.subject.device):
            return []
        if not machine.can_run_threads_at_once():
            self.leave_out("several threads", Reason.UNSUPPORTED, ONE_CORE)
            return []
        usual = torch.get_num_threads() if torch.get_num_threads() > 1 else max(machine.usable_cores(), 2)
        return list(dict.fromkeys([usual, *([] if self.subject.is_large else [2, ODD_COUNT])]))

    def _repeats(self) -> int:
        most = REPEATS_OF_SMALL if self.subject.is_small else LEAST_REPEATS if self.subject.is_large else REPEATS
        return max(LEAST_REPEATS, min(most, int(REPEATING_SECONDS / max(self.runner.run_seconds, 1e-6))))

    def is_common(self, variant: Threads) -> bool:
        return self.examination.by_name or variant.count in (1, torch.get_num_threads())

    def _differs(self) -> bool:
        return any(each.verdict.status in FAULTS and not each.verdict.is_rounding for each in self.search.tried)

    def _look_for_dropout(self) -> None:
        if not self.subject.behavior.draws or all(module.training for module in self.subject.reached.modules):
            return
        places = self.runner.run(partial(dropout_in_eval_mode, self.subject), runs=WATCHED_RUNS).value or []
        sites = (place.site if self.finds_every_cause else replace(place.site, module=None) for place in places[::-1])
        for place in reversed(dict(zip(sites, places[::-1], strict=True)).values()):
            keyword = "training=self.training" if "dropout" in place.site.op else "a dropout of 0 unless self.training"
            fault = Fault(
                kind="dropout_in_eval",
                when=When.AS_GIVEN,
                key=f"dropout_in_eval:{self.examination.name}",
                cause=cause("repeat", "dropout_in_eval", place),
                summary=f"Dropout is on in eval mode, so each call gives another answer.{cause_sentence(place)}",
                advice=f"Pass {keyword} there.",
                data=place_data(place),
            )
            self.ledger.faults.append(fault)

    def explore(self) -> None:
        self._look_for_dropout()
        if not self.is_large_inference:
            self.learn_gradients(Threads(torch.get_num_threads()))
        elif self.subject.behavior.returns_graph:
            self.ledger.not_judged("repeats of the backward pass", Reason.NOT_ASKED_FOR, IN_EVAL)
        if not (main := self.main_reference(Threads())):
            return
        if not self.runner.run(partial(can_mark_new_memory, self.subject.device)).value:
            self.ledger.not_judged("memory that an op leaves unwritten", Reason.UNSUPPORTED, UNMARKED)
        # What does not repeat is this check's own business, unless it is a clock's reading.
        unrepeatable = self.judge.unrepeatable
        self.judge.unrepeatable = {ref for ref in unrepeatable if self.is_a_clock(ref, main)}
        counts = self._counts()
        if unrepeatable or not (self.subject.is_large and counts):  # the reference has been repeated once already
            self.search.run([Threads(again=self._repeats())])
        if self._differs():
            self.leave_out("several threads", Reason.UNSUPPORTED, "runs differ even on one thread.", is_common=False)
        for count in [] if self._differs() else counts:
            self.search.run([Threads(count, again=self._repeats())])
            if not self._differs():
                self.search.run([Threads(count)])
        faulty = (each for each in self.search.tried if each.verdict.status == "wrong" and each.variant.again)
        unrepeatable |= {each.ref for tried in faulty for each in tried.verdict.differences} | self.judge.unrepeatable
        self.judge.unrepeatable = unrepeatable

    def _reads_unwritten_memory(self) -> bool:
        """Then it does repeat as long as new memory holds the same bytes."""
        reference = self.judge.reference(Threads())
        with suppress(OutOfTime):
            if isinstance(reference, Reference):
                runs = (self.judge.against(reference, Threads(), Options(fill=fill)) for fill in FILLS * 4)
                return [isinstance(run, Compared) and not run.errors for run in runs] == [True, False] * 4
        return False

    def remedies(self, group: Group[Threads]) -> Iterator[tuple[str, Threads]]:
        variant, place = group.smallest.variant, group.place
        if variant.again:
            advice = "With torch.use_deterministic_algorithms(True) every run gives the same result."
            yield advice, replace(variant, deterministic=True)
        if place and not place.backward and self.passes(remedied := replace(variant, alone=place.site)):
            advice = f"Until {place.site.op} is fixed, call torch.set_num_threads(1) around it alone."
            yield advice, replace(remedied, again=0)

    def remedy(self, group: Group[Threads]) -> str:
        if group.smallest.variant.count == 1:
            return "Look for a generator that is not seeded, a clock, or state that is kept outside the model."
        return super().remedy(group) or ON_ONE_THREAD

    def harness(self, tried: Tried[Threads], gradients: bool) -> Harness | None:
        usual = super().harness(tried, gradients)
        if usual and tried.variant.again and tried.verdict.status in OF_VALUES:
            return replace(usual, fault=AGAIN_AND_AGAIN, share=0, keeps_sizes=True)
        return usual

    def _fault(self, group: Group[Threads]) -> Fault:
        tried, own_count = group.smallest, torch.get_num_threads()
        variant, verdict, threads = tried.variant, tried.verdict, plural(tried.variant.count, "thread")
        as_given = (own_count > 1 or variant.count == 1) if variant.again else own_count == variant.count
        when = When.AS_GIVEN if as_given else When.ORDINARY
        build = partial(self.fault, group, when, threads=variant.count)
        if not (variant.again and verdict.status in OF_VALUES):
            summary = what_happens(self.subject, self.examination.name, verdict, f"on {threads}")
            return build(summary=summary)
        differs, is_rounding = what_differs(self.subject, verdict), verdict.is_rounding
        if variant.count == 1 and self._reads_unwritten_memory():
            summary = f"It reads memory that nothing has written, so from run to run {differs}."
            advice = "Look for torch.empty or new_empty, and write every element of it."
            no_script = Script(why_not="what it shows depends on what the memory held before")
            fault = build(summary=summary, advice=advice, script=no_script, why="unwritten memory")
            return replace(fault, is_rounding=False)
        if variant.count == 1 and not is_gpu(self.subject.device):
            kind, summary = "unrepeatable", f"Two runs from the same state and seed differ: {differs}."
        else:
            kind, summary = "race", f"A race: from run to run on {threads}, {differs}."
        if is_rounding:
            summary += " That is no more than rounding, as when sums are taken in another order."
        script = Script() if is_rounding and not self.examination.by_name else None
        return build(kind=kind, summary=summary, script=script)

    def faults(self) -> list[Fault]:
        shared, self.judge.unrepeatable = self.judge.unrepeatable, set()  # a remedy must make those values repeat
        found = [self._fault(group) for group in self.search.groups]
        self.judge.unrepeatable = shared
        rounded = {variant.name: self.judge.output_errors.get(variant, math.nan) for variant in self.search.agreed}
        return found or rounding_note("repeat", self.examination, rounded, "the number of threads")
