"""The fastest or the largest chunk size that fits a memory budget."""

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from kernelscope.calls.call import Call, as_call, name_of, signature
from kernelscope.calls.subject import Subject
from kernelscope.errors import KernelscopeError, UsageError, unknown_name
from kernelscope.measure import machine
from kernelscope.measure.devices import CPU, why_unsupported
from kernelscope.measure.memory import free_bytes
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import beside_busy_cores, own_cores_are_free
from kernelscope.measure.state import autocast_dtypes
from kernelscope.measure.timing import Clock
from kernelscope.quantities import format_bytes, format_seconds, parse_bytes, parse_count, plural
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.tuner import strategies
from kernelscope.tuner.answers import WHAT, judge_sizes
from kernelscope.tuner.prober import Prober
from kernelscope.versions import require_torch

OBJECTIVES = ("fastest", "largest")
DEFAULT_MAX_CHUNK_SIZE = 1024

# The share of free memory that the default budget leaves for fragmentation and for what torch does not count.
HEADROOM = 0.2

# Chunks this small are several for nearly any input, so the call would allocate otherwise than with large ones.
SMALL_SIZE = 4

NO_EFFECT = "every size made the same allocations."


class NothingFitsError(KernelscopeError, RuntimeError):
    """Not even size 1 fits. `trace` holds the probes, and `result` the whole search."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result, self.trace = result, result.trace

    def __str__(self) -> str:
        return self.result.summary


def parse_objective(objective: object) -> str:
    if (name := str(objective).strip().lower()) not in OBJECTIVES:
        raise unknown_name("objective", name, OBJECTIVES)
    return name


def takes_chunk_size(fn: Callable[..., Any]) -> bool:
    """False only when the signature rules it out."""
    if not (known := signature(fn)):
        return not inspect.isbuiltin(fn)
    parameters = known.parameters.values()
    return any(p.kind is p.VAR_KEYWORD or (p.name == "chunk_size" and p.kind != p.POSITIONAL_ONLY) for p in parameters)


def checked_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
    call = as_call(fn, args, kwargs)
    if kwargs and "chunk_size" in kwargs:
        raise UsageError("kwargs holds chunk_size, which the tuner sets. Remove it, or give it as max_chunk_size.")
    if not takes_chunk_size(fn):
        raise UsageError(f"{name_of(fn)} takes no chunk_size. The tuner calls it as fn(*args, chunk_size=c).")
    return call


def tune_chunks(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | float | str | None = None,
    objective: str = "fastest",
    max_chunk_size: int = DEFAULT_MAX_CHUNK_SIZE,
    clock: Clock = time.perf_counter,
) -> Result:
    """Search for the `chunk_size` of `fn(*args, **kwargs, chunk_size=c)`, in the caller's grad mode.

    `budget` limits the peak that a call allocates, its output included and its inputs not. By default it is most of
    what is free. An exception that ends the search carries the probes so far as `trace`.

    >>> def row_sums(x, chunk_size):
    ...     return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])
    >>> tune_chunks(row_sums, (torch.rand(1024, 8),), budget="300KiB", objective="largest").chunk_size
    64
    """
    limit = None if budget is None else parse_bytes(budget, "budget")
    objective, maximum = parse_objective(objective), parse_count(max_chunk_size, "max_chunk_size")
    result = tune(checked_call(fn, args, kwargs), limit, objective, maximum, clock)
    if objective == "fastest" and clock is time.perf_counter and not own_cores_are_free():
        result = beside_busy_cores(result)
    known = signature(fn)
    if result.details["has_no_effect"] and known and "chunk_size" not in known.parameters:
        raise UsageError(f"chunk_size has no effect on {name_of(fn)}: its ** parameter takes it, and {NO_EFFECT}")
    return result


def tune(
    call: Call,
    budget: int | None,
    objective: str,
    maximum: int,
    clock: Clock,
    *,
    measure: bool = True,
    minimum: int = 1,
) -> Result:
    """Without `measure` there is no budget, not even the default one, and only a failed allocation limits the size."""
    require_torch("The tuner")
    subject, name = Subject.unwatched(call), name_of(call.fn)
    device, copy_bytes = subject.device, sum(subject.operands[path].values.nbytes for path in subject.habits.written)
    if measure and (why_unsupported([device]) or set(map(str, subject.reached.devices)) == {"meta"}):
        kind = "meta" if device == CPU else device.type
        raise UsageError(f"Peak memory is measured on CPU and CUDA, and {name} runs on {kind}.")
    limit = budget or (max(1, int((1 - HEADROOM) * free_bytes(device)) - copy_bytes) if measure else None)
    prober = Prober(subject, limit, maximum, clock, minimum)
    start = clock()
    try:
        with progress_bar("tune_chunks") as prober.progress:
            bisecting = objective == "largest" and budget is None
            pick = strategies.bisect(prober) if bisecting else strategies.search(prober, objective)
            findings, untested = _check_outputs(prober, pick) if pick and measure else ([], [])
    except BaseException as error:
        with suppress(AttributeError):
            vars(error).setdefault("trace", prober.trace)
        raise
    details = _details(prober, pick, objective, clock() - start)
    if pick and objective == "fastest":
        untested += _untimed(prober)
    result = Result(
        investigation="tune_chunks",
        subject=name,
        summary=_summary(details, findings) if pick else _nothing_fits(prober),
        decided=pick is not None,
        machine=machine.facts(),
        findings=findings,
        untested=untested if pick else [Untested("the chunk size", _nothing_fits(prober))],
        details=details,
        rows=[asdict(probe) for probe in prober.trace],
    )
    if pick is None:
        raise NothingFitsError(result)
    return result


def _details(prober: Prober, pick: int | None, objective: str, seconds: float) -> dict[str, Any]:
    own = [probe for probe in prober.trace if probe.size == pick and probe.full]
    return {
        "chunk_size": pick,
        "objective": objective,
        "budget_bytes": prober.budget,
        "peak_bytes": own[-1].peak_bytes if own else None,
        "call_seconds": min((probe.seconds or 0 for probe in own), default=None),
        "tied": strategies.tied_range(prober, pick) if pick and objective == "fastest" else None,
        "tuning_seconds": seconds,
        "full_calls": prober.full_calls,
        "partial_calls": len(prober.trace) - prober.full_calls,
        "candidates": prober.sizes,
        "predicted_bytes": [prober.forecast.at(size) for size in prober.sizes],
        "row_count": prober.rows,
        "device": str(prober.device),
        "writes_arguments": prober.writes,
        "has_no_effect": _has_no_effect(prober),
        "is_vacuous": any(
            seen.is_vacuous and any(ref.kind == "output" for ref in seen.values) for seen in prober.seen.values()
        ),
        "trace": [asdict(probe) for probe in prober.trace],
    }


def _summary(details: dict[str, Any], findings: list[Finding]) -> str:
    within = f" in {format_bytes(details['budget_bytes'])}" if details["budget_bytes"] else ""
    quality = "the fastest found" if details["objective"] == "fastest" else "the largest"
    text = f"Size {details['chunk_size']:,} is {quality} that fits{within}"
    if details["peak_bytes"] is not None:
        text += (
            f": {format_seconds(details['call_seconds'])} a call, at a peak of {format_bytes(details['peak_bytes'])}"
        )
    if (tied := details["tied"]) and tied[0] < tied[1]:
        text += f". Sizes {tied[0]:,} to {tied[1]:,} are estimated to be tied"
    text += (
        f". Tuning took {format_seconds(details['tuning_seconds'])}, in {plural(details['full_calls'], 'full call')}"
    )
    if details["partial_calls"]:
        text += f" and {plural(details['partial_calls'], 'partial one')}"
    if any(finding.kind == "wrong" for finding in findings):
        return text + ". Warning: the output depends on the size, so do not rely on this pick."
    if details["is_vacuous"]:
        return text + ". Warning: the output is all zero, so the sizes could not be checked to agree."
    if details["has_no_effect"]:
        return f"{text}. The chunk size seems to have no effect: {NO_EFFECT}"
    return text + "."


def _nothing_fits(prober: Prober) -> str:
    least = min(prober.trace, key=lambda probe: (probe.fitted, probe.size))
    if least.outcome == "out_of_memory":
        held = f" with {format_bytes(least.peak_bytes)} allocated" if least.peak_bytes else ""
        return f"No chunk size fits: size {least.size} already ran out of memory{held}. Free some, or shrink the input."
    needed = f"size {least.size} already needs {'' if least.full else 'at least '}{format_bytes(least.peak_bytes or 0)}"
    if least.size > prober.minimum:
        needed = f"size {prober.minimum} is predicted to need {format_bytes(prober.forecast.at(prober.minimum) or 0)}"
    output = f", of which the output is {format_bytes(prober.output_bytes)}" if prober.output_bytes else ""
    hint = " If the real call needs no gradients, tune under torch.no_grad()." if torch.is_grad_enabled() else ""
    return f"No chunk size fits in {format_bytes(prober.budget or 0)}: {needed}{output}. Raise the budget.{hint}"


def _untimed(prober: Prober) -> list[Untested]:
    reached = max(probe.size for probe in prober.trace)
    left = [size for size in prober.sizes if size > reached and prober.allowed(size)]
    reason = "not run, since the smaller sizes showed no further gain or used up the calls allowed."
    return [Untested(f"the time at sizes from {left[0]:,}", reason)] if left else []


def _has_no_effect(prober: Prober) -> bool:
    if len(prober.allocations) < 2 or min(prober.allocations) > SMALL_SIZE or prober.rows is not None:
        return False
    first, *others = prober.allocations.values()
    return bool(first) and all(other == first for other in others)


def _check_outputs(prober: Prober, pick: int) -> tuple[list[Finding], list[Untested]]:
    if prober.draws_random and len(prober.seen) > 1:
        return [], [Untested(WHAT, "the function draws random numbers, which each size deals out differently.")]
    subject = prober.subject.knowing(eps=torch.finfo(torch.bfloat16).eps if autocast_dtypes() else 0)
    doubt = judge_sizes(
        subject, name_of(subject.call.fn), dict(prober.seen), pick, prober.call_again, writes=prober.writes
    )
    return [doubt] if isinstance(doubt, Finding) else [], [doubt] if isinstance(doubt, Untested) else []
