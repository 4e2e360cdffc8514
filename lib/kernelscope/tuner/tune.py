"""The fastest or the largest chunk size that fits a memory budget."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch

from kernelscope.calls.call import Call, as_call, name_of, signature
from kernelscope.calls.keywords import keywords_of, not_taken, position_in, takes
from kernelscope.calls.subject import Subject
from kernelscope.errors import KernelscopeError, UsageError, unknown_name
from kernelscope.measure import machine
from kernelscope.measure.devices import CPU, why_unsupported
from kernelscope.measure.memory import free_bytes
from kernelscope.measure.progress import progress_bar
from kernelscope.measure.race import beside_busy_cores, own_cores_are_free
from kernelscope.measure.state import autocast_dtypes
from kernelscope.measure.timing import Clock
from kernelscope.quantities import parse_bytes
from kernelscope.results.finding import Finding, Untested
from kernelscope.results.result import Result
from kernelscope.tuner import strategies
from kernelscope.tuner.answers import judge_sizes, what_is_judged
from kernelscope.tuner.choices import DEFAULT_ARGUMENT, Choices, parse_choices, spoken
from kernelscope.tuner.grad_mode import in_grad_mode
from kernelscope.tuner.prober import Prober
from kernelscope.tuner.summaries import NO_EFFECT, nothing_fits, summary
from kernelscope.versions import require_torch

OBJECTIVES = ("fastest", "largest")

# The share of free memory that the default budget leaves for fragmentation and for what torch does not count.
HEADROOM = 0.2

# Chunks this small are several for nearly any input, so the call would allocate otherwise than with large ones.
SMALL_SIZE = 4


class NothingFitsError(KernelscopeError, RuntimeError):
    """Not even the smallest size fits. `trace` holds the probes, and `result` the whole search."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result, self.trace = result, result.trace

    def __str__(self) -> str:
        return self.result.summary


def parse_objective(objective: object) -> str:
    if (name := str(objective).strip().lower()) not in OBJECTIVES:
        raise unknown_name("objective", name, OBJECTIVES)
    return name


def checked_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, argument: str = DEFAULT_ARGUMENT
) -> Call:
    call = as_call(fn, args, kwargs)
    if argument in call.kwargs:
        raise UsageError(f"kwargs holds {argument}, which the tuner sets. Remove it, or give it as max_chunk_size.")
    if not takes(fn, argument):
        raise UsageError(f"{not_taken(fn, argument)} The tuner calls it as fn(*args, {argument}=c).")
    if (position := position_in(call, argument)) is not None:
        raise UsageError(f"args[{position}] is {argument}, which the tuner sets. Give what follows it in kwargs.")
    return call


def tune_chunks(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: int | float | str | None = None,
    objective: str = "fastest",
    max_chunk_size: int | None = None,
    argument: str = DEFAULT_ARGUMENT,
    candidates: Iterable[int] | None = None,
    grad: bool | Literal["auto"] | None = None,
    clock: Clock = time.perf_counter,
) -> Result:
    """Search for the `chunk_size` of `fn(*args, **kwargs, chunk_size=c)`, or for the keyword that `argument` names.

    The sizes are `candidates`, or else the powers of two up to `max_chunk_size`, which is 1,024 by default.
    `budget` limits the peak that a call allocates, its output included and its inputs not. By default it is most of
    what is free. `grad` is the grad mode, by default the caller's. With `"auto"` it is off unless `fn` runs a backward
    pass. An exception that ends the search carries the probes so far as `trace`.

    >>> def row_sums(x, chunk_size):
    ...     return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])
    >>> tune_chunks(row_sums, (torch.rand(1024, 8),), budget="300KiB", objective="largest").chunk_size
    64
    """
    limit = None if budget is None else parse_bytes(budget, "budget")
    objective, choices = parse_objective(objective), parse_choices(argument, candidates, max_chunk_size)
    argument = choices.argument
    result = in_grad_mode(
        grad, partial(tune, checked_call(fn, args, kwargs, argument), limit, objective, choices, clock)
    )
    if objective == "fastest" and clock is time.perf_counter and not own_cores_are_free():
        result = beside_busy_cores(result)
    known = signature(fn)
    if result.details["has_no_effect"] and keywords_of(fn) is None and known and argument not in known.parameters:
        raise UsageError(f"{argument} has no effect on {name_of(fn)}: its ** parameter takes it, and {NO_EFFECT}")
    return result


def tune(
    call: Call, budget: int | None, objective: str, choices: Choices, clock: Clock, *, measure: bool = True
) -> Result:
    """Without `measure` there is no budget, not even the default one, and only a failed allocation limits the size."""
    require_torch("The tuner")
    subject, name = Subject.unwatched(call), name_of(call.fn)
    device, copy_bytes = subject.device, sum(subject.operands[path].values.nbytes for path in subject.habits.written)
    if measure and (why_unsupported([device]) or set(map(str, subject.reached.devices)) == {"meta"}):
        kind = "meta" if device == CPU else device.type
        raise UsageError(f"Peak memory is measured on CPU and CUDA, and {name} runs on {kind}.")
    limit = budget or (max(1, int((1 - HEADROOM) * free_bytes(device)) - copy_bytes) if measure else None)
    prober = Prober(subject, limit, choices, clock)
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
        summary=summary(choices, details, findings) if pick else nothing_fits(prober),
        decided=pick is not None,
        machine=machine.facts(),
        findings=findings,
        untested=untested if pick else [Untested(spoken(choices.argument), nothing_fits(prober))],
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
        "argument": prober.choices.argument,
        "at_cap": pick is not None and _is_at_cap(prober, pick),
        "grad_enabled": torch.is_grad_enabled(),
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


def _is_at_cap(prober: Prober, pick: int) -> bool:
    """Whether it is the largest size on offer, and nothing shows that one chunk already holds every row."""
    if pick < prober.choices.maximum or (prober.rows is not None and pick >= prober.rows):
        return False
    own = prober.allocations.get(pick)
    return not (own and any(size < pick and other == own for size, other in prober.allocations.items()))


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
    argument = prober.choices.argument
    if prober.draws_random and len(prober.seen) > 1:
        reason = "the function draws random numbers, and each size gives a row different ones."
        return [], [Untested(what_is_judged(argument), reason)]
    subject = prober.subject.knowing(eps=torch.finfo(torch.bfloat16).eps if autocast_dtypes() else 0)
    doubt = judge_sizes(subject, argument, dict(prober.seen), pick, prober.call_again, writes=prober.writes)
    return [doubt] if isinstance(doubt, Finding) else [], [doubt] if isinstance(doubt, Untested) else []
