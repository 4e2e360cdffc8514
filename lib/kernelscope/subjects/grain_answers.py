"""Whether each grain, on several threads, gives the answer that the call as given does on one."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from typing import Any

from kernelscope.calls.call import Call
from kernelscope.calls.subject import Subject
from kernelscope.engine.examination import Examination, examine
from kernelscope.engine.judge import Judge
from kernelscope.engine.variant import Variant
from kernelscope.engine.verdict import Status, Verdict
from kernelscope.errors import KernelscopeError
from kernelscope.measure.state import preserved_state, thread_count
from kernelscope.process.runner import OutOfTime
from kernelscope.results.result import Result
from kernelscope.speed.sweep import Size, Sweep
from kernelscope.subjects.grain_kernel import Kernel, with_grain

UNREPEATABLE = "two runs of the call as given do not agree, even on one thread."
VACUOUS = "the call's results are all zero, or it has none, so agreement shows nothing."


@dataclass(frozen=True)
class Grain(Variant):
    """By itself this is the call as given, on one thread."""

    argument: str = ""
    grain: int = 0
    threads: int = 1

    def run(self, subject: Subject, call: Call) -> Callable[[], Any]:
        return with_grain(call, self.argument, self.grain) if self.argument else call

    def settings(self) -> AbstractContextManager[Any]:
        return thread_count(self.threads)


@dataclass(frozen=True)
class Answer:
    """A verdict, with its evidence in words."""

    status: Status
    words: str = ""
    shows_in_the_output: bool = False


def _answer(verdict: Verdict, subject: Subject) -> Answer:
    if not verdict.differences:
        return Answer(verdict.status, verdict.detail)
    first = verdict.differences[0]
    if verdict.status == "overrun":
        return Answer("overrun", f"it writes outside {first.ref.name(subject)}")
    return Answer(verdict.status, f"{first.ref.name(subject)} {first}", first.ref.kind == "output")


def _why_not_judged(judge: Judge[Grain]) -> str:
    reference = judge.first_reference(Grain())
    if isinstance(reference, Verdict):
        return f"the call as given fails on one thread: {_answer(reference, judge.subject).words}"
    if judge.cannot_judge(reference):
        return UNREPEATABLE
    return VACUOUS if reference.expected.is_vacuous else ""


def judge_grains(kernel: Kernel, sweep: Sweep, size: Size, grains: Sequence[int]) -> dict[int, Answer]:
    """An answer for each grain. The size has been scouted, so its tensors are known to fit in memory."""
    answers: dict[int, Answer] = {}

    def build() -> Call:
        return kernel.case.build(size)

    def work(examination: Examination) -> list[Result]:
        judge = Judge[Grain](examination.subject, replace(examination.runner, max_memory=sweep.max_memory))
        doubt = _why_not_judged(judge)
        for grain in grains:
            answer = _answer(judge.verdict(Grain(kernel.argument, grain, sweep.threads)), judge.subject)
            is_in_doubt = doubt and answer.status in ("ok", "skipped", "untested")
            answers[grain] = Answer("untested", doubt) if is_in_doubt else answer
        return []

    reason = sweep.out_of_time
    with preserved_state():
        call = build()
    try:
        with suppress(OutOfTime), thread_count(1):
            for lost in examine(call, kernel.case.name, sweep.runner.allowance, work, investigation="grains"):
                reason = lost.untested[0].reason
    except KernelscopeError as error:
        reason = str(error)
    return {grain: answers.get(grain, Answer("untested", reason)) for grain in grains}
