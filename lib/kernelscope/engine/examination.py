"""The start of every investigation of a call: making it once in a worker, and learning what it touches.

The investigation's own logic runs in the user's process, and the user's code never does.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kernelscope.call.call import Call, Sides
from kernelscope.call.subject import FailsAsGiven, Outline, Subject, WroteToBorrowed
from kernelscope.call.tensors import dtype_name
from kernelscope.engine.observation import Observation
from kernelscope.engine.observe import Options, forms
from kernelscope.engine.sent_call import missing_op
from kernelscope.engine.variant import Ref, Variant
from kernelscope.errors import KernelscopeError
from kernelscope.measure import machine
from kernelscope.measure.devices import why_unsupported
from kernelscope.measure.heap import give_back_freed_memory
from kernelscope.measure.progress import progress_bar
from kernelscope.quantities import parse_seconds, some
from kernelscope.results import ledger
from kernelscope.results.finding import Untested
from kernelscope.results.ledger import NOT_CHECKED, Reason
from kernelscope.results.result import Result
from kernelscope.versions import COMPILED_CALLS_SINCE, require_torch
from kernelscope.worker import child
from kernelscope.worker.containment.entering import what_is_unguarded
from kernelscope.worker.isolation import has_process_group
from kernelscope.worker.processes import REFUSED_IN_A_FORK, processes_for
from kernelscope.worker.runner import Allowance, Runner
from kernelscope.worker.watching import IN_PROCESS_VARIABLE, WAITS, CannotBeSent, Limits, Outcome

DEFAULT_MAX_SECONDS = 120

# The first call gets this long even under a small allowance, besides any importing and compiling.
MIN_FIRST_CALL_SECONDS = 10

# A slower call is not made again merely to see how much of its time was a first call's.
RETIME_BELOW_SECONDS = 5

IN_A_FRESH_PROCESS = (
    "That was in a fresh process, which may lack something that you have set. If the call works in your "
    f"own process, set {IN_PROCESS_VARIABLE}=1 to check it there."
)

LACKS_THE_GROUP = (
    "needs a fresh process, which is not in your process group, and failed there: {}. To check a step on several "
    "ranks, call ks.check_ranks(build, batches)"
)


@dataclass
class Known:
    """What one check has learnt of the call, for the others."""

    unrepeatable: set[Ref] = field(default_factory=set)
    differentiated: tuple[str, ...] = ()
    repeats: bool = False  # in one worker, but for what is `unrepeatable`
    forms: dict[tuple[Variant, bool], Observation] = field(default_factory=dict)
    reads_a_clock: bool | None = None
    was_looked_at: bool = False  # for the faults that one run shows by itself


@dataclass(frozen=True)
class Examination:
    """What an investigation of a call is given. A check that the user asked for `by_name` is the stricter.

    If the user has asked for all checks, it `insists` on the optional ones too. Where a known fault may be accepted,
    it `finds_every_cause`, so that the known one hides no other. What no pass waits for gets the `spare` time.
    """

    subject: Subject
    runner: Runner
    name: str
    by_name: bool = False
    insists: bool = False
    finds_every_cause: bool = False
    spare: Allowance | None = None
    known: Known = field(default_factory=Known)

    def share(self, fraction: float) -> "Examination":
        return replace(self, runner=self.runner.share(fraction))

    def for_timing(self) -> "Examination":
        return replace(self, runner=self.runner.apart())

    def result(self, investigation: str, summary: str, **fields: Any) -> Result:
        fields["details"] = {**fields.get("details", {}), "inputs": _inputs(self.subject)}
        return Result(
            investigation=investigation, subject=self.name, summary=summary, machine=machine.facts(), **fields
        )


def _inputs(subject: Subject) -> str:
    """`x (2, 3) float32`, for the first few arguments."""
    described = [
        f"{each.name} {tuple(each.values.shape)} {dtype_name(each.values.dtype)}" for each in subject.arguments
    ]
    return some(described, "tensor")


Work = Callable[[Examination], list[Result]]


def allowance_of(max_seconds: float | None, default: float = DEFAULT_MAX_SECONDS) -> Allowance:
    return Allowance(parse_seconds(default if max_seconds is None else max_seconds, "max_seconds"))


def _first_call(
    call: Call, known: frozenset[str], in_a_worker: bool, never_borrowed: frozenset[str]
) -> tuple[Outline, float] | FailsAsGiven | WroteToBorrowed:
    """What it shows, and how long a run takes."""
    try:
        subject = Subject.of(call, in_a_worker=in_a_worker, never_borrowed=never_borrowed)
        if child.link.was_sent and in_a_worker and not subject.is_large:  # the user's caches were empty here
            child.heartbeat(0)
            subject = Subject.of(call, in_a_worker=True, never_borrowed=never_borrowed)
    except WroteToBorrowed as wrote:
        return wrote
    except FailsAsGiven as failure:
        if REFUSED_IN_A_FORK.search(str(failure)):  # it then gets a fresh process
            raise
        return failure
    seconds = subject.behavior.seconds
    if subject.is_compiled or (seconds < RETIME_BELOW_SECONDS and not subject.is_large):
        for _ in range(2 if subject.is_compiled else 1):
            child.heartbeat(0)
            start = time.perf_counter()
            forms(subject, Variant(), Options(backward=False))
            seconds = time.perf_counter() - start
    outline = subject.outline(known)
    if subject.is_large:
        give_back_freed_memory()
    return outline, seconds


def begin(walked: Subject, name: str, runner: Runner, *, by_name: bool = False) -> Examination | Outcome[Any]:
    """Make the call once. If its process is lost, twice for a crash, the outcome says how."""
    processes, allowance = runner.processes, runner.allowance
    never_borrowed = walked.behavior.never_borrowed
    probe = partial(_first_call, walked.call, walked.paths, processes.has_worker, never_borrowed)
    limits, start = Limits(max(MIN_FIRST_CALL_SECONDS, allowance.seconds), runner.max_memory), time.perf_counter()
    child.heartbeat(2 * limits.timeout)
    outcome = processes.warm_up(probe, limits)
    may_be_chance = outcome.status == "crashed" or outcome.message == WAITS  # a lock may be held for a moment only
    if may_be_chance or (isinstance(outcome.value, FailsAsGiven) and processes.send_by_name()):
        first, outcome = outcome, processes.warm_up(probe, limits)
        if first.status == "crashed" and outcome.status != "crashed":
            runner.crashed_once.append(first.message)
    if isinstance(outcome.value, WroteToBorrowed):
        processes.start_over()
        allowance.refund(time.perf_counter() - start - outcome.seconds)
        return begin(walked.knowing(never_borrowed=never_borrowed | outcome.value.paths), name, runner, by_name=by_name)
    if isinstance(outcome.value, FailsAsGiven):
        if processes.was_sent and has_process_group():
            return Outcome("stalled", outcome.seconds, message=LACKS_THE_GROUP.format(outcome.value))
        raise FailsAsGiven(f"{outcome.value}. {IN_A_FRESH_PROCESS}" if processes.was_sent else outcome.value)
    if outcome.value is None:
        return outcome
    outline, seconds = outcome.value
    subject = walked.completed_by(outline)
    if site := missing_op(subject, processes, limits):
        if processes.send_by_name():
            return begin(walked, name, runner, by_name=by_name)
        raise CannotBeSent(f"the call runs {site} in your process, but not in the fresh one")
    allowance.refund(time.perf_counter() - start - outcome.seconds)  # a fresh process takes seconds to import torch
    return Examination(subject, replace(runner, run_seconds=seconds), name, by_name)


def examine(
    call: Call,
    name: str,
    allowance: Allowance,
    work: Work,
    *,
    investigation: str,
    by_name: bool = False,
    make: Callable[[], Call] | None = None,
    max_memory: int | None = None,
    if_too_large: Callable[[Subject, Runner], list[Result]] | None = None,
) -> list[Result]:
    """Do the work. If the call cannot even be made, the one result says why, under the name of `investigation`.

    `make` builds the call anew, for a fresh process that it cannot be sent to. `if_too_large` takes the place of the
    work when the call runs out of memory.
    """
    require_torch(investigation)
    grad_enabled = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_enabled),
        progress_bar(f"{investigation} of {name}") as progress,
        processes_for(call, make) as processes,
    ):
        walked = Subject.walked(call)
        if walked.is_compiled:
            require_torch(f"{investigation} of compiled code", COMPILED_CALLS_SINCE)
        if reason := why_unsupported(walked.reached.devices):
            return [not_checked(reason, name, investigation)]
        try:
            runner = Runner(allowance, processes, max_memory=max_memory, progress=progress)
            begun = begin(walked, name, runner, by_name=by_name)
            if isinstance(begun, Examination):
                return _with_gaps(work(begun), begun)
            if if_too_large and begun.status == "memory":
                return if_too_large(walked, runner)
            return [_lost(begun, name, investigation)]
        except FailsAsGiven as failure:
            name = "The reference" if isinstance(call.fn, Sides) else name
            raise KernelscopeError(f"{name} fails on its own arguments. {failure}") from None
        except CannotBeSent as failure:
            if not has_process_group():
                raise
            return [not_checked(f"the call {LACKS_THE_GROUP.format(failure.args[0])}.", name, investigation)]


def examine_working_call(
    call: Call, name: str, allowance: Allowance, work: Callable[[Examination], Result], **options: Any
) -> Result:
    """`examine`, for work that gives one result and has no use for a call that raises in the layouts as given."""

    def if_it_works(examination: Examination) -> list[Result]:
        if error := examination.subject.behavior.error:
            raise FailsAsGiven(error)
        return [work(examination)]

    return examine(call, name, allowance, if_it_works, **options)[0]


def _with_gaps(results: list[Result], examination: Examination) -> list[Result]:
    """The first result also says what the workers were refused, and what they could not guard or put back."""
    processes, gaps = examination.runner.processes, ledger.Ledger()
    if processes.refusal:
        what = "runs that reach outside their process"
        gaps.not_judged(what, Reason.RUN_FAILED, f"the call {processes.refusal}.", essential=True)
    if reason := what_is_unguarded(processes.guards):
        gaps.not_judged("writes from compiled code and other programs", Reason.UNSUPPORTED, reason)
    if arrays := examination.subject.behavior.too_large_to_save:
        what = f"what the call writes to {some(arrays, 'array')}"
        gaps.not_judged(what, Reason.UNSUPPORTED, "it is too large to copy in each run.")
    return [first._with_untested(gaps.untested()) for first in results[:1]] + results[1:]


def not_checked(reason: str, name: str, investigation: str) -> Result:
    return Result(
        investigation=investigation,
        subject=name,
        summary=f"{NOT_CHECKED}.",
        decided=False,
        machine=machine.facts(),
        untested=[Untested("everything", reason, essential=True)],
    )


def _lost(outcome: Outcome[Any], name: str, investigation: str) -> Result:
    if outcome.status == "crashed":
        crash = ledger.Fault(
            kind="crash",
            when=ledger.When.AS_GIVEN,
            key=f"crash:{name}",
            cause="as given:crash",
            summary=f"With your inputs as they are, {name} {outcome.message}, in two tries out of two.",
            advice="Fix that first.",
            repro="fn(*args, **kwargs)",
        )
        found = ledger.Ledger(faults=[crash]).findings()
        return Result(
            investigation=investigation,
            subject=name,
            summary=ledger.first_line(ledger.WRONG, found, 0, []),
            decided=True,
            machine=machine.facts(),
            findings=found,
            untested=[Untested("everything else", "the call itself crashes.")],
        )
    reason = f"the run failed: {outcome.message}."
    if outcome.status in ("timeout", "stalled"):
        reason = f"the call {outcome.message}."
    if outcome.status == "timeout":
        reason += " Raise max_seconds."
    return not_checked(reason, name, investigation)
