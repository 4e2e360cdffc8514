"""`investigate`: every investigation that applies to a call or a case, within one allowance of time."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kernelscope.errors import UsageError
from kernelscope.measure import machine
from kernelscope.measure.cases import Call, Case, as_case
from kernelscope.measure.isolation import isolate
from kernelscope.measure.operands import as_call, name_of
from kernelscope.measure.state import preserved_state
from kernelscope.probes.empty.check import check_empty
from kernelscope.probes.layouts.check import check_layouts
from kernelscope.probes.model.changes import with_chunk_size
from kernelscope.probes.model.narrowing import narrowed
from kernelscope.probes.model.op_timing import time_ops
from kernelscope.probes.model.ranking import try_changes
from kernelscope.probes.model.trace import Recording, traced
from kernelscope.probes.overlap import measure_overlap
from kernelscope.probes.sizes import scan_sizes
from kernelscope.probes.threads import scan_threads
from kernelscope.quantities import format_seconds, parse_seconds
from kernelscope.results.finding import Untested
from kernelscope.results.result import Result, combine
from kernelscope.tuner.tune import tune_chunks

DEFAULT_MAX_SECONDS = 120
QUICK_SECONDS = 20

# Each step's title, its weight in sharing out the time that is left, and the fewest calls that it has any use for.
STEPS = {
    "check_layouts": ("other layouts", 20, 10),
    "check_empty": ("empty inputs", 7, 5),
    "time_ops": ("each op in other layouts", 13, 4),
    "tune_chunks": ("chunk sizes", 25, 10),
    "try_changes": ("changes, end to end", 55, 30),
    "scan_threads": ("threads at other sizes", 15, 60),
    "scan_sizes": ("cliffs between sizes", 15, 60),
}

# The order of the parts: what to change comes first.
ORDER = ("try_changes", "trace_model", "time_ops", *STEPS)

# The first call may import or compile, so it gets this long even under a small allowance.
MIN_FIRST_CALL_SECONDS = 20

CAPS = (1, 2, 4, 8)


def investigate(
    fn: Callable[..., Any] | Case | str,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    max_seconds: float | None = None,
    name: str | None = None,
) -> Result:
    """Run every investigation that applies, then try changes and rank them by their end-to-end gain.

    Without `args`, `fn` is a case or a target, and its sizes are swept too. What does not fit in `max_seconds`, by
    default 120, is untested. Each investigation's own result is in `parts`.

    >>> import torch
    >>> result = investigate(lambda x: x.exp().view(-1), (torch.randn(3, 4),), max_seconds=10)
    >>> result.findings[0].kind, result.findings[0].data["op"]
    ('raises', 'view')
    """
    seconds = parse_seconds(DEFAULT_MAX_SECONDS if max_seconds is None else max_seconds, "max_seconds")
    if args is None and (kwargs is not None or isinstance(fn, torch.nn.Module)):
        raise UsageError("Give the arguments too, as in investigate(model, (x,)). Without them it takes a case.")
    case = as_case(fn) if args is None else None
    made = case.check(pair=None) if case else as_call(fn, args, kwargs)  # type: ignore[arg-type]
    name = name or (case.name if case else name_of(fn))  # type: ignore[arg-type]
    with preserved_state():
        if isinstance(made, Call):
            parts = _Investigation(made, name, case and replace(case, name=name), seconds).run()
        else:
            parts = [measure_overlap(*made, CAPS, max_seconds=min(seconds, QUICK_SECONDS), name=name)]
    return combine(parts, investigation="investigate", subject=name, details={"max_seconds": seconds})


def _without_chunk_size(call: Call) -> tuple[Call, object] | None:
    """The call with its chunk size taken out, and that size or its default. None if the function names none."""
    try:
        signature = inspect.signature(call.fn.forward if isinstance(call.fn, torch.nn.Module) else call.fn)
        parameter, names = signature.parameters["chunk_size"], list(signature.parameters)
    except (TypeError, ValueError, KeyError):
        return None
    first = names.index("chunk_size") if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else len(call.args)
    kwargs = dict(zip(names[first:], call.args[first:], strict=False)) | call.kwargs
    size = kwargs.pop("chunk_size", parameter.default)
    return Call(call.fn, call.args[:first], kwargs), size


class _Investigation:
    def __init__(self, call: Call, name: str, case: Case | None, max_seconds: float) -> None:
        self.call, self.name, self.case, self.max_seconds = call, name, case, max_seconds
        self.deadline = time.perf_counter() + max_seconds
        self.parts: dict[str, Result] = {}
        self.unchunked: Call | None
        self.chunk_size: object
        self.unchunked, self.chunk_size = _without_chunk_size(call) or (None, None)
        self.recording = Recording([])

    def run(self) -> list[Result]:
        if self.unchunked:
            if self.chunk_size is inspect.Parameter.empty:  # nothing else can run until there is a size
                self.parts["tune_chunks"] = tuned = self._tune_chunks(self.max_seconds / 3)
                self.chunk_size = tuned.details.get("chunk_size")
                if not self.chunk_size:
                    return [tuned]
            self.call = with_chunk_size(self.unchunked, self.chunk_size)
        trace, outcome = traced(self.call, self.name, max(MIN_FIRST_CALL_SECONDS, self.max_seconds / 2))
        if outcome.status in ("raised", "crashed"):  # the layout that was given may be the cause
            return [self._layouts(self.max_seconds)]
        if outcome.value is None:
            return [
                replace(trace, untested=[Untested("everything", f"the call {outcome.message}. Raise max_seconds.")])
            ]
        self.recording = outcome.value
        if not self.recording.is_one_op:  # or else check_layouts says the same, for every layout
            self.parts["trace_model"] = trace
        steps = self._steps()
        while steps:
            step, run = next(iter(steps.items()))
            _, weight, calls = STEPS[step]
            seconds = (self.deadline - time.perf_counter()) * weight / sum(STEPS[other][1] for other in steps)
            if seconds > calls * self.recording.call_seconds:
                self.parts[step] = run(seconds)
            else:
                reason = f"beyond the time allowance of {format_seconds(self.max_seconds)}. Raise max_seconds."
                self.parts[step] = self._skipped(step, reason)
            del steps[step]
        return sorted(self.parts.values(), key=lambda part: ORDER.index(part.investigation))

    def _steps(self) -> dict[str, Callable[[float], Result]]:
        steps: dict[str, Callable[[float], Result]] = {"check_layouts": self._layouts, "check_empty": self._empty}
        if "trace_model" in self.parts and self.recording.ops:
            steps["time_ops"] = partial(time_ops, self.call, self.name, self.recording)
        if self.unchunked and "tune_chunks" not in self.parts:
            steps["tune_chunks"] = self._tune_chunks
        steps["try_changes"] = self._changes
        if self.case and self.case.size_name:
            steps |= {scan.__name__: partial(self._sweep, scan) for scan in (scan_threads, scan_sizes)}
        return steps

    def _skipped(self, step: str, reason: str) -> Result:
        title = STEPS[step][0]
        return Result(
            investigation=step,
            subject=self.name,
            summary=f"Not tested: {title}.",
            decided=False,
            machine=machine.facts(),
            untested=[Untested(title, reason)],
        )

    def _narrowed(self, result: Result) -> Result:
        if self.recording.tensor_ops < 2:
            return result
        # An error matters more than any timing, so narrowing it may take from the later steps.
        seconds = max(self.deadline - time.perf_counter(), self.max_seconds) / 4
        return narrowed(result, self.call, seconds, self.recording.patience)

    def _layouts(self, seconds: float) -> Result:
        call, timing = self.call, self.recording.is_one_op
        result = check_layouts(call.fn, call.args, call.kwargs, timing=timing, max_seconds=seconds, name=self.name)
        if self.recording.unvaried:
            reason = "the function only refers to their module. Give the module itself, or pass it as an argument."
            result = replace(result, untested=[*result.untested, Untested("layouts of the weights", reason)])
        return self._narrowed(result)

    def _empty(self, seconds: float) -> Result:
        call = self.call
        return self._narrowed(check_empty(call.fn, call.args, call.kwargs, max_seconds=seconds, name=self.name))

    def _tune_chunks(self, seconds: float) -> Result:
        assert self.unchunked
        call = self.unchunked
        outcome = isolate(partial(tune_chunks, call.fn, call.args, call.kwargs), timeout=seconds)
        if outcome.value:
            return replace(outcome.value, subject=self.name)
        remedy = ". Raise max_seconds." * (outcome.status == "timeout")
        return self._skipped("tune_chunks", f"the search failed: {outcome.message}{remedy}")

    def _changes(self, seconds: float) -> Result:
        pick = self.parts["tune_chunks"].details.get("chunk_size") if self.unchunked else None
        known = self.parts["check_layouts"].findings
        chunk_size = pick if pick != self.chunk_size else None
        result = try_changes(self.call, self.name, self.recording, seconds, chunk_size=chunk_size, faults=known)
        reported = {finding.kind for finding in known if finding.severity == "warning"}
        return replace(result, findings=[finding for finding in result.findings if finding.kind not in reported])

    def _sweep(self, scan: Callable[..., Result], seconds: float) -> Result:
        assert self.case
        case = self.case
        if self.unchunked and self.chunk_size is not None:
            case = replace(case, function=partial(_chunked_case, case, self.chunk_size))
        return scan(case, max_seconds=seconds)


def _chunked_case(case: Case, chunk_size: object, *size: int) -> tuple[Any, ...]:
    call = case.build(*size)
    call = with_chunk_size((_without_chunk_size(call) or [call])[0], chunk_size)
    return call.fn, call.args, call.kwargs
