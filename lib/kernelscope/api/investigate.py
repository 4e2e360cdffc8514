"""`investigate`: every investigation that applies to a call or a case, within one allowance of time."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

from kernelscope.api.check import case_of
from kernelscope.api.verdict import ChosenChecks, WhenSlow, concluded
from kernelscope.call.call import Call, as_call, name_of, signature
from kernelscope.call.cases import Case
from kernelscope.call.subject import Subject
from kernelscope.checks.registry import function_names
from kernelscope.engine.examination import Examination, allowance_of, examine
from kernelscope.measure import machine
from kernelscope.measure.state import preserved_state
from kernelscope.optimize.speed_up.speed_up import try_changes
from kernelscope.profile.layouts.layout_costs import with_costs
from kernelscope.profile.layouts.op_timing import time_ops
from kernelscope.profile.layouts.trace import Trace, traced
from kernelscope.profile.overlap import measure_overlap
from kernelscope.profile.scans.sizes import scan_sizes
from kernelscope.profile.scans.threads import scan_threads
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result, combine
from kernelscope.tuner.tune import tune_chunks
from kernelscope.versions import require_torch
from kernelscope.worker.processes import processes_for
from kernelscope.worker.runner import Allowance, OutOfTime, Runner
from kernelscope.worker.watching import IN_PROCESS_VARIABLE

QUICK_SECONDS = 20

# For the variants that no pass waits for. The rest is for speed.
OPTIONAL_SHARE = 0.4

CAPS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Stage:
    """One that follows the correctness checks, and shares what they leave with the others by `weight`."""

    title: str
    weight: float
    fewest_calls: float  # with time for fewer than this it is of no use


STEPS = {
    "layout_costs": Stage("timing of the layouts", 13, 30),
    "time_ops": Stage("each op in other layouts", 13, 4),
    "tune_chunks": Stage("chunk sizes", 25, 10),
    "try_changes": Stage("changes, end to end", 55, 30),
    "scan_threads": Stage("threads at other sizes", 15, 60),
    "scan_sizes": Stage("cliffs between sizes", 15, 60),
}
SWEEPS = {"scan_threads": scan_threads, "scan_sizes": scan_sizes}

# The order of the parts: what is wrong, then what to change.
ORDER = (*function_names(), "try_changes", "trace_model", *STEPS)


def investigate(
    fn: Callable[..., Any] | Case | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Run the correctness checks, and with the time that is left try changes and rank them by their end-to-end gain.

    Without `args`, `fn` is a case or a target, and its sizes are swept too. What does not fit in `max_seconds`, by
    default 120, is untested. Each investigation's own result is in `parts`.

    >>> import torch
    >>> result = investigate(lambda x: x.exp().view(-1), (torch.randn(3, 4),), max_seconds=10)
    >>> result.findings[0].kind, result.findings[0].data["op"]
    ('raises', 'view')
    """
    seconds = allowance_of(max_seconds).seconds
    case = case_of(fn, kwargs, "investigate", seconds) if args is None else None
    made = case.check(pair=None) if case else as_call(fn, args, kwargs)  # type: ignore[arg-type]
    name = name or (case.name if case else name_of(fn))  # type: ignore[arg-type]
    allowance = Allowance(seconds)
    with preserved_state():
        if isinstance(made, Call):
            require_torch("investigate")
            parts = _Investigation(made, name, case and replace(case, name=name), allowance).run()
            return concluded(parts, investigation="investigate", name=name, allowance=allowance)
        overlap = measure_overlap(*made, CAPS, max_seconds=min(seconds, QUICK_SECONDS), name=name)
    return combine([overlap], investigation="investigate", subject=name, details={"max_seconds": seconds})


def _without_chunk_size(call: Call) -> tuple[Call, object] | None:
    """The call with its chunk size taken out, and that size or its default. None if the function names none."""
    known = signature(call.fn)
    if not known or "chunk_size" not in known.parameters:
        return None
    parameter, names = known.parameters["chunk_size"], list(known.parameters)
    first = names.index("chunk_size") if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else len(call.args)
    kwargs = dict(zip(names[first:], call.args[first:], strict=False)) | call.kwargs
    size = kwargs.pop("chunk_size", parameter.default)
    return replace(call, args=call.args[:first], kwargs=kwargs), size


def unchunked(call: Call) -> Call:
    return (_without_chunk_size(call) or [call])[0]


def _chunked_case(case: Case, chunk_size: object, *size: int) -> tuple[Any, ...]:
    return unchunked(case.build(*size)).with_keywords(chunk_size=chunk_size).parts()


def _tuned(call: Call) -> Result:
    """This runs in a worker already, whose call might not be sent on to another."""
    call = unchunked(call)
    with patch.dict(os.environ, {IN_PROCESS_VARIABLE: "1"}):
        return tune_chunks(call.fn, call.args, call.kwargs)


def _tuned_afresh(subject: Subject) -> Result:
    with subject.fresh() as fresh:
        return _tuned(fresh.call)


class _Investigation:
    def __init__(self, call: Call, name: str, case: Case | None, allowance: Allowance) -> None:
        self.call, self.name, self.case, self.allowance = call, name, case, allowance
        self.parts: dict[str, Result] = {}
        self.unchunked: Call | None
        self.chunk_size: object
        self.unchunked, self.chunk_size = _without_chunk_size(call) or (None, None)
        self.sweeps = list(SWEEPS) if case and case.size_name else []

    def run(self) -> list[Result]:
        if self.unchunked:
            if self.chunk_size is inspect.Parameter.empty:  # nothing else can run until there is a size
                with processes_for(self.call, self.case.build if self.case else None) as processes:
                    runner = Runner(self.allowance.share(1 / 3), processes)
                    self.parts["tune_chunks"] = tuned = self._tune_chunks(runner, partial(_tuned, self.call))
                self.chunk_size = tuned.details.get("chunk_size")
                if not self.chunk_size:
                    untested = [replace(item, essential=True) for item in tuned.untested]
                    return [replace(tuned, untested=untested)]
            self.call = self.unchunked.with_keywords(chunk_size=self.chunk_size)
            if self.case and self.chunk_size is not None:
                self.case = replace(self.case, function=partial(_chunked_case, self.case, self.chunk_size))
        make = self.case.build if self.case else None
        parts = examine(self.call, self.name, self.allowance, self._work, investigation="check_layouts", make=make)
        self.parts |= {part.investigation: part for part in parts}
        # The sweeps build the case anew at each size, so they have processes of their own.
        if "try_changes" in self.parts:
            for done, step in enumerate(self.sweeps):
                self.parts[step] = self._sweep(step, self.allowance.share(1 / (len(self.sweeps) - done)))
        return sorted(self.parts.values(), key=lambda part: ORDER.index(part.investigation))

    def _work(self, examination: Examination) -> list[Result]:
        self.parts |= {
            part.investigation: part for part in ChosenChecks.of().run(examination, WhenSlow(), OPTIONAL_SHARE)
        }
        if examination.subject.behavior.error:
            return list(self.parts.values())
        recording = self._trace(examination)
        steps: dict[str, Callable[[Examination], Result]] = {}
        if recording.is_one_op:
            steps["layout_costs"] = lambda share: with_costs(share, self.parts["check_layouts"])
        elif recording.ops:
            steps["time_ops"] = partial(time_ops, recording)
        if self.unchunked and "tune_chunks" not in self.parts:
            steps["tune_chunks"] = lambda share: self._tune_chunks(share.runner, partial(_tuned_afresh, share.subject))
        steps["try_changes"] = partial(self._changes, recording)
        waiting = [*steps, *self.sweeps]
        for step, run in steps.items():
            share = examination.share(STEPS[step].weight / sum(STEPS[other].weight for other in waiting))
            has_time = share.runner.allowance.left > STEPS[step].fewest_calls * recording.call_seconds
            part = run(share) if has_time else self._skipped(step, self.allowance.shortfall())
            self.parts[part.investigation] = part
            waiting.remove(step)
        return list(self.parts.values())

    def _trace(self, examination: Examination) -> Trace:
        trace, recording = traced(examination)
        if not recording.is_one_op:  # or else the timing of the layouts says the same, for every layout
            self.parts["trace_model"] = trace
        return recording

    def _skipped(self, step: str, reason: str) -> Result:
        title = STEPS[step].title
        return Result(
            investigation=step,
            subject=self.name,
            summary=f"Not tested: {title}.",
            decided=False,
            machine=machine.facts(),
            untested=[Untested(title, reason)],
        )

    def _tune_chunks(self, runner: Runner, probe: Callable[[], Result]) -> Result:
        with suppress(OutOfTime):
            outcome = runner.apart().run(probe, seconds=self.allowance.seconds, confirm=False)
            if outcome.value:
                return replace(outcome.value, subject=self.name)
            return self._skipped("tune_chunks", f"the search failed: {outcome.message}")
        return self._skipped("tune_chunks", self.allowance.shortfall())

    def _changes(self, recording: Trace, examination: Examination) -> Result:
        pick = self.parts["tune_chunks"].details.get("chunk_size") if self.unchunked else None
        known = self.parts["check_layouts"].findings
        size = None if pick == self.chunk_size else pick
        result = try_changes(examination, recording, chunk_size=size, checks=self.parts)
        reported = {finding.kind for finding in known if finding.severity == "warning"}
        return replace(result, findings=[finding for finding in result.findings if finding.kind not in reported])

    def _sweep(self, step: str, share: Allowance) -> Result:
        assert self.case
        case, call_seconds = self.case, self.parts["try_changes"].details.get("seconds") or 0
        if (seconds := share.left) <= STEPS[step].fewest_calls * call_seconds:
            return self._skipped(step, self.allowance.shortfall())
        return SWEEPS[step](case, max_seconds=seconds)
