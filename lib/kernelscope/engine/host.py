"""The process that hosts a call's investigations.

It makes the user's call once. Workers and probes are forked from it, and so start with the call's imports and
compiling done. The user's own process runs none of their code.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from kernelscope.calls.call import Call
from kernelscope.calls.subject import FailsAsGiven, Subject
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.variant import Variant
from kernelscope.errors import KernelscopeError
from kernelscope.measure import machine
from kernelscope.measure.progress import progress_bar
from kernelscope.process import child
from kernelscope.process.isolation import Outcome, isolate, try_forking_again
from kernelscope.process.runner import Allowance, Runner
from kernelscope.process.surroundings import allow_recompiling
from kernelscope.process.worker import Worker
from kernelscope.quantities import parse_seconds
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result

DEFAULT_MAX_SECONDS = 120

# The first call gets this long even under a small allowance, besides any importing and compiling.
MIN_FIRST_CALL_SECONDS = 10

# A slower call is not made again merely to see how much of its time was a first call's.
RETIME_BELOW_SECONDS = 5

CALLED = "the call has been made"


@dataclass(frozen=True)
class Examination:
    """What an investigation of a call is given. A check that the user asked for `by_name` is the stricter."""

    subject: Subject
    runner: Runner
    name: str
    by_name: bool = False

    def share(self, fraction: float) -> "Examination":
        return replace(self, runner=self.runner.share(fraction))

    @contextmanager
    def on_a_worker(self) -> Iterator["Examination"]:
        with closing(Worker(self.subject.original or self.subject)) as worker:
            yield replace(self, runner=replace(self.runner, back_end=worker))

    def for_timing(self) -> "Examination":
        return replace(self, runner=self.runner.apart())

    def result(self, investigation: str, summary: str, **fields: Any) -> Result:
        return Result(
            investigation=investigation, subject=self.name, summary=summary, machine=machine.facts(), **fields
        )


Work = Callable[[Examination], list[Result]]


def allowance_of(max_seconds: float | None) -> Allowance:
    return Allowance(parse_seconds(DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds, "max_seconds"))


def begin(call: Call, name: str, runner: Runner, *, by_name: bool = False) -> Examination:
    """Make the call in this process, which must be one that may be lost."""
    subject = Subject.of(call)
    seconds = subject.habits.seconds
    if subject.is_compiled:
        allow_recompiling()
    if subject.is_compiled or (seconds < RETIME_BELOW_SECONDS and not subject.is_large):
        for _ in range(2 if subject.is_compiled else 1):
            child.heartbeat(0)
            start = time.perf_counter()
            forms(subject, Variant(), Options(backward=False))
            seconds = time.perf_counter() - start
    return Examination(subject, replace(runner, run_seconds=seconds), name, by_name)


def _host(call: Call, name: str, allowance: Allowance, by_name: bool, work: Work) -> list[Result] | FailsAsGiven:
    grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        try:
            examination = begin(call, name, Runner(allowance), by_name=by_name)
            child.leave_note(CALLED)
            try_forking_again()
            with examination.on_a_worker() as working:
                return work(working)
        except FailsAsGiven as failure:
            if "forked subprocess" in str(failure):  # `isolate` then starts a fresh process
                raise
            return failure


def examine(
    call: Call, name: str, allowance: Allowance, work: Work, *, investigation: str, by_name: bool = False
) -> list[Result]:
    """Do the work in a host. If that is lost, the one result says why, under the name of `investigation`."""
    probe = partial(_host, call, name, allowance, by_name, work)
    try_forking_again()
    with progress_bar(f"{investigation} of {name}") as progress:
        for _ in range(2):
            outcome = isolate(probe, timeout=max(MIN_FIRST_CALL_SECONDS, allowance.seconds), progress=progress)
            if outcome.status != "crashed":
                break
    if isinstance(outcome.value, FailsAsGiven):
        raise KernelscopeError(f"{name} fails on its own arguments. {outcome.value}")
    if outcome.value is None:
        return [_lost(outcome, name, investigation)]
    return outcome.value


def _lost(outcome: Outcome[Any], name: str, investigation: str) -> Result:
    build = partial(Result, investigation=investigation, subject=name, machine=machine.facts())
    if outcome.status == "crashed" and outcome.note != CALLED:
        crash = Finding(
            kind="crash",
            severity="error",
            key=f"crash:{name}",
            cause="as given:crash",
            summary=f"With your inputs as they are, {name} {outcome.message}, in two tries out of two.",
            advice="Fix that first.",
            data={"as_given": True},
            repro="fn(*args, **kwargs)",
        )
        untested = [Untested("everything else", "the call itself crashes.")]
        return build(summary="WRONG: the call crashes as given.", decided=True, findings=[crash], untested=untested)
    reason = f"the probe failed: {outcome.message}."
    if outcome.status in ("timeout", "stalled"):
        reason = f"the call {outcome.message}."
    if outcome.status == "timeout":
        reason += " Raise max_seconds."
    return build(summary="NOT CHECKED.", decided=False, untested=[Untested("everything", reason, essential=True)])
