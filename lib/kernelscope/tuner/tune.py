"""The fastest or the largest chunk size that fits a memory budget."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from kernelscope.call.call import Call, as_call, name_of, signature
from kernelscope.call.keywords import keywords_of, not_taken, position_in, takes
from kernelscope.call.subject import Subject
from kernelscope.errors import KernelscopeError, UsageError, shorten, unknown_name
from kernelscope.measure.devices import CPU, why_unsupported
from kernelscope.measure.memory import free_bytes
from kernelscope.measure.race import beside_busy_cores, own_cores_are_free
from kernelscope.measure.timing import Clock
from kernelscope.quantities import parse_bytes
from kernelscope.results.result import Result
from kernelscope.tuner import strategies
from kernelscope.tuner.choices import DEFAULT_ARGUMENT, Choices, parse_choices
from kernelscope.tuner.deciding import ChunkDecision, decide
from kernelscope.tuner.measuring import Clocked
from kernelscope.tuner.report import NO_EFFECT, result_of
from kernelscope.tuner.survey import Survey
from kernelscope.versions import require_torch

OBJECTIVES = ("fastest", "largest")

# The share of free memory that the default budget leaves for fragmentation and for what torch does not count.
HEADROOM = 0.2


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
        raise UsageError(f"args[{position}] is {argument}, which the tuner sets. Remove it, and name any that follow.")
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
    pass. An exception that ends the search carries the probes so far as `trace`. If the answer depends on the size,
    that is an error among the findings, and `chunk_size` is None unless one size is known to be right.

    >>> def row_sums(x, chunk_size):
    ...     return torch.cat([(part @ x.T).sum(1) for part in x.split(chunk_size)])
    >>> tune_chunks(row_sums, (torch.rand(1024, 8),), budget="300KiB", objective="largest").chunk_size
    64
    """
    limit = None if budget is None else parse_bytes(budget, "budget")
    objective, choices = parse_objective(objective), parse_choices(argument, candidates, max_chunk_size)
    argument = choices.argument
    call = checked_call(fn, args, kwargs, argument)
    result = _in_grad_mode(grad, partial(tune, call, limit, objective, choices, clock))
    if objective == "fastest" and clock is time.perf_counter and not own_cores_are_free():
        result = beside_busy_cores(result)
    known = signature(fn)
    if result.details["has_no_effect"] and keywords_of(fn) is None and known and argument not in known.parameters:
        raise UsageError(f"{argument} has no effect on {name_of(fn)}: its ** parameter takes it, and {NO_EFFECT}")
    return result


def _in_grad_mode(grad: object, search: Callable[[], Result]) -> Result:
    """None is the caller's mode. `auto` searches without gradients, and starts again with them if they are needed."""
    if grad is None or isinstance(grad, bool):
        with torch.set_grad_enabled(torch.is_grad_enabled() if grad is None else grad):
            return search()
    if not isinstance(grad, str) or grad != "auto":
        raise UsageError(f"grad takes True, False, 'auto' or None, not {shorten(repr(grad))}.")
    try:
        return _in_grad_mode(False, search)
    except RuntimeError as error:
        if not getattr(error, "needs_gradients", False):
            raise
    result = _in_grad_mode(True, search)
    return replace(result, summary=f"{result.summary} Gradients were on, since it runs a backward pass.")


def survey_of(
    call: Call, budget: int | None, choices: Choices, clock: Clock = time.perf_counter, *, measure: bool
) -> Survey:
    """Without `measure` there is no budget, not even the default one, and only a failed allocation limits the size."""
    require_torch("The tuner")
    subject = Subject.walked(Clocked(call.fn, call.args, call.kwargs, clock))
    if not measure:
        return Survey(subject, None, choices)
    device = subject.device
    if why_unsupported([device]) or set(map(str, subject.reached.devices)) == {"meta"}:
        kind = "meta" if device == CPU else device.type
        raise UsageError(f"Peak memory is measured on CPU and CUDA, and {name_of(call.fn)} runs on {kind}.")
    copies = sum(each.values.nbytes for each in subject.arguments)
    return Survey(subject, budget or max(1, int((1 - HEADROOM) * free_bytes(device)) - copies), choices)


def tune(
    call: Call, budget: int | None, objective: str, choices: Choices, clock: Clock, *, measure: bool = True
) -> Result:
    start, survey = time.perf_counter(), survey_of(call, budget, choices, clock, measure=measure)
    try:
        with survey.running():
            is_bisecting = objective == "largest" and budget is None
            pick = strategies.bisect(survey) if is_bisecting else strategies.search(survey, objective)
        # A size that holds every row makes the call without chunks, and the drop-in asks for no more than that.
        if pick is None or (not measure and survey.rows is not None and pick >= survey.rows):
            decision = ChunkDecision(pick, survey.times)
        else:
            decision = decide(survey, pick, races=objective == "fastest" and clock is time.perf_counter)
    except BaseException as error:
        with suppress(AttributeError):
            vars(error).setdefault("trace", survey.trace)
        raise
    seconds = time.perf_counter() - start - survey.drawing_seconds
    result = result_of(survey, decision, objective, seconds, has_budget=bool(budget))
    if pick is None:
        raise NothingFitsError(result)
    return result
